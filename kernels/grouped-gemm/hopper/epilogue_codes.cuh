// What the epilogues that write FP8 share. They give the bytes of the activation in BF16 followed by the cast kernel,
// with power-of-two scales, and neither the BF16 nor a second kernel's read of it touches memory.
//
// A block of scales spans what several warps have accumulated. So the consumers take a tile in bands of 128 rows, which
// they round into their four boxes and read back in any order.
#pragma once
#include "common/line_io.cuh"
#include "common/tile_reduce.cuh"
#include "grouped-gemm/hopper/epilogue_swiglu.cuh"

constexpr Scaling LINE_BLOCKS = Scaling::Block1x128;
constexpr u32 BAND = Scheme<LINE_BLOCKS>::LENGTH;

// Two BF16 magnitudes in a word, with junk for signs. NaN counts only where there is nothing else.
struct AmaxPair {
  u32 word;

  // Of the even and of the odd elements of a line.
  static DEVICE AmaxPair of_words(const Line<Half>& line) {
    return AmaxPair{line.words[0]}.with({line.words[1]}).with({line.words[2]}).with({line.words[3]});
  }

  // Of two lines.
  static DEVICE AmaxPair of(const Line<Half>& first, const Line<Half>& second) {
    const u32 a = of_words(first).word, b = of_words(second).word;
    return AmaxPair{__byte_perm(a, b, 0x5410)}.with({__byte_perm(a, b, 0x7632)});
  }

  DEVICE AmaxPair with(AmaxPair other) const { return {packed_max<Half, Nan::Skip>(word, other.word)}; }
  DEVICE float operator[](u32 i) const { return fmaxf(0, fabsf(Half::decode(word, i))); }
};

// Two scales in a word. They are powers of two, so BF16 holds them, and any product that E4M3 does not round to zero.
struct ScalePair {
  u32 word;

  static DEVICE ScalePair of(AmaxPair amax) { return {__byte_perm(scale_of(amax[0]), scale_of(amax[1]), 0x7632)}; }

  DEVICE float operator[](u32 i) const { return BF16::decode(word, i); }
  DEVICE ScalePair twice(u32 i) const { return {__byte_perm(word, 0, i ? 0x3232 : 0x1010)}; }

  DEVICE u32 times(u32 values) const {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(values) : "r"(word));
    return values;
  }

 private:
  // The bits of `ScaleRule::scale`, with no division. 448 is 1.75 * 2^8, so a larger mantissa carries into the exponent.
  // An infinity gets 0: an overflow must reach the results, where a training loop looks for it.
  static DEVICE u32 scale_of(float amax) {
    const u32 exponent = (as_bits(amax) + 0x1FFFFF) >> 23, scale = min(2 * 127 + 8 - exponent, 254u) << 23;
    return amax == 0 ? as_bits(1.0f) : amax > F32::LARGEST ? 0 : scale;
  }
};
