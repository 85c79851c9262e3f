// What the forward pass saved, for an epilogue that differentiates the activation. It passes through the stages after a
// tile's last k-block, 64 rows at a time. So TMA brings it while the mainloop ends, and it takes no registers.
#pragma once
#include "grouped-gemm/hopper/shared_storage.cuh"
#include "grouped-gemm/hopper/tma_view.cuh"

using Units = SwigluUnits<Half, ACTIVATION, GATE_UP>;

// Side by side, its boxes are laid out like rows of a product that has only its UNITS.
struct SavedStage {
  // The lowest tiles have stages too small for all their units, so each consumer gets one of its own.
  static constexpr u32 PARTS = sizeof(Stage) < CONSUMERS * Units::LINES * sizeof(Box) ? CONSUMERS : 1;
  static constexpr u32 UNITS = BLOCK_N / PARTS, BOXES = Units::LINES * UNITS / BOX_ROWS;
  Box boxes[BOXES];

  static DEVICE SavedStage& at(SharedStorage& shared, u32 stage) {
    return reinterpret_cast<SavedStage&>(shared.stages[stage]);
  }

  // Starts filling it as the tile's `i`-th, from one thread. The output's descriptor is that of `saved`.
  DEVICE void load(const Params& p, const WorkTile& tile, u32 i, Barrier& full) {
    constexpr u32 IN_A_BLOCK = UNITS / BOX_ROWS;
    const TmaView<Storage::Packed> saved(p.out, p.out_map, tile.problem);
    const u32 row = tile.row + i / PARTS * BOX_ROWS, unit = tile.col + i % PARTS * UNITS;
    full.arrive_expecting(sizeof(boxes));
    UNROLL for (u32 box = 0; box < BOXES; ++box) {
      const u32 block = Units::block_column(tile.problem.n, unit, box / IN_A_BLOCK, UNITS);
      const Coord at = saved.at(row, block + box % IN_A_BLOCK * BOX_ROWS);
      tma_load<1>(boxes[box], saved.map, at, full, CacheHint::EvictFirst);
    }
  }
};
static_assert(!READS_SAVED || sizeof(SavedStage) <= sizeof(Stage));

// How many of them follow a tile's k-blocks. Every producer passes through these too.
DEVICE u32 saved_stages_of(const WorkTile& tile) {
  return READS_SAVED ? SavedStage::PARTS * ceil_div(tile.rows, BOX_ROWS) : 0;
}
