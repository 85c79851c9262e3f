// Adds up the parts of each routed row's gate gradient, and returns it to its token.
#include "moe/choice_rows.cuh"
#include "moe/gates.cuh"

struct Params {
  Matrix parts;
  Gates out;
  ChoiceRows rows;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

extern "C" __global__ __launch_bounds__(THREADS) void gate_grads(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const u32 pair = blockIdx.x * THREADS + threadIdx.x;
  if (pair >= p.out.pairs()) return;
  const u32 row = p.rows.checked(p.rows.rows[pair]);
  float sum = 0;
  for (u32 part = 0; row != NONE && part < p.parts.cols; ++part) sum += load_element<F32>(p.parts.row(row), part);
  p.out.store(pair, sum);
}
