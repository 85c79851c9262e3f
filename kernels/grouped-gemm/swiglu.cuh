// SwiGLU, its relatives and their gradients, for the GEMM's epilogue and for the kernel that stands in for it. Both
// start from the rounded product and take eight units to a thread, so they give the same bits.
//
//   product (a, b)   ->   f(a) * g(b) * scale
//   product dunit    ->   (da, db), and the scale's gradient over each 64 units
#pragma once
#include "common/activations.cuh"
#include "common/memory.cuh"
#include "common/scales.cuh"

struct Swiglu {
  Matrix saved;  // a and b
  Matrix out;
  Matrix units_again;   // if the backward pass is to write them
  Matrix scale_grads;   // if wanted
  const float* scales;  // one for each row, if any
  Clamp clamp;
  u32 keeps_product, unused;  // whether a backward pass will read `saved`

  DEVICE float scale(u32 row) const { return scales ? scales[row] : 1; }
};

// What takes the place of `out` and `units_again` in FP8. Those that are not wanted have no data.
struct SwigluCodes {
  Side rowwise, columnwise, units;
  Scaling units_scaling;
  u32 unused;
};

// The lanes that share one of `scale_grads`.
constexpr u32 SWIGLU_LANES = 8;

// Where a row of `saved` has the inputs of its units.
enum class GateUp {
  None,         // a a a ...: there is no gate, and b is 1
  Halves,       // a a a ... b b b ...
  Interleaved,  // a b a b ...
};

// Eight neighbouring units of one row, in the type T, under the activation F.
template <class T, class F, GateUp ORDER> class SwigluUnits {
  static constexpr bool INTERLEAVED = ORDER == GateUp::Interleaved;

 public:
  // The lines of `saved` that they come of.
  static constexpr u32 LINES = ORDER == GateUp::None ? 1 : 2;

  struct Inputs {
    Line<T> lines[LINES];
  };

  struct Grads {
    Inputs product;
    Line<T> units;  // the forward pass's, again
    float scale;
  };

  static DEVICE u32 in_a_row(const Swiglu& s) { return s.saved.cols / LINES; }

  // The column of a line for the eight from `unit` on, in a row of `units`.
  static DEVICE u32 column(u32 units, u32 unit, u32 line) {
    return INTERLEAVED ? 2 * unit + 8 * line : line * units + unit;
  }

  // Likewise for a block of `width` columns, which as many units from `unit` on come of.
  static DEVICE u32 block_column(u32 units, u32 unit, u32 block, u32 width) {
    return column(units, unit, INTERLEAVED ? width / 8 * block : block);
  }

  // The elements of a line, where the row ends after `count` of the eight.
  static DEVICE u32 length(u32 count, u32 line) { return INTERLEAVED ? left_of(2 * count, 8 * line, 8) : count; }

  static DEVICE Line<T> forward(const Inputs& inputs, float scale, const Clamp& clamp) {
    return make_line<T>([&](u32 j) { return gate_of(inputs, j, clamp).value() * scale; });
  }

  // The whole warp calls this.
  static DEVICE Grads backward(const Line<T>& dunits, const Inputs& inputs, float scale, const Clamp& clamp) {
    float dproduct[16], units[8], sum = 0;
    UNROLL for (u32 j = 0; j < 8; ++j) {
      // The row's scale comes in early, which `Gate::gradient` would round differently.
      const Gate gate = gate_of(inputs, j, clamp);
      const float of_f = dunits[j] * gate.g.value;
      dproduct[place_of(j, 0)] = of_f * scale * gate.f.slope;
      dproduct[place_of(j, 1)] = dunits[j] * scale * gate.f.value * gate.g.slope;
      units[j] = gate.value() * scale;
      sum = fmaf(of_f, gate.f.value, sum);
    }
    UNROLL for (u32 bit = 1; bit < SWIGLU_LANES; bit *= 2) sum += from_partner(sum, bit);

    Grads grads{{}, make_line<T>([&](u32 j) { return units[j]; }), sum};
    UNROLL for (u32 line = 0; line < LINES; ++line) {
      grads.product.lines[line] = make_line<T>([&](u32 j) { return dproduct[8 * line + j]; });
    }
    return grads;
  }

 private:
  // Where the lines, laid end to end, have the first or the second input of the `j`-th unit.
  static DEVICE u32 place_of(u32 j, u32 input) { return INTERLEAVED ? 2 * j + input : 8 * input + j; }

  static DEVICE Gate gate_of(const Inputs& inputs, u32 j, const Clamp& clamp) {
    const auto at = [&](u32 place) { return place < 8 * LINES ? inputs.lines[place / 8 % LINES][place % 8] : 1; };
    return gate_at<F>(at(place_of(j, 0)), at(place_of(j, 1)), clamp);
  }
};

// All the lanes that share one have its value, and one of them stores it.
DEVICE void store_scale_grad(const Swiglu& s, u32 row, u32 unit, float value, bool is_own) {
  store_if(is_own && s.scale_grads.data, s.scale_grads.row(row) + unit / (8 * SWIGLU_LANES) * sizeof(float),
           as_bits(value));
}
