// Stores the highest FP8 tiles. A consumer has four subtiles and room for two boxes, and waiting for TMA to read those
// would hold up its next tile. So the other two go where its rows of A were in the last k-block, which the other
// consumer does not read. The mainloop releases that stage during the next tile.
#pragma once
#include "grouped-gemm/hopper/epilogue.cuh"
#include "grouped-gemm/hopper/stage_reader.cuh"

class BorrowingEpilogue : public TmaStoreEpilogue {
 public:
  using TmaStoreEpilogue::TmaStoreEpilogue;

  // The borrowed pair goes first, so `release_lent` need not wait for the other.
  DEVICE void store(const Params& p, const WorkTile& tile, const StageReader& stages) {
    const OutView out(p.out, p.out_map, tile.problem);
    Box* const own = shared.epilogue[consumer].boxes;
    // The mainloop has lent the stage under the same conditions.
    const bool is_high = tile.rows > 2 * BOX_ROWS, has_stage = k_blocks_of(tile) > 0;
    await_boxes();
    if (is_high) {
      store_pair(p, tile, out, 2, has_stage ? shared.stages[stages.last()].a + consumer : own, has_stage ? 2 : 1);
      if (!has_stage) await_boxes();
    }
    store_pair(p, tile, out, 0, own, 1);
  }

 private:
  DEVICE void await_boxes() const {
    if (threadIdx.x % WARPGROUP == 0) tma_store_wait<0>();
    sync_named<WARPGROUP>(consumer);
  }

  // Stores two subtiles from the `first`, through boxes that are `stride` apart.
  DEVICE void store_pair(const Params& p, const WorkTile& tile, const OutView& out, u32 first, Box* boxes, u32 stride) {
    const auto exists = [&](u32 i) { return i == 0 || (first + i) * BOX_ROWS < tile.rows; };
    UNROLL for (u32 i = 0; i < 2; ++i) {
      if (exists(i)) put(first + i, boxes[i * stride]);
    }
    fence_async_shared();
    sync_named<WARPGROUP>(consumer);
    UNROLL for (u32 i = 0; i < 2; ++i) {
      const Subtile subtile = subtile_of(consumer, first + i, tile.rows);
      if (exists(i)) store_box(p, tile, out, boxes[i * stride], subtile.row, tile.col + subtile.col);
    }
    if (threadIdx.x % WARPGROUP == 0) tma_store_commit();
  }
};
