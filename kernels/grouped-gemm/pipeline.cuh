// The shared memory of the Hopper kernel, through which its warps talk.
#pragma once
#include "grouped-gemm/epilogue.cuh"
#include "grouped-gemm/schedule.cuh"

constexpr u32 CONSUMERS = TILE_COLS / BOX_ROWS;  // warpgroups
constexpr u32 CONSUMER_WARPS = CONSUMERS * WARPGROUP / WARP;
constexpr u32 SCALE_WARPS = FP8 ? 2 : 0;
static_assert(THREADS == (CONSUMERS + 1) * WARPGROUP && TILE_ROWS % BOX_ROWS == 0 && STAGES >= 2);

// One step along the depth.
struct Stage {
  Box c[CONSUMERS];
  Box r[TILE_ROWS / BOX_ROWS];
};

// The scales of one step. Where a single scale covers all of C, it is multiplied into `r` already.
struct StageScales {
  alignas(16) float r[TILE_ROWS];
  float c[C_LINE_SCALES ? TILE_COLS : 4];

  // The four of every 16 rows that one thread has are kept together.
  static DEVICE u32 place_of(u32 row) { return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2; }
};

// A consumer's way out.
union ExitMemory {
  Box boxes[EXIT_BOXES];
  Slice slice;
};

struct Shared {
  Stage stages[STAGES];
  ExitMemory exits[CONSUMERS];
  StageScales scales[FP8 ? STAGES : 1];
  Ring<STAGES> steps;
  Ring<2> queue;
  OutputTile tiles[2];

  DEVICE void init() {
    steps.init(FP8 ? 2 : 1, CLUSTER * CONSUMER_WARPS);
    queue.init(1, 1 + SCALE_WARPS + CONSUMER_WARPS);
    Barrier::publish();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using StepPlace = Ring<STAGES>::Place;

// One warp's end of the queue of tiles. A tile with no rows closes it.
class TileQueue {
 public:
  DEVICE explicit TileQueue(Shared& shared) : shared(shared) {}

  DEVICE void push(const OutputTile& tile) {
    shared.queue.await_empty(place);
    if (lane_id() == 0) shared.tiles[place.slot] = tile, shared.queue.full[place.slot].arrive();
    __syncwarp();
    place.advance();
  }

  DEVICE bool pop(OutputTile& tile) {
    shared.queue.await_full(place);
    tile = shared.tiles[place.slot];
    // The shuffles tell the compiler that what steers the warp is the same in all its lanes.
    tile.rows = from_lane(tile.rows, 0);
    tile.problem.depth = from_lane(tile.problem.depth, 0);
    __syncwarp();
    if (lane_id() == 0) shared.queue.empty[place.slot].arrive();
    place.advance();
    return tile.rows > 0;
  }

 private:
  Shared& shared;
  Ring<2>::Place place;
};

DEVICE u32 steps_of(const OutputTile& tile) { return ceil_div(tile.problem.depth, STEP_DEPTH); }

// Which part of the depth a tile's `step`-th step takes.
DEVICE u32 depth_step(const OutputTile& tile, u32 step) {
  step += tile.first_step;
  return step < steps_of(tile) ? step : step - steps_of(tile);
}

// A ragged depth must be filled with zeros in both operands, since a neighbour's NaN would survive a
// zero in one. TMA cannot end a box at a group's last row, but it gives zeros for negative coordinates.
// So where the depth runs over tokens, the first step starts this far before the group.
DEVICE u32 leading_zeros(const OutputTile& tile) { return R_DEPTH_MAJOR ? 0 : -tile.problem.depth % STEP_DEPTH; }

// The descriptor of a group's matrix, and the origin of that matrix under it.
struct Mapped {
  const TensorMap* map;
  BoxPlace origin;
};

template <Storage STORAGE, bool DEPTH_MAJOR = true>
DEVICE Mapped mapped(const Operand& operand, const TensorMap& map, const Problem& problem) {
  Mapped result{&map};
  if (STORAGE == Storage::Listed)
    result.map = operand.maps + u64(problem.group) * operand.maps_stride, result.map->acquire();
  if (STORAGE == Storage::Stacked) result.origin.slab = problem.group;
  if (STORAGE == Storage::Padded) result.origin.col = problem.padded_start;
  if (STORAGE == Storage::Packed && DEPTH_MAJOR) result.origin.row = problem.start;
  // For `leading_zeros`, the slabs of this descriptor are one row apart, so that a group starts at row 0.
  if (STORAGE == Storage::Packed && !DEPTH_MAJOR) result.origin.slab = problem.start;
  return result;
}
