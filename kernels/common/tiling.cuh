// Which 128x128 tile a block works on. Tiles restart at each group, so none spans two; one tensor
// is one group.
#pragma once
#include "common/lookup.cuh"

constexpr u32 TILE = 128;

struct TileIndex {
  u32 row, col;
};

struct Tile {
  u32 group;
  u32 row, rows;   // in the packed buffer; no rows if this routing leaves the tile unused
  u32 padded_row;  // where groups start at multiples of TILE
  u32 col, cols;
  bool leads;  // whether it is the first of its group
};

struct Tiling {
  Groups groups;   // offsets only where the groups are routed
  u32 group_rows;  // where they are equal
  u32 cols;
  u32 row_tiles, col_tiles;

  static DEVICE Tiling whole(u32 rows, u32 cols) {
    return {{nullptr, nullptr, 1, rows}, rows, cols, ceil_div(rows, TILE), ceil_div(cols, TILE)};
  }

  DEVICE TileIndex index(u32 block) const { return {block / col_tiles, block % col_tiles}; }

  // A tile of equal groups.
  DEVICE Tile locate(TileIndex index) const {
    const u32 each = ceil_div(group_rows, TILE), group = groups.count > 1 ? index.row / each : 0;
    return tile_of({group, group * each, each}, {group * group_rows, group_rows}, index);
  }

  // A tile of `group`, whose units are its rows of tiles.
  DEVICE Tile tile_of(Found group, Span span, TileIndex index) const {
    const u32 offset = (index.row - group.first_unit) * TILE, col = index.col * TILE;
    return {group.index, span.start + offset,   left_of(span.rows, offset, TILE), index.row * TILE,
            col,         min(cols - col, TILE), offset == 0 && col == 0};
  }
};

struct RowTiles {
  DEVICE u32 operator()(u32 rows) const { return ceil_div(rows, TILE); }
};

// The tiles of equal groups. Each has a block of its own.
class EqualTiles {
 public:
  DEVICE explicit EqualTiles(const Tiling& tiling) : tiling(tiling) {}

  DEVICE u32 count() const { return gridDim.x; }
  DEVICE Tile locate(TileIndex index) const { return tiling.locate(index); }
  template <class Work> DEVICE void for_each(Work work) const { work(blockIdx.x); }

 private:
  const Tiling& tiling;
};

// Calls `work(number)` for this block's share of `tiles`. Each has the shared memory to itself.
template <class Work> DEVICE void for_each_tile_of(u32 tiles, Work work) {
  for_each_unit(tiles, [&](u32 number) {
    if (number != blockIdx.x) __syncthreads();
    work(number);
  });
}

// The tiles of routed groups. A block may get several, and some may have no rows.
//
// ROWS_ALONE says that nothing depends on a row's group. Many groups are then tiled as one, which fills the tiles.
template <bool ROWS_ALONE> class RoutedTiles {
 public:
  DEVICE explicit RoutedTiles(const Tiling& tiling) : tiling(tiling), lookup(tiling.groups, {}) {}

  DEVICE u32 count() const {
    return (as_one() ? ceil_div(all_rows().rows, TILE) : lookup.units_within(tiling.row_tiles)) * tiling.col_tiles;
  }

  DEVICE Tile locate(TileIndex index) const {
    if (as_one()) return tiling.tile_of({}, all_rows(), index);
    auto cursor = lookup.cursor(lookup.before_unit(index.row));
    Found group{};
    const Span span = cursor.seek(index.row, group) ? cursor.items().span(group.index) : Span{};
    return tiling.tile_of(group, span, index);
  }

  template <class Work> DEVICE void for_each(Work work) const { for_each_tile_of(count(), work); }

 private:
  // Checkpoints prove that no offset needs mending.
  DEVICE bool as_one() const { return ROWS_ALONE && lookup.exist(); }

  DEVICE Span all_rows() const {
    const u32 start = tiling.groups.offset(0);
    return {start, tiling.groups.offset(tiling.groups.count) - start};
  }

  const Tiling& tiling;
  GroupLookup<RowTiles> lookup;
};

template <bool IS_ROUTED, bool ROWS_ALONE = false> using Tiles = Either<IS_ROUTED, RoutedTiles<ROWS_ALONE>, EqualTiles>;
