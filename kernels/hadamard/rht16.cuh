// The 16-point random Hadamard transform of a patch. Every kernel uses this routine, so all agree to
// the bit. Tensor cores would save instructions, but an H100 lowers its clock for them and gains nothing.
#pragma once
#include "common/patch.cuh"
#include "hadamard/butterfly.cuh"

DEVICE float sign_of(u32 mask, u32 index, float magnitude) { return mask >> index & 1 ? -magnitude : magnitude; }

// Which half of a block of 16 this thread's lines are. The other half is in the same warp.
template <Axis AXIS> DEVICE u32 half_of_block() { return patch_along<AXIS>() % 2; }
template <Axis AXIS> constexpr u32 PARTNER = AXIS == ROWS ? 1 : PATCHES;

// Transforms runs of 16 along AXIS, after negating the inputs that `signs` names. The result's lines
// run along AXIS.
//
// The stage between the two threads comes first, while the data is still packed, and takes the signs
// and the factor 1/4 along. Adding to +0 there means that no result is -0.
template <Axis AXIS, class T> DEVICE Patch<F32> rht16(const Patch<T>& own, u32 signs) {
  Patch<T> other;
  UNROLL for (u32 i = 0; i < PATCH; ++i) {
    UNROLL for (u32 w = 0; w < Line<T>::WORDS; ++w) other.lines[i].words[w] =
        from_partner(own.lines[i].words[w], PARTNER<AXIS>);
  }
  const bool upper = half_of_block<AXIS>();
  const u32 own_signs = upper ? ~signs >> PATCH : signs, other_signs = upper ? signs : signs >> PATCH;

  Patch<F32> result;
  UNROLL for (u32 i = 0; i < PATCH; ++i) {
    float v[PATCH];
    UNROLL for (u32 j = 0; j < PATCH; ++j) {
      const float theirs = fmaf(other.template along<AXIS>(i, j), sign_of(other_signs, j, 0.25f), 0.0f);
      v[j] = fmaf(own.template along<AXIS>(i, j), sign_of(own_signs, j, 0.25f), theirs);
    }
    butterflies<1, PATCH>(v);
    UNROLL for (u32 j = 0; j < PATCH; ++j) result.lines[i].words[j] = as_bits(v[j]);
  }
  return result;
}

// The same for a run that one thread holds alone, with the same roundings.
template <class T, class Value> DEVICE void rht16(float (&v)[2 * PATCH], Value x, u32 signs) {
  UNROLL for (u32 j = 0; j < PATCH; ++j) {
    const float low_sign = sign_of(signs, j, 0.25f), high_sign = sign_of(signs, j + PATCH, 0.25f);
    const float low = fmaf(x(j), low_sign, 0.0f);
    // A quarter of a 16-bit value is exact, so either term may come first.
    v[j] =
        T::BITS == 16 ? fmaf(x(j + PATCH), high_sign, low) : fmaf(x(j), low_sign, fmaf(x(j + PATCH), high_sign, 0.0f));
    v[j + PATCH] = fmaf(x(j + PATCH), -high_sign, low);
  }
  butterflies<1, PATCH>(v);
}
