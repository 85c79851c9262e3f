// Turning a value into a compile-time constant, for code that indexes registers by it.
#pragma once
#include "common/base.cuh"

template <u32 N> struct Constant {
  static constexpr u32 VALUE = N;
};

// Calls `body` with the least multiple of STEP above LOW that reaches `value`, found by bisection.
template <u32 STEP, u32 HIGH, u32 LOW = 0, class Body> DEVICE void with_constant(u32 value, Body body) {
  constexpr u32 MIDDLE = (LOW + HIGH) / (2 * STEP) * STEP;
  if constexpr (LOW + STEP == HIGH) {
    body(Constant<HIGH>{});
  } else if (value > MIDDLE) {
    with_constant<STEP, HIGH, MIDDLE>(value, body);
  } else {
    with_constant<STEP, MIDDLE, LOW>(value, body);
  }
}
