// Activation functions. Each gives its value and its slope, and the compiler drops what is unused.
#pragma once
#include "common/base.cuh"

struct Activated {
  float value, slope;
};

constexpr float LOG2_E = 1.44269504f;

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// x * sigmoid(u), given -u / ln 2 and the slope of u. Both approximations are good to a few last places;
// tanh.approx has only 11 bits. 1 - sigmoid is taken as e * sigmoid, which does not cancel, and the
// cap keeps e finite there while the sigmoid still flushes to zero.
DEVICE Activated times_sigmoid(float x, float exponent, float du) {
  const float e = fast_exp2(fminf(exponent, 127.0f)), sigmoid = fast_reciprocal(1 + e), value = x * sigmoid;
  return {value, fmaf(value * du, e * sigmoid, sigmoid)};
}

DEVICE Activated swish(float x, float alpha) { return times_sigmoid(x, x * (-LOG2_E * alpha), alpha); }

struct Gelu {
  // 0.5 + 0.5 tanh(u) is sigmoid(2u).
  static DEVICE Activated at(float x) {
    constexpr float LINEAR = 2 * 0.79788456f, CUBIC = LINEAR * 0.044715f;
    const float square = x * x;
    return times_sigmoid(x, x * fmaf(square, -LOG2_E * CUBIC, -LOG2_E * LINEAR), fmaf(square, 3 * CUBIC, LINEAR));
  }
};

struct Silu {
  static DEVICE Activated at(float x) { return swish(x, 1); }
};

struct QuickGelu {
  static DEVICE Activated at(float x) { return swish(x, 1.702f); }
};

struct Sigmoid {
  // The cap keeps e finite, and lets a NaN through.
  static DEVICE Activated at(float x) {
    const float exponent = x * -LOG2_E, e = fast_exp2(exponent > 127 ? 127 : exponent), value = fast_reciprocal(1 + e);
    return {value, value * (e * value)};
  }
};

struct Relu {
  static DEVICE Activated at(float x) { return x > 0 ? Activated{x, 1} : Activated{0, 0}; }
};

struct SquaredRelu {
  static DEVICE Activated at(float x) { return x > 0 ? Activated{x * x, 2 * x} : Activated{0, 0}; }
};

// A gated unit is f(a) * g(b). These are f and g with their slopes.
struct Gate {
  Activated f, g;

  DEVICE float value() const { return f.value * g.value; }
  DEVICE float gradient(bool of_a, float dy) const { return of_a ? f.slope * dy * g.value : dy * f.value * g.slope; }
};

struct ClampedSwiglu {};

// Its options.
struct Clamp {
  float limit, alpha, offset;
};

template <class A> DEVICE Gate gate_at(float a, float b, const Clamp& clamp = {}) {
  if constexpr (is_same<A, ClampedSwiglu>) {
    const Activated f = swish(fminf(a, clamp.limit), clamp.alpha);
    return {{f.value, a <= clamp.limit ? f.slope : 0},
            {fminf(fmaxf(b, -clamp.limit), clamp.limit) + clamp.offset, fabsf(b) <= clamp.limit ? 1.0f : 0.0f}};
  } else {
    return {A::at(a), {b, 1}};
  }
}
