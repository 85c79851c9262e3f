// The two warps that load FP8 scales. A ragged start breaks TMA's alignment on a row of scales, so they pass through
// registers. The warps take turns at the k-blocks, and each has its loads in flight before it waits for the stage.
#pragma once
#include "common/memory.cuh"
#include "grouped-gemm/hopper/shared_storage.cuh"

// The scales of one operand of a tile, COUNT lines to a lane. The warp shares its scheduler with consumers that
// are short of issue slots, so all that can be is worked out once.
template <u32 COUNT> class LaneScales {
 public:
  // Lines from `end` on repeat the last.
  DEVICE LaneScales(const ScaleView& view, u32 first, u32 end) : view(view) {
    UNROLL for (u32 i = 0; i < COUNT; ++i) {
      offsets[i] = view.offset_of(min(first + i * WARP + lane_id(), end - 1));
      values[i] = 1;
    }
  }

  DEVICE void fetch(u32 k_block) {
    if (!view.first) return;
    const float* first = view.first + u64(k_block) * view.k_block_stride;
    UNROLL for (u32 i = 0; i < COUNT; ++i) values[i] = load<float>(advanced(first, offsets[i], sizeof(float)));
  }

  template <bool ON_M> DEVICE void put(float* scales, float factor) const {
    UNROLL for (u32 i = 0; i < COUNT; ++i) scales[i * WARP + ScaleStage::place_of<ON_M>(lane_id())] =
        values[i] * factor;
  }

  float values[COUNT];

 private:
  const ScaleView view;
  u32 offsets[COUNT];
};

class ScaleProducer {
  static_assert(SCALE_STAGES % 2 == 0);

 public:
  // `warp` is 0 or 1.
  DEVICE explicit ScaleProducer(u32 warp) : next(warp), state{warp} {}

  DEVICE void load(const Params& p, SharedStorage& shared, const WorkTile& tile) {
    const Problem& problem = tile.problem;
    LaneScales<BLOCK_M / WARP> a(p.a.scales<A::STORAGE>(problem, problem.m), tile.row, tile.row + tile.rows);
    LaneScales<B::LINE_SCALES ? BLOCK_N / WARP : 1> b(p.b.scales<B::STORAGE>(problem, problem.n), tile.col, problem.n);

    NO_UNROLL for (; next < k_blocks_of(tile); next += 2, state.advance(), state.advance()) {
      a.fetch(k_block_at(tile, next)), b.fetch(k_block_at(tile, next));
      shared.scale_pipeline.producer_acquire(state);
      ScaleStage& stage = shared.scales[state.index];
      a.put<!SWAP_AB>(stage.a, B::LINE_SCALES ? 1 : b.values[0]);
      if (B::LINE_SCALES) b.put<SWAP_AB>(stage.b, 1);
      arrive_as_warp(shared.scale_pipeline.full[state.index]);
    }
    next -= k_blocks_of(tile);
  }

 private:
  u32 next;  // this warp's next k-block, counted from the tile's first
  PipelineState<SCALE_STAGES> state;
};
