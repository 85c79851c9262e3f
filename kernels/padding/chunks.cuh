// Two ways to cut the target into chunks. Either is told the spans of rows that meet it, and then moves them together.
#pragma once
#include "common/chunk.cuh"
#include "common/groups.cuh"

// Rows of the target. The first `copied` come from the source's rows from `source_row` on, and the rest are zero.
struct Fill {
  Span target;
  u32 source_row, copied;
};

// Pieces that stay inside their rows, which suits any pitch.
class RowChunk : public Chunk {
 public:
  static DEVICE u32 count(u32 rows, u32 row_words) { return chunks_in(rows, row_words); }

  DEVICE RowChunk(const Matrix& source, const Matrix& target, u32 row_words, u32 index)
      : Chunk(index, row_words), source(source), target(target) {
    UNROLL for (u32 k = 0; k < WORDS; ++k) from[k] = to[k] = NONE;
  }

  DEVICE void add(const Fill& fill) {
    UNROLL for (u32 k = 0; k < WORDS; ++k) {
      const u32 within = row[k] - fill.target.start;
      if (within < fill.copied) from[k] = fill.source_row + within;
      if (within < fill.target.rows) to[k] = row[k];
    }
  }

  DEVICE void move() const { Chunk::move(source, from, target, to); }

 private:
  const Matrix &source, &target;
  Rows from, to;
};

// Where neither matrix has gaps, a span of rows is one run of bytes. The target is then cut at the multiples of 16 with
// no regard for rows, so their width does not matter. Only the ends of a run go word by word.
class FlatChunk {
 public:
  u32 first_row, last_row;

  // The target may start in the last word of its first piece.
  static DEVICE u32 count(u32 rows, u32 row_words) {
    const u64 bytes = u64(rows) * row_words * WORD_BYTES;
    return bytes ? (bytes + PIECE_BYTES + BYTES - 1) / BYTES : 0;
  }

  DEVICE FlatChunk(const Matrix& source, const Matrix& target, u32 row_words, u32 index)
      : source(source),
        row_bytes(u64(row_words) * WORD_BYTES),
        start(i64(index) * BYTES - reinterpret_cast<u64>(target.data) % PIECE_BYTES),
        first(target.data + start) {
    first_row = u64(max(start, i64(0))) / row_bytes;
    last_row = u64(start + BYTES - 1) / row_bytes;
  }

  DEVICE void add(const Fill& fill) {
    const u32 begin = byte_of(fill.target.start), middle = byte_of(fill.target.start + fill.copied);
    const u32 end = byte_of(fill.target.start + fill.target.rows);
    const i32 rows_on = fill.source_row - fill.target.start;
    UNROLL for (u32 k = 0; k < WORDS; ++k) {
      const auto lies_in = [&](u32 low, u32 high) { return low <= own_byte(k) && own_byte(k) + PIECE_BYTES <= high; };
      if (lies_in(begin, middle)) copies |= 1 << k, shifts[k] = rows_on;
      if (lies_in(middle, end)) zeroes |= 1 << k;
    }
    // Each of the three may split a piece, whose words get a thread each. Pairs of warps take turns at that.
    const u32 slot = threadIdx.x - fills++ * 2 * WARP % THREADS;
    if (slot >= 3 * PIECE_WORDS) return;
    const u32 split = slot < PIECE_WORDS ? begin : slot < 2 * PIECE_WORDS ? middle : end;
    const u32 byte = split - split % PIECE_BYTES + slot % PIECE_WORDS * WORD_BYTES;
    if (split % PIECE_BYTES == 0 || byte < begin || byte >= end) return;
    store(first + byte, byte < middle ? load<W>(source_of(byte, rows_on)) : W{});
  }

  DEVICE void move() const {
    const Extent extent(source, row_bytes);
    UNROLL for (u32 batch = 0; batch < WORDS; batch += RAGGED_BATCH) {
      Unaligned<PIECE_BYTES, WORD_BYTES> loads[RAGGED_BATCH];
      bool at_end[RAGGED_BATCH];
      UNROLL for (u32 i = 0, k = batch; i < RAGGED_BATCH; ++i, ++k) {
        const u8* address = source_of(own_byte(k), shifts[k]);
        at_end[i] = copies >> k & 1 && !extent.surrounds<PIECE_BYTES>(address);
        if (copies >> k & 1 && !at_end[i]) loads[i].fetch(address);
      }
      UNROLL for (u32 i = 0, k = batch; i < RAGGED_BATCH; ++i, ++k) {
        if (at_end[i]) {
          copy_by_words(own_byte(k), shifts[k]);
        } else if ((copies | zeroes) >> k & 1) {
          store(first + own_byte(k), loads[i].value());
        }
      }
    }
  }

 private:
  static constexpr u32 BYTES = CHUNK * PIECE_BYTES;

  // Bytes are counted from the start of the chunk.
  static DEVICE u32 own_byte(u32 k) { return (k * THREADS + threadIdx.x) * PIECE_BYTES; }
  DEVICE u32 byte_of(u32 row) const { return min(max(i64(row * row_bytes) - start, i64(0)), i64(BYTES)); }
  DEVICE const u8* source_of(u32 byte, i32 rows_on) const {
    return source.data + start + rows_on * i64(row_bytes) + byte;
  }

  DEVICE void copy_by_words(u32 piece, i32 rows_on) const {
    NO_UNROLL for (u32 byte = piece; byte < piece + PIECE_BYTES; byte += WORD_BYTES) {
      store(first + byte, load<W>(source_of(byte, rows_on)));
    }
  }

  const Matrix source;
  u64 row_bytes;
  i64 start;  // in the target
  u8* first;
  u32 copies = 0, zeroes = 0;  // a bit for each of this thread's pieces
  i32 shifts[WORDS] = {};      // how many rows further on each lies in the source
  u32 fills = 0;
};
