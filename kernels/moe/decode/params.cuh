// The parameter of the decode kernel, and the shape of its tiles.
#pragma once
#include "common/activations.cuh"
#include "common/scaling.cuh"
#include "common/stored.cuh"
#include "common/wgmma.cuh"
#include "moe/router_output.cuh"

// What is stored of the product: `Down` leaves it as it is, and the others make units of it. Their gate and up columns
// are in two halves or alternate, if there is a gate.
enum class Projection { Down, Ungated, Halves, Interleaved };

// How weights and tokens meet in the tensor core.
enum class Method {
  Direct,       // both in 16 bits
  Cast,         // both in FP8, where all lines of a consumer have one scale
  CastByLines,  // likewise with any scales
  Expand,       // narrow weights are expanded to the tokens' type
  Permute,      // likewise for four bits, in fewer instructions, which take K in another order
};

struct Absent;  // as a bias, scales or an activation

// A consumer is a warp for every 16 of its LINES of the weights. With wgmma that must be a warpgroup.
constexpr u32 CONSUMERS = 2, CONSUMER_WARPS = LINES / 16;
static_assert(LINES == BOX_ROWS || WEIGHT_TYPE::BITS == 4);

struct Params {
  TensorMap maps[CONSUMERS];  // of each consumer's weights. They differ where gate and up are two tensors
  StoredScales scales[CONSUMERS];
  RouterOutput router;
  Matrix input;  // a row for each token, or in the down projection for each pair
  Matrix out;    // a row for each pair
  Matrix bias;   // a row for each expert
  Clamp clamp;
  ScaleRule rule;
  u32 lines;       // of one expert in one tensor of weights
  u32 second_top;  // the column of the product at which the second consumer's tensor starts
  u32 is_ragged;   // whether a line of the weights can start inside the 256 bytes that L2 fetches at a time
  u32 in_flight;   // the most stages of weights that may be on their way
  u32 unused[8];
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr bool IS_UP = PROJECTION != Projection::Down;
constexpr bool IS_GATED = PROJECTION == Projection::Halves || PROJECTION == Projection::Interleaved;
constexpr bool CASTS = METHOD == Method::Cast || METHOD == Method::CastByLines;
constexpr bool PERMUTES = METHOD == Method::Permute;
constexpr bool IS_FP4 = WEIGHT_TYPE::BITS == 4;
constexpr bool SCALED = !is_same<SCALE_TYPE, Absent>;

constexpr u32 BLOCK_K = BOX_BYTES * 8 / WEIGHT_TYPE::BITS;
constexpr u32 OUT_COLS = IS_GATED ? LINES : CONSUMERS * LINES;  // of a tile

DEVICE u32 k_blocks_of(const Params& p) { return ceil_div(p.input.cols, BLOCK_K); }

// Up to BLOCK_M pairs of one expert, by OUT_COLS columns of the output.
struct Tile {
  u32 expert, col;
  const u16* pairs;
  u32 rows;
  bool is_last;  // of this block

  // Where a row's input is. The last row stands in for those past it.
  DEVICE const u8* input_row(const Params& p, u32 row) const {
    const u32 pair = pairs[min(row, rows - 1)];
    return p.input.row(IS_UP ? p.router.gates.token_of(pair) : pair);
  }

  // The first of a consumer's columns of the product.
  DEVICE u32 product_col(const Params& p, u32 consumer) const {
    if (PROJECTION == Projection::Halves) return col + consumer * p.out.cols;
    return (IS_GATED ? 2 * col : col) + consumer * LINES;
  }

  // The line of its weights that gives that column.
  DEVICE u32 first_line(const Params& p, u32 consumer) const {
    return product_col(p, consumer) - consumer * p.second_top;
  }
};

// One of this consumer thread's two lines among its consumer's, from any of its accumulators.
DEVICE u32 own_line(u32 accumulator) { return warp_id() % CONSUMER_WARPS * 16 + m_line_of(accumulator); }
