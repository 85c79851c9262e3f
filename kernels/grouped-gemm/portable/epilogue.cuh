// The epilogues, which pass a tile through shared memory so that global memory is accessed along rows.
#pragma once
#include "grouped-gemm/direct_store.cuh"
#include "grouped-gemm/portable/tile.cuh"

// For 16-bit results that overwrite whole chunks of 16 bytes. Each warp stores its own part.
class WarpBuffer {
 public:
  static DEVICE bool suits(const Matrix& out, const Problem& problem) {
    const bool is_aligned = (reinterpret_cast<u64>(out.data) | out.pitch) % 16 == 0 && problem.n % 8 == 0;
    return OUT_TYPE::BITS == 16 && !GELU && !ACCUMULATE && is_aligned;
  }

  DEVICE void store(const Accumulators& accumulators, const Matrix& out, const WorkTile& tile) {
    UNROLL for (u32 strip = 0; strip < ROW_STRIPS; ++strip) {
      UNROLL for (u32 i = 0; i < STRIP_ACCUMULATORS; i += 2) {
        u32* words = reinterpret_cast<u32*>(&box.chunk(m_line_of(0), i / 4) + (strip * STRIP + i / 2 % 2 * 8) * 8);
        words[lane_id() % 4] = Half::encode({accumulators[strip][i], accumulators[strip][i + 1]});
      }
    }
    __syncwarp();
    const u32 chunk = lane_id() % 8, col = tile.col + warp_col() + 8 * chunk;
    const u32 rows = col < tile.problem.n ? left_of(tile.rows, warp_row(), WARP_ROWS) : 0;
    u8* address = out.row(tile.row + warp_row() + lane_id() / 8) + col * u64(sizeof(u16));
    UNROLL for (u32 top = 0; top < WARP_ROWS; top += 4, address += 4 * out.pitch) {
      const uint4 line = box.chunk(top + lane_id() / 8, chunk);
      if (top + lane_id() / 8 < rows) ::store(address, line);
    }
  }

 private:
  Box box;
};

// For everything else: the whole tile lies in the direct store's buffers.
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
    const bool is_aligned = (reinterpret_cast<u64>(out.data) | out.pitch) % 16 == 0;
    const bool in_lines = !GELU && !ACCUMULATE && is_aligned;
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
