// Zeroes the rows that lie before the first group and after the last. A warp takes one row at a time.
#include "common/groups.cuh"

struct Params {
  Groups groups;
  Matrix out;
  u64 row_bytes;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

template <class Word> DEVICE void zero_row(u8* row, u64 bytes) {
  for (u64 word = lane_id(); word < bytes / sizeof(Word); word += WARP) reinterpret_cast<Word*>(row)[word] = {};
}

extern "C" __global__ __launch_bounds__(THREADS) void zero_spare(const __grid_constant__ Params p) {
  await_earlier_kernels();
  constexpr u32 WARPS = THREADS / WARP;
  const Span covered = covered_rows<THREADS>(p.groups);
  for (u32 spare = blockIdx.x * WARPS + warp_id(); spare < p.out.rows - covered.rows; spare += gridDim.x * WARPS) {
    u8* row = p.out.row(spare < covered.start ? spare : spare + covered.rows);
    const bool is_aligned = (reinterpret_cast<u64>(row) | p.row_bytes) % sizeof(uint4) == 0;
    is_aligned ? zero_row<uint4>(row, p.row_bytes) : zero_row<u8>(row, p.row_bytes);
  }
}
