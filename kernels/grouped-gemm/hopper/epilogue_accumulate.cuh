// Adds to a 16-bit output. TMA could add in that type, but would round twice. So the old tile is loaded into the boxes
// while the mainloop runs, and the sums go back into the same boxes.
#pragma once
#include "grouped-gemm/hopper/epilogue.cuh"

class AccumulateEpilogue : public TmaStoreEpilogue {
 public:
  using TmaStoreEpilogue::TmaStoreEpilogue;

  DEVICE void begin(const Params& p, const WorkTile& tile) {
    // The boxes are free once TMA and all threads have stored the tile before.
    const bool leads = threadIdx.x % WARPGROUP == 0;
    if (leads) tma_store_wait<0>();
    sync_named<WARPGROUP>(consumer);
    staged = 0;
    if (!leads) return;

    const OutView out(p.out, p.out_map, tile.problem);
    const u32 boxes = ceil_div(tile.rows, BOX_ROWS);
    Barrier& full = shared.source_full[consumer];
    full.arrive_expecting(boxes * sizeof(Box));
    NO_UNROLL for (u32 index = 0; index < boxes; ++index) {
      const Subtile subtile = subtile_of(consumer, index, tile.rows);
      const Coord at = out.at(tile.row + subtile.row, tile.col + subtile.col);
      tma_load<1>(shared.epilogue[consumer].boxes[index], out.map, at, full, CacheHint::EvictFirst);
    }
  }

  template <u32 COUNT> DEVICE void take(const float (&accumulators)[COUNT]) {
    static_assert(COUNT <= EPILOGUE_STAGES * SUBTILE_ACCUMULATORS, "each subtile needs a box");
    shared.source_full[consumer].wait(phase);
    phase ^= 1;
    float sums[COUNT];
    UNROLL for (u32 run = 0; run < COUNT / 8; ++run) {
      const Fragment old = ldmatrix<SWAP_AB>(own_chunk(shared.epilogue[consumer].boxes[run / 4], run % 4));
      UNROLL for (u32 j = 0, i = 8 * run; j < 8; ++j, ++i) {
        sums[i] = accumulators[i] + Half::decode(old.words[j / 2], j % 2);
      }
    }
    TmaStoreEpilogue::take(sums);
  }

 private:
  u32 phase = 0;
};
