// The warps of the Hopper kernel that fill the stages.
#pragma once
#include "grouped-gemm/swiglu_exit.cuh"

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
      const u32 depth = depth_of(tile, step);
      full.arrive_expecting(((R_GATHERED ? 0 : boxes) + (C_GATHERED ? 0 : CONSUMERS)) * sizeof(Box));
      UNROLL for (u32 box = 0; !C_GATHERED && box < CONSUMERS; ++box) {
        load_box<1>(stage.c[box], *c.map, box_at<C_DEPTH_MAJOR>(c, column_of(tile, box * BOX_ROWS), depth), full,
                    keep_c);
      }
      NO_UNROLL for (u32 box = (cluster_rank() + step) % CLUSTER; !R_GATHERED && box < boxes; box += CLUSTER) {
        load_box<CLUSTER>(stage.r[box], *r.map, box_at<R_DEPTH_MAJOR>(r, tile.row + box * BOX_ROWS, depth), full);
      }
    }
    if (EXIT == Exit::Swiglu && PASS == Pass::Dgrad) prefetch_saved(p.swiglu, tile);
  }
}

// The scales of one operand of a tile, COUNT lines to a lane. The warp shares its scheduler with consumers that
// are short of issue slots, so all that can be is worked out once.
template <u32 COUNT> class LaneScales {
 public:
  // Lines from `end` on repeat the last.
  DEVICE LaneScales(const ScaleView& view, u32 first, u32 end) : view(view) {
    UNROLL for (u32 i = 0; i < COUNT; ++i) offsets[i] = view.offset_of(min(first + i * WARP + lane_id(), end - 1)),
                                           values[i] = 1;
  }

  DEVICE void fetch(u32 step) {
    if (!view.first) return;
    const float* first = view.first + u64(step) * view.step_stride;
    UNROLL for (u32 i = 0; i < COUNT; ++i) values[i] = load<float>(advanced(first, offsets[i], sizeof(float)));
  }

  template <bool ON_M> DEVICE void put(float* scales, float factor) const {
    UNROLL for (u32 i = 0; i < COUNT; ++i) scales[i * WARP + StepScales::place_of<ON_M>(lane_id())] =
        values[i] * factor;
  }

  float values[COUNT];

 private:
  const ScaleView view;
  u32 offsets[COUNT];
};

// A ragged start breaks TMA's alignment on a row of scales, so two warps load them, taking turns. Each
// has its loads in flight before it waits for the slot.
DEVICE void load_scales(const Params& p, Shared& shared, u32 turn) {
  static_assert(SCALE_SLOTS % 2 == 0);
  TileQueue queue(shared);
  ScalePlace place{turn};
  for (OutputTile tile; queue.pop(tile); turn -= steps_of(tile)) {
    const Problem& problem = tile.problem;
    LaneScales<TILE_ROWS / WARP> r(p.r.scales<R_STORAGE>(problem, problem.rows), tile.row, tile.row + tile.rows);
    LaneScales<C_LINE_SCALES ? TILE_COLS / WARP : 1> c(p.c.scales<C_STORAGE>(problem, problem.cols), tile.col,
                                                       problem.cols);

    NO_UNROLL for (; turn < steps_of(tile); turn += 2, place.advance(), place.advance()) {
      r.fetch(depth_step(tile, turn)), c.fetch(depth_step(tile, turn));
      shared.scaled.await_empty(place);
      r.put<ROWS_ON_M>(shared.scales[place.slot].r, C_LINE_SCALES ? 1 : c.values[0]);
      if (C_LINE_SCALES) c.put<!ROWS_ON_M>(shared.scales[place.slot].c, 1);
      __syncwarp();
      if (lane_id() == 0) shared.scaled.full[place.slot].arrive();
    }
  }
}
