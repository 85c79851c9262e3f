// The elements that one block of the Walsh-Hadamard transform takes, counted through the matrix row
// after row, and their way to and from global memory in lines of eight.
//
// Constants: ELEMENT; ACCESS.
#pragma once
#include "common/formats.cuh"
#include "common/memory.cuh"

// Flat: the matrices have no gaps. Lines: no line spans two rows. Both need aligned addresses.
enum class Access { Flat, Lines, Elements };

constexpr u32 LINE = 8, LINES = 8;  // for each thread
constexpr u32 SLAB = THREADS * LINES * LINE;

class Slab {
 public:
  DEVICE Slab(u32 index, u32 rows, u32 cols)
      : start(u64(index) * SLAB),
        size(min(u64(rows) * cols - start, u64(SLAB))),
        cols(cols),
        row(start / cols),
        col(start % cols) {}

  // The column of the slab's element `index`.
  DEVICE u32 col_of(u32 index) const { return (col + index) % cols; }

  // Past the end of the matrix come zeros.
  DEVICE Line<ELEMENT> load(const Matrix& x, u32 first) const {
    Line<ELEMENT> line{};
    if constexpr (ACCESS == Access::Elements) {
      each_element(x, first, [&](u32 j, const Bits<ELEMENT>& element) { line.insert(j, element); });
    } else if (first < size) {
      line = *reinterpret_cast<const Line<ELEMENT>*>(address(x, first));
    }
    return line;
  }

  DEVICE void save(const Matrix& out, u32 first, const Line<ELEMENT>& line) const {
    if constexpr (ACCESS == Access::Elements) {
      each_element(out, first, [&](u32 j, Bits<ELEMENT>& element) { element = line.code(j); });
    } else if (first < size) {
      UNROLL for (u32 piece = 0; piece < sizeof(line) / 16; ++piece) {
        store(address(out, first) + 16 * piece, reinterpret_cast<const uint4*>(&line)[piece]);
      }
    }
  }

  // Asks L2 for a share of the slab that comes `ahead` later, if the matrix is flat and has one.
  DEVICE void prefetch(const Matrix& x, u32 ahead) const {
    const u64 index = start + u64(ahead) * SLAB + threadIdx.x * (LINES * LINE);
    if (ACCESS == Access::Flat && index < u64(x.rows) * cols) {
      UNROLL for (u32 byte = 0; byte < LINES * sizeof(Line<ELEMENT>); byte += 128) {
        prefetch_to_l2(x.data + index * BYTES + byte);
      }
    }
  }

 private:
  static constexpr u32 BYTES = ELEMENT::BITS / 8;

  DEVICE u8* address(const Matrix& matrix, u32 index) const {
    if (ACCESS == Access::Flat) return matrix.data + (start + index) * BYTES;
    return matrix.row(row + (col + index) / cols) + u64(col_of(index)) * BYTES;
  }

  template <class Visit> DEVICE void each_element(const Matrix& matrix, u32 first, Visit visit) const {
    u8* at = address(matrix, first);
    UNROLL for (u32 j = 0, left = cols - col_of(first); j < LINE; ++j, at += BYTES) {
      if (first + j < size) visit(j, *reinterpret_cast<Bits<ELEMENT>*>(at));
      if (--left == 0) left = cols, at += matrix.pitch - u64(cols) * BYTES;
    }
  }

  u64 start;
  u32 size, cols, row, col;
};
