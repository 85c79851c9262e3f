// Which tiles a block computes. They are numbered group by group, and looked up as in `lookup.cuh`.
#pragma once
#include "grouped-gemm/portable/tile.cuh"

DEVICE u32 tiles_of(const Problem& problem) { return ceil_div(problem.m, TILE) * ceil_div(problem.n, TILE); }

DEVICE WorkTile tile_at(const Params& p, const Problem& problem, u32 rank) {
  const TileIndex index = tile_in_bands(rank, ceil_div(problem.m, TILE), ceil_div(problem.n, TILE), p.raster_swizzle);
  return {problem, index.row * TILE, min(problem.m - index.row * TILE, TILE), index.col * TILE};
}

// Listed tokens give each group a shape of its own.
template <class Work> DEVICE void for_each_listed_tile(const Params& p, Work work) {
  const ListLookup lookup(p.groups.count, [&](u32 group) { return tiles_of(listed_problem(p, group)); });
  for_each_tile_of(p.most_tiles, [&](u32 number) {
    const Found group = lookup.find(number);
    const Problem problem = listed_problem(p, group.index);
    if (has_effect(problem)) work(tile_at(p, problem, number - group.first_unit));
  });
}

// The lookup counts blocks of 128 tokens. Those are rows of tiles, but in wgrad all groups have the same tiles.
template <class Work> DEVICE void for_each_routed_tile(const Params& p, Work work) {
  constexpr bool IS_WGRAD = PASS == Pass::Wgrad;
  const GroupLookup<RowTiles> lookup(p.groups, {});
  const u32 each = tiles_of(routed_problem(p, 0, {0, TILE}));
  for_each_tile_of(IS_WGRAD ? p.most_tiles : lookup.units_within(p.most_tiles / each) * each, [&](u32 number) {
    const u32 unit = number / each;
    auto cursor = lookup.cursor(IS_WGRAD ? lookup.before_item(unit) : lookup.before_unit(unit));
    Found group;
    if (IS_WGRAD) group = cursor.at(unit);
    if (!IS_WGRAD && !cursor.seek(unit, group)) return;
    Problem problem = routed_problem(p, group.index, cursor.items().span(group.index));
    problem.padded_start = group.first_unit * TILE;
    if (has_effect(problem)) work(tile_at(p, problem, number - (IS_WGRAD ? unit : group.first_unit) * each));
  });
}

// Calls `work(tile)` in all threads, for each tile of this block.
template <class Work> DEVICE void for_each_tile(const Params& p, Work work) {
  if constexpr (A::LISTED) {
    for_each_listed_tile(p, work);
  } else {
    for_each_routed_tile(p, work);
  }
}
