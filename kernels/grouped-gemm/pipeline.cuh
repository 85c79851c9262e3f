// The shared memory of the Hopper kernel, through which its warps talk.
#pragma once
#include "common/memory.cuh"
#include "grouped-gemm/epilogue.cuh"
#include "grouped-gemm/schedule.cuh"

constexpr u32 CONSUMERS = TILE_COLS / BOX_ROWS;  // warpgroups
constexpr u32 CONSUMER_WARPS = CONSUMERS * WARPGROUP / WARP;
constexpr bool GATHERS = R_GATHERED || C_GATHERED;
constexpr u32 HELPER_WARPS = FP8 || GATHERS ? 2 : 0;
static_assert(THREADS == (CONSUMERS + 1) * WARPGROUP && TILE_ROWS % BOX_ROWS == 0 && STAGES >= 2);

// One step along the depth.
struct Stage {
  Box c[CONSUMERS];
  Box r[TILE_ROWS / BOX_ROWS];
};

// The scales of one step. Where a single scale covers all of C, it is multiplied into `r` already.
struct alignas(16) StepScales {
  float r[TILE_ROWS];
  float c[C_LINE_SCALES ? TILE_COLS : 4];

  // On the N side, the four of every 16 lines that one thread has are kept together.
  template <bool ON_M> static DEVICE u32 place_of(u32 line) {
    return ON_M ? line : line / 16 * 16 + line % 8 / 2 * 4 + line / 8 % 2 * 2 + line % 2;
  }
};

// Scales have a ring of their own, since the highest tiles leave no room for one set in every stage.
constexpr u32 SCALE_SLOTS = 512 / TILE_ROWS;

enum class Exit { Slices, Boxes, Swiglu };

// A consumer's way out.
union ExitMemory {
  Box boxes[EXIT_BOXES];
  Slice slice;
};

struct Shared {
  Stage stages[STAGES];
  ExitMemory exits[CONSUMERS];
  StepScales scales[FP8 ? SCALE_SLOTS : 1];
  Ring<STAGES> steps;
  Ring<SCALE_SLOTS> scaled;
  Ring<2> queue;
  OutputTile tiles[2];

  DEVICE void init() {
    steps.init(1 + (GATHERS ? HELPER_WARPS * WARP : 0), CLUSTER * CONSUMER_WARPS);
    if (FP8) scaled.init(1, CONSUMER_WARPS);
    queue.init(1, 1 + HELPER_WARPS + CONSUMER_WARPS);
    Barrier::publish();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using StepPlace = Ring<STAGES>::Place;
using ScalePlace = Ring<SCALE_SLOTS>::Place;

// A tile in one register of a warp, a word to a lane. Shuffling it out also tells the compiler that what
// steers the warp is the same in all its lanes.
class SpreadTile {
 public:
  SpreadTile() = default;
  DEVICE explicit SpreadTile(const OutputTile& tile)
      : word(reinterpret_cast<const u32*>(&tile)[min(lane_id(), WORDS - 1)]) {}

  DEVICE OutputTile operator*() const {
    OutputTile tile;
    UNROLL for (u32 i = 0; i < WORDS; ++i) reinterpret_cast<u32*>(&tile)[i] = from_lane(word, i);
    return tile;
  }

 private:
  static constexpr u32 WORDS = sizeof(OutputTile) / sizeof(u32);
  u32 word = 0;
};

// One warp's end of the queue of tiles. A tile with no rows closes it.
class TileQueue {
 public:
  DEVICE explicit TileQueue(Shared& shared) : shared(shared) {}

  DEVICE void push(const OutputTile& tile) {
    shared.queue.await_empty(place);
    __syncwarp();
    if (lane_id() == 0) shared.tiles[place.slot] = tile, shared.queue.full[place.slot].arrive();
    place.advance();
  }

  DEVICE SpreadTile pop() {
    shared.queue.await_full(place);
    const SpreadTile tile(shared.tiles[place.slot]);
    __syncwarp();
    if (lane_id() == 0) shared.queue.empty[place.slot].arrive();
    place.advance();
    return tile;
  }

  DEVICE bool pop(OutputTile& tile) { return (tile = *pop()).rows > 0; }

 private:
  Shared& shared;
  Ring<2>::Place place;
};

template <u32 N> struct Constant {
  static constexpr u32 VALUE = N;
};

// Calls `body` with the least multiple of STEP above LOW that reaches `value`, as a constant.
template <u32 STEP, u32 HIGH, u32 LOW = 0, class Body> DEVICE void with_constant(u32 value, Body body) {
  constexpr u32 MIDDLE = (LOW + HIGH) / (2 * STEP) * STEP;
  if constexpr (LOW + STEP == HIGH) {
    body(Constant<HIGH>{});
  } else if (value > MIDDLE) {
    with_constant<STEP, HIGH, MIDDLE>(value, body);
  } else {
    with_constant<STEP, MIDDLE, LOW>(value, body);
  }
}

// For every 64 rows of a tile, a consumer has the sums of one piece of 64 x 64, at this place in the tile.
struct Piece {
  u32 row, col;
};
constexpr u32 PIECE_SUMS = BOX_ROWS * BOX_ROWS / WARPGROUP;  // in one thread

// With rows on the N side, each consumer has half the columns. On the M side they take turns at whole rows,
// so that wgmma stays 128 wide, and share only an odd last piece that way.
DEVICE Piece piece_of(u32 consumer, u32 index, u32 rows) {
  if (ROWS_ON_M && (index | 1) * BOX_ROWS < rows) return {(index / 2 * 2 + consumer) * BOX_ROWS, index % 2 * BOX_ROWS};
  return {index * BOX_ROWS, consumer * BOX_ROWS};
}

// The first of this thread's two lines on the M side of a piece. The other is 8 further.
DEVICE u32 own_line() { return threadIdx.x % WARPGROUP / WARP * 16 + lane_id() / 4; }

// The output column at a place in the tile. For SwiGLU the tile's halves come from the halves of the output.
DEVICE u32 column_of(const OutputTile& tile, u32 col) {
  const bool paired = EXIT == Exit::Swiglu && PASS == Pass::Forward;
  return paired ? tile.col / 2 + col / BOX_ROWS * (tile.problem.cols / 2) : tile.col + col;
}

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

DEVICE u32 depth_of(const OutputTile& tile, u32 step) {
  return depth_step(tile, step) * STEP_DEPTH - leading_zeros(tile);
}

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
