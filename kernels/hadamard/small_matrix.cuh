// Multiplying by a Hadamard matrix whose order is no power of two.
//
// Constants: ORDER; MATRIX, as ROW(bits) for each row, with a set bit for each -1.
#pragma once
#include "common/base.cuh"

// Every output needs one of eight signed sums of each four inputs, or its negative. Sharing those
// takes ORDER / 4 + 3 additions for an element, in place of ORDER - 1.
DEVICE void multiply_by_small_matrix(float (&v)[ORDER]) {
#define ROW(bits) bits,
  constexpr u64 NEGATIVE[ORDER] = {MATRIX};
  float out[ORDER];
  UNROLL for (u32 first = 0; first + 3 < ORDER; first += 4) {
    const float* in = v + first;
    const float low[2] = {in[0] + in[1], in[0] - in[1]}, high[2] = {in[2] + in[3], in[2] - in[3]};
    UNROLL for (u32 row = 0; row < ORDER; ++row) {
      const bool negated = NEGATIVE[row] >> first & 1;
      const u32 signs = (negated ? ~NEGATIVE[row] : NEGATIVE[row]) >> first;
      const float a = low[signs >> 1 & 1], b = high[(signs >> 2 ^ signs >> 3) & 1], sum = signs & 4 ? a - b : a + b;
      out[row] = first == 0 ? (negated ? -sum : sum) : negated ? out[row] - sum : out[row] + sum;
    }
  }
  UNROLL for (u32 row = 0; row < ORDER; ++row) v[row] = out[row];
}
