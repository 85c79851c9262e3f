// The arithmetic of NVFP4: E2M1 codes, an E4M3 scale for every 16, and one amax for the tensor.
#pragma once
#include "common/formats.cuh"

// The scales under one amax. A block's scale is one of 128 codes, so what its elements are multiplied
// by is worked out once for each code, and no block needs a division.
class Nvfp4Scales {
 public:
  static constexpr u32 CODES = 128;

  // One thread for each code fills the table.
  DEVICE void fill(u32 code, float amax) {
    float global = fminf(__fdiv_rn(E4M3::LARGEST * E2M1::LARGEST, amax), F32::LARGEST);
    if (amax == 0 || global == 0) global = 1;
    multipliers[code] = fminf(__frcp_rn(E4M3::decode(code, 0) * __frcp_rn(global)), F32::LARGEST);
    if (code == 0) to_scale = global * (1 / E2M1::LARGEST);
  }

  // The scale codes of four blocks, a byte each.
  DEVICE u32 codes(const float* maxima) const {
    return E4M3::encode({maxima[0] * to_scale, maxima[1] * to_scale, maxima[2] * to_scale, maxima[3] * to_scale});
  }

  DEVICE float multiplier(u32 code) const { return multipliers[code % CODES]; }

 private:
  float to_scale;
  float multipliers[CODES];
};

DEVICE float e2m1_step(float magnitude) { return magnitude < 2 ? 0.5f : magnitude < 4 ? 1 : 2; }

// One of the two E2M1 values around `value`, the nearer with the greater chance.
DEVICE float round_stochastically(float value, u32 random_byte) {
  const float raised = fmaf(random_byte * (1.0f / 256), e2m1_step(fabsf(value)), fabsf(value));
  const float per_step = raised < 2 ? 2 : raised < 4 ? 1 : 0.5f;
  return copysignf(fminf(floorf(raised * per_step) * e2m1_step(raised), E2M1::LARGEST), value);
}

// Where the GPU converts to E4M3 but not to E2M1, the first can stand in for the second.
template <class T> constexpr bool ROUNDS_THROUGH_E4M3 = __CUDA_ARCH__ >= 890 && __CUDA_ARCH__ < 1000 && T::BITS == 16;

// Whether `encode_through_e4m3` is exact for a block: nothing saturates, and the multiplier stays normal.
DEVICE bool fits_e4m3(float block_amax, float multiplier) {
  return block_amax * multiplier < 7 && multiplier >= 0x1p-120f;
}

// Rounds a magnitude to a 64th of an E2M1 value. Adding and removing 2^22 times a number leaves its first two bits,
// with ties to even. Below 1 the steps stay as wide as they are above it.
DEVICE float round_64th(float magnitude) {
  const float binade = fmaxf(magnitude, 1.5f / 64);
  return fmaf(binade, 0x1p22f, -fmaf(binade, 0x1p22f, -magnitude));
}

// A byte for each of four 16-bit elements, filled with its sign.
DEVICE u32 sign_bytes(u32 low, u32 high) {
  asm("prmt.b32 %0, %0, %1, 0xFDB9;" : "+r"(low) : "r"(high));
  return low;
}

// The codes of `line` times `multiplier`. As E4M3, a 64th of an E2M1 value has that value's code in bits 4 to 2.
template <class T> DEVICE u32 encode_through_e4m3(const Line<T>& line, float multiplier) {
  const auto bytes = make_line<E4M3>([&](u32 j) { return round_64th(fabsf(line[j]) * (multiplier * (1.0f / 64))); });
  u32 pairs[2];
  UNROLL for (u32 w = 0; w < 2; ++w) {
    const u32 codes = bytes.words[w] | sign_bytes(line.words[2 * w], line.words[2 * w + 1]) & 0x20202020;
    // Each code goes to the top of its byte and to the bottom of the next.
    pairs[w] = codes * 0x44;
  }
  return __byte_perm(pairs[0], pairs[1], 0x7531);
}
