// The rules that turn a largest magnitude into a scale.
#pragma once
#include "common/formats.cuh"

// The largest magnitude in the lines of TEAM neighbouring lanes, skipping NaN.
template <u32 TEAM, class T> DEVICE float team_amax(const Line<T>& line) {
  float amax = 0;
  UNROLL for (u32 j = 0; j < 8; ++j) amax = fmaxf(amax, fabsf(line[j]));
  UNROLL for (u32 bit = 1; bit < TEAM; bit *= 2) amax = fmaxf(amax, from_partner(amax, bit));
  return amax;
}

// The F32 scale that takes an amax to the top of a format.
struct ScaleRule {
  float epsilon;
  u16 power_of_two;
  // An infinite amax gets a scale of 1, under which an infinity saturates to a finite code. With this flag it gets 0,
  // so the inverse that is stored is infinite, and no value under it is finite.
  u16 propagates_infinity;

  // `cap` takes the place of a scale that overflows.
  template <class T> DEVICE float scale(float amax, float cap) const {
    if (amax < epsilon) amax = epsilon;
    if (amax == 0 || !(amax <= F32::LARGEST)) return propagates_infinity && amax > 0 ? 0 : 1;
    const float scale = __fdiv_rn(T::LARGEST, amax);
    return as_float(as_bits(scale > F32::LARGEST ? cap : scale) & (power_of_two ? 0xFF800000 : 0xFFFFFFFF));
  }
};

// What a block's elements are multiplied by, and what is stored to undo that.
template <class Stored> struct BlockScale {
  float multiplier;
  Stored stored;
};

template <class T> DEVICE BlockScale<u8> mxfp8_scale(float amax) {
  const u32 code = E8M0::at_least(amax * (1 / T::LARGEST));
  return {E8M0::value(code == 0xFF ? code : 0xFE - code), u8(code)};
}
