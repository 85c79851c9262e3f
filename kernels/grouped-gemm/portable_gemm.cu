// The grouped GEMM for sm_80 and later, and for whatever TMA cannot address. A block computes one
// 128x128 tile with mma.sync, and each warp 64 rows of 32 columns. FP8 is widened to F16, exactly, on
// its way into shared memory.
//
// Constants: those of the problem and the epilogue; ALIGNED (rows of both operands start at 16 bytes).
#include "common/line_io.cuh"
#include "common/tiling.cuh"
#include "grouped-gemm/bias.cuh"
#include "grouped-gemm/direct_store.cuh"
#include "grouped-gemm/scale_view.cuh"

using Half = Either<A::Type::BITS == 16, A::Type, F16>;
constexpr u32 BLOCK_K = BOX_BYTES / 2, STAGES = 3;
constexpr u32 WARP_ROWS = 64, WARP_COLS = 32;
static_assert(THREADS == TILE / WARP_ROWS * TILE / WARP_COLS * WARP);

// One k-block of one operand: 128 lines by 64 of K.
template <class Traits> class Panel {
  using T = typename Traits::Type;
  static constexpr bool K_MAJOR = Traits::K_MAJOR, WIDENS = T::BITS < 16;

 public:
  // Fills it from `line` and `k` on. Past the problem's `lines` and its K it is zero.
  DEVICE void fetch(const Params& p, const Operand& operand, const Problem& problem, u32 line, u32 lines, u32 k) {
    const Matrix matrix = operand.matrix<Traits::STORAGE>(problem);
    constexpr u32 UNROLLED = ALIGNED ? 4 : 1;  // nvcc expands no macro in a pragma
    _Pragma("unroll UNROLLED") for (u32 index = threadIdx.x; index < TILE * 8; index += THREADS) {
      const u32 box = index / (BOX_ROWS * 8), slot = index / 8 % BOX_ROWS, chunk = index % 8;
      u32 row = K_MAJOR ? line + box * BOX_ROWS + slot : k + slot;
      if (row >= (K_MAJOR ? lines : problem.k)) row = NONE;
      if (Traits::GATHERED && row != NONE) row = operand.checked(p.groups, operand.index(problem.start + row));
      const u32 col = (K_MAJOR ? k : line + box * BOX_ROWS) + 8 * chunk;
      const u32 count = row != NONE ? left_of(K_MAJOR ? problem.k : lines, col, 8) : 0;
      fetch_eight(boxes[box].chunk(slot, chunk), count ? matrix.row(row) + u64(col) * sizeof(Bits<T>) : matrix.data,
                  count);
    }
  }

  DEVICE Fragment fragment(u32 line, u32 k) {
    line += lane_id() / 8 % 2 * 8, k += lane_id() / 16 * 8;
    Box& box = boxes[line / BOX_ROWS];
    if (K_MAJOR) return ldmatrix<false>(box.chunk(line % BOX_ROWS + lane_id() % 8, k / 8));
    return ldmatrix<true>(box.chunk(k + lane_id() % 8, line % BOX_ROWS / 8));
  }

 private:
  static DEVICE void fetch_eight(uint4& target, const u8* source, u32 count) {
    if (ALIGNED && !WIDENS) return copy_async(target, source, 2 * count);
    const Line<T> line = ALIGNED && count == 8 ? load_line<T, true>(source, 0) : load_line<T, false>(source, 0, count);
    const auto pair = [&](u32 w) {
      return WIDENS ? F16::encode({line[2 * w], line[2 * w + 1]}) : line.words[w % Line<T>::WORDS];
    };
    target = {pair(0), pair(1), pair(2), pair(3)};
  }

  Box boxes[TILE / BOX_ROWS];
};

using Buffer = DirectStoreBuffer;

union SharedStorage {
  struct {
    Panel<A> a;
    Panel<B> b;
  } stages[STAGES];
  Buffer buffers[TILE / Buffer::COLS][TILE / Buffer::ROWS];
};
static_assert(sizeof(SharedStorage) == SHARED_BYTES);

// A warp's accumulators, as two strips of 16 columns.
using Accumulators = float[WARP_COLS / 16][WARP_ROWS / 2];

DEVICE u32 warp_row() { return warp_id() / 2 % 2 * WARP_ROWS; }
DEVICE u32 warp_col() { return warp_id() / 4 * Buffer::COLS + warp_id() % 2 * WARP_COLS; }

// Blocks that run together take a band of tile rows column by column, so that they share both
// operands in L2.
DEVICE TileIndex tile_in_bands(u32 block, u32 row_tiles, u32 col_tiles, u32 band) {
  const u32 top = block / col_tiles / band * band, height = min(band, row_tiles - top);
  const u32 within = block - top * col_tiles;
  return {top + within % height, within / height};
}

DEVICE bool find_tile(const Params& p, WorkTile& tile) {
  if (!A::LISTED) check_offsets(p.groups);
  ProblemReader reader(p);
  Cursor cursor(p.groups.count, [&](u32 group) {
    const Problem problem = reader.read(group);
    return ceil_div(problem.m, TILE) * ceil_div(problem.n, TILE);
  });
  Found found;
  if (!cursor.seek(blockIdx.x, found)) return false;
  const Problem problem = reader.problem(found.index);
  const TileIndex index = tile_in_bands(blockIdx.x - found.first_unit, ceil_div(problem.m, TILE),
                                        ceil_div(problem.n, TILE), p.raster_swizzle);
  tile = {problem, index.row * TILE, min(problem.m - index.row * TILE, TILE), index.col * TILE};
  return true;
}

// Moves the partial sums over the `block`-th 128 of K into `accumulators`, under that block's scales.
DEVICE void promote(const Params& p, const WorkTile& tile, u32 block, Accumulators& partial,
                    Accumulators& accumulators) {
  const Problem& problem = tile.problem;
  const ScaleView a = scales_of<A>(p.a, problem, problem.m);
  const auto b = scales_of<B>(p.b, problem, problem.n);
  UNROLL for (u32 strip = 0; strip < WARP_COLS / 16; ++strip) {
    UNROLL for (u32 i = 0; i < WARP_ROWS / 2; ++i) {
      const u32 row = tile.row + warp_row() + n_line_of(i);
      const u32 col = tile.col + warp_col() + strip * 16 + m_line_of(i);
      const float scaled = partial[strip][i] * b.at(min(col, problem.n - 1), block);
      accumulators[strip][i] = fmaf(scaled, a.at(min(row, problem.m - 1), block), accumulators[strip][i]);
      partial[strip][i] = 0;
    }
  }
}

DEVICE void multiply(const Params& p, SharedStorage& shared, const WorkTile& tile, Accumulators& accumulators) {
  const Problem& problem = tile.problem;
  const i32 k_blocks = ceil_div(problem.k, BLOCK_K);
  Accumulators partial = {};
  Accumulators& into = PROMOTES ? partial : accumulators;

  NO_UNROLL for (i32 k_block = 1 - i32(STAGES); k_block < k_blocks; ++k_block) {
    await_copies<STAGES - 2>();
    __syncthreads();
    if (const i32 ahead = k_block + STAGES - 1; ahead < k_blocks) {
      shared.stages[ahead % STAGES].a.fetch(p, p.a, problem, tile.row, problem.m, ahead * BLOCK_K);
      shared.stages[ahead % STAGES].b.fetch(p, p.b, problem, tile.col, problem.n, ahead * BLOCK_K);
    }
    commit_copies();
    if (k_block < 0 || warp_row() >= tile.rows) continue;

    auto& stage = shared.stages[k_block % STAGES];
    UNROLL for (u32 k = 0; k < BLOCK_K; k += 16) {
      const Fragment cols[2] = {stage.b.fragment(warp_col(), k), stage.b.fragment(warp_col() + 16, k)};
      UNROLL for (u32 row = 0; row < WARP_ROWS; row += 16) {
        const Fragment rows = stage.a.fragment(warp_row() + row, k);
        UNROLL for (u32 strip = 0; strip < 2; ++strip) mma<Half>(&into[strip][row / 2], cols[strip], rows);
      }
    }
    if (PROMOTES && (k_block % 2 == 1 || k_block == k_blocks - 1)) promote(p, tile, k_block / 2, partial, accumulators);
  }
}

extern "C" __global__ __launch_bounds__(THREADS,
                                        PROMOTES ? 1 : 2) void portable_gemm(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) u8 memory[];
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(memory);
  await_earlier_kernels();
  WorkTile tile;
  if (!find_tile(p, tile)) return;

  Accumulators accumulators = {};
  multiply(p, shared, tile, accumulators);
  UNROLL for (u32 strip = 0; strip < 2; ++strip) {
    BiasOnM(p, tile.problem, tile.col + warp_col() + 16 * strip).add_to(accumulators[strip]);
  }

  __syncthreads();
  auto& buffers = shared.buffers[threadIdx.x / WARPGROUP];
  UNROLL for (u32 row = 0; row < WARP_ROWS; row += Buffer::ROWS) {
    UNROLL for (u32 strip = 0; strip < 2; ++strip) {
      buffers[(warp_row() + row) / Buffer::ROWS].put_columns(accumulators[strip] + row / 2,
                                                             warp_col() % Buffer::COLS + 16 * strip);
    }
  }
  __syncthreads();
  NO_UNROLL for (u32 top = 0; top < tile.rows; top += Buffer::ROWS) {
    const u32 col = tile.col + threadIdx.x / WARPGROUP * Buffer::COLS;
    buffers[top / Buffer::ROWS].store(p, tile.problem, tile.row + top, tile.rows - top, col);
  }
}
