// A tile lives in the registers of 256 threads, as 16 x 16 patches of 8 x 8 elements. A thread thus
// has eight neighbours of a row and eight of a column, and can serve both directions alike.
#pragma once
#include "common/formats.cuh"

constexpr u32 PATCH = 8;
constexpr u32 PATCHES = 16;  // along one side of a tile

// Half a warp spans the width of the tile, so its loads of one row are contiguous.
DEVICE u32 patch_row() { return threadIdx.x / PATCHES; }
DEVICE u32 patch_col() { return threadIdx.x % PATCHES; }
// Which eight lines this thread has a part of, and which part.
template <Axis AXIS> DEVICE u32 patch_across() { return AXIS == ROWS ? patch_row() : patch_col(); }
template <Axis AXIS> DEVICE u32 patch_along() { return AXIS == ROWS ? patch_col() : patch_row(); }

template <class T> struct Patch {
  Line<T> lines[PATCH];

  DEVICE float operator()(u32 i, u32 j) const { return lines[i][j]; }
  // Element `j` of line `i` along an axis.
  template <Axis AXIS> DEVICE float along(u32 i, u32 j) const { return AXIS == ROWS ? lines[i][j] : lines[j][i]; }
};

// The patch of `value(i, j)`, rounded to T.
template <class T, class Value> DEVICE Patch<T> make_patch(Value value) {
  Patch<T> patch;
  UNROLL for (u32 i = 0; i < PATCH; ++i) patch.lines[i] = make_line<T>([&](u32 j) { return value(i, j); });
  return patch;
}

// Transposes a square of elements whose rows are one word each.
DEVICE void transpose_square(u32 (&)[1]) {}

DEVICE void transpose_square(u32 (&w)[2]) {
  const u32 first = __byte_perm(w[0], w[1], 0x5410);
  w[1] = __byte_perm(w[0], w[1], 0x7632);
  w[0] = first;
}

DEVICE void transpose_square(u32 (&w)[4]) {
  const u32 top_left = __byte_perm(w[0], w[1], 0x5140), top_right = __byte_perm(w[0], w[1], 0x7362);
  const u32 low_left = __byte_perm(w[2], w[3], 0x5140), low_right = __byte_perm(w[2], w[3], 0x7362);
  w[0] = __byte_perm(top_left, low_left, 0x5410);
  w[1] = __byte_perm(top_left, low_left, 0x7632);
  w[2] = __byte_perm(top_right, low_right, 0x5410);
  w[3] = __byte_perm(top_right, low_right, 0x7632);
}

template <class T> DEVICE Patch<T> transposed(const Patch<T>& patch) {
  constexpr u32 SIDE = Line<T>::PER_WORD, SQUARES = Line<T>::WORDS;
  Patch<T> result;
  UNROLL for (u32 down = 0; down < SQUARES; ++down) {
    UNROLL for (u32 right = 0; right < SQUARES; ++right) {
      u32 square[SIDE];
      UNROLL for (u32 e = 0; e < SIDE; ++e) square[e] = patch.lines[down * SIDE + e].words[right];
      transpose_square(square);
      UNROLL for (u32 e = 0; e < SIDE; ++e) result.lines[right * SIDE + e].words[down] = square[e];
    }
  }
  return result;
}
