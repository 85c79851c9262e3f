// Gated units, and where their two inputs lie in a row.
#pragma once
#include "common/activations.cuh"
#include "transpose/params.cuh"

// A gated unit is f(a) * g(b). These are f and g with their slopes.
struct Gate {
  Activated f, g;

  DEVICE float value() const { return f.value * g.value; }
  DEVICE float gradient(bool of_a, float dy) const { return of_a ? f.slope * dy * g.value : dy * f.value * g.slope; }
};

struct ClampedSwiglu {};

template <class A> DEVICE Gate gate_at(float a, float b, const Clamp& clamp) {
  if constexpr (is_same<A, ClampedSwiglu>) {
    const Activated f = swish(fminf(a, clamp.limit), clamp.alpha);
    return {{f.value, a <= clamp.limit ? f.slope : 0},
            {fminf(fmaxf(b, -clamp.limit), clamp.limit) + clamp.offset, fabsf(b) <= clamp.limit ? 1.0f : 0.0f}};
  } else {
    return {A::at(a), {b, 1}};
  }
}

// A row is runs of a and of b in turn. Unless it is INTERLEAVED, it has one of each. NONE maps to NONE.
template <bool INTERLEAVED> struct Runs {
  u32 run;

  DEVICE bool holds_a(u32 col) const { return INTERLEAVED ? col / run % 2 == 0 : col < run; }

  DEVICE u32 unit_of(u32 col) const {
    if (col == NONE) return NONE;
    return INTERLEAVED ? col / run / 2 * run + col % run : holds_a(col) ? col : col - run;
  }

  DEVICE u32 a_of(u32 unit) const { return INTERLEAVED && unit != NONE ? unit + unit / run * run : unit; }
  DEVICE u32 b_of(u32 unit) const { return unit == NONE ? NONE : a_of(unit) + run; }
};

// Puts the tile columns of the two halves of a gated gradient next to each other in time.
DEVICE u32 pair_halves(u32 col_tile, u32 col_tiles) { return col_tile / 2 + col_tile % 2 * ceil_div(col_tiles, 2); }
