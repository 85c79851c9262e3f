// The two warps that load FP8 scales. A ragged start breaks TMA's alignment on a row of scales, so they pass through
// registers. The warps take turns at the k-blocks, and each has its loads in flight before it waits for a buffer.
#pragma once
#include "common/memory.cuh"
#include "grouped-gemm/hopper/load_saved.cuh"
#include "grouped-gemm/scale_view.cuh"

// The scales of one operand of a tile, COUNT lines to a lane. The warp shares its scheduler with consumers that
// are short of issue slots, so the usual scales take a single address.
template <u32 COUNT, class View = ScaleView> class LaneScales {
 public:
  // Lines from `end` on feed only accumulators that are dropped.
  DEVICE LaneScales(const View& view, u32 first, u32 end)
      : view(view), line(COUNT > 1 ? first + lane_id() : first), end(end) {
    UNROLL for (float& value : values) value = 1;
  }

  DEVICE void fetch(u32 k_block) { fetch(view, k_block); }

  template <class S> DEVICE void fetch(const StoredScaleView<S>& view, u32 k_block) {
    // The shuffle keeps these addresses from being held in registers.
    const u32 own = COUNT > 1 ? from_lane(line, lane_id()) : line;
    UNROLL for (u32 i = 0; i < COUNT; ++i) values[i] = view.at(min(own + i * WARP, end - 1), k_block);
  }

  DEVICE void fetch(const ScaleView& view, u32 k_block) {
    if (!view.first) return;
    const float* first = view.first + u64(k_block) * view.k_block_stride;
    if (COUNT > 1 && view.is_per_line()) {
      const float* own = advanced(first, line, sizeof(float));
      UNROLL for (u32 i = 0; i < COUNT; ++i) {
        if (i32(end - line) > i32(i * WARP)) values[i] = load<float>(own + i * WARP);
      }
    } else if (COUNT > 1) {
      // The shuffle keeps these offsets from being held in registers, which the usual case needs.
      const u32 own = from_lane(line, lane_id());
      UNROLL for (u32 i = 0; i < COUNT; ++i) {
        values[i] = load<float>(first + view.offset_of(min(own + i * WARP, end - 1)));
      }
    } else {
      values[0] = load<float>(first + view.offset_of(min(line, end - 1)));
    }
  }

  template <bool ON_M> DEVICE void put(float* scales, float factor) const {
    UNROLL for (u32 i = 0; i < COUNT; ++i) {
      scales[i * WARP + ScaleStage::place_of<ON_M>(lane_id())] = values[i] * factor;
    }
  }

  // As a chunk for each line, whose first half takes the scale's two TF32 terms.
  DEVICE void put_split(float* chunks) const {
    UNROLL for (u32 i = 0; i < COUNT; ++i) {
      reinterpret_cast<float2*>(chunks)[2 * (i * WARP + lane_id())] = {values[i], tf32_remainder(values[i])};
    }
    fence_async_shared();
  }

  float values[COUNT];

 private:
  const View view;
  const u32 line, end;
};

class ScaleProducer {
  static_assert(SCALE_STAGES % 2 == 0);

 public:
  // `warp` is 0 or 1.
  DEVICE ScaleProducer(SharedStorage& shared, u32 warp) : next(warp), state{warp}, of_stage{warp} {
    NO_UNROLL for (u32 stage = warp; OUTER_SCALES && stage < SCALE_STAGES; stage += 2) {
      NO_UNROLL for (u32 i = lane_id(); i < 4 * BLOCK_N; i += WARP) shared.scales[stage].b[i] = 0;
    }
    __syncwarp();
  }

  DEVICE void load(const Params& p, SharedStorage& shared, const WorkTile& tile) {
    const Problem& problem = tile.problem;
    LaneScales<BLOCK_M / WARP> a(scales_of<A>(p.a, problem, problem.m), tile.row, tile.row + tile.rows);
    auto b_view = scales_of<B>(p.b, problem, problem.n);
    const u32 col = column_of(tile, HALF_SCALES ? lane_id() % 2 * BOX_ROWS : 0);
    LaneScales<B::LINE_SCALES ? BLOCK_N / WARP : 1, decltype(b_view)> b(b_view, col, problem.n);

    const u32 stages = k_blocks_of(tile) + saved_stages_of(tile);
    NO_UNROLL for (; next < stages; advance(), advance()) {
      if (!READS_SAVED || next < k_blocks_of(tile)) a.fetch(k_block_at(tile, next)), b.fetch(k_block_at(tile, next));
      shared.scale_pipeline.producer_acquire(state);
      ScaleStage& stage = shared.scales[state.index];
      a.put<!SWAP_AB>(stage.a, B::LINE_SCALES || HALF_SCALES ? 1 : b.values[0]);
      if (HALF_SCALES && lane_id() < 2) stage.b[lane_id()] = b.values[0];
      if (OUTER_SCALES) b.put_split(stage.b);
      if (B::LINE_SCALES && SWAP_AB) b.put<true>(stage.b, 1);
      arrive_as_warp(shared.stage_pipeline.full[of_stage.index]);
    }
    next -= stages;
  }

 private:
  DEVICE void advance() { ++next, state.advance(), of_stage.advance(); }

  u32 next;  // this warp's next k-block, counted from the tile's first
  PipelineState<SCALE_STAGES> state;
  PipelineState<STAGES> of_stage;
};
