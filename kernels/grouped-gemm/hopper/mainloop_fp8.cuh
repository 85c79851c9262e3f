// The mainloop for FP8. The tensor core keeps too few bits for a long sum, and scales change with every k-block.
// So each k-block is summed apart, then promoted: scaled and added in F32, while the other consumer multiplies.
// The partial sums need registers too, so the highest tiles take two turns at a k-block.
#pragma once
#include "grouped-gemm/hopper/stage_reader.cuh"

class MainloopFp8 {
 public:
  static constexpr bool OVERWRITES = false;

  DEVICE MainloopFp8(SharedStorage& shared, u32 consumer) : shared(shared), stages(shared), consumer(consumer) {}

  template <u32 COUNT> DEVICE void multiply(const WorkTile& tile, float (&accumulators)[COUNT]) {
    NO_UNROLL for (u32 i = 0; i < k_blocks_of(tile); ++i, scale_state.advance()) {
      LineScales lines;
      take_turn<0>(accumulators, lines);
      if constexpr (COUNT > TURN) take_turn<TURN>(accumulators, lines);
      arrive_as_warp(shared.scale_pipeline.empty[scale_state.index]);
    }
  }

 private:
  // Which sides of wgmma have a scale for every line.
  static constexpr bool M_SCALED = !SWAP_AB || B::LINE_SCALES, N_SCALED = SWAP_AB || B::LINE_SCALES;
  static constexpr u32 TURN = SWAP_AB ? BLOCK_M / 2 : 64;  // accumulators

  // The scales of this thread's two lines on the M side, in each turn.
  struct LineScales {
    float2 turns[2];
  };

  // Adds to the accumulators from the FIRST on. The first turn fetches `lines` for both.
  template <u32 FIRST, u32 COUNT> DEVICE void take_turn(float (&accumulators)[COUNT], LineScales& lines) {
    constexpr u32 OWN = COUNT - FIRST < TURN ? COUNT - FIRST : TURN, AHEAD = M_SCALED ? 1 : 2;
    const Subtile subtile = subtile_of(consumer, FIRST / SUBTILE_ACCUMULATORS, 2 * COUNT);
    float partial[OWN];
    // A second turn has nothing to wait for, but the branch keeps ptxas from overlapping the turns and spilling.
    stages.wait();
    stages.issue<false>(partial, subtile);

    // As many scales as there are registers for are fetched while the tensor core works.
    if (FIRST == 0) lines = fetch_scales<COUNT>();
    const float2 of_m = lines.turns[FIRST / TURN];
    const ScaleStage& scales = shared.scales[scale_state.index];
    const float4* on_n = reinterpret_cast<const float4*>(SWAP_AB ? scales.a : scales.b + subtile.col) + lane_id() % 4;
    float4 early[AHEAD] = {};
    if (N_SCALED) UNROLL for (u32 run = 0; run < min(OWN / 8, AHEAD); ++run) early[run] = on_n[4 * run];
    wgmma_wait<0>();
    fence_operands(partial);
    if (FIRST + OWN == COUNT) stages.release(stages.advance());

    UNROLL for (u32 run = 0; run < OWN / 8; ++run) {
      const float4 four = run < AHEAD || !N_SCALED ? early[run % AHEAD] : on_n[4 * run];
      const float of_n[4] = {four.x, four.y, four.z, four.w};
      UNROLL for (u32 i = 0; i < 8; ++i) {
        const float m = i / 2 % 2 ? of_m.y : of_m.x, n = of_n[i / 4 * 2 + i % 2];
        const float value = M_SCALED && N_SCALED ? partial[8 * run + i] * m : partial[8 * run + i];
        float& sum = accumulators[FIRST + 8 * run + i];
        sum = fmaf(value, N_SCALED ? n : m, sum);
      }
    }
    fence_operands(accumulators);
  }

  template <u32 COUNT> DEVICE LineScales fetch_scales() {
    shared.scale_pipeline.consumer_wait(scale_state);
    const ScaleStage& scales = shared.scales[scale_state.index];
    LineScales lines{};
    UNROLL for (u32 turn = 0; M_SCALED && turn * TURN < COUNT; ++turn) {
      const Subtile subtile = subtile_of(consumer, turn * TURN / SUBTILE_ACCUMULATORS, 2 * COUNT);
      const float* own = (SWAP_AB ? scales.b + subtile.col : scales.a + subtile.row) + warp_line() + m_line_of(0);
      lines.turns[turn] = {own[0], own[8]};
    }
    return lines;
  }

  SharedStorage& shared;
  StageReader stages;
  const u32 consumer;
  PipelineState<SCALE_STAGES> scale_state;
};
