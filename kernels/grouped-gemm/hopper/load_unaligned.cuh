// The warpgroup that loads both operands where TMA cannot address one of them: see `realign.cuh`. Each warp takes every
// fourth half of a box. It shifts one k-block into place while a later one is in flight, part by part, which keeps L2
// busy meanwhile.
#pragma once
#include "grouped-gemm/hopper/tile_queue.cuh"
#include "grouped-gemm/realign.cuh"

// Those of each stage follow `SharedStorage`, in the order of its boxes.
using StageSpares = Spares[(BLOCK_N + BLOCK_M) / WARP];
static_assert(!REALIGNS || sizeof(SharedStorage) + STAGES * sizeof(StageSpares) <= SHARED_BYTES);

template <class TraitsA, class TraitsB> class UnalignedProducer {
  // A warp has one part of B, and one or two of A.
  static constexpr u32 PARTS = 1 + BLOCK_M / WARPGROUP;
  // Of the other two stages, one is being shifted and one multiplied.
  static constexpr u32 IN_FLIGHT = STAGES - 2;
  static constexpr u32 CHUNKS_AT_ONCE = PROMOTES ? ROW_CHUNKS / 2 : ROW_CHUNKS;

 public:
  DEVICE UnalignedProducer(SharedStorage& shared, u32 warp)
      : shared(shared), spares(reinterpret_cast<StageSpares*>(&shared + 1)), warp(warp) {}

  // Copies stay in flight from tile to tile. Behind short tiles, though, the queue could wait for those very k-blocks.
  DEVICE void run(const Params& p) {
    TileQueue queue(shared);
    for (bool is_open = true; is_open;) {
      WorkTile tile;
      is_open = queue.pop(tile);
      if (is_open) load(p, tile);
      if (!is_open || k_blocks_of(tile) < IN_FLIGHT) drain();
    }
  }

 private:
  DEVICE void load(const Params& p, const WorkTile& tile) {
    const Problem& problem = tile.problem;
    const Source<TraitsA> source_a(p, p.a, problem, problem.m);
    const Source<TraitsB> source_b(p, p.b, problem, problem.n);
    const u32 first_k = k_at(tile, 0);
    RowCopier<TraitsB, true> b(source_b, warp, tile.col, problem.n - tile.col, first_k);
    RowCopier<TraitsA, true> upper(source_a, warp, tile.row, tile.rows, first_k);
    RowCopier<TraitsA, true> lower(source_a, REALIGNING_WARPS + warp, tile.row, tile.rows, first_k);
    const auto for_each_part = [&](auto step) {
      step(0, b), step(1, upper);
      if constexpr (PARTS > 2) step(2, lower);
    };
    for_each_part([&](u32, auto& copier) { copier.fetch_index(first_k); });

    NO_UNROLL for (u32 i = 0; i < k_blocks_of(tile); ++i) {
      const bool shifts = in_flight == IN_FLIGHT;
      RowNote notes[PARTS];
      UNROLL for (u32 part = 0; part < PARTS; ++part) notes[part] = shifts ? place(oldest, part).note() : RowNote{};
      shared.stage_pipeline.producer_acquire(filling);
      for_each_part([&](u32 part, auto& copier) {
        copier.copy(place(filling.index, part), k_at(tile, i)), commit_copies();
        if (!A::K_MAJOR) copier.fetch_index(k_at(tile, i + 1));
        await_copies<PARTS * IN_FLIGHT>(), __syncwarp();
        shift_rows<CHUNKS_AT_ONCE>(place(oldest, part), notes[part]);
      });
      filling.advance(), ++in_flight;
      if (shifts) hand_over();
    }
  }

  DEVICE void drain() {
    await_copies<0>(), __syncwarp();
    while (in_flight > 0) {
      NO_UNROLL for (u32 part = 0; part < PARTS; ++part) {
        shift_rows<CHUNKS_AT_ONCE>(place(oldest, part), place(oldest, part).note());
      }
      hand_over();
    }
  }

  DEVICE void hand_over() {
    fence_async_shared();
    arrive_as_warp(shared.stage_pipeline.full[oldest]);
    oldest = oldest + 1 < STAGES ? oldest + 1 : 0, --in_flight;
  }

  DEVICE RowsPlace place(u32 stage, u32 part) const {
    return {reinterpret_cast<Box*>(&shared.stages[stage]), spares[stage], part * REALIGNING_WARPS + warp};
  }

  SharedStorage& shared;
  StageSpares* const spares;
  const u32 warp;
  PipelineState<STAGES> filling;
  u32 oldest = 0, in_flight = 0;  // the stage of the first k-block that is not yet shifted, and how many those are
};
