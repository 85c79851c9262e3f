// SwiGLU and its gradient, for the GEMM's epilogue and for the kernel that stands in for it. Both start
// from the rounded product and take eight units to a thread, so they give the same bits.
//
//   product [a | b]   ->   silu(a) * b * scale
//   product g         ->   [da | db], and the scale's gradient over each 64 units
#pragma once
#include "common/activations.cuh"
#include "common/formats.cuh"

struct Swiglu {
  Matrix saved;  // [a | b]
  Matrix out;
  Matrix scale_grads;   // if wanted
  const float* scales;  // one for each row, if any

  DEVICE u32 units() const { return saved.cols / 2; }
  DEVICE float scale(u32 row) const { return scales ? scales[row] : 1; }
};

// The lanes that share one of `scale_grads`.
constexpr u32 SWIGLU_LANES = 8;

template <class T> DEVICE Line<T> swiglu_forward(const Line<T>& a, const Line<T>& b, float scale) {
  return make_line<T>([&](u32 j) { return gate_at<Silu>(a[j], b[j]).value() * scale; });
}

template <class T> struct SwigluGrads {
  Line<T> a, b;
  float scale;
};

// The whole warp calls this.
template <class T>
DEVICE SwigluGrads<T> swiglu_backward(const Line<T>& g, const Line<T>& a, const Line<T>& b, float scale) {
  float da[8], db[8], sum = 0;
  UNROLL for (u32 j = 0; j < 8; ++j) {
    // The row's scale comes in early, which `Gate::gradient` would round differently.
    const Gate gate = gate_at<Silu>(a[j], b[j]);
    const float of_f = g[j] * gate.g.value;
    da[j] = of_f * scale * gate.f.slope;
    db[j] = g[j] * scale * gate.f.value * gate.g.slope;
    sum = fmaf(of_f, gate.f.value, sum);
  }
  UNROLL for (u32 bit = 1; bit < SWIGLU_LANES; bit *= 2) sum += from_partner(sum, bit);
  return {make_line<T>([&](u32 j) { return da[j]; }), make_line<T>([&](u32 j) { return db[j]; }), sum};
}

DEVICE void store_scale_grad(const Swiglu& s, u32 row, u32 unit, float value) {
  if (s.scale_grads.data && unit % (8 * SWIGLU_LANES) == 0)
    store_element<F32>(s.scale_grads.row(row), unit / (8 * SWIGLU_LANES), value);
}
