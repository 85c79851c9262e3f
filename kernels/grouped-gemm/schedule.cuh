// Hands out the tiles of the persistent kernel, with no counter in memory.
//
// Tiles differ in cost, so dealing them in turn would leave the clusters uneven. Instead, a spare warp
// of every block plays the same game: go through all tiles in order, give each to the cluster with
// the least work so far, and keep those that fall to this one.
#pragma once
#include "grouped-gemm/problem.cuh"

constexpr u32 TILE_COLS = 128;
// A thread's sums lie in two lines of wgmma's M side and in a quarter of all lines of its N side. Rows
// go on the N side, which steps by 16, except where fetching a scale for each would hold FP8 back.
constexpr bool ROWS_ON_M = FP8 && TILE_ROWS == 256;
// Only token counts are ragged enough to be worth a loop for every 16 rows.
constexpr u32 HEIGHT_STEP = PASS == Pass::Wgrad || ROWS_ON_M ? BOX_ROWS : 16;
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

  // Counts work from the least again, and returns by how much. Once in 32 deals keeps it from overflowing.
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

// The lowest tiles all cost the same and are over too soon for a ledger, so they are dealt in turn.
class Rota {
 public:
  DEVICE u32 deal(u32) { return turn = turn + 1 < gridDim.x / CLUSTER ? turn + 1 : 0; }
  DEVICE u32 rebase() { return 0; }

 private:
  u32 turn = NONE;
};

using Dealer = Either<TILE_ROWS == BOX_ROWS, Rota, Ledger>;

// A tile's time, in 16-row steps. A low tile still waits for its 128 lines of C, and the way out
// costs about one more step.
DEVICE u32 cost_of(u32 rows, u32 steps) { return max(ceil_div(rows, 16), 7u) * (steps + 1); }

// Longer tiles count as this long, which keeps 32 costs inside a ledger's entry.
constexpr u32 MOST_STEPS = 1 << 13;

// Deals one group's tiles, and calls `take` with those of this block. The rows are shared evenly among
// the fewest tiles that hold them. A band of such rows is walked column by column, and the blocks of a
// cluster get neighbouring columns.
//
// Tiles start at different times, and over a long depth one would find nothing in L2 of what another
// loaded. So a late tile joins the others at the step that they have reached, and wraps around.
template <class Take> DEVICE void deal_tiles(const Problem& problem, u32 most_in_band, Dealer& dealer, Take take) {
  const u32 runs = ceil_div(problem.rows, HEIGHT_STEP), tiles = ceil_div(problem.rows, TILE_ROWS);
  const u32 low = runs / tiles, low_tiles = tiles - runs % tiles;
  const auto top = [&](u32 tile) {
    return min((tile * low + max(tile, low_tiles) - low_tiles) * HEIGHT_STEP, problem.rows);
  };
  const u32 band = ceil_div(tiles, ceil_div(tiles, most_in_band)),
            columns = ceil_div(problem.cols, CLUSTER * TILE_COLS);
  const u32 steps = min(ceil_div(problem.depth, STEP_DEPTH), MOST_STEPS);

  NO_UNROLL for (u32 first = 0; first < tiles; first += band) {
    // The lanes hold as many of the band's columns as fit, so that a deal itself is a few instructions.
    const u32 height = min(band, tiles - first), width = WARP / height, own_column = lane_id() / height;
    const u32 tile = first + lane_id() % height, row = top(tile), rows = top(tile + 1) - row;
    const u32 cost = cost_of(rows, steps), mean_cost = warp_sum(lane_id() < height ? cost : 0) / height;

    NO_UNROLL for (u32 column = 0, elapsed = 0; column < columns; column += width) {
      const u32 passed = dealer.rebase();
      if (column > 0) elapsed += passed;
      u32 entry = NONE;
      _Pragma("unroll 4") for (u32 lane = 0; lane < min(width, columns - column) * height; ++lane) {
        const u32 dealt = dealer.deal(from_lane(cost, lane));
        if (lane == lane_id()) entry = dealt;
      }
      NO_UNROLL for (u32 won = __ballot_sync(ALL_LANES, (entry & 0xFF) == blockIdx.x / CLUSTER); won; won &= won - 1) {
        const u32 lane = __ffs(won) - 1, late = (elapsed + (from_lane(entry, lane) >> 8)) % mean_cost;
        const u32 col = ((column + from_lane(own_column, lane)) * CLUSTER + cluster_rank()) * TILE_COLS;
        take({problem, from_lane(row, lane), from_lane(rows, lane), col, R_DEPTH_MAJOR ? late * steps / mean_cost : 0});
      }
    }
  }
}

template <class Take> DEVICE void for_each_tile(const Params& p, Take take) {
  Dealer dealer;
  ProblemReader reader(p);
  for (u32 first = 0; first <= p.groups.count; first += WARP) {
    const Problem own = reader.read(first + lane_id());
    for (u32 waiting = __ballot_sync(ALL_LANES, own.rows > 0 && own.cols > 0); waiting; waiting &= waiting - 1) {
      deal_tiles(reader.problem(first + __ffs(waiting) - 1), p.band, dealer, take);
    }
  }
}
