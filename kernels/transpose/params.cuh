// The parameter of the cast kernel.
#pragma once
#include "common/activations.cuh"
#include "common/quantized.cuh"
#include "common/scaling.cuh"

// The general gated fusions also read `Params::gating`.
enum class Fusion { Move, None, Forward, Backward, GatedForward, GatedBackward, GeneralForward, GeneralBackward };

// Where the groups come from. Gathered is Routed with the input's rows picked by index.
enum class Source { Equal, Routed, Gathered, List };

// The options that only the general gated fusions read.
struct Gating {
  u32 run;  // a and b take turns in runs of this many columns
  u32 unused;
  const float* row_scales;  // or null
  Matrix row_scale_grads;   // a column for each column of tiles, or no data
};

struct Params {
  Tiling tiling;  // of the output; for a list, only its count, and all its tiles as one column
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
  u64 scale_is_amax;  // `scale` holds amaxes, to be put through the rule
  Gating gating;
};
static_assert(sizeof(Params) == PARAMS_BYTES);
