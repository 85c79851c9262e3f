// Moves a tile between global memory and the patches of a block, at any alignment.
#pragma once
#include "common/patch.cuh"
#include "common/tiling.cuh"
#include "common/unaligned.cuh"

static_assert(TILE == PATCH * PATCHES && THREADS == PATCHES * PATCHES);

// The part of a matrix that a tile covers.
struct Window {
  u32 row, rows, col, cols;

  // The matrix row of line `i` of this thread's patch, and the column of its element `j`.
  DEVICE u32 row_of(u32 i) const { return patch_row() * PATCH + i < rows ? row + patch_row() * PATCH + i : NONE; }
  DEVICE u32 col_of(u32 j) const { return patch_col() * PATCH + j < cols ? col + patch_col() * PATCH + j : NONE; }
  // How many lines of this thread's patch are in its rows.
  DEVICE u32 own_rows() const { return left_of(rows, patch_row() * PATCH, PATCH); }
};

DEVICE Window window_of(const Tile& tile) { return {tile.row, tile.rows, tile.col, tile.cols}; }

// The bits of a thread's line that lie in columns which exist.
template <class T, class ColOf> DEVICE Line<T> mask_of(ColOf col_of) {
  Line<T> mask{};
  UNROLL for (u32 j = 0; j < PATCH; ++j) mask.insert(j, col_of(j) == NONE ? 0 : NONE >> 32 - T::BITS);
  return mask;
}

// Loads element (i, j) from `row_of(i)` and `col_of(j)`, or zero where either is NONE. WHOLE_LINES
// promises that a thread's columns are all there or all missing, contiguous and aligned.
template <class T, bool WHOLE_LINES, class RowOf, class ColOf>
DEVICE Patch<T> load_patch(const Matrix& matrix, RowOf row_of, ColOf col_of) {
  Patch<T> patch{};
  if constexpr (WHOLE_LINES) {
    UNROLL for (u32 i = 0; i < PATCH; ++i) {
      const u8* address = matrix.row(row_of(i)) + u64(col_of(0) / PATCH) * sizeof(Line<T>);
      if (row_of(i) != NONE && col_of(0) != NONE) patch.lines[i] = load<Line<T>>(address);
    }
  } else if (matrix.rows > 0) {
    // What is missing is loaded from the matrix's edge and then dropped, so no load waits on a branch.
    const Line<T> kept = mask_of<T>(col_of);
    UNROLL for (u32 i = 0; i < PATCH; ++i) {
      const u8* row = matrix.row(min(row_of(i), matrix.rows - 1));
      Line<T>& line = patch.lines[i];
      UNROLL for (u32 j = 0; j < PATCH; ++j) line.insert(j, load_code<T>(row, min(col_of(j), matrix.cols - 1)));
      UNROLL for (u32 w = 0; w < Line<T>::WORDS; ++w) line.words[w] &= row_of(i) == NONE ? 0 : kept.words[w];
    }
  }
  return patch;
}

// Loads the first `lines` of a patch that starts at any element, through the aligned words around each.
template <class T> DEVICE Patch<T> load_unaligned_lines(const u8* address, u64 pitch, u32 lines, const Line<T>& kept) {
  Unaligned<sizeof(Line<T>), T::BITS / 8, sizeof(u32)> loads[PATCH];
  UNROLL for (u32 i = 0; i < PATCH; ++i, address += pitch) {
    if (i < lines) loads[i].fetch(address);
  }
  Patch<T> patch;
  UNROLL for (u32 i = 0; i < PATCH; ++i) {
    reinterpret_cast<Word<sizeof(Line<T>)>&>(patch.lines[i]) = loads[i].value();
    UNROLL for (u32 w = 0; w < Line<T>::WORDS; ++w) patch.lines[i].words[w] &= kept.words[w];
  }
  return patch;
}

// A window's rows are neighbours, so each address is one addition from the last.
template <class T> DEVICE Patch<T> load_aligned_patch(const Matrix& matrix, const Window& window) {
  const u32 col = window.col_of(0), lines = col == NONE ? 0 : window.own_rows();
  const u8* address = matrix.row(window.row + patch_row() * PATCH) + u64(col / PATCH) * sizeof(Line<T>);
  Patch<T> patch{};
  UNROLL for (u32 i = 0; i < PATCH; ++i, address += matrix.pitch) {
    if (i < lines) patch.lines[i] = load<Line<T>>(address);
  }
  return patch;
}

// Loads a window, with zeros around it.
template <class T, bool WHOLE_LINES> DEVICE Patch<T> load_patch(const Matrix& matrix, const Window& window) {
  if constexpr (WHOLE_LINES) {
    return load_aligned_patch<T>(matrix, window);
  } else {
    const auto col_of = [&](u32 j) { return window.col_of(j); };
    if constexpr (T::BITS == 8 || T::BITS == 16) {
      // Most tiles are whole and far from the ends of the matrix, and need neither masks nor checks.
      if (window.rows == TILE && window.cols == TILE && window.row > 0 && window.row + TILE < matrix.rows) {
        const u8* row = matrix.row(window.row + patch_row() * PATCH);
        const u8* address = row + u64(window.col + patch_col() * PATCH) * T::BITS / 8;
        return load_unaligned_lines<T>(address, matrix.pitch, PATCH, mask_of<T>([](u32 j) { return j; }));
      }
      const u32 lines = col_of(0) == NONE ? 0 : window.own_rows();
      const u8* address = matrix.row(window.row_of(0)) + u64(col_of(0)) * T::BITS / 8;
      const Extent extent(matrix, u64(matrix.cols) * T::BITS / 8);
      const auto is_inside = [&](u32 i) { return extent.surrounds<sizeof(Line<T>)>(address + i * matrix.pitch); };
      if (lines == 0 || is_inside(0) && is_inside(lines - 1)) {
        return load_unaligned_lines<T>(address, matrix.pitch, lines, mask_of<T>(col_of));
      }
    }
    return load_patch<T, false>(matrix, [&](u32 i) { return window.row_of(i); }, col_of);
  }
}

// Asks L2 for the tile of `matrix` that starts at `row` and `col`.
template <class T> DEVICE void prefetch_tile(const Matrix& matrix, u32 row, u32 col) {
  row += threadIdx.x / 2;
  UNROLL for (u32 byte = 0; byte < TILE * T::BITS / 16; byte += 128) {
    const u32 own = col + threadIdx.x % 2 * (TILE / 2) + byte * 8 / T::BITS;
    if (row < matrix.rows && own < matrix.cols) prefetch_to_l2(matrix.row(row) + u64(own) * T::BITS / 8);
  }
}

// Asks for a tile straight below this one, which a later block will load. That keeps memory busy while blocks compute
// or transpose. What is asked for and not yet used must stay well inside L2, so the distance is about MIB MiB of this
// matrix, and nothing if a row of tiles is more than that.
template <class T, u32 MIB = 6>
DEVICE void prefetch_ahead(const Matrix& matrix, const Tiling& tiling, const Tile& tile) {
  constexpr u32 AHEAD = (MIB << 20) / (TILE * TILE * T::BITS / 8);
  if (tiling.col_tiles > AHEAD) return;
  prefetch_tile<T>(matrix, tile.row + (AHEAD + tiling.col_tiles / 2) / tiling.col_tiles * TILE, tile.col);
}

// Shared memory on the way out. It turns patches into runs of 128 bytes or more, whichever way they
// lie. Wide types pass through in several rounds, each with some of every thread's lines.
template <class T> class Staging {
 public:
  static constexpr u32 ROUNDS = ceil_div(T::BITS, 8);
  // One-byte types have room for a layout with 32 more in each line, and a word between patches.
  static constexpr u32 BYTES = TILE * TILE * T::BITS / 8 / ROUNDS + (T::BITS == 8 ? TILE * 32 + PATCHES * 4 : 0);

  // Adds this thread's part of the round's lines.
  template <Axis AXIS> static DEVICE void put(const Patch<T>& patch, u32 round) {
    using Piece = Word<PIECE_BYTES>;
    UNROLL for (u32 i = 0; i < PER_THREAD; ++i) {
      const Piece* pieces = reinterpret_cast<const Piece*>(&patch.lines[round * PER_THREAD + i]);
      UNROLL for (u32 p = 0; p < sizeof(Line<T>) / PIECE_BYTES; ++p) {
        at<Piece>(patch_across<AXIS>() * PER_THREAD + i, patch_along<AXIS>() * sizeof(Line<T>) + p * PIECE_BYTES) =
            pieces[p];
      }
    }
  }

  // Writes the first `bytes` of the first `lines` lines, 16 bytes a thread.
  static DEVICE void write_aligned(u8* first, u64 pitch, u32 lines, u32 bytes, u32 round) {
    constexpr u32 CHUNKS = LINE_BYTES / 16;
    UNROLL for (u32 pass = 0; pass < SLOTS * CHUNKS / THREADS; ++pass) {
      const u32 slot = pass * (THREADS / CHUNKS) + threadIdx.x / CHUNKS, byte = threadIdx.x % CHUNKS * 16;
      const u32 line = line_in(slot, round);
      if (line < lines && byte < bytes) store(first + line * pitch + byte, at<uint4>(slot, byte));
    }
  }

  // The same for any address. Eight lanes take a line, a whole sector at a time, and then its ragged ends.
  static DEVICE void write_ragged(u8* first, u64 pitch, u32 lines, u32 bytes, u32 round) {
    constexpr u32 TEAM = 8;
    const u32 member = threadIdx.x % TEAM;
    NO_UNROLL for (u32 turn = threadIdx.x / TEAM; turn < SLOTS; turn += THREADS / TEAM) {
      // The four teams of a warp take lines whose swizzles lead to different banks.
      constexpr u32 APART = 2 * PER_THREAD;
      const u32 slot = turn / (4 * APART) * (4 * APART) + turn % 4 * APART + turn / 4 % APART;
      if (line_in(slot, round) >= lines) continue;
      u8* line = first + line_in(slot, round) * pitch;
      const u32 head = min(u32(-reinterpret_cast<u64>(line) % 4), bytes), tail = bytes - (bytes - head) % 4;
      const u32 to_sector = -reinterpret_cast<u64>(line) % 32 / 4 * 4;
      UNROLL for (u32 pass = 0; pass < LINE_BYTES / (4 * TEAM); ++pass) {
        const u32 byte = (to_sector + 4 * (pass * TEAM + member)) % LINE_BYTES;
        const u32 word = __funnelshift_r(at<u32>(slot, byte), at<u32>(slot, (byte + 4) % LINE_BYTES), 8 * head);
        if (head + byte < tail) store(line + head + byte, word);
      }
      const u32 end = member < 4 ? member : tail + member - 4;
      if (end < (member < 4 ? head : bytes)) store(line + end, at<u8>(slot, end));
    }
  }

  // 16-byte chunks are swizzled by the thread that owns the line, so a column of them spans all banks.
  template <class W> static DEVICE W& at(u32 slot, u32 byte) {
    return reinterpret_cast<W&>(memory()[(slot * LINE_BYTES + byte) ^ slot / PER_THREAD % 8 * 16]);
  }

  static DEVICE u8* memory() {
    __shared__ alignas(128) u8 bytes[BYTES];
    return bytes;
  }

 private:
  static constexpr u32 PER_THREAD = PATCH / ROUNDS, SLOTS = TILE / ROUNDS, LINE_BYTES = TILE * T::BITS / 8;
  static constexpr u32 PIECE_BYTES = alignof(Line<T>);

  static DEVICE u32 line_in(u32 slot, u32 round) {
    return slot / PER_THREAD * PATCH + round * PER_THREAD + slot % PER_THREAD;
  }
};

// Stores the lines of every thread's patch as rows of `window`. With COLUMNS, those lines are the
// tile's columns, so this stores its transpose. All threads must call it, and COLUMNS comes last.
template <Axis AXIS, class T>
DEVICE void store_lines(const Patch<T>& patch, const Matrix& matrix, const Window& window) {
  u8* const first = matrix.row(window.row) + u64(window.col) * T::BITS / 8;
  const u32 bytes = ceil_div(window.cols * T::BITS, 8);
  const bool aligned = (reinterpret_cast<u64>(first) | matrix.pitch | bytes) % 16 == 0;
  if constexpr (AXIS == ROWS && T::BITS <= 16) {
    if (aligned) {  // Half a warp holds a whole row already.
      u8* const own = first + patch_row() * PATCH * matrix.pitch + patch_col() * sizeof(Line<T>);
      UNROLL for (u32 i = 0; i < PATCH; ++i) {
        if (window.row_of(i) == NONE || window.col_of(0) == NONE) continue;
        store(own + i * matrix.pitch, reinterpret_cast<const Word<T::BITS>&>(patch.lines[i]));
      }
      return;
    }
  }
  UNROLL for (u32 round = 0; round < Staging<T>::ROUNDS; ++round) {
    Staging<T>::template put<AXIS>(patch, round);
    __syncthreads();
    if (aligned) {
      Staging<T>::write_aligned(first, matrix.pitch, window.rows, bytes, round);
    } else {
      Staging<T>::write_ragged(first, matrix.pitch, window.rows, bytes, round);
    }
    if (AXIS == ROWS || round + 1 < Staging<T>::ROUNDS) __syncthreads();
  }
}
