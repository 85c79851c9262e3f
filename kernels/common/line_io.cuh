// Moves up to eight neighbouring elements of a row between global memory and registers. WHOLE promises
// that they are all there or all missing, and aligned.
#pragma once
#include "common/formats.cuh"
#include "common/memory.cuh"

// The `count` elements from `col` on, then zeros.
template <class T, bool WHOLE> DEVICE Line<T> load_line(const u8* row, u32 col, u32 count = 8) {
  Line<T> line{};
  if constexpr (WHOLE) {
    if (count) line = load<Line<T>>(row + u64(col) * sizeof(Bits<T>));
  } else {
    UNROLL for (u32 j = 0; j < 8; ++j) line.insert(j, j < count ? load_code<T>(row, col + j) : 0);
  }
  return line;
}

template <class T, bool WHOLE> DEVICE void store_line(u8* row, u32 col, const Line<T>& line, u32 count = 8) {
  Bits<T>* first = reinterpret_cast<Bits<T>*>(row) + col;
  if constexpr (WHOLE) {
    if (count) store(first, line);
  } else {
    UNROLL for (u32 j = 0; j < 8; ++j) {
      if (j < count) first[j] = line.code(j);
    }
  }
}
