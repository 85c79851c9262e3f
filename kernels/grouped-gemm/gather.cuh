// The two warps of the Hopper kernel that load tokens by index, which Hopper's TMA cannot do. Eight
// lanes copy one row of a box, and the warps take turns at four rows. Their own instructions are what
// limits them, so a row must be whole chunks of 16 bytes.
#pragma once
#include "grouped-gemm/pipeline.cuh"

// This warp's 32 of 64 tokens: where each lies in the source, one in each lane.
class Sources {
 public:
  // Starts loading the indices of the group's tokens from `first` on. Those from `end` on are not wanted.
  DEVICE void fetch(const Operand& operand, const Problem& problem, u32 first, u32 end) {
    const u32 token = first + lane_id() / 4 * 8 + warp_id() % 2 * 4 + lane_id() % 4;
    wanted = token < end;
    if (wanted) index = operand.index(problem.start + token);
  }

  // Waits for them, and starts copying their columns from `col` on into COUNT boxes.
  template <u32 COUNT> DEVICE void copy(const Params& p, const Operand& operand, Box* boxes, u32 col) const {
    const Matrix& source = operand.side.data;
    const u32 own = wanted ? operand.checked(p.groups, index) : NONE;
    const u32 chunk = lane_id() % 8, first_row = warp_id() % 2 * 4 + lane_id() / 8;
    const u8* column = source.data + 2 * u64(col + 8 * chunk);
    UNROLL for (u32 i = 0; i < BOX_ROWS / 8; ++i) {
      const u32 row = from_lane(own, 4 * i + lane_id() / 8);
      const u8* first = advanced(column, row, source.pitch);
      UNROLL for (u32 box = 0; box < COUNT; ++box) {
        // The swizzle repeats every eight rows.
        uint4* target = &boxes[box].chunk(first_row, chunk) + 8 * i * (BOX_BYTES / 16);
        const bool inside = row != NONE && col + 8 * chunk + box * BOX_ROWS < source.cols;
        copy_async_or_zero(*target, first + box * BOX_BYTES, inside);
      }
    }
  }

 private:
  u32 index;
  bool wanted;
};

// Where the tokens are the tile's rows, their indices serve every step.
DEVICE void gather_rows(const Params& p, Shared& shared, const OutputTile& tile, StepPlace& place) {
  constexpr u32 BOXES = TILE_ROWS / BOX_ROWS;
  Sources sources[BOXES];
  UNROLL for (u32 box = 0; box < BOXES; ++box) {
    sources[box].fetch(p.r, tile.problem, tile.row + box * BOX_ROWS, tile.row + tile.rows);
  }
  NO_UNROLL for (u32 step = 0; step < steps_of(tile); ++step, place.advance()) {
    shared.steps.await_empty(place);
    UNROLL for (u32 box = 0; box < BOXES; ++box) {
      if (box * BOX_ROWS < tile.rows)
        sources[box].copy<1>(p, p.r, &shared.stages[place.slot].r[box], depth_of(tile, step));
    }
    shared.steps.full[place.slot].arrive_after_copies();
  }
}

// Where they are the depth, each step has its own. Fetching takes about as long as a step, so it is done for several.
DEVICE void gather_depth(const Params& p, Shared& shared, const OutputTile& tile, StepPlace& place) {
  constexpr u32 BATCH = R_GATHERED && C_GATHERED ? 2 : 4;
  NO_UNROLL for (u32 first = 0; first < steps_of(tile); first += BATCH) {
    Sources r[BATCH], c[BATCH];
    UNROLL for (u32 i = 0; i < BATCH; ++i) {
      if (R_GATHERED) r[i].fetch(p.r, tile.problem, depth_of(tile, first) + i * STEP_DEPTH, tile.problem.depth);
      if (C_GATHERED) c[i].fetch(p.c, tile.problem, depth_of(tile, first) + i * STEP_DEPTH, tile.problem.depth);
    }
    UNROLL for (u32 i = 0; i < BATCH; ++i) {
      if (first + i == steps_of(tile)) break;
      shared.steps.await_empty(place);
      if (R_GATHERED) r[i].copy<TILE_ROWS / BOX_ROWS>(p, p.r, shared.stages[place.slot].r, tile.row);
      if (C_GATHERED) c[i].copy<CONSUMERS>(p, p.c, shared.stages[place.slot].c, tile.col);
      shared.steps.full[place.slot].arrive_after_copies();
      place.advance();
    }
  }
}

DEVICE void gather_tokens(const Params& p, Shared& shared) {
  TileQueue queue(shared);
  StepPlace place;
  for (OutputTile tile; queue.pop(tile);) {
    if constexpr (R_DEPTH_MAJOR) {
      gather_rows(p, shared, tile, place);
    } else {
      gather_depth(p, shared, tile, place);
    }
  }
  commit_copies();
  await_copies<0>();
}
