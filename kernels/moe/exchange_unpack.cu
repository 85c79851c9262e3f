// Copies the labels of packets to dense ids and gates, and expands their tokens to BF16 if those are FP8. A packet's first
// threads have a choice each, and every thread has a few times eight codes.
//
// Constants: ALIGNED (every eight columns of the tokens start at a multiple of 16 bytes).
#include "common/line_io.cuh"
#include "moe/gates.cuh"

struct Params {
  Matrix codes, scales, labels;
  Matrix tokens;  // with no columns, unless there are codes
  Gates gates;
  u32* ids;
  u32 team, unused;  // the threads of a packet
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr u32 IN_FLIGHT = 4, BLOCK = 128;

extern "C" __global__ __launch_bounds__(THREADS) void exchange_unpack(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const u64 worker = u64(blockIdx.x) * THREADS + threadIdx.x;
  const u32 row = worker / p.team, member = worker - u64(row) * p.team, top_k = p.gates.matrix.cols;
  if (row >= p.labels.rows) return;

  const auto col = [&](u32 i) { return (i * p.team + member) * 8; };
  const auto count = [&](u32 i) { return left_of(p.tokens.cols, col(i), 8); };
  Line<E4M3> codes[IN_FLIGHT];
  float scales[IN_FLIGHT];
  UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) {
    codes[i] = load_line<E4M3, ALIGNED>(p.codes.row(row), col(i), count(i));
    scales[i] = count(i) ? load_element<F32>(p.scales.row(row), col(i) / BLOCK) : 0;
  }
  if (member < top_k) {
    p.gates.store_at(row, member, load_element<F32>(p.labels.row(row), member));
    p.ids[u64(row) * top_k + member] = load_code<F32>(p.labels.row(row), top_k + member);
  }
  UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) {
    const Line<BF16> values = make_line<BF16>([&](u32 j) { return codes[i][j] * scales[i]; });
    store_line<BF16, ALIGNED>(p.tokens.row(row), col(i), values, count(i));
  }
}
