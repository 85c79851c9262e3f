// Multiplies a checkpoint's codes by their scales. A thread has eight neighbours, which share one.
//
// Constants: INPUT, SCALE, OUTPUT; ALIGNED (rows of the output are whole, aligned lines).
#include "common/line_io.cuh"
#include "common/stored.cuh"

struct Params {
  StoredWeights weights;  // with a group for each matrix
  Matrix out;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr u32 LENGTH = INPUT::BITS == 8 ? 128 : is_same<SCALE, E8M0> ? 32 : 16;

extern "C" __global__ __launch_bounds__(THREADS) void dequantize_stored(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x, lines = ceil_div(p.out.cols, 8);
  if (index / lines >= p.out.rows) return;
  const u32 row = index / lines, col = index % lines * 8, count = left_of(p.out.cols, col, 8);

  const u32 height = p.weights.scales.matrix_lines, line = row % height;
  const auto scales = p.weights.scales.of_group<SCALE>(row / height, height);
  const float scale = scales.at(line, col / LENGTH), tensor_scale = scales.tensor_scale(line);
  const Line<INPUT> codes = load_line<INPUT, false>(p.weights.codes.row(row), col, count);
  const Line<OUTPUT> values = make_line<OUTPUT>([&](u32 j) { return codes[j] * scale * tensor_scale; });
  store_line<OUTPUT, ALIGNED>(p.out.row(row), col, values, count);
}
