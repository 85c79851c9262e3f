// The grouped GEMM for sm_80 and later, and for whatever TMA cannot address. A block computes one
// 128x128 tile with mma.sync, and each warp 64 rows of 32 columns. FP8 is widened to F16, exactly, on
// its way into shared memory.
//
// Constants: those of the problem and the epilogue; ALIGNED (rows of both operands start at 16 bytes).
#include "common/line_io.cuh"
#include "common/tiling.cuh"
#include "grouped-gemm/epilogue.cuh"
#include "grouped-gemm/mma.cuh"

using Half = Either<FP8, F16, R_INPUT>;
constexpr u32 STEP_DEPTH = BOX_BYTES / 2, STAGES = 3;
constexpr u32 WARP_ROWS = 64, WARP_COLS = 32;
static_assert(THREADS == TILE / WARP_ROWS * TILE / WARP_COLS * WARP);

// One step of one operand: 128 lines by 64 of depth.
template <class T, Storage STORAGE, bool DEPTH_MAJOR> class Panel {
 public:
  // Fills it from `line` and `depth` on. Past the problem's `lines` and `depths` it is zero.
  DEVICE void fetch(const Params& p, const Operand& operand, const Problem& problem, u32 line, u32 lines, u32 depth) {
    const Matrix matrix = operand.matrix<STORAGE>(problem);
    constexpr u32 UNROLLED = ALIGNED ? 4 : 1;  // nvcc expands no macro in a pragma
    _Pragma("unroll UNROLLED") for (u32 index = threadIdx.x; index < TILE * 8; index += THREADS) {
      const u32 box = index / (BOX_ROWS * 8), slot = index / 8 % BOX_ROWS, chunk = index % 8;
      u32 row = DEPTH_MAJOR ? line + box * BOX_ROWS + slot : depth + slot;
      if (row >= (DEPTH_MAJOR ? lines : problem.depth)) row = NONE;
      if (STORAGE == Storage::Gathered && row != NONE)
        row = operand.checked(p.groups, operand.index(problem.start + row));
      const u32 col = (DEPTH_MAJOR ? depth : line + box * BOX_ROWS) + 8 * chunk;
      const u32 count = row != NONE ? left_of(DEPTH_MAJOR ? problem.depth : lines, col, 8) : 0;
      fetch_eight(boxes[box].chunk(slot, chunk), count ? matrix.row(row) + u64(col) * sizeof(Bits<T>) : matrix.data,
                  count);
    }
  }

  DEVICE Fragment fragment(u32 line, u32 depth) {
    line += lane_id() / 8 % 2 * 8, depth += lane_id() / 16 * 8;
    Box& box = boxes[line / BOX_ROWS];
    if (DEPTH_MAJOR) return load_matrices<false>(box.chunk(line % BOX_ROWS + lane_id() % 8, depth / 8));
    return load_matrices<true>(box.chunk(depth + lane_id() % 8, line % BOX_ROWS / 8));
  }

 private:
  static DEVICE void fetch_eight(uint4& target, const u8* source, u32 count) {
    if (ALIGNED && !FP8) return copy_async(target, source, 2 * count);
    const Line<T> line = ALIGNED && count == 8 ? load_line<T, true>(source, 0) : load_line<T, false>(source, 0, count);
    const auto pair = [&](u32 w) {
      return FP8 ? F16::encode({line[2 * w], line[2 * w + 1]}) : line.words[w % Line<T>::WORDS];
    };
    target = {pair(0), pair(1), pair(2), pair(3)};
  }

  Box boxes[TILE / BOX_ROWS];
};

union Shared {
  struct {
    Panel<R_INPUT, R_STORAGE, R_DEPTH_MAJOR> r;
    Panel<C_INPUT, C_STORAGE, C_DEPTH_MAJOR> c;
  } stages[STAGES];
  Slice slices[TILE / Slice::WIDTH][TILE / Slice::HEIGHT];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// A warp's sums, as two strips of 16 columns.
using Sums = float[WARP_COLS / 16][WARP_ROWS / 2];

DEVICE u32 warp_row() { return warp_id() / 2 % 2 * WARP_ROWS; }
DEVICE u32 warp_col() { return warp_id() / 4 * Slice::WIDTH + warp_id() % 2 * WARP_COLS; }

// Blocks that run together take a band of tile rows column by column, so that they share both
// operands in L2.
DEVICE TileIndex tile_in_bands(u32 block, u32 row_tiles, u32 col_tiles, u32 band) {
  const u32 top = block / col_tiles / band * band, height = min(band, row_tiles - top);
  const u32 within = block - top * col_tiles;
  return {top + within % height, within / height};
}

DEVICE bool find_tile(const Params& p, OutputTile& tile) {
  if (R_STORAGE != Storage::Listed) check_offsets(p.groups);
  ProblemReader reader(p);
  Cursor cursor(p.groups.count, [&](u32 group) {
    const Problem problem = reader.read(group);
    return ceil_div(problem.rows, TILE) * ceil_div(problem.cols, TILE);
  });
  Found found;
  if (!cursor.seek(blockIdx.x, found)) return false;
  const Problem problem = reader.problem(found.index);
  const TileIndex index =
      tile_in_bands(blockIdx.x - found.first_unit, ceil_div(problem.rows, TILE), ceil_div(problem.cols, TILE), p.band);
  tile = {problem, index.row * TILE, min(problem.rows - index.row * TILE, TILE), index.col * TILE};
  return true;
}

// Moves the sums over the `block`-th 128 of depth into `sums`, under that block's scales.
DEVICE void add_scaled(const Params& p, const OutputTile& tile, u32 block, Sums& part, Sums& sums) {
  const Problem& problem = tile.problem;
  const ScaleView r = p.r.scales<R_STORAGE>(problem, problem.rows), c = p.c.scales<C_STORAGE>(problem, problem.cols);
  UNROLL for (u32 strip = 0; strip < WARP_COLS / 16; ++strip) {
    UNROLL for (u32 i = 0; i < WARP_ROWS / 2; ++i) {
      const u32 row = tile.row + warp_row() + n_line_of(i);
      const u32 col = tile.col + warp_col() + strip * 16 + m_line_of(i);
      const float scaled = part[strip][i] * c.at(min(col, problem.cols - 1), block);
      sums[strip][i] = fmaf(scaled, r.at(min(row, problem.rows - 1), block), sums[strip][i]);
      part[strip][i] = 0;
    }
  }
}

DEVICE void multiply(const Params& p, Shared& shared, const OutputTile& tile, Sums& sums) {
  const Problem& problem = tile.problem;
  const i32 steps = ceil_div(problem.depth, STEP_DEPTH);
  Sums part = {};
  Sums& into = FP8 ? part : sums;

  NO_UNROLL for (i32 step = 1 - i32(STAGES); step < steps; ++step) {
    await_copies<STAGES - 2>();
    __syncthreads();
    if (const i32 ahead = step + STAGES - 1; ahead < steps) {
      shared.stages[ahead % STAGES].r.fetch(p, p.r, problem, tile.row, problem.rows, ahead * STEP_DEPTH);
      shared.stages[ahead % STAGES].c.fetch(p, p.c, problem, tile.col, problem.cols, ahead * STEP_DEPTH);
    }
    commit_copies();
    if (step < 0 || warp_row() >= tile.rows) continue;

    auto& stage = shared.stages[step % STAGES];
    UNROLL for (u32 depth = 0; depth < STEP_DEPTH; depth += 16) {
      const Fragment cols[2] = {stage.c.fragment(warp_col(), depth), stage.c.fragment(warp_col() + 16, depth)};
      UNROLL for (u32 row = 0; row < WARP_ROWS; row += 16) {
        const Fragment rows = stage.r.fragment(warp_row() + row, depth);
        UNROLL for (u32 strip = 0; strip < 2; ++strip) mma<Half>(&into[strip][row / 2], cols[strip], rows);
      }
    }
    if (FP8 && (step % 2 == 1 || step == steps - 1)) add_scaled(p, tile, step / 2, part, sums);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, FP8 ? 1 : 2) void portable_gemm(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  await_earlier_kernels();
  OutputTile tile;
  if (!find_tile(p, tile)) return;

  Sums sums = {};
  multiply(p, shared, tile, sums);

  __syncthreads();
  auto& slices = shared.slices[threadIdx.x / WARPGROUP];
  UNROLL for (u32 row = 0; row < WARP_ROWS; row += Slice::HEIGHT) {
    UNROLL for (u32 strip = 0; strip < 2; ++strip) {
      slices[(warp_row() + row) / Slice::HEIGHT].put_columns(sums[strip] + row / 2,
                                                             warp_col() % Slice::WIDTH + 16 * strip);
    }
  }
  __syncthreads();
  NO_UNROLL for (u32 top = 0; top < tile.rows; top += Slice::HEIGHT) {
    const u32 col = tile.col + threadIdx.x / WARPGROUP * Slice::WIDTH;
    slices[top / Slice::HEIGHT].drain(p, tile.problem, tile.row + top, tile.rows - top, col);
  }
}
