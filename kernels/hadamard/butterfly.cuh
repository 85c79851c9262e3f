// The Walsh-Hadamard transform of values that one thread holds.
#pragma once
#include "common/base.cuh"

// Runs the stages whose partners are FIRST, 2 * FIRST, ... apart, short of END.
template <u32 FIRST, u32 END, u32 COUNT> DEVICE void butterflies(float (&v)[COUNT]) {
  UNROLL for (u32 distance = FIRST; distance < END; distance *= 2) {
    UNROLL for (u32 low = 0; low < COUNT; ++low) {
      if (low & distance) continue;
      const float sum = v[low] + v[low | distance];
      v[low | distance] = v[low] - v[low | distance];
      v[low] = sum;
    }
  }
}
