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
// tanh.approx has only 11 bits. 1 - sigmoid is taken as e * sigmoid, which does not cancel. Where e
// is infinite that is NaN, which saturates to zero.
DEVICE Activated times_sigmoid(float x, float exponent, float du) {
  const float e = fast_exp2(exponent), sigmoid = fast_reciprocal(1 + e), value = x * sigmoid;
  return {value, fmaf(value * du, __saturatef(e * sigmoid), sigmoid)};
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

struct GeluErf {
  // The normal distribution's tail beyond |x| is exp(-x^2 / 2) times a polynomial in t, which was interpolated at
  // Chebyshev's nodes. It is within 2e-7 of itself until the tail leaves F32, and shares its exponential with the slope.
  static DEVICE Activated at(float x) {
    constexpr float COEFFICIENTS[] = {-0.066306988f, 0.221211329f, -0.163259644f, 0.195048283f,
                                      0.027689698f,  0.100026716f, 0.092007005f,  0.093583540f};
    constexpr float DENSITY_AT_ZERO = 0.39894228f;
    const float t = fast_reciprocal(fmaf(fabsf(x), 0.234375f, 1)), bell = fast_exp2(x * x * (-LOG2_E / 2));
    float polynomial = COEFFICIENTS[0];
    UNROLL for (u32 i = 1; i < 8; ++i) polynomial = fmaf(polynomial, t, COEFFICIENTS[i]);
    const float tail = polynomial * t * bell, below = x > 0 ? 1 - tail : tail;
    return {x * below, fmaf(x * DENSITY_AT_ZERO, bell, below)};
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
  float gate_limit, up_limit, alpha, offset;
};

// A plain activation is a gated one whose `b` is 1.
template <class A> DEVICE Gate gate_at(float a, float b, const Clamp& clamp = {}) {
  if constexpr (is_same<A, ClampedSwiglu>) {
    const Activated f = swish(fminf(a, clamp.gate_limit), clamp.alpha);
    const float limited = fminf(fmaxf(b, -clamp.up_limit), clamp.up_limit);
    return {{f.value, a <= clamp.gate_limit ? f.slope : 0},
            {limited + clamp.offset, fabsf(b) <= clamp.up_limit ? 1.0f : 0.0f}};
  } else {
    return {A::at(a), {b, 1}};
  }
}
