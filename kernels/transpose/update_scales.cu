// Delayed scaling. A block takes one tensor's column of the amax history, shifts it, and derives the
// tensor's next scale.
#include "common/tile_reduce.cuh"

struct Params {
  Matrix history;  // F32; row 0 is the newest amax, and row 1 the oldest
  float* scale;
  const float* reduced;  // amaxes from all ranks, or null
  float top;             // the format's largest value, less the margin
  u32 most_recent;       // use the newest amax and not the largest
};
static_assert(sizeof(Params) == PARAMS_BYTES);

extern "C" __global__ __launch_bounds__(THREADS) void update_scales(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const u32 tensor = blockIdx.x, length = p.history.rows;
  const auto entry = [&](u32 age) -> float& { return reinterpret_cast<float*>(p.history.row(age))[tensor]; };

  const float newest = p.reduced && p.reduced[tensor] != 0 ? p.reduced[tensor] : entry(0);
  if (p.reduced && newest == 0) return;

  float largest = 0;
  for (u32 first = 0; first < length; first += THREADS) {
    const u32 age = first + threadIdx.x;
    const float next = age + 1 < length ? entry(age + 1) : newest;
    if (next > largest) largest = next;
    __syncthreads();  // Every entry is read before its neighbour overwrites it.
    if (age < length) entry(age) = age == 0 ? 0 : next;
  }
  largest = block_amax(largest);
  const float amax = p.most_recent ? newest : largest;
  if (threadIdx.x == 0 && amax > 0 && amax <= F32::LARGEST)
    p.scale[tensor] = fminf(__fdiv_rn(p.top, amax), F32::LARGEST);
}
