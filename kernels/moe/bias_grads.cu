// The gradient of a bias: the sum of each expert's rows. The down projection's bias is added times the gate, so its
// rows are those of the tokens, times their gates, and the same pass gives its term of the gates' gradients.
//
// A block has 64 columns of one expert, and eight lanes share a row. Every sum has a fixed order.
//
// Constants: TYPE; ALIGNED (every eight columns start at a multiple of 16 bytes).
#include "common/groups.cuh"
#include "common/line_io.cuh"
#include "moe/gates.cuh"

struct Params {
  Matrix summands;
  Groups groups;
  const u32* row_tokens;  // these two, if the summands are tokens
  const float* row_gates;
  WideMatrix out;  // a row for each expert, if wanted
  WideMatrix bias;
  Matrix dgate_parts;  // each row's product with the bias, a column for each block's, if wanted
  u64 accumulate;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr u32 LANES = 8, STRIP = 8 * LANES, ROW_STEP = THREADS / LANES, IN_FLIGHT = 8;

struct Summand {
  Line<TYPE> line;
  float gate;
};

// Zeros, for a row from `end` on.
DEVICE Summand summand_at(const Params& p, u32 row, u32 end, u32 col) {
  if (row >= end) return {};
  const u32 source = p.row_tokens ? p.row_tokens[row] : row;
  const u32 count = source < p.summands.rows ? left_of(p.summands.cols, col, 8) : 0;
  return {load_line<TYPE, ALIGNED>(p.summands.row(source), col, count), p.row_gates ? p.row_gates[row] : 1};
}

// The whole warp calls this.
DEVICE float dot_over_strip(const Line<TYPE>& line, const float (&bias)[8]) {
  float dot = 0;
  UNROLL for (u32 j = 0; j < 8; ++j) dot = fmaf(line[j], bias[j], dot);
  UNROLL for (u32 bit = 1; bit < LANES; bit *= 2) dot += from_partner(dot, bit);
  return dot;
}

// Adds up the threads' sums of each column. The whole block calls this.
DEVICE void store_sums(const Params& p, u32 expert, u32 strip, const float (&own)[8]) {
  __shared__ float sums[ROW_STEP][STRIP];
  UNROLL for (u32 j = 0; j < 8; ++j) sums[threadIdx.x / LANES][threadIdx.x % LANES * 8 + j] = own[j];
  __syncthreads();
  const u32 col = strip * STRIP + threadIdx.x;
  if (threadIdx.x >= STRIP || col >= p.summands.cols) return;
  float total = 0;
  UNROLL for (u32 row = 0; row < ROW_STEP; ++row) total += sums[row][threadIdx.x];
  p.out.store_at(expert, col, p.accumulate ? p.out.at(expert, col) + total : total);
}

// Blocks that run together have the same columns of the tokens, so a token comes from L2 for all its experts but one.
// Routed rows are read only once, and memory is faster if those blocks have the same rows.
extern "C" __global__ __launch_bounds__(THREADS) void bias_grads(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const u32 strips = gridDim.x / p.groups.count;
  const u32 expert = p.row_tokens ? blockIdx.x % p.groups.count : blockIdx.x / strips;
  const u32 strip = p.row_tokens ? blockIdx.x / p.groups.count : blockIdx.x % strips;
  const u32 col = strip * STRIP + threadIdx.x % LANES * 8;
  const u32 start = p.groups.offsets[expert], end = min(u32(p.groups.offsets[expert + 1]), p.groups.rows);

  float bias[8], sums[8] = {};
  UNROLL for (u32 j = 0; j < 8; ++j) {
    bias[j] = p.dgate_parts.data && col + j < p.summands.cols ? p.bias.at(expert, col + j) : 0;
  }
  for (u32 first = start; first < end; first += IN_FLIGHT * ROW_STEP) {
    const auto row_of = [&](u32 i) { return first + i * ROW_STEP + threadIdx.x / LANES; };
    Summand summands[IN_FLIGHT];
    UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) summands[i] = summand_at(p, row_of(i), end, col);
    UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) {
      UNROLL for (u32 j = 0; j < 8; ++j) sums[j] = fmaf(summands[i].gate, summands[i].line[j], sums[j]);
      if (!p.dgate_parts.data) continue;
      const float dot = dot_over_strip(summands[i].line, bias);
      if (row_of(i) < end && threadIdx.x % LANES == 0) store_element<F32>(p.dgate_parts.row(row_of(i)), strip, dot);
    }
  }
  if (p.out.matrix.data) store_sums(p, expert, strip, sums);
}
