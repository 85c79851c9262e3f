// Where a tile lies in the codes and scales of a quantized tensor.
#pragma once
#include "common/scales.cuh"
#include "common/tile_io.cuh"

// The line and block of the scale of a tile's first element.
struct ScaleOrigin {
  u32 line, block;
};

template <Scaling S> DEVICE ScaleOrigin scale_origin(Axis axis, const Tile& tile) {
  if (S == Scaling::PerTensor) return {0, tile.group};
  const u32 block = (axis == ROWS ? tile.col : tile.padded_row) / Scheme<S>::LENGTH;
  if (S == Scaling::Block128x128) return {(axis == ROWS ? tile.padded_row : tile.col) / TILE, block};
  return {axis == ROWS ? tile.row : tile.col, block};
}

// Where a tile lies in columnwise data. It takes in the zeros that end a group.
template <Scaling S> DEVICE Window columnwise_window(const Matrix& data, const Tile& tile) {
  if (Scheme<S>::COLUMNWISE_IS_TRANSPOSED)
    return {tile.col, tile.cols, tile.padded_row, min(data.cols - tile.padded_row, TILE)};
  return {tile.padded_row, min(data.rows - tile.padded_row, TILE), tile.col, tile.cols};
}

// Stores a tile's columnwise codes, given in the orientation of the source.
template <Scaling S, class T>
DEVICE void store_columnwise(const Patch<T>& codes, const Matrix& data, const Tile& tile) {
  if constexpr (Scheme<S>::COLUMNWISE_IS_TRANSPOSED) {
    store_lines<COLUMNS>(transposed(codes), data, columnwise_window<S>(data, tile));
  } else {
    store_lines<ROWS>(codes, data, columnwise_window<S>(data, tile));
  }
}
