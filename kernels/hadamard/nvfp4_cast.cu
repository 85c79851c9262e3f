// The NVFP4 cast of a 128x128 tile, rowwise and columnwise from one read, with the columns optionally
// passed through the random Hadamard transform. With MEASURE it takes the two amaxes and no more; the
// cast then transforms again, which is cheaper than storing the result.
//
// A block of 16 is the lines of two threads in one warp.
//
// Constants: INPUT; ROWWISE, COLUMNWISE; RHT; SQUARE (16x16 blocks); STOCHASTIC; SCALING; MEASURE;
// ROUTED; ALIGNED; RESIDENT.
#include "common/quantized.cuh"
#include "common/tile_reduce.cuh"
#include "hadamard/nvfp4.cuh"
#include "hadamard/philox.cuh"
#include "hadamard/rht16.cuh"

struct Params {
  Tiling tiling;
  Matrix x;
  Quantized out;
  float* amax[2];   // by Axis, for each group; `out` gets a copy of those that are not its own
  const u64* seed;  // and the offset after it
  const float* noop;
  u64 signs;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr u32 BLOCK = Scheme<SCALING>::LENGTH, BLOCKS = TILE / BLOCK;

__device__ constexpr bool is_written(Axis axis) { return axis == ROWS ? ROWWISE : COLUMNWISE; }

// One direction's scales, which wait here to be stored as words.
struct Shared {
  Nvfp4Scales scales;
  alignas(4) u8 codes[TILE][BLOCKS];
};

DEVICE void measure(const Params& p, const Tile& tile, const Patch<INPUT>& x) {
  const float before = patch_amax(x);
  if (ROWWISE) merge_amax<ROWS>(p.amax[ROWS] + tile.group, before);
  if constexpr (COLUMNWISE) {
    // Rounding keeps the order of magnitudes, so only the largest needs it.
    const float after[32 / INPUT::BITS] = {RHT ? patch_amax(rht16<COLUMNS>(x, p.signs)) : before};
    merge_amax<COLUMNS>(p.amax[COLUMNS] + tile.group, INPUT::decode(INPUT::encode(after), 0));
  }
}

// A byte for each of this thread's elements in line `i`. They depend on the seed and on where the
// block is stored, and not on how the work is divided.
template <Axis AXIS> DEVICE u64 random_bytes(const Params& p, const Tile& tile, u32 i) {
  const auto [line, block] = scale_origin<SCALING>(AXIS, tile);
  const u32 own_line = line + patch_across<AXIS>() * PATCH + i, own_block = block + patch_along<AXIS>() / 2;
  const uint4 words = philox(p.seed[0], {u32(p.seed[1]), u32(p.seed[1] >> 32), 2 * own_block + AXIS, own_line});
  return half_of_block<AXIS>() ? words.z | u64(words.w) << 32 : words.x | u64(words.y) << 32;
}

// Quantizes blocks along AXIS. In `values` they run along LYING; in the result they are the lines.
template <Axis AXIS, Axis LYING>
DEVICE Patch<E2M1> quantize(const Params& p, const Tile& tile, const Patch<INPUT>& values, Shared& shared) {
  constexpr MaxMagnitude<Nan::Keep> larger;
  const PerLine own = line_maxima<LYING, Nan::Keep>(values);
  float maxima[PATCH];
  UNROLL for (u32 i = 0; i < PATCH; ++i) maxima[i] = larger(own[i], from_partner(own[i], PARTNER<AXIS>));
  if constexpr (SQUARE) {
    UNROLL for (u32 i = 1; i < PATCH; ++i) maxima[0] = larger(maxima[0], maxima[i]);
    maxima[0] = larger(maxima[0], from_partner(maxima[0], PARTNER < AXIS == ROWS ? COLUMNS : ROWS >));
    UNROLL for (u32 i = 1; i < PATCH; ++i) maxima[i] = maxima[0];
  }

  // Both threads of a block have all its scales, and each leaves four of them.
  const u32 codes[2] = {shared.scales.codes(maxima), shared.scales.codes(maxima + 4)}, half = half_of_block<AXIS>();
  UNROLL for (u32 i = 0; i < 4; ++i) {
    shared.codes[patch_across<AXIS>() * PATCH + 4 * half + i][patch_along<AXIS>() / 2] =
        (half ? codes[1] : codes[0]) >> 8 * i;
  }

  Patch<E2M1> result;
  UNROLL for (u32 i = 0; i < PATCH; ++i) {
    const float multiplier = shared.scales.multiplier(codes[i / 4] >> i % 4 * 8);
    const u64 random = STOCHASTIC ? random_bytes<AXIS>(p, tile, i) : 0;
    float scaled[PATCH];
    UNROLL for (u32 j = 0; j < PATCH; ++j) {
      scaled[j] = values.along<LYING>(i, j) * multiplier;
      if (STOCHASTIC) scaled[j] = round_stochastically(scaled[j], u8(random >> 8 * j));
    }
    result.lines[i].words[0] = E2M1::encode(scaled);
  }
  return result;
}

// Four scales are neighbours in either order, and those past the end are zero, like the padding.
DEVICE void store_scales(Axis axis, u32 line, const Scales& scales, const Tile& tile, const Shared& shared) {
  const ScaleOrigin origin = scale_origin<SCALING>(axis, tile);
  UNROLL for (u32 block = 0; block < BLOCKS; block += 4) {
    if (line >= (axis == ROWS ? tile.rows : tile.cols) || origin.block + block >= scales.blocks) return;
    u8* const target = &scales.at<SCALING>(axis, origin.line + line, origin.block + block);
    if (reinterpret_cast<u64>(target) % 4 == 0) {
      store(target, reinterpret_cast<const u32&>(shared.codes[line][block]));
    } else {
      NO_UNROLL for (u32 i = 0; i < 4; ++i) target[i] = shared.codes[line][block + i];
    }
  }
}

DEVICE void cast(const Params& p, const Tile& tile, const Patch<INPUT>& x) {
  __shared__ Shared shared[2];
  // Half the block does each direction's bookkeeping.
  const Axis axis = Axis(threadIdx.x / TILE);
  if (is_written(axis)) shared[axis].scales.fill(threadIdx.x % TILE, p.amax[axis][tile.group]);
  __syncthreads();

  // In a group's last tile, a warp whose 16 rows are all missing has only zeros to give.
  const bool idle = ROUTED && warp_id() * BLOCK >= tile.rows;
  if constexpr (ROWWISE) {
    const auto codes = idle ? Patch<E2M1>{} : quantize<ROWS, ROWS>(p, tile, x, shared[ROWS]);
    store_lines<ROWS>(codes, p.out.sides[ROWS].data, window_of(tile));
  }
  if constexpr (COLUMNWISE) {
    Patch<E2M1> codes{};
    if (idle) {
      UNROLL for (u32 line = 0; line < TILE; line += WARP) shared[COLUMNS].codes[line + lane_id()][warp_id()] = 0;
    } else if (RHT) {
      codes = quantize<COLUMNS, ROWS>(p, tile, make_patch<INPUT>(rht16<COLUMNS>(x, p.signs)), shared[COLUMNS]);
    } else {
      codes = quantize<COLUMNS, COLUMNS>(p, tile, x, shared[COLUMNS]);
    }
    store_lines<COLUMNS>(codes, p.out.sides[COLUMNS].data, columnwise_window<SCALING>(p.out.sides[COLUMNS].data, tile));
  }
  if (!COLUMNWISE) __syncthreads();  // The columnwise store has had one.
  if (is_written(axis)) store_scales(axis, threadIdx.x % TILE, p.out.sides[axis].scales, tile, shared[axis]);
}

// What no tile writes: the scales' padding, and the tensor's own copy of a given amax. It is the job
// of every block's first warp.
template <Axis AXIS> DEVICE void complete(const Params& p) {
  const Side& side = p.out.sides[AXIS];
  const u64 worker = u64(blockIdx.x) * WARP + lane_id(), workers = u64(gridDim.x) * WARP;
  side.scales.zero_padding<SCALING>(AXIS, worker, workers);
  if (side.amax == p.amax[AXIS]) return;
  NO_UNROLL for (u64 group = worker; group < p.tiling.groups.count; group += workers) side.amax[group] =
      p.amax[AXIS][group];
}

// This kernel is short of issue slots and registers. So one warp searches the groups for all, and the
// tile stays in shared memory.
template <class Locate> DEVICE decltype(auto) located(Locate locate) {
  if constexpr (ROUTED) {
    __shared__ Tile tile;
    if (warp_id() == 0) {
      const Tile found = locate();
      if (lane_id() == 0) tile = found;
    }
    __syncthreads();
    return (tile);
  } else {
    return locate();
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void nvfp4_cast(const __grid_constant__ Params p) {
  await_earlier_kernels();
  if (is_set(p.noop)) return;
  // Measuring runs backwards, so the cast after it starts on what is still in L2. A tensor with no tiles
  // still gets one block, to complete it.
  const u32 block = MEASURE ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const auto locate = [&] {
    return p.tiling.row_tiles && p.tiling.col_tiles ? p.tiling.locate<ROUTED>(p.tiling.index(block)) : Tile{};
  };
  const Tile& tile = located(locate);

  if (tile.rows > 0) {
    const auto x = load_patch<INPUT, ALIGNED>(p.x, window_of(tile));
    if constexpr (MEASURE) {
      measure(p, tile, x);
    } else {
      cast(p, tile, x);
    }
  }
  if (MEASURE || warp_id() > 0) return;
  if (ROWWISE) complete<ROWS>(p);
  if (COLUMNWISE) complete<COLUMNS>(p);
}
