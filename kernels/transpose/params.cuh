// The parameter of the cast kernel.
#pragma once
#include "common/quantized.cuh"
#include "common/scaling.cuh"

// Where the groups come from. Gathered is Routed with the input's rows picked by index.
enum class Source { Equal, Routed, Gathered, List };

// The options of clamped SwiGLU.
struct Clamp {
  float limit, alpha, offset;
};

struct Params {
  Tiling tiling;  // of the output; for a list, only its count
  Matrix x, dy;
  Quantized out;
  const Matrix* x_list;
  const Quantized* out_list;
  const i32* gather;   // the input row of each output row
  const float* scale;  // for each group; null means 1
  float* amax;         // for each group, or null
  const float* noop;
  float* partial_sums;  // a row for each row of tiles
  ScaleRule rule;
  Clamp clamp;
  u32 scale_is_amax;  // `scale` holds amaxes, to be put through the rule
};
static_assert(sizeof(Params) == PARAMS_BYTES);
