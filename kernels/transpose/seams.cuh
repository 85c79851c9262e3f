// Stores of one-byte codes to lines that do not start at a sector.
//
// Two neighbouring tiles would each write a part of the 32-byte sector around the seam between them, and L2 is slow at
// such writes. Where a code depends on nothing but its own element, a tile works out the next 32 of each line too: its
// overhang. It then writes whole sectors: those that start inside it.
#pragma once
#include "common/line_io.cuh"
#include "transpose/quantize.cuh"

constexpr u32 SECTOR = 32;

constexpr bool CAN_MOVE_SEAMS = (FUSION == Fusion::None || FUSION == Fusion::Move) && SCALING == Scaling::PerTensor &&
                                OUTPUT::BITS == 8 && (SOURCE == Source::Equal || SOURCE == Source::List) &&
                                (ROWWISE || COLUMNWISE);

DEVICE bool splits_sectors(const Quantized& out, Axis axis) {
  const Matrix& data = out.sides[axis].data;
  return is_written(axis) && (reinterpret_cast<u64>(data.data) | data.pitch) % SECTOR != 0;
}

// All tiles of a tensor agree on this.
DEVICE bool moves_seams(const Params& p, const Quantized& out) {
  return CAN_MOVE_SEAMS && (SOURCE == Source::List || p.tiling.groups.count == 1) &&
         (splits_sectors(out, ROWS) || splits_sectors(out, COLUMNS));
}

// Whether tiles of one buffer share sectors with those below them. That costs the more, the later these come.
DEVICE bool shares_sectors_below(const Params& p) {
  return SOURCE == Source::Equal && S::COLUMNWISE_IS_TRANSPOSED && splits_sectors(p.out, COLUMNS) &&
         !moves_seams(p, p.out);
}

// Eight neighbours of a row of the input, on their way. Rows past the last are zero, and columns past it anything.
template <class T> class FetchedLine {
 public:
  DEVICE void fetch(const Matrix& x, u32 row, u32 col) {
    if (row >= x.rows || col >= x.cols) return;
    const u8* address = x.row(row) + u64(col) * sizeof(Bits<T>);
    if (!ALIGNED && Extent(x, u64(x.cols) * sizeof(Bits<T>)).surrounds<sizeof(Line<T>)>(address)) {
      UNROLL for (u32 i = 0; i < PIECES; ++i) pieces[i].fetch(address + i * sizeof(Piece));
    } else {
      const Line<T> line = load_line<T, ALIGNED>(x.row(row), col, min(x.cols - col, PATCH));
      UNROLL for (u32 i = 0; i < PIECES; ++i) pieces[i].vectors[0] = reinterpret_cast<const Piece*>(&line)[i];
    }
  }

  template <class Code> DEVICE Line<Code> codes(float scale) const {
    Line<T> line;
    UNROLL for (u32 i = 0; i < PIECES; ++i) reinterpret_cast<Piece*>(&line)[i] = pieces[i].value();
    if constexpr (FUSION == Fusion::Move) {
      return line;
    } else {
      return make_line<Code>([&](u32 j) { return line[j] * scale; });
    }
  }

 private:
  using Piece = Word<alignof(Line<T>)>;
  static constexpr u32 PIECES = sizeof(Line<T>) / sizeof(Piece);
  Unaligned<sizeof(Piece), sizeof(Bits<T>)> pieces[PIECES];
};

template <class T> class Seams {
 public:
  // Stores a tile's `codes`, which are those of `x` times `scale`.
  static DEVICE void store_codes(const Patch<T>& codes, const Matrix& x, float scale, const Quantized& out,
                                 const Tile& tile) {
    // The overhangs lie to the right and below. In each strip of 16, a thread takes eight neighbours of a row.
    const u32 right_row = threadIdx.x / 2, right_col = TILE + threadIdx.x % 2 * PATCH;
    const u32 below_row = TILE + threadIdx.x % CHUNK, below_col = threadIdx.x / CHUNK * PATCH;
    FetchedLine<INPUT> right[STRIPS], below[STRIPS];
    UNROLL for (u32 s = 0; s < STRIPS; ++s) {
      if (splits_sectors(out, ROWS)) right[s].fetch(x, tile.row + right_row, tile.col + right_col + s * CHUNK);
      if (splits_sectors(out, COLUMNS)) below[s].fetch(x, tile.row + below_row + s * CHUNK, tile.col + below_col);
    }

    if (splits_sectors(out, ROWS)) {
      UNROLL for (u32 s = 0; s < STRIPS; ++s) put(right_row, right_col + s * CHUNK, right[s].template codes<T>(scale));
      store_sectors<ROWS>(codes, out.sides[ROWS].data, window_of(tile));
      if (COLUMNWISE) __syncthreads();
    } else if (ROWWISE) {
      store_lines<ROWS>(codes, out.sides[ROWS].data, window_of(tile));
    }
    if constexpr (COLUMNWISE) {
      UNROLL for (u32 s = 0; s < STRIPS; ++s) {
        const Line<T> line = below[s].template codes<T>(scale);
        UNROLL for (u32 j = 0; j < PATCH; ++j) staged(below_col)[j * PITCH + below_row + s * CHUNK] = line.code(j);
      }
      const Matrix& data = out.sides[COLUMNS].data;
      store_sectors<COLUMNS>(transposed(codes), data, columnwise_window<SCALING>(data, tile));
    }
  }

 private:
  // What a thread stores at once.
  static constexpr u32 CHUNK = 16, STRIPS = SECTOR / CHUNK;
  // Eight lanes take a line. A thread's lines are 32 apart, and so equally far from a sector.
  static constexpr u32 TEAM = TILE / CHUNK, TEAMS = THREADS / TEAM;
  // In shared memory, every eight lines start one bank further on.
  static constexpr u32 PITCH = TILE + SECTOR, PATCH_PITCH = PATCH * PITCH + 4;

  // The codes of a line, with its overhang.
  static DEVICE u8* staged(u32 line) {
    static_assert(PATCHES * PATCH_PITCH <= Staging<T>::BYTES);
    return Staging<T>::memory() + line / PATCH * PATCH_PITCH + line % PATCH * PITCH;
  }

  static DEVICE void put(u32 line, u32 byte, const Line<T>& codes) {
    UNROLL for (u32 w = 0; w < Line<T>::WORDS; ++w) reinterpret_cast<u32*>(staged(line) + byte)[w] = codes.words[w];
  }

  template <Axis AXIS>
  static DEVICE void store_sectors(const Patch<T>& lines, const Matrix& data, const Window& window) {
    UNROLL for (u32 i = 0; i < PATCH; ++i) {
      put(patch_across<AXIS>() * PATCH + i, patch_along<AXIS>() * PATCH, lines.lines[i]);
    }
    __syncthreads();
    // The four lines of a warp are eight apart, which leads to different banks.
    const u32 team = lane_id() / TEAM * PATCH + warp_id(), member = lane_id() % TEAM, bytes = data.cols - window.col;
    u8* const first = data.row(window.row + team) + window.col;
    const auto codes = [&](u32 skipped) { return staged(team) + skipped / PATCH * PATCH_PITCH; };
    const u32 head = -reinterpret_cast<u64>(first) % SECTOR, own = head + member * CHUNK;
    if (own + CHUNK <= bytes) {
      UNROLL for (u32 skipped = 0; skipped < TILE; skipped += TEAMS) {
        const u32* words = reinterpret_cast<const u32*>(codes(skipped)) + own / 4;
        const Unaligned<CHUNK, 1, 4> chunk{head % 4, {words[0], words[1], words[2], words[3], words[4]}};
        if (team + skipped < window.rows) store(first + skipped * data.pitch + own, chunk.value());
      }
    }
    if (window.col > 0 && bytes >= TILE + SECTOR) return;

    // The ends of the matrix's own lines go byte by byte. The last belongs to the tile that its chunk would.
    const u32 tail = bytes < head ? bytes : bytes - (bytes - head) % CHUNK;
    NO_UNROLL for (u32 skipped = 0; team + skipped < window.rows; skipped += TEAMS) {
      const auto store_bytes = [&](u32 start, u32 end) {
        NO_UNROLL for (u32 byte = start + member; byte < end; byte += TEAM) {
          store(first + skipped * data.pitch + byte, codes(skipped)[byte]);
        }
      };
      if (window.col == 0) store_bytes(0, min(head, bytes));
      if (tail < head + TILE) store_bytes(tail, bytes);
    }
  }
};
