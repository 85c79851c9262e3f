// The NVFP4 cast of a 128x128 tile, rowwise and columnwise from one read, with the columns optionally
// passed through the random Hadamard transform. With MEASURE it takes the two amaxes and no more; the
// cast then transforms again, which is cheaper than storing the result.
//
// Constants: INPUT; ROWWISE, COLUMNWISE; RHT; SQUARE (16x16 blocks); STOCHASTIC; SCALING; MEASURE;
// ROUTED; ALIGNED; RESIDENT.
#include "common/quantized.cuh"
#include "common/tile_reduce.cuh"
#include "hadamard/nvfp4.cuh"
#include "hadamard/panel.cuh"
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

static_assert(BLOCK == Scheme<SCALING>::LENGTH);

__device__ constexpr bool is_written(Axis axis) { return axis == ROWS ? ROWWISE : COLUMNWISE; }

DEVICE void measure(const Params& p, const Tile& tile, const Patch<INPUT>& x) {
  const float before = patch_amax(x);
  if (ROWWISE) merge_amax<ROWS>(p.amax[ROWS] + tile.group, before);
  if constexpr (COLUMNWISE) {
    // Rounding keeps the order of magnitudes, so only the largest needs it.
    const float after[32 / INPUT::BITS] = {RHT ? patch_amax(rht16<COLUMNS>(x, p.signs)) : before};
    merge_amax<COLUMNS>(p.amax[COLUMNS] + tile.group, INPUT::decode(INPUT::encode(after), 0));
  }
}

struct Shared {
  Panel<INPUT> panel;
  Nvfp4Scales scales[2];  // by Axis
  float square_amaxes[BLOCKS][BLOCKS];
};

DEVICE float amax_of(const Block<INPUT>& block) {
  constexpr MaxMagnitude<Nan::Keep> larger;
  if constexpr (HAS_PACKED_MAX<INPUT>) {
    const u32* words = block.halves[0].words;
    u32 pair = packed_max<INPUT, Nan::Keep>(words[0], block.halves[1].words[0]);
    UNROLL for (u32 w = 1; w < Line<INPUT>::WORDS; ++w) {
      pair = packed_max<INPUT, Nan::Keep>(pair, packed_max<INPUT, Nan::Keep>(words[w], block.halves[1].words[w]));
    }
    return fabsf(INPUT::decode(packed_max<INPUT, Nan::Keep>(pair, pair >> 16), 0));
  } else {
    float amax = 0;
    UNROLL for (u32 j = 0; j < BLOCK; ++j) amax = larger(amax, block.halves[j / PATCH][j % PATCH]);
    return amax;
  }
}

// The codes and scales of a thread's blocks.
struct Encoded {
  uint2 codes[4];
  u32 scales;  // a byte each

  DEVICE u8 scale(u32 i) const { return scales >> 8 * i; }
};

// A byte for each element of a block. They depend on the seed and on where the block is stored, and not on how the
// work is divided.
template <Axis AXIS> DEVICE uint4 random_bytes(const Params& p, const Tile& tile, u32 line, u32 block) {
  const ScaleOrigin origin = scale_origin<SCALING>(AXIS, tile);
  return philox(p.seed[0],
                {u32(p.seed[1]), u32(p.seed[1] >> 32), 2 * (origin.block + block) + AXIS, origin.line + line});
}

DEVICE u32 encode_line(const Line<INPUT>& line, float multiplier, u64 random) {
  const auto scaled = [&](u32 j) {
    return STOCHASTIC ? round_stochastically(line[j] * multiplier, u8(random >> 8 * j)) : line[j] * multiplier;
  };
  return make_line<E2M1>(scaled).words[0];
}

template <Axis AXIS, class Blocks>
DEVICE Encoded encode(const Params& p, const Tile& tile, const Blocks& blocks, const Shared& shared) {
  const u32 band = blocks.first_line / BLOCK;
  float maxima[4] = {}, multipliers[4];
  UNROLL for (u32 i = 0; i < Blocks::COUNT; ++i) {
    maxima[i] = !SQUARE        ? amax_of(blocks.values[i])
                : AXIS == ROWS ? shared.square_amaxes[band][blocks.block]
                               : shared.square_amaxes[blocks.block][band];
  }
  Encoded out{{}, shared.scales[AXIS].codes(maxima)};
  bool fits = true;
  UNROLL for (u32 i = 0; i < Blocks::COUNT; ++i) {
    multipliers[i] = shared.scales[AXIS].multiplier(out.scale(i));
    fits &= fits_e4m3(maxima[i], multipliers[i]);
  }

  if constexpr (ROUNDS_THROUGH_E4M3<INPUT> && !STOCHASTIC) {
    if (fits) {
      UNROLL for (u32 i = 0; i < Blocks::COUNT; ++i) {
        const auto& [low, high] = blocks.values[i].halves;
        out.codes[i] = {encode_through_e4m3(low, multipliers[i]), encode_through_e4m3(high, multipliers[i])};
      }
      return out;
    }
  }
  UNROLL for (u32 i = 0; i < Blocks::COUNT; ++i) {
    const auto& [low, high] = blocks.values[i].halves;
    const uint4 random = STOCHASTIC ? random_bytes<AXIS>(p, tile, blocks.line(i), blocks.block) : uint4{};
    out.codes[i] = {encode_line(low, multipliers[i], random.x | u64(random.y) << 32),
                    encode_line(high, multipliers[i], random.z | u64(random.w) << 32)};
  }
  return out;
}

// Quantizes a thread's blocks along AXIS, and stores them. All threads must call it.
template <Axis AXIS, class Blocks>
DEVICE void quantize(const Params& p, const Tile& tile, const Blocks& blocks, const Shared& shared) {
  const Side& side = p.out.sides[AXIS];
  const Window window = AXIS == ROWS ? window_of(tile) : columnwise_window<SCALING>(side.data, tile);
  const ScaleOrigin origin = scale_origin<SCALING>(AXIS, tile);
  u8* const first = side.data.row(window.row) + window.col / 2;
  const u32 bytes = ceil_div(window.cols, 2), byte = blocks.block * sizeof(uint2);
  const bool is_aligned = (reinterpret_cast<u64>(first) | side.data.pitch | bytes) % sizeof(uint2) == 0;

  if (blocks.first_line < window.rows && byte < bytes) {
    const Encoded out = encode<AXIS>(p, tile, blocks, shared);
    u8* const own = first + blocks.first_line * side.data.pitch + byte;
    UNROLL for (u32 i = 0; i < Blocks::COUNT; ++i) {
      const u32 line = blocks.line(i);
      u8* const scale = &side.scales.at<SCALING>(AXIS, origin.line + line, origin.block + blocks.block);
      if (line < window.rows) store(scale, out.scale(i));
      if (line < window.rows && is_aligned) store(own + (line - blocks.first_line) * side.data.pitch, out.codes[i]);
    }
    if (!is_aligned) {
      UNROLL for (u32 i = 0; i < Blocks::COUNT; ++i) Staging<E2M1>::at<uint2>(blocks.line(i), byte) = out.codes[i];
    }
  }
  if (is_aligned) return;
  __syncthreads();
  Staging<E2M1>::write_ragged(first, side.data.pitch, window.rows, bytes, 0);
  __syncthreads();
}

// A block of a column, from its 16 values.
template <class Value> DEVICE Block<INPUT> column_block(Value x, u32 signs) {
  float values[BLOCK];
  if constexpr (RHT) {
    rht16<INPUT>(values, x, signs);
  } else {
    UNROLL for (u32 j = 0; j < BLOCK; ++j) values[j] = x(j);
  }
  return {make_line<INPUT>([&](u32 j) { return values[j]; }),
          make_line<INPUT>([&](u32 j) { return values[PATCH + j]; })};
}

// The amax of the 16x16 square that this thread's patch is in. The other three are in the same warp.
DEVICE float square_amax(const Patch<INPUT>& x) {
  constexpr MaxMagnitude<Nan::Keep> larger;
  const PerLine maxima = line_maxima<COLUMNS, Nan::Keep>(x);
  float amax = maxima[0];
  UNROLL for (u32 i = 1; i < PATCH; ++i) amax = larger(amax, maxima[i]);
  amax = larger(amax, from_partner(amax, PARTNER<ROWS>));
  return larger(amax, from_partner(amax, PARTNER<COLUMNS>));
}

DEVICE void cast(const Params& p, const Tile& tile, const Patch<INPUT>& x) {
  using Panel = ::Panel<INPUT>;
  __shared__ Shared shared;
  if (!ROUTED && ALIGNED) prefetch_ahead<INPUT>(p.x, p.tiling, tile);
  // Half the block fills each direction's table.
  const Axis axis = Axis(threadIdx.x / TILE);
  if (is_written(axis)) shared.scales[axis].fill(threadIdx.x % TILE, p.amax[axis][tile.group]);
  const float square = SQUARE ? square_amax(x) : 0;

  NO_UNROLL for (u32 turn = 0; turn < Panel::PARTS; ++turn) {
    if (turn > 0) __syncthreads();
    if (turn == Panel::own_part()) {
      shared.panel.put(x);
      if (SQUARE) shared.square_amaxes[patch_row() / 2][patch_col() * PATCH % Panel::COLS / BLOCK] = square;
    }
    __syncthreads();
    const Tile part = Panel::part_of(tile, turn);
    if constexpr (ROWWISE) quantize<ROWS>(p, part, shared.panel.row_blocks(), shared);
    if constexpr (COLUMNWISE) {
      const auto blocks = shared.panel.column_blocks([&](auto x) { return column_block(x, p.signs); });
      quantize<COLUMNS>(p, part, blocks, shared);
    }
  }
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
  const Tiles<ROUTED> tiles(p.tiling);
  // A tensor with no tiles still gets one block, to complete it.
  if (p.tiling.row_tiles > 0 && p.tiling.col_tiles > 0) {
    tiles.for_each([&](u32 number) {
      // Measuring runs backwards, so the cast after it starts on what is still in L2.
      const Tile& tile =
          located([&] { return tiles.locate(p.tiling.index(MEASURE ? tiles.count() - 1 - number : number)); });
      if (tile.rows == 0) return;
      const auto x = load_patch<INPUT, ALIGNED>(p.x, window_of(tile));
      if constexpr (MEASURE) {
        measure(p, tile, x);
      } else {
        cast(p, tile, x);
      }
    });
  }
  if (MEASURE || warp_id() > 0) return;
  if (ROWWISE) complete<ROWS>(p);
  if (COLUMNWISE) complete<COLUMNS>(p);
}
