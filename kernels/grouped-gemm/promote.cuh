// The FP8 product. The tensor core keeps too few bits for a long sum, and scales change with every step.
// So each step is summed apart, then scaled and added in F32 while the other consumer multiplies. A
// step's own sums need registers too, so the highest tiles take two turns at it.
#pragma once
#include "grouped-gemm/multiply.cuh"

class Promoter : Multiplier {
 public:
  using Multiplier::Multiplier;

  // Adds the product to `sums`.
  template <u32 COUNT> DEVICE void multiply(const OutputTile& tile, float (&sums)[COUNT]) {
    NO_UNROLL for (u32 step = 0; step < steps_of(tile); ++step, place.advance(), scale_place.advance()) {
      LineScales lines;
      take_turn<0>(sums, lines);
      if constexpr (COUNT > TURN) take_turn<TURN>(sums, lines);
      __syncwarp();
      if (lane_id() == 0) shared.scaled.empty[scale_place.slot].arrive();
    }
  }

 private:
  // Which sides of wgmma have a scale for every line.
  static constexpr bool M_SCALED = ROWS_ON_M || C_LINE_SCALES, N_SCALED = !ROWS_ON_M || C_LINE_SCALES;
  static constexpr u32 TURN = ROWS_ON_M ? 64 : TILE_ROWS / 2;  // sums

  // The scales of this thread's two lines on the M side, in each turn.
  struct LineScales {
    float2 turns[2];
  };

  // Adds to the sums from the FIRST on. The first turn fetches `lines` for both.
  template <u32 FIRST, u32 COUNT> DEVICE void take_turn(float (&sums)[COUNT], LineScales& lines) {
    constexpr u32 OWN = COUNT - FIRST < TURN ? COUNT - FIRST : TURN, AHEAD = M_SCALED ? 1 : 2;
    const Piece piece = piece_of(consumer, FIRST / PIECE_SUMS, 2 * COUNT);
    float part[OWN];
    // A second turn has nothing to wait for, but the branch keeps ptxas from overlapping the turns and spilling.
    await_stage();
    issue<false>(part, piece);

    // As many scales as there are registers for are fetched while the tensor core works.
    if (FIRST == 0) lines = fetch_scales<COUNT>();
    const float2 of_m = lines.turns[FIRST / TURN];
    const StepScales& scales = shared.scales[scale_place.slot];
    const float4* on_n = reinterpret_cast<const float4*>(ROWS_ON_M ? scales.c + piece.col : scales.r) + lane_id() % 4;
    float4 early[AHEAD] = {};
    if (N_SCALED) UNROLL for (u32 run = 0; run < min(OWN / 8, AHEAD); ++run) early[run] = on_n[4 * run];
    wgmma_wait<0>();
    pin(part);
    if (FIRST + OWN == COUNT) release(place.slot);

    UNROLL for (u32 run = 0; run < OWN / 8; ++run) {
      const float4 four = run < AHEAD || !N_SCALED ? early[run % AHEAD] : on_n[4 * run];
      const float of_n[4] = {four.x, four.y, four.z, four.w};
      UNROLL for (u32 i = 0; i < 8; ++i) {
        const float m = i / 2 % 2 ? of_m.y : of_m.x, n = of_n[i / 4 * 2 + i % 2];
        const float value = M_SCALED && N_SCALED ? part[8 * run + i] * m : part[8 * run + i];
        float& sum = sums[FIRST + 8 * run + i];
        sum = fmaf(value, N_SCALED ? n : m, sum);
      }
    }
    pin(sums);
  }

  template <u32 COUNT> DEVICE LineScales fetch_scales() {
    shared.scaled.await_full(scale_place);
    const StepScales& scales = shared.scales[scale_place.slot];
    LineScales lines{};
    UNROLL for (u32 turn = 0; M_SCALED && turn * TURN < COUNT; ++turn) {
      const Piece piece = piece_of(consumer, turn * TURN / PIECE_SUMS, 2 * COUNT);
      const float* own = (ROWS_ON_M ? scales.r + piece.row : scales.c + piece.col) + own_line();
      lines.turns[turn] = {own[0], own[8]};
    }
    return lines;
  }

  ScalePlace scale_place;
};
