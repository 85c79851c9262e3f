// Copies of whole rows. The rows are cut into equal chunks of words, one for each block, whatever
// their width. A thread issues all its loads before its first store.
//
// Constants: WORD_BYTES (divides every address, pitch and row), WORDS (for each thread).
#pragma once
#include "common/memory.cuh"

using W = Word<WORD_BYTES>;
constexpr u32 CHUNK = THREADS * WORDS;

// Where this thread's words of one chunk lie, among rows of `row_words`.
struct Chunk {
  u32 row[WORDS], col[WORDS];
  u32 first_row, last_row;

  DEVICE Chunk(u32 index, u32 row_words) {
    first_row = u64(index) * CHUNK / row_words;
    const u32 first_col = index * CHUNK - first_row * row_words;
    last_row = first_row + (first_col + CHUNK - 1) / row_words;
    UNROLL for (u32 k = 0; k < WORDS; ++k) {
      const u32 word = first_col + k * THREADS + threadIdx.x;
      row[k] = first_row + word / row_words;
      col[k] = word % row_words;
    }
  }

  // Moves word k from row `from[k]` to row `to[k]`. From NONE comes zero, and to NONE goes nothing.
  DEVICE void move(const Matrix& source, const u32 (&from)[WORDS], const Matrix& target, const u32 (&to)[WORDS]) const {
    W words[WORDS] = {};
    UNROLL for (u32 k = 0; k < WORDS; ++k) {
      if (from[k] != NONE) words[k] = load<W>(source.row(from[k]) + col[k] * sizeof(W));
    }
    UNROLL for (u32 k = 0; k < WORDS; ++k) {
      if (to[k] != NONE) store(target.row(to[k]) + col[k] * sizeof(W), words[k]);
    }
  }
};
