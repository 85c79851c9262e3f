// Where the two inputs of gated units lie in a row.
#pragma once
#include "common/base.cuh"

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
