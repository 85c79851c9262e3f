// Expands narrow codes, with their scales, to the pairs of 16-bit elements that tensor cores take. It needs sm_80.
//
// Hopper has no instruction for E2M1. But put a code's sign and its three other bits at 0x81C0, and it is a BF16 that is
// 2^126 too small, subnormals included. One packed multiply then applies that power and the block's scale, exactly.
#pragma once
#include "common/formats.cuh"

// Two BF16 products, each rounded once.
DEVICE u32 multiply_pairs(u32 a, u32 b) {
  u32 product;
#if __CUDA_ARCH__ >= 900
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
#else
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
#endif
  return product;
}

// One half of a pair, twice. A packed multiply takes this as a modifier of its operand, at no cost.
template <u32 HALF> DEVICE u32 repeated(u32 pair) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[HALF]));
  return pair;
}

// A BF16 pair, rounded to T.
template <class T> DEVICE u32 pair_as(u32 pair) {
  return is_same<T, BF16> ? pair : T::encode({BF16::decode(pair, 0), BF16::decode(pair, 1)});
}

// Picks four bytes of a word. Unlike `__byte_perm`, it fills a byte with the sign of its source where 8 is added.
DEVICE u32 permute_bytes(u32 word, u32 selector) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(selector));
  return word;
}

// Two E2M1 codes as a BF16 pair that is 2^126 too small. One integer multiply makes all the shifts: its terms do not
// overlap, so nothing carries.
struct TinyPair {
  static constexpr u32 BITS = 0x81C081C0;

  // Codes j and j + 4 of a word, in three instructions. The other operand must be permuted to match.
  static DEVICE u32 of_word(u32 word, u32 j) {
    return (word >> j / 2 * 8 & 0x000F000F << j % 2 * 4) * (j % 2 ? 0x104 : 0x1040) & BITS;
  }

  // Codes 2i and 2i + 1, in four. The first goes up from bit 0 by 6 and by 12. The second goes up by 2, its magnitude
  // from a copy of the byte and its sign from a byte of signs.
  static DEVICE u32 of_byte(u32 word, u32 i) {
    return (permute_bytes(word, 0x8000 + 0x1111 * i) & 0x2070000F) * 0x1044 & BITS;
  }

  // The codes' own values.
  static DEVICE u32 restored(u32 tiny) { return multiply_pairs(tiny, 0x7E807E80); }
};

// The two FP8 codes in one half of a word as an F16 pair, which holds them exactly.
template <class Code> DEVICE u32 widen_pair(u32 codes, u32 half) {
  if constexpr (is_same<Code, E5M2>) return permute_bytes(codes, 0x1404 + 0x2020 * half);
  u32 pair;
#if HAS_FP8_CONVERSION
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(codes));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[half]));
#else
  // With its sign and its other bits in place, a code is an F16 that is 2^8 too small. NaN then reads as 480, the only
  // magnitude that overflows when multiplied by 140, so adding that product times zero restores it.
  const u32 tiny = permute_bytes(codes, 0x9180 + 0x2222 * half) << 7 & 0xBF80BF80;
  asm("{ .reg .b32 value, probe; mul.rn.f16x2 value, %1, %2; mul.rn.f16x2 probe, value, %3;\n"
      "fma.rn.f16x2 %0, probe, %4, value; }"
      : "=r"(pair)
      : "r"(tiny), "r"(0x5C005C00), "r"(0x58605860), "r"(0));
#endif
  return pair;
}

// Two FP8 codes, from the low half of a word.
template <class Code> DEVICE float2 decode_pair(u32 codes) {
  if constexpr (is_same<Code, E5M2>) return {E5M2::decode(codes, 0), E5M2::decode(codes, 1)};
#if HAS_FP8_CONVERSION
  const u32 halves = widen_pair<Code>(codes, 0);
  return {F16::decode(halves, 0), F16::decode(halves, 1)};
#else
  return {E4M3::decode(codes, 0), E4M3::decode(codes, 1)};
#endif
}

// Two FP8 codes times a scale, rounded to T as `dequantize` rounds them.
template <class T, class Code> DEVICE u32 expand_fp8(u32 codes, float scale) {
  const float2 values = decode_pair<Code>(codes);
  return T::encode({values.x * scale, values.y * scale});
}

// What tiny pairs are multiplied by, for two blocks with the E8M0 scales `a` and `b`.
struct Mxfp4Factors {
  // A scale above 2 leaves no room for the power, and neither does NaN.
  static DEVICE bool can_fold(u32 scale) { return scale <= 128; }
  static DEVICE u32 folded(u32 a, u32 b) { return ((a | b << 16) + 0x007E007E) << 7; }

  // For any scales, and pairs that are `restored`.
  // Code 0 is subnormal, and code 255 is NaN. Both have the mantissa's top bit.
  static DEVICE u32 plain(u32 a, u32 b) {
    const u32 codes = a | b << 16, inner = (codes + 0x00010001 & 0x00FE00FE) + 0x00FE00FE;
    return codes << 7 | ~inner >> 2 & 0x00400040;
  }
};

// Likewise for E4M3 scales. They always have room for 2^118, and the F32 sum takes the REST with the tensor's scale.
struct Nvfp4Factors {
  static constexpr float REST = 0x1p8f;
  static DEVICE u32 folded(u32 a, u32 b) { return expand_fp8<BF16, E4M3>(a | b << 8, 0x1p118f); }
};
