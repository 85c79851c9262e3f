// Ends a decode: each token adds up the rows of its pairs, as `choices.cu` does. Those rows need no lookup here, so they
// are loaded together with the ids that say which of them count. A thread has eight columns of one token.
//
// Constants: TYPE; BIAS.
#include "common/line_io.cuh"
#include "moe/router_output.cuh"

struct Params {
  RouterOutput router;
  Matrix rows;  // one for each pair
  Matrix out;
  Matrix bias;  // a row for each expert
};
static_assert(sizeof(Params) == PARAMS_BYTES);

struct Absent;
constexpr bool HAS_BIAS = !is_same<BIAS, Absent>;
using Bias = Either<HAS_BIAS, BIAS, F32>;

constexpr u32 IN_FLIGHT = HAS_BIAS ? 4 : 8;

extern "C" __global__ __launch_bounds__(THREADS) void decode_combine(const __grid_constant__ Params p) {
  const u32 lines = p.out.cols / 8, index = blockIdx.x * THREADS + threadIdx.x, top_k = p.router.top_k();
  const u32 token = index / lines, col = index % lines * 8;
  if (token >= p.out.rows) return;

  float sums[8] = {};
  NO_UNROLL for (u32 first = 0; first < top_k; first += IN_FLIGHT) {
    const auto pair_of = [&](u32 i) { return token * top_k + min(first + i, top_k - 1); };
    uint2 ids[IN_FLIGHT];
    UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) ids[i] = p.router.id(pair_of(i));
    u32 experts[IN_FLIGHT];
    Line<Bias> biases[IN_FLIGHT];
    float gates[IN_FLIGHT];
    UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) {
      experts[i] = first + i < top_k ? p.router.expert_of(ids[i]) : NONE;
      if (HAS_BIAS) biases[i] = load_line<Bias, true>(p.bias.row(experts[i]), col, experts[i] == NONE ? 0 : 8);
    }
    UNROLL for (u32 i = 0; HAS_BIAS && i < IN_FLIGHT; ++i) gates[i] = p.router.gates.load(pair_of(i));

    // All that came before is older than the decode, so only the rows have to wait for it.
    await_earlier_kernels();
    Line<TYPE> rows[IN_FLIGHT];
    UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) {
      rows[i] = load_line<TYPE, true>(p.rows.row(pair_of(i)), col, experts[i] == NONE ? 0 : 8);
    }
    UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) {
      UNROLL for (u32 j = 0; j < 8; ++j) {
        sums[j] += rows[i][j];
        if (HAS_BIAS && experts[i] != NONE) sums[j] = fmaf(gates[i], biases[i][j], sums[j]);
      }
    }
  }
  store_line<TYPE, true>(p.out.row(token), col, make_line<TYPE>([&](u32 j) { return sums[j]; }));
}
