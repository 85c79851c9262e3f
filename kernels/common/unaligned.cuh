// Wide loads from any address: the aligned vectors around it, shifted together.
#pragma once
#include "common/memory.cuh"

// The bytes of a matrix, with the gaps between its rows. The vectors around an address near either end would
// reach outside it.
class Extent {
 public:
  DEVICE Extent(const Matrix& matrix, u64 row_bytes)
      : first(matrix.data), bytes(matrix.rows ? (matrix.rows - 1) * matrix.pitch + row_bytes : 0) {}

  template <u32 BYTES> DEVICE bool surrounds(const u8* address) const {
    return u64(address - first) - BYTES < (bytes > 3 * BYTES ? bytes - 3 * BYTES : 0);
  }

 private:
  const u8* first;
  u64 bytes;
};

// BYTES bytes that start at a multiple of ALIGNMENT inside the first of some vectors. Loading and shifting are
// separate steps, so that several loads can be in flight.
template <u32 BYTES, u32 ALIGNMENT, u32 VECTOR_BYTES = BYTES> struct Unaligned {
  using Vector = Word<VECTOR_BYTES>;
  static constexpr u32 VECTORS = BYTES / VECTOR_BYTES + 1;

  u32 shift = 0;
  Vector vectors[VECTORS] = {};

  DEVICE void fetch(const u8* address) {
    shift = reinterpret_cast<u64>(address) % VECTOR_BYTES;
    UNROLL for (u32 i = 0; i < VECTORS; ++i) vectors[i] = load<Vector>(address - shift + i * VECTOR_BYTES);
  }

  DEVICE Word<BYTES> value() const {
    u32 words[sizeof(vectors) / 4];
    UNROLL for (u32 w = 0; w < sizeof(vectors) / 4; ++w) words[w] = reinterpret_cast<const u32*>(vectors)[w];
    UNROLL for (u32 step = VECTOR_BYTES / 8; step > 0 && 4 * step >= ALIGNMENT; step /= 2) {
      UNROLL for (u32 w = 0; w < BYTES / 4 + step; ++w) words[w] = shift & 4 * step ? words[w + step] : words[w];
    }
    Word<BYTES> result;
    UNROLL for (u32 w = 0; w < BYTES / 4; ++w) {
      reinterpret_cast<u32*>(&result)[w] =
          ALIGNMENT < 4 ? __funnelshift_r(words[w], words[w + 1], 8 * shift) : words[w];
    }
    return result;
  }
};
