// Hands out the tiles of the persistent kernel, with no counter in memory.
//
// Tiles differ in cost, so dealing them in turn would leave the clusters uneven. Instead, a spare warp
// of every block plays the same game: go through all tiles in order, give each to the cluster with
// the least work so far, and keep those that fall to this one.
#pragma once
#include "grouped-gemm/problem.cuh"

constexpr u32 TILE_COLS = 128;
constexpr u32 STEP_DEPTH = BOX_BYTES * 8 / R_INPUT::BITS;

// The work of every cluster, spread over the lanes of a warp.
class Ledger {
 public:
  static constexpr u32 MOST_CLUSTERS = 160 / CLUSTER;

  DEVICE Ledger() {
    UNROLL for (u32 i = 0; i < EACH; ++i) {
      const u32 cluster = i * WARP + lane_id();
      entries[i] = cluster < gridDim.x / CLUSTER ? cluster : NONE;
    }
  }

  // Gives a tile to the cluster with the least work, and returns that cluster's entry from before.
  DEVICE u32 deal(u32 cost) {
    const u32 least = idlest();
    UNROLL for (u32& entry : entries) entry += entry == least ? cost << 8 : 0;
    return least;
  }

  // Counts work from the least again. Once in 32 deals keeps it from overflowing.
  DEVICE u32 rebase() {
    const u32 least = idlest() & ~0xFFu;
    UNROLL for (u32& entry : entries) entry -= entry == NONE ? 0 : least;
    return least >> 8;
  }

 private:
  DEVICE u32 idlest() const {
    u32 least = entries[0];
    UNROLL for (u32 entry : entries) least = min(least, entry);
    return __reduce_min_sync(ALL_LANES, least);
  }

  static constexpr u32 EACH = ceil_div(MOST_CLUSTERS, WARP);
  u32 entries[EACH];  // work << 8 | cluster
};

// A tile's time, in 16-row steps. A low tile still waits for its 128 lines of C, and the way out
// costs about one more step.
DEVICE u32 cost_of(u32 rows, u32 depth) {
  return max(ceil_div(rows, 16), u32(COST_FLOOR)) * min(ceil_div(depth, STEP_DEPTH) + 1, 1u << 13);
}

// Deals one group's tiles, and calls `take` with those of this block. The rows are shared evenly, in
// whole boxes, among the fewest tiles that hold them. A band of such rows is walked column by column,
// and the blocks of a cluster get neighbouring columns.
template <class Take> DEVICE void deal_tiles(const Problem& problem, u32 most_in_band, Ledger& ledger, Take take) {
  const u32 boxes = ceil_div(problem.rows, GRAIN), tiles = ceil_div(problem.rows, TILE_ROWS);
  const u32 low = boxes / tiles, low_tiles = tiles - boxes % tiles;
  const auto top = [&](u32 tile) { return min((tile * low + max(tile, low_tiles) - low_tiles) * GRAIN, problem.rows); };
  const u32 band = ceil_div(tiles, ceil_div(tiles, most_in_band));

  NO_UNROLL for (u32 first = 0; first < tiles; first += band) {
    // The lanes hold as many of the band's columns as fit, so that a deal itself is a few instructions.
    const u32 height = min(band, tiles - first), width = WARP / height;
    const u32 tile = first + lane_id() % height, row = top(tile), rows = top(tile + 1) - row, cost = cost_of(rows, problem.depth);
    const u32 columns = ceil_div(problem.cols, CLUSTER * TILE_COLS), own_column = lane_id() / height;
    const u32 steps = max(ceil_div(problem.depth, STEP_DEPTH), 1u), mean_cost = warp_sum(lane_id() < height ? cost : 0) / height;
    u32 elapsed = 0;
    NO_UNROLL for (u32 column = 0; column < columns; column += width) {
      u32 entry = NONE;
      const u32 passed = ledger.rebase();
      elapsed += column ? passed : 0;
      _Pragma("unroll 4") for (u32 lane = 0; lane < min(width, columns - column) * height; ++lane) {
        const u32 dealt = ledger.deal(from_lane(cost, lane));
        if (lane == lane_id()) entry = dealt;
      }
      NO_UNROLL for (u32 won = __ballot_sync(ALL_LANES, (entry & 0xFF) == blockIdx.x / CLUSTER); won; won &= won - 1) {
        const u32 lane = __ffs(won) - 1, col = ((column + from_lane(own_column, lane)) * CLUSTER + cluster_rank()) * TILE_COLS;
        const u32 late = (elapsed + (from_lane(entry, lane) >> 8)) % mean_cost;
        take({problem, from_lane(row, lane), from_lane(rows, lane), col, ROTATE && R_DEPTH_MAJOR ? late * min(steps, 1u << 13) / mean_cost : 0});
      }
    }
  }
}

template <class Take> DEVICE void for_each_tile(const Params& p, Take take) {
  Ledger ledger;
  ProblemReader reader(p);
  for (u32 first = 0; first <= p.groups.count; first += WARP) {
    const Problem own = reader.read(first + lane_id());
    for (u32 waiting = __ballot_sync(ALL_LANES, own.rows > 0 && own.cols > 0); waiting; waiting &= waiting - 1) {
      deal_tiles(reader.problem(first + __ffs(waiting) - 1), p.band, ledger, take);
    }
  }
}
