// The epilogue: the whole tile passes through the direct store's buffers.
#pragma once
#include "grouped-gemm/direct_store.cuh"
#include "grouped-gemm/portable/tile.cuh"

class TileBuffer {
  using Buffer = DirectStoreBuffer;
  static_assert(Buffer::COLS == WARP_COLS);

 public:
  DEVICE void put(const Accumulators& accumulators) {
    UNROLL for (u32 strip = 0; strip < ROW_STRIPS; ++strip) {
      const u32 index = (warp_row() / Buffer::ROWS + strip * STRIP / Buffer::ROWS) * WARPS_ACROSS;
      buffers[index + warp_col() / Buffer::COLS].put_rows(accumulators[strip], strip * STRIP % Buffer::ROWS);
    }
  }

  // Warpgroups take turns at the buffers.
  DEVICE void store(const Params& p, const WorkTile& tile) {
    const Problem& problem = tile.problem;
    const Matrix out = p.out.matrix<OUT_STORAGE>(problem);
    const bool in_lines = !GELU && !ACCUMULATE && (reinterpret_cast<u64>(out.data) | out.pitch) % 16 == 0;
    const u32 used = ceil_div(tile.rows, Buffer::ROWS) * WARPS_ACROSS;
    NO_UNROLL for (u32 index = threadIdx.x / WARPGROUP; index < used; index += THREADS / WARPGROUP) {
      const u32 top = index / WARPS_ACROSS * Buffer::ROWS, col = tile.col + index % WARPS_ACROSS * Buffer::COLS;
      if (in_lines && col + Buffer::COLS <= problem.n) {
        buffers[index].store_lines(out, tile.row + top, tile.rows - top, col);
      } else {
        buffers[index].store(p, problem, tile.row + top, tile.rows - top, col);
      }
    }
  }

 private:
  Buffer buffers[TILE / Buffer::ROWS * WARPS_ACROSS];
};
