// The warps of the Hopper kernel that fill the stages.
#pragma once
#include "grouped-gemm/pipeline.cuh"

template <bool DEPTH_MAJOR> DEVICE BoxPlace box_at(const Mapped& operand, u32 line, u32 depth) {
  return operand.origin.moved(DEPTH_MAJOR ? depth : line, DEPTH_MAJOR ? line : depth);
}

// The blocks of a cluster need the same boxes of R, so each loads its share for all of them. A low
// tile's last box runs into the next group, whose rows only feed sums that are dropped.
DEVICE void load_operands(const Params& p, Shared& shared) {
  TileQueue queue(shared);
  StepPlace place;
  for (OutputTile tile; queue.pop(tile);) {
    const Mapped r = mapped<R_STORAGE, R_DEPTH_MAJOR>(p.r, p.r_map, tile.problem);
    const Mapped c = mapped<C_STORAGE, C_DEPTH_MAJOR>(p.c, p.c_map, tile.problem);
    const u32 boxes = ceil_div(tile.rows, BOX_ROWS);
    // No other tile needs the C of a group that is one tile high.
    const Keep keep_c = tile.rows == tile.problem.rows ? Keep::Briefly : Keep::Normal;

    NO_UNROLL for (u32 step = 0; step < steps_of(tile); ++step, place.advance()) {
      shared.steps.await_empty(place);
      if (!elect_one()) continue;
      Stage& stage = shared.stages[place.slot];
      Barrier& full = shared.steps.full[place.slot];
      const u32 depth = depth_step(tile, step) * STEP_DEPTH - leading_zeros(tile);
      full.arrive_expecting((CONSUMERS + boxes) * sizeof(Box));
      UNROLL for (u32 box = 0; box < CONSUMERS; ++box) {
        load_box<1>(stage.c[box], *c.map, box_at<C_DEPTH_MAJOR>(c, tile.col + box * BOX_ROWS, depth), full, keep_c);
      }
      NO_UNROLL for (u32 box = (cluster_rank() + step) % CLUSTER; box < boxes; box += CLUSTER) {
        load_box<CLUSTER>(stage.r[box], *r.map, box_at<R_DEPTH_MAJOR>(r, tile.row + box * BOX_ROWS, depth), full);
      }
    }
  }
}

// A ragged start breaks TMA's alignment on a row of scales, so two warps load them, taking turns. Each
// has its loads in flight before it waits for the stage.
DEVICE void load_scales(const Params& p, Shared& shared, u32 turn) {
  TileQueue queue(shared);
  StepPlace place;
  for (OutputTile tile; queue.pop(tile);) {
    const Problem& problem = tile.problem;
    const ScaleView r = p.r.scales<R_STORAGE>(problem, problem.rows), c = p.c.scales<C_STORAGE>(problem, problem.cols);

    NO_UNROLL for (u32 step = 0; step < steps_of(tile); ++step, place.advance(), turn ^= 1) {
      if (turn) continue;
      float of_rows[TILE_ROWS / WARP], of_cols[C_LINE_SCALES ? TILE_COLS / WARP : 1];
      UNROLL for (u32 i = 0; i < TILE_ROWS / WARP; ++i) of_rows[i] =
          r.at(tile.row + min(i * WARP + lane_id(), tile.rows - 1), depth_step(tile, step));
      UNROLL for (u32 i = 0; i < sizeof(of_cols) / sizeof(float); ++i) {
        of_cols[i] = c.at(min(tile.col + i * WARP + lane_id(), problem.cols - 1), depth_step(tile, step));
      }

      shared.steps.await_empty(place);
      StageScales& scales = shared.scales[place.slot];
      UNROLL for (u32 i = 0; i < TILE_ROWS / WARP; ++i) {
        scales.r[i * WARP + StageScales::place_of(lane_id())] = C_LINE_SCALES ? of_rows[i] : of_rows[i] * of_cols[0];
      }
      if constexpr (C_LINE_SCALES) {
        UNROLL for (u32 i = 0; i < TILE_COLS / WARP; ++i) scales.c[i * WARP + lane_id()] = of_cols[i];
      }
      __syncwarp();
      if (lane_id() == 0) shared.steps.full[place.slot].arrive();
    }
  }
}
