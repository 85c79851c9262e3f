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
