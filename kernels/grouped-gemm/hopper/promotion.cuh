// Promotion adds a k-block's partial sums to the accumulators, each times the scales of its row and its column.
//
// FP8 wgmma at full rate leaves its SM time for about one more instruction for each sum. A second multiplication or a
// load for each slows the product by a third, so the policies differ in how they avoid those. The mainloop is unrolled
// by UNROLLED k-blocks, and in each turn of up to TURN sums calls:
//
//   multiply<INDEX>(stage, subtile, overwrite, issue)   has `issue` start the partial sums, commits them, and gets the
//                                                       scales. `overwrite` is an `opaque_zero`
//   apply(stage, partial, accumulators)                 once the wgmmas have ended
#pragma once
#include "grouped-gemm/hopper/shared_storage.cuh"

// The scales of this thread's two lines on the M side, where `scales` starts at its subtile.
DEVICE float2 scales_on_m(const float* scales) {
  return {scales[warp_line() + m_line_of(0)], scales[warp_line() + m_line_of(2)]};
}

// Only rows have scales of their own, and they are on the M side: two for each thread.
class RowPromotion {
 public:
  static constexpr u32 TURN = 2 * SUBTILE_ACCUMULATORS, UNROLLED = 4;

  template <u32 INDEX, class Issue>
  DEVICE void multiply(const ScaleStage& stage, Subtile subtile, u32 overwrite, Issue issue) {
    issue(), wgmma_commit();
    rows[0] = rows[1] = scales_on_m(stage.a + subtile.row);
    UNROLL for (u32 side = 0; HALF_SCALES && side < 2; ++side) {
      const float of_b = stage.b[subtile.col / BOX_ROWS | side];
      rows[side].x *= of_b, rows[side].y *= of_b;
    }
  }

  template <u32 COUNT> DEVICE void apply(const ScaleStage& stage, const float* partial, float* accumulators) const {
    UNROLL for (u32 i = 0; i < COUNT; ++i) {
      const float2 own = rows[i / SUBTILE_ACCUMULATORS];
      accumulators[i] = fmaf(partial[i], i / 2 % 2 ? own.y : own.x, accumulators[i]);
    }
  }

 private:
  float2 rows[2];  // for each subtile of the turn
};

// Rows and columns both have scales, as in wgrad. The tensor core forms their outer product, which takes a quarter of
// the time of the partial sums and arrives in the same layout. Each scale is split into two TF32 terms:
//
//   [x x x x | x' x' x' x'] . [y y' 0 0 | y y' 0 0] = (x + x') (y + y')
//
// Two terms hold 22 of a scale's 24 bits.
class OuterProductPromotion {
 public:
  static constexpr u32 TURN = SUBTILE_ACCUMULATORS, UNROLLED = 1;

  template <u32 INDEX, class Issue>
  DEVICE void multiply(const ScaleStage& stage, Subtile subtile, u32 overwrite, Issue issue) {
    // An odd subtile lies beside the one before it.
    if (INDEX % 2 == 0) {
      const float2 high = scales_on_m(stage.a + subtile.row);
      rows[0] = high.x, rows[1] = high.y, rows[2] = tf32_remainder(high.x), rows[3] = tf32_remainder(high.y);
      fence_operands<4>(rows);
    }
    issue();
    wgmma_tf32(products, rows, repeated_chunks(stage.b + 4 * subtile.col), overwrite);
    wgmma_commit();
  }

  template <u32 COUNT> DEVICE void apply(const ScaleStage& stage, const float* partial, float* accumulators) {
    fence_operands<TURN>(products);
    UNROLL for (u32 i = 0; i < TURN; ++i) accumulators[i] = fmaf(partial[i], products[i], accumulators[i]);
  }

 private:
  float rows[4];
  float products[TURN];
};

// For low tiles, whose time goes to loading B. Rows are on the N side, so their scales are read four at a time as
// they are needed.
class SwappedPromotion {
 public:
  static constexpr u32 TURN = BLOCK_M / 2, UNROLLED = 1;

  template <u32 INDEX, class Issue>
  DEVICE void multiply(const ScaleStage& stage, Subtile subtile, u32 overwrite, Issue issue) {
    issue(), wgmma_commit();
    if (B::LINE_SCALES) cols = scales_on_m(stage.b + subtile.col);
    if (HALF_SCALES) cols.x = stage.b[subtile.col / BOX_ROWS];
    UNROLL for (u32 run = 0; run < AHEAD; ++run) early[run] = rows_of(stage, run);
  }

  template <u32 COUNT> DEVICE void apply(const ScaleStage& stage, const float* partial, float* accumulators) const {
    UNROLL for (u32 run = 0; run < COUNT / 8; ++run) {
      const float4 four = run < AHEAD ? early[run % AHEAD] : rows_of(stage, run);
      float rows[4] = {four.x, four.y, four.z, four.w};
      if (HALF_SCALES) UNROLL for (float& row : rows) row *= cols.x;
      UNROLL for (u32 j = 0, i = 8 * run; j < 8; ++j, ++i) {
        const float value = B::LINE_SCALES ? partial[i] * (j / 2 % 2 ? cols.y : cols.x) : partial[i];
        accumulators[i] = fmaf(value, rows[j / 4 * 2 + j % 2], accumulators[i]);
      }
    }
  }

 private:
  // As many runs as there are registers for are fetched early.
  static constexpr u32 AHEAD = B::LINE_SCALES ? 1 : 2;

  // This thread's four of a run of 16 rows.
  static DEVICE float4 rows_of(const ScaleStage& stage, u32 run) {
    return reinterpret_cast<const float4*>(stage.a)[4 * run + lane_id() % 4];
  }

  float2 cols;
  float4 early[AHEAD];
};
