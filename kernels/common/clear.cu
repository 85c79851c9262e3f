// Zeroes the amaxes that a later kernel merges into.
#include "common/base.cuh"

struct Params {
  float* values[2];  // either may be null
  u64 count;
  const float* noop;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

extern "C" __global__ __launch_bounds__(THREADS) void clear(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
  if (index >= p.count || is_set(p.noop)) return;
  UNROLL for (float* values : p.values) {
    if (values) values[index] = 0;
  }
}
