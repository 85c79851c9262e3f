// The tile scheduler for tiles that are over too soon to be weighed: the lowest ones, and those of many small groups.
// Clusters take them in turn. The warp passes over 32 groups at a time, and stops only at its own tiles.
#pragma once
#include "grouped-gemm/hopper/scheduler.cuh"

template <class Take> DEVICE void for_each_tile_in_turn(const Params& p, Take take) {
  const auto columns_of = [](const Problem& problem) { return ceil_div(problem.n, CLUSTER * BLOCK_N); };
  ProblemReader reader(p);
  Cursor cursor(p.groups.count, [&](u32 group) {
    const Problem problem = reader.read(group);
    return ceil_div(problem.m, BLOCK_M) * columns_of(problem);
  });

  const u32 blocks = CLUSTER * slices();
  Found group;
  NO_UNROLL for (u32 number = blockIdx.x / blocks; cursor.seek(number, group); number += gridDim.x / blocks) {
    const Problem problem = reader.problem(group.index);
    const RowSplit split(problem.m);
    const TileIndex index =
        tile_in_bands(number - group.first_unit, split.tiles, columns_of(problem), p.raster_swizzle);
    const u32 row = split.first_row(index.row), column = index.col * CLUSTER + cluster_rank() % CLUSTER;
    take({problem, row, split.first_row(index.row + 1) - row, column * BLOCK_N});
  }
}
