// Zeroes the amaxes that a later kernel merges into.
#include "common/base.cuh"

struct Params {
  float* values;
  u64 count;
  const float* noop;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

extern "C" __global__ __launch_bounds__(THREADS) void clear(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
  if (index < p.count && !is_set(p.noop)) p.values[index] = 0;
}
