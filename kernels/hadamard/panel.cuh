// A tile in shared memory, from which a thread takes whole blocks of 16 in either direction. Their maxima and
// transforms then need no shuffles, and neighbouring lanes get neighbouring blocks of a line.
#pragma once
#include "common/tile_io.cuh"

constexpr u32 BLOCK = 2 * PATCH, BLOCKS = TILE / BLOCK;

template <class T> struct Block {
  Line<T> halves[2];
};

// A thread's blocks: the same one of COUNT lines of the panel, which are STEP apart.
template <class T, u32 STEP> struct Blocks {
  static constexpr u32 COUNT = 64 / T::BITS;
  u32 first_line, block;
  Block<T> values[COUNT];

  DEVICE u32 line(u32 i) const { return first_line + i * STEP; }
};

// It holds 256 bytes of each row, so a tile of F32 passes through it in two parts.
template <class T> class Panel {
 public:
  static constexpr u32 ROW_BYTES = 256, COLS = ROW_BYTES * 8 / T::BITS, PARTS = TILE / COLS;

  // The columns of `tile` that are in one part.
  static DEVICE Tile part_of(Tile tile, u32 part) {
    if (PARTS > 1) tile.cols = left_of(tile.cols, part * COLS, COLS);
    tile.col += part * COLS;
    return tile;
  }

  static DEVICE u32 own_part() { return patch_col() * PATCH / COLS; }

  // Adds this thread's patch, when its own part has its turn.
  DEVICE void put(const Patch<T>& patch) {
    UNROLL for (u32 i = 0; i < PATCH; ++i) {
      UNROLL for (u32 byte = 0; byte < sizeof(Line<T>); byte += 16) {
        at<uint4>(patch_row() / 2, patch_row() % 2 * PATCH + i, patch_col() * sizeof(Line<T>) % ROW_BYTES + byte) =
            reinterpret_cast<const uint4*>(&patch.lines[i])[byte / 16];
      }
    }
  }

  // This thread's blocks along rows. A warp takes a band of 16 rows.
  DEVICE auto row_blocks() {
    constexpr u32 ACROSS = COLS / BLOCK, STEP = WARP / ACROSS;
    const u32 row = lane_id() / ACROSS, across = lane_id() % ACROSS;
    Blocks<T, STEP> blocks{warp_id() * BLOCK + row, across};
    UNROLL for (u32 i = 0; i < blocks.COUNT; ++i) {
      UNROLL for (u32 byte = 0; byte < sizeof(Block<T>); byte += 16) {
        reinterpret_cast<uint4*>(&blocks.values[i])[byte / 16] =
            at<uint4>(warp_id(), row + i * STEP, across * sizeof(Block<T>) + byte);
      }
    }
    return blocks;
  }

  // This thread's blocks along columns. `make(x)` gives each from its values `x(0)` to `x(15)`.
  template <class Make> DEVICE auto column_blocks(Make make) {
    constexpr u32 PER_WORD = Line<T>::PER_WORD;
    const u32 band = threadIdx.x % BLOCKS, across = threadIdx.x / BLOCKS;
    uint2 rows[BLOCK];
    UNROLL for (u32 j = 0; j < BLOCK; ++j) rows[j] = at<uint2>(band, j, across * sizeof(uint2));
    Blocks<T, 1> blocks{across * 2 * PER_WORD, band};
    UNROLL for (u32 i = 0; i < blocks.COUNT; ++i) {
      blocks.values[i] = make([&](u32 j) { return T::decode(i < PER_WORD ? rows[j].x : rows[j].y, i % PER_WORD); });
    }
    return blocks;
  }

 private:
  // Chunks of 16 bytes are swizzled by their band of 16 rows, which spreads a column's blocks over the banks, and by
  // their half of the row, which spreads a row's.
  template <class W> DEVICE W& at(u32 band, u32 row, u32 byte) {
    return reinterpret_cast<W&>(bytes[band * BLOCK + row][byte ^ (band ^ byte / 128) * 16]);
  }

  alignas(128) u8 bytes[TILE][ROW_BYTES];
};
