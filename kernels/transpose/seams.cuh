// Stores of one-byte codes to lines that are not aligned.
//
// Two neighbouring tiles would each write some of the 16 bytes around the seam between them, and L2 is slow at such
// writes. Where a code depends on nothing but its own element, a tile works out the next 16 of each line too. It then
// writes whole chunks: those that start inside it.
#pragma once
#include "transpose/quantize.cuh"

constexpr bool CAN_MOVE_SEAMS = FUSION == Fusion::None && SCALING == Scaling::PerTensor && OUTPUT::BITS == 8 &&
                                (SOURCE == Source::Equal || SOURCE == Source::List) && (ROWWISE || COLUMNWISE);

// All tiles of a tensor agree on this.
DEVICE bool must_move_seams(const Params& p, const Quantized& out) {
  const auto is_ragged = [&](Axis axis) {
    const Matrix& data = out.sides[axis].data;
    return is_written(axis) && (reinterpret_cast<u64>(data.data) | data.pitch) % 16 != 0;
  };
  return (SOURCE == Source::List || p.tiling.groups.count == 1) && (is_ragged(ROWS) || is_ragged(COLUMNS));
}

template <class T> class Seams {
 public:
  // Stores a tile's `codes`, which are those of `x` times `scale`.
  static DEVICE void store_codes(const Patch<T>& codes, const Matrix& x, float scale, const Quantized& out,
                                 const Tile& tile) {
    if constexpr (ROWWISE) put_overhang<ROWS>(x, tile, scale);
    if constexpr (COLUMNWISE) put_overhang<COLUMNS>(x, tile, scale);
    if constexpr (ROWWISE) store_chunks<ROWS>(codes, out.sides[ROWS].data, window_of(tile));
    if constexpr (ROWWISE && COLUMNWISE) __syncthreads();
    if constexpr (COLUMNWISE) {
      const Matrix& data = out.sides[COLUMNS].data;
      store_chunks<COLUMNS>(transposed(codes), data, columnwise_window<SCALING>(data, tile));
    }
  }

 private:
  static constexpr u32 CHUNK = 16;

  // The codes of a line, up to 16 past the end of the tile.
  template <Axis AXIS, class W> static DEVICE W& at(u32 line, u32 byte) {
    return byte < TILE ? Staging<T>::template at<W>(line, byte)
                       : reinterpret_cast<W&>(overhang<AXIS>(line)[byte - TILE]);
  }

  template <Axis AXIS> static DEVICE u8* overhang(u32 line) {
    __shared__ alignas(CHUNK) u8 codes[TILE][CHUNK];
    return codes[line];
  }

  // Two threads take each line.
  template <Axis AXIS> static DEVICE void put_overhang(const Matrix& x, const Tile& tile, float scale) {
    const u32 line = threadIdx.x / 2, first = threadIdx.x % 2 * PATCH;
    Line<INPUT> elements{};
    UNROLL for (u32 j = 0; j < PATCH; ++j) {
      const u32 along = TILE + first + j;
      const u32 row = tile.row + (AXIS == ROWS ? line : along), col = tile.col + (AXIS == ROWS ? along : line);
      // What is missing is loaded from the matrix's edge and then dropped, so no load waits on a branch.
      const u32 code = load_code<INPUT>(x.row(min(row, x.rows - 1)), min(col, x.cols - 1));
      elements.insert(j, row < x.rows && col < x.cols ? code : 0);
    }
    *reinterpret_cast<Line<T>*>(overhang<AXIS>(line) + first) =
        make_line<T>([&](u32 j) { return elements[j] * scale; });
  }

  // Eight lanes take a line. Only the ends of the matrix's own lines go byte by byte.
  template <Axis AXIS>
  static DEVICE void store_chunks(const Patch<T>& lines, const Matrix& data, const Window& window) {
    constexpr u32 TEAM = TILE / CHUNK;
    Staging<T>::template put<AXIS>(lines, 0);
    __syncthreads();
    const u32 member = threadIdx.x % TEAM, bytes = data.cols - window.col;
    NO_UNROLL for (u32 line = threadIdx.x / TEAM; line < window.rows; line += THREADS / TEAM) {
      u8* const target = data.row(window.row + line) + window.col;
      const auto store_bytes = [&](u32 first, u32 end, u32 step) {
        NO_UNROLL for (u32 byte = first; byte < end; byte += step) store(target + byte, at<AXIS, u8>(line, byte));
      };
      const u32 head = -reinterpret_cast<u64>(target) % CHUNK, own = head + member * CHUNK;
      if (own + CHUNK <= bytes) {
        const auto chunk = [&](u32 index) { return at<AXIS, uint4>(line, index * CHUNK); };
        store(target + own, Unaligned<CHUNK, 1>{head, {chunk(member), chunk(member + 1)}}.value());
      } else {
        store_bytes(own, bytes, 1);
      }
      if (window.col == 0) store_bytes(member, min(head, bytes), TEAM);
    }
  }
};
