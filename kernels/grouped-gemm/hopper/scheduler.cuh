// The tile scheduler of the persistent kernel, with no counter in memory.
//
// Tiles differ in cost, so assigning them in turn would leave the clusters uneven. Instead, a spare warp of
// every block computes the same assignment: it goes through all tiles in order, gives each to a cluster by a
// policy, and keeps those that fall to its own.
#pragma once
#include "grouped-gemm/hopper/tile.cuh"

// A cluster and the work that it has so far, in one word that compares by the work.
struct Assignment {
  static constexpr u32 CLUSTER_BITS = 8;
  u32 word;

  DEVICE u32 cluster() const { return word % (1 << CLUSTER_BITS); }
  DEVICE u32 work() const { return word >> CLUSTER_BITS; }
};

// Gives each tile to the cluster with the least work. The clusters' loads are spread over the lanes of the warp.
class LeastLoaded {
 public:
  static constexpr u32 MOST_CLUSTERS = 160 / CLUSTER;

  DEVICE LeastLoaded() {
    UNROLL for (u32 i = 0; i < EACH; ++i) {
      const u32 cluster = i * WARP + lane_id();
      loads[i] = cluster < gridDim.x / CLUSTER ? cluster : NONE;
    }
  }

  // Returns the cluster, with its work from before this tile.
  DEVICE Assignment assign(u32 cost) {
    const Assignment least = idlest();
    UNROLL for (u32& load : loads) load += load == least.word ? cost << Assignment::CLUSTER_BITS : 0;
    return least;
  }

  // Counts work from the least again, and returns by how much. Once in 32 tiles keeps it from overflowing.
  DEVICE u32 rebase() {
    const u32 least = idlest().work();
    UNROLL for (u32& load : loads) load -= load == NONE ? 0 : least << Assignment::CLUSTER_BITS;
    return least;
  }

 private:
  DEVICE Assignment idlest() const {
    u32 least = loads[0];
    UNROLL for (u32 load : loads) least = min(least, load);
    return {__reduce_min_sync(ALL_LANES, least)};
  }

  static constexpr u32 EACH = ceil_div(MOST_CLUSTERS, WARP);
  u32 loads[EACH];  // the words of assignments
};

// A group's rows, shared evenly among the fewest tiles that hold them. The higher tiles come last.
class RowSplit {
 public:
  DEVICE explicit RowSplit(u32 rows)
      : tiles(ceil_div(rows, BLOCK_M)),
        rows(rows),
        low_steps(ceil_div(rows, ROW_STEP) / tiles),
        low_tiles(tiles - ceil_div(rows, ROW_STEP) % tiles) {}

  DEVICE u32 first_row(u32 tile) const {
    return min((tile * low_steps + max(tile, low_tiles) - low_tiles) * ROW_STEP, rows);
  }

  const u32 tiles;

 private:
  const u32 rows, low_steps, low_tiles;
};

// A tile's time, in units of the kernel's own. Errors here do more than leave the clusters uneven: tiles that should share
// k-blocks in L2 drift apart. A low tile still waits for its 128 lines of B, and the epilogue costs about one k-block.
DEVICE u32 cost_of(u32 rows, u32 k_blocks) {
  // Expanding B takes as long as multiplying 100 rows, and is slower while the tensor cores use the registers.
  if (EXPANDS) return max(ceil_div(rows, 8), 13 + rows / 21) * (K_BOXES * k_blocks + 4);
  const u32 of_k_block = SWAP_AB ? max(ceil_div(rows, 16), 7u) : 4 + 7 * ceil_div(rows, M_STEP);
  return of_k_block * (k_blocks + 1);
}

// Longer tiles count as this long, which keeps 32 costs inside an assignment.
constexpr u32 MOST_K_BLOCKS = 1 << 13;

// Some rows of tiles that are walked together, column by column, for the sake of L2. The blocks of a cluster get
// neighbouring tiles, which count as one column. The lanes hold as many columns of the band as fit, a tile each.
struct Band {
  u32 height, width;        // of what the lanes hold, in tiles
  u32 column;               // this lane's, among those
  u32 row, rows, cost;      // of this lane's tile
  u32 k_blocks, mean_cost;  // of every tile

  DEVICE Band(const Problem& problem, const RowSplit& split, u32 first_tile, u32 height)
      : height(height), width(WARP / height), column(lane_id() / height) {
    const u32 tile = first_tile + lane_id() % height;
    row = split.first_row(tile);
    rows = split.first_row(tile + 1) - row;
    k_blocks = min(ceil_div(problem.k, BLOCK_K), MOST_K_BLOCKS);
    cost = cost_of(rows, k_blocks);
    mean_cost = warp_sum(lane_id() < height ? cost : 0) / height;
  }

  // Tiles start at different times, and over a long K one would find nothing in L2 of what another loaded. So a
  // tile that starts `late` after the band's first begins at the k-block that the others have reached.
  DEVICE u32 first_k_block(u32 late) const { return A::K_MAJOR ? late % mean_cost * k_blocks / mean_cost : 0; }
};

template <class Policy> class TileScheduler {
 public:
  // Calls `take` with each tile of this block.
  template <class Take> DEVICE void for_each_tile(const Params& p, Take take) {
    ProblemReader reader(p);
    for (u32 first = 0; first <= p.groups.count; first += WARP) {
      const Problem own = reader.read(first + lane_id());
      for (u32 left = __ballot_sync(ALL_LANES, own.m > 0 && own.n > 0); left; left &= left - 1) {
        schedule_group(reader.problem(first + __ffs(left) - 1), p.raster_swizzle, [&](WorkTile tile) {
          if (!p.rotates_k) tile.first_k_block = 0;
          take(tile);
        });
      }
    }
  }

 private:
  template <class Take> DEVICE void schedule_group(const Problem& problem, u32 raster_swizzle, Take take) {
    const RowSplit split(problem.m);
    const u32 bands = ceil_div(split.tiles, raster_swizzle), height = ceil_div(split.tiles, bands);
    NO_UNROLL for (u32 first = 0; first < split.tiles; first += height) {
      schedule_band(problem, Band(problem, split, first, min(height, split.tiles - first)), take);
    }
  }

  template <class Take> DEVICE void schedule_band(const Problem& problem, const Band& band, Take take) {
    const u32 columns = ceil_div(problem.n, CLUSTER * BLOCK_N);
    NO_UNROLL for (u32 first = 0, elapsed = 0; first < columns; first += band.width) {
      const u32 passed = policy.rebase();
      if (first > 0) elapsed += passed;
      const Assignment own = assign_lanes(band.cost, min(band.width, columns - first) * band.height);

      NO_UNROLL for (u32 kept = __ballot_sync(ALL_LANES, own.cluster() == blockIdx.x / CLUSTER); kept;
                     kept &= kept - 1) {
        const auto of_tile = [&](u32 value) { return from_lane(value, __ffs(kept) - 1); };
        const u32 col = ((first + of_tile(band.column)) * CLUSTER + cluster_rank()) * BLOCK_N;
        take({problem, of_tile(band.row), of_tile(band.rows), col, band.first_k_block(elapsed + of_tile(own.work()))});
      }
    }
  }

  // Assigns the tiles of the first `count` lanes in order, and returns this lane's assignment.
  DEVICE Assignment assign_lanes(u32 cost, u32 count) {
    Assignment own{NONE};
    _Pragma("unroll 4") for (u32 lane = 0; lane < count; ++lane) {
      const Assignment assignment = policy.assign(from_lane(cost, lane));
      if (lane == lane_id()) own = assignment;
    }
    return own;
  }

  Policy policy;
};
