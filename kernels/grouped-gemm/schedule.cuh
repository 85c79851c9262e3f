// Hands out the tiles of the persistent kernel, with no counter in memory.
//
// Tiles differ in cost, so dealing them in turn would leave the clusters uneven. Instead, a spare warp
// of every block plays the same game: go through all tiles in order, give each to the cluster with
// the least work so far, and keep those that fall to this one.
#pragma once
#include "grouped-gemm/problem.cuh"

constexpr u32 TILE_COLS = 128;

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

  // Returns whether this cluster gets the tile.
  DEVICE bool deal(u32 cost) {
    u32 least = entries[0];
    UNROLL for (u32 i = 1; i < EACH; ++i) least = min(least, entries[i]);
    least = __reduce_min_sync(ALL_LANES, least);
    // Work is counted from the least, so it never overflows.
    UNROLL for (u32 i = 0; i < EACH; ++i) {
      if (entries[i] != NONE) entries[i] += (entries[i] == least ? min(cost, 1u << 22) << 8 : 0) - (least & ~0xFFu);
    }
    return (least & 0xFF) == blockIdx.x / CLUSTER;
  }

 private:
  static constexpr u32 EACH = ceil_div(MOST_CLUSTERS, WARP);
  u32 entries[EACH];  // work << 8 | cluster
};

// A tile's time, in 16-row steps. A low tile still waits for its 128 lines of C, and the way out
// costs about one more step.
DEVICE u32 cost_of(u32 rows, u32 depth) {
  return max(ceil_div(rows, 16), u32(COST_FLOOR)) * (ceil_div(depth, BOX_BYTES * 8 / R_INPUT::BITS) + 1);
}

// Calls `take` with each of this block's tiles. A group's rows are shared evenly, in whole boxes,
// among the fewest tiles that hold them. The blocks of a cluster get neighbouring columns.
template <class Take> DEVICE void for_each_tile(const Params& p, Take take) {
  Ledger ledger;
  ProblemReader reader(p);
  for (u32 first = 0; first <= p.groups.count; first += WARP) {
    const Problem own = reader.read(first + lane_id());
    for (u32 waiting = __ballot_sync(ALL_LANES, own.rows > 0 && own.cols > 0); waiting; waiting &= waiting - 1) {
      const Problem problem = reader.problem(first + __ffs(waiting) - 1);
      const u32 boxes = ceil_div(problem.rows, BOX_ROWS), tiles = ceil_div(problem.rows, TILE_ROWS);
      const u32 low = boxes / tiles, low_tiles = tiles - boxes % tiles;
      const auto top = [&](u32 tile) { return min((tile * low + max(tile, low_tiles) - low_tiles) * BOX_ROWS, problem.rows); };

      const u32 band = ceil_div(tiles, ceil_div(tiles, p.band));
      NO_UNROLL for (u32 band_start = 0; band_start < tiles; band_start += band) {
        NO_UNROLL for (u32 col = 0; col < problem.cols; col += CLUSTER * TILE_COLS) {
          NO_UNROLL for (u32 tile = band_start; tile < min(band_start + band, tiles); ++tile) {
            const u32 rows = top(tile + 1) - top(tile);
            if (ledger.deal(cost_of(rows, problem.depth))) take({problem, top(tile), rows, col + cluster_rank() * TILE_COLS});
          }
        }
      }
    }
  }
}
