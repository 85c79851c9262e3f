// Moves one-byte scales between their plain and their swizzled order. A block takes 32 scales of each of 128
// lines through shared memory, so that its threads follow the order of memory on both sides.
//
// Constants: SWIZZLES (or else it unswizzles); BLOCK_MAJOR (of the plain order).
#include "common/scales.cuh"

struct Params {
  Scales source, target;  // with the same extents
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr u32 LINES = 128, BLOCKS = 32;

struct Place {
  u32 line, block;
};

// The scale that is `index`-th in memory, among those of a block.
template <bool SWIZZLED> DEVICE Place place_of(u32 index) {
  if (SWIZZLED) return {index % 512 / 16 + index % 16 / 4 * 32, index / 512 * 4 + index % 4};
  return BLOCK_MAJOR ? Place{index % LINES, index / LINES} : Place{index / BLOCKS, index % BLOCKS};
}

// NVFP4's orders are those of MXFP8's rows.
template <bool SWIZZLED> DEVICE u8& scale_at(const Scales& scales, u32 line, u32 block) {
  constexpr Scaling ORDER = SWIZZLED ? Scaling::Mxfp8Swizzled : Scaling::Mxfp8;
  return scales.at<ORDER>(BLOCK_MAJOR ? COLUMNS : ROWS, line, block);
}

extern "C" __global__ __launch_bounds__(THREADS) void swizzle(const __grid_constant__ Params p) {
  __shared__ u8 staged[LINES][BLOCKS + 4];  // the 4 spreads the lines over the banks
  await_earlier_kernels();
  const u32 across = ceil_div(p.source.padded_blocks, BLOCKS);
  const Place origin{blockIdx.x / across * LINES, blockIdx.x % across * BLOCKS};

  UNROLL for (u32 first = 0; first < LINES * BLOCKS; first += THREADS) {
    const auto [line, block] = place_of<!SWIZZLES>(first + threadIdx.x);
    const bool is_padding = origin.line + line >= p.source.lines || origin.block + block >= p.source.blocks;
    staged[line][block] = is_padding ? 0 : scale_at<!SWIZZLES>(p.source, origin.line + line, origin.block + block);
  }
  __syncthreads();
  UNROLL for (u32 first = 0; first < LINES * BLOCKS; first += THREADS) {
    const auto [line, block] = place_of<SWIZZLES>(first + threadIdx.x);
    if (origin.block + block >= p.target.padded_blocks) continue;
    scale_at<SWIZZLES>(p.target, origin.line + line, origin.block + block) = staged[line][block];
  }
}
