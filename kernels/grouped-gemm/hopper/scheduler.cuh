// The tile scheduler of the persistent kernel, with no counter in memory.
//
// Tiles differ in cost, so assigning them in turn would leave the clusters uneven. Instead, a spare warp of
// every block computes the same assignment: it goes through all tiles in order, gives each to a cluster with
// little work, and keeps those that fall to its own.
#pragma once
#include "grouped-gemm/hopper/tile.cuh"

// The work that each cluster has so far, spread over the lanes of the warp.
class ClusterLoads {
 public:
  static constexpr u32 MOST_CLUSTERS = 160 / CLUSTER;

  static DEVICE u32 clusters() { return gridDim.x / CLUSTER; }

  DEVICE ClusterLoads() {
    UNROLL for (u32 i = 0; i < EACH; ++i) loads[i] = i * WARP + lane_id() < clusters() ? 0 : NONE;
  }

  DEVICE u32 least() const {
    u32 least = loads[0];
    UNROLL for (u32 i = 1; i < EACH; ++i) least = min(least, loads[i]);
    return __reduce_min_sync(ALL_LANES, least);
  }

  // Lanes `next` to `end` hold a tile's `cost` each. This gives one of them to every cluster within `slack` of the least
  // load, and returns the first that is left. If this block gets one, it calls `keep(lane, load before it)`.
  template <class Keep> DEVICE u32 assign(u32 cost, u32 next, u32 end, u32 slack, Keep keep) {
    const u32 most = least() + slack, own_cluster = blockIdx.x / CLUSTER;
    u32 kept = NONE, start = 0;
    UNROLL for (u32 i = 0; i < EACH; ++i) {
      const u32 load = loads[i], idle = __ballot_sync(ALL_LANES, load <= most);
      const u32 tile = load <= most ? next + __popc(idle & (1u << lane_id()) - 1) : NONE;
      const u32 of_tile = from_lane(cost, tile % WARP);
      loads[i] = tile < end ? load + of_tile : load;
      if (i == own_cluster / WARP) kept = tile, start = load;
      next += __popc(idle);
    }
    if (kept = from_lane(kept, own_cluster % WARP); kept < end) keep(kept, from_lane(start, own_cluster % WARP));
    return next;
  }

  // When all would end, if `cost` more were shared out evenly.
  DEVICE u32 even_finish(u32 cost) const {
    const u32 base = least();
    u32 sum = 0, most = 0;
    UNROLL for (u32 i = 0; i < EACH; ++i) {
      const u32 lead = loads[i] == NONE ? 0 : loads[i] - base;
      sum += lead, most = max(most, lead);
    }
    return base + max((warp_sum(sum) + cost) / clusters(), warp_max(most));
  }

 private:
  static constexpr u32 EACH = ceil_div(MOST_CLUSTERS, WARP);
  u32 loads[EACH];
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
  // Expanding B takes as long as multiplying 80 rows, and is slower while the tensor cores use the registers.
  if (EXPANDS) return max(ceil_div(rows, 8), 10 + rows / 12) * (K_BOXES * k_blocks + 4);
  const u32 of_k_block = SWAP_AB ? max(ceil_div(rows, 16), 7u) : 4 + 7 * ceil_div(rows, M_STEP);
  return of_k_block * (k_blocks + 1);
}

// Longer tiles count as this long, which keeps a cost times its k-blocks within 32 bits.
constexpr u32 MOST_K_BLOCKS = 1 << 13;

// Some rows of tiles that are walked together, column by column, for the sake of L2. The blocks of a cluster get
// neighbouring tiles, which count as one column. The lanes hold as many columns of the band as fit, a tile each.
struct Band {
  u32 height;           // in tiles
  u32 row, rows;        // of this lane's tile
  u32 k_blocks, start;  // of every tile; the least load when the band began

  DEVICE Band(const Problem& problem, u32 first_tile, u32 height, u32 start) : height(height), start(start) {
    const RowSplit split(problem.m);
    const u32 tile = first_tile + lane_id() % height;
    row = split.first_row(tile);
    rows = split.first_row(tile + 1) - row;
    k_blocks = min(ceil_div(problem.k, BLOCK_K), MOST_K_BLOCKS);
  }

  DEVICE u32 cost() const { return cost_of(rows, k_blocks); }
  DEVICE u32 column_cost() const { return warp_sum(lane_id() < height ? cost() : 0); }

  // Tiles start at different times, and over a long K one would find nothing in L2 of what another loaded. So a
  // tile that starts at this `load` begins at the k-block that the band's first have reached.
  DEVICE u32 first_k_block(u32 load) const {
    const u32 mean_cost = column_cost() / height;
    return (load - start) % mean_cost * k_blocks / mean_cost;
  }
};

class TileScheduler {
 public:
  // Calls `take` with each tile of this block.
  template <class Take> DEVICE void for_each_tile(const Params& p, Take take) {
    ProblemReader reader(p);
    for (u32 first = 0; first < p.groups.count; first += WARP) {
      const Problem own = reader.read(first + lane_id());
      const bool ends = first + WARP >= p.groups.count;
      for (u32 left = __ballot_sync(ALL_LANES, own.m > 0 && own.n > 0); left;) {
        const u32 lane = ends && PASS == Pass::Wgrad ? deepest(left, own.k) : __ffs(left) - 1;
        left ^= 1u << lane;
        // The problem is read anew for each use, since this warp has few registers.
        schedule_group(p, [&] { return reader.problem(first + lane); }, ends && !left, take);
      }
    }
  }

 private:
  // Only tiles this deep repay the time that it takes to cut them.
  static constexpr u32 LEAST_CUT_K_BLOCKS = 32;

  // The lane of `lanes` with the longest K. The last groups go in that order, so that the kernel ends on short tiles.
  static DEVICE u32 deepest(u32 lanes, u32 k) {
    return warp_max(lanes >> lane_id() & 1 ? k / BLOCK_K * WARP + lane_id() : 0) % WARP;
  }

  template <class Read, class Take> DEVICE void schedule_group(const Params& p, Read problem, bool is_last, Take take) {
    const auto tiles = [&] { return ceil_div(problem().m, BLOCK_M); };
    NO_UNROLL for (u32 top = 0; top < tiles();) {
      const u32 rest = tiles() - top,
                height = rest <= p.raster_swizzle ? rest : ceil_div(rest, ceil_div(rest, p.raster_swizzle));
      const Band band(problem(), top, height, loads.least());
      top += height;
      const auto keep = [&](u32 row, u32 rows, u32 column, u32 load) {
        const u32 col = (column * CLUSTER + cluster_rank()) * BLOCK_N;
        take({problem(), row, rows, col, A::K_MAJOR && p.rotates_k ? band.first_k_block(load) : 0});
      };

      const auto columns = [&] { return ceil_div(problem().n, CLUSTER * BLOCK_N); };
      const bool is_cut = !EXPANDS && is_last && top == tiles() && band.k_blocks >= LEAST_CUT_K_BLOCKS;
      const u32 whole = columns() - (is_cut ? min(loads.clusters() / height, columns()) : 0);
      schedule_whole_tiles(band, whole, keep);
      if (is_cut) schedule_last_wave(band, whole, columns(), keep);
    }
  }

  // A step serves all clusters that fall idle within two k-blocks, so the steps are few even where the tiles are many.
  template <class Keep> DEVICE void schedule_whole_tiles(const Band& band, u32 columns, Keep keep) {
    const u32 slack = (cost_of(BLOCK_M, 2) - cost_of(BLOCK_M, 0)), width = WARP / band.height;
    NO_UNROLL for (u32 first = 0; first < columns; first += width) {
      const u32 end = min(width, columns - first) * band.height;
      NO_UNROLL for (u32 next = 0; next < end;) {
        next = loads.assign(band.cost(), next, end, slack, [&](u32 lane, u32 load) {
          keep(from_lane(band.row, lane), from_lane(band.rows, lane), first + lane / band.height, load);
        });
      }
    }
  }

  // Whole tiles would leave the clusters up to a tile apart at the end. So in the last wave, which has the band's columns
  // from `first` to `end`, each takes as many rows as it has time for.
  template <class Keep> DEVICE void schedule_last_wave(const Band& band, u32 first, u32 end, Keep keep) {
    // Lower tiles cost more for each row, hence the margin.
    const u32 margin = cost_of(BLOCK_M, band.k_blocks) / 5;
    const u32 finish = loads.even_finish((end - first) * band.column_cost() + margin * loads.clusters());

    NO_UNROLL for (u32 column = first; column < end; ++column) {
      const auto bottom = [&] { return from_lane(band.row + band.rows, band.height - 1); };
      NO_UNROLL for (u32 row = from_lane(band.row, 0), rows; row < bottom(); row += rows) {
        const u32 own_height = (lane_id() + 1) * ROW_STEP;
        const bool fits = loads.least() + cost_of(own_height, band.k_blocks) <= finish && own_height <= BLOCK_M;
        const u32 height = __popc(__ballot_sync(ALL_LANES, fits)) * ROW_STEP;
        rows = min(max(height, max(BOX_ROWS, ROW_STEP)), bottom() - row);
        loads.assign(cost_of(rows, band.k_blocks), 0, 1, 0, [&](u32, u32 load) { keep(row, rows, column, load); });
      }
    }
  }

  ClusterLoads loads;
};
