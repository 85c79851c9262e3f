// Which 128x128 tile a block works on. Tiles restart at each group, so none spans two; one tensor
// is one group.
#pragma once
#include "common/groups.cuh"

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

  template <bool IS_ROUTED> DEVICE Tile locate(TileIndex index) const {
    Found found{0, 0, 0};
    Span span{0, group_rows};
    if constexpr (IS_ROUTED) {
      check_offsets(groups);
      GroupReader reader(groups);
      Cursor cursor(groups.count, [&](u32 group) { return ceil_div(reader.read(group).rows, TILE); });
      span = cursor.seek(index.row, found) ? reader.span(found.index) : Span{0, 0};
    } else if (groups.count > 1) {
      const u32 each = ceil_div(group_rows, TILE);
      found = {index.row / each, index.row / each * each, each};
      span.start = found.index * group_rows;
    }
    const u32 offset = (index.row - found.first_unit) * TILE, col = index.col * TILE;
    return {found.index, span.start + offset,   left_of(span.rows, offset, TILE), index.row * TILE,
            col,         min(cols - col, TILE), offset == 0 && col == 0};
  }
};
