// Copies of whole rows. The rows are cut into pieces of 16 bytes, and those into equal chunks, one for each
// block, whatever their width. A thread issues all its loads before its first store.
//
// Where rows are not aligned, they are cut at the multiples of 16 in the target. Only a row's first and last
// pieces are then stored word by word. Narrow rows would be little else, so their pieces are single words.
//
// Constants: WORD_BYTES (divides every address, pitch and row), WORDS (pieces for each thread).
#pragma once
#include "common/unaligned.cuh"

using W = Word<WORD_BYTES>;
constexpr u32 PIECE_BYTES = 16, PIECE_WORDS = PIECE_BYTES / WORD_BYTES;
constexpr u32 CHUNK = THREADS * WORDS;

// An unaligned piece takes two vectors, so only this many are in flight. That leaves the registers for
// four blocks on an SM, which narrow rows need.
constexpr u32 RAGGED_BATCH = 2;

DEVICE bool is_narrow(u32 row_words) { return PIECE_WORDS > 1 && row_words < 24; }

// The most pieces that a row can touch.
DEVICE u32 pieces_in_row(u32 row_words) {
  return is_narrow(row_words) ? row_words : ceil_div(row_words + PIECE_WORDS - 1, PIECE_WORDS);
}

DEVICE u32 chunks_in(u32 rows, u32 row_words) { return (u64(rows) * pieces_in_row(row_words) + CHUNK - 1) / CHUNK; }

// One piece of an unaligned row. It may start before the row and end after it.
class RaggedPiece {
 public:
  DEVICE RaggedPiece(u8* target_row, u32 index, u32 row_words)
      : lead(reinterpret_cast<u64>(target_row) % PIECE_BYTES), index(index), row_words(row_words) {}

  // Where it starts in the source's or the target's row.
  DEVICE u8* in(u8* row) const { return row + u64(index) * PIECE_BYTES - lead; }
  DEVICE bool has(u32 word) const { return index * PIECE_WORDS - lead / WORD_BYTES + word < row_words; }

  DEVICE void store_in(u8* row, uint4 value) const {
    if (has(0) && has(PIECE_WORDS - 1)) return store(in(row), value);
    UNROLL for (u32 word = 0; word < PIECE_WORDS; ++word) {
      if (has(word)) store(in(row) + word * WORD_BYTES, reinterpret_cast<const W*>(&value)[word]);
    }
  }

  DEVICE void copy_by_words(u8* source_row, u8* target_row) const {
    NO_UNROLL for (u32 word = 0; word < PIECE_WORDS; ++word) {
      if (has(word)) store(in(target_row) + word * WORD_BYTES, load<W>(in(source_row) + word * WORD_BYTES));
    }
  }

 private:
  u32 lead, index, row_words;
};

// Where this thread's pieces of one chunk lie, among rows of `row_words`.
class Chunk {
 public:
  using Rows = u32[WORDS];

  Rows row;
  u32 first_row, last_row;

  DEVICE Chunk(u32 index, u32 row_words) : row_words(row_words) {
    const u32 row_pieces = pieces_in_row(row_words);
    first_row = u64(index) * CHUNK / row_pieces;
    const u32 first_col = index * CHUNK - first_row * row_pieces;
    last_row = first_row + (first_col + CHUNK - 1) / row_pieces;
    UNROLL for (u32 k = 0; k < WORDS; ++k) {
      const u32 piece = first_col + k * THREADS + threadIdx.x;
      row[k] = first_row + piece / row_pieces;
      col[k] = piece % row_pieces;
    }
  }

  // Moves piece k from row `from[k]` to row `to[k]`. From NONE comes zero, and to NONE goes nothing.
  DEVICE void move(const Matrix& source, const Rows& from, const Matrix& target, const Rows& to) const {
    if (PIECE_WORDS == 1 || is_narrow(row_words)) {
      move_words(source, from, target, to);
    } else {
      UNROLL for (u32 first = 0; first < WORDS; first += RAGGED_BATCH) move_ragged(source, from, target, to, first);
    }
  }

 private:
  // It copies the matrices, so that one from a table is not read again after each store.
  DEVICE void move_words(const Matrix source, const Rows& from, const Matrix target, const Rows& to) const {
    W words[WORDS] = {};
    UNROLL for (u32 k = 0; k < WORDS; ++k) {
      if (from[k] != NONE) words[k] = load<W>(source.row(from[k]) + col[k] * sizeof(W));
    }
    UNROLL for (u32 k = 0; k < WORDS; ++k) {
      if (to[k] != NONE) store(target.row(to[k]) + col[k] * sizeof(W), words[k]);
    }
  }

  DEVICE void move_ragged(const Matrix& source, const Rows& from, const Matrix& target, const Rows& to,
                          u32 first) const {
    const Extent extent(source, u64(row_words) * WORD_BYTES);
    const auto piece = [&](u32 k) { return RaggedPiece(target.row(to[k]), col[k], row_words); };
    Unaligned<PIECE_BYTES, WORD_BYTES> loads[RAGGED_BATCH];
    bool at_end[RAGGED_BATCH];
    UNROLL for (u32 i = 0, k = first; i < RAGGED_BATCH; ++i, ++k) {
      const u8* address = piece(k).in(source.row(from[k]));
      at_end[i] = from[k] != NONE && !extent.surrounds<PIECE_BYTES>(address);
      if (from[k] != NONE && !at_end[i]) loads[i].fetch(address);
    }
    UNROLL for (u32 i = 0, k = first; i < RAGGED_BATCH; ++i, ++k) {
      if (to[k] == NONE) continue;
      if (at_end[i]) {
        piece(k).copy_by_words(source.row(from[k]), target.row(to[k]));
      } else {
        piece(k).store_in(target.row(to[k]), loads[i].value());
      }
    }
  }

  u32 col[WORDS];
  u32 row_words;
};
