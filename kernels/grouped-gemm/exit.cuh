// The ways from a consumer's accumulators to the output. A tile's height picks one of many loops,
// each with accumulators of its own; `take` brings them together again, so that `store` exists once.
#pragma once
#include "grouped-gemm/pipeline.cuh"

using Half = Either<is_same<OUTPUT, F16>, F16, BF16>;

// With columns on the N side, a thread has too many biases to add on the way out. The sums start from them.
template <u32 COUNT>
DEVICE void start_sums(const Params& p, const OutputTile& tile, u32 consumer, float (&sums)[COUNT]) {
  UNROLL for (u32 i = 0; i < COUNT; ++i) {
    const u32 col = tile.col + piece_of(consumer, i / PIECE_SUMS, tile.rows).col + n_line_of(i % PIECE_SUMS);
    sums[i] = ROWS_ON_M && EXIT == Exit::Boxes ? bias_of(p, tile.problem, col) : 0;
  }
}

// For 16-bit results that overwrite. They are put into boxes, which TMA stores while the next tile is
// under way.
class BoxExit {
 public:
  DEVICE BoxExit(Shared& shared, u32 consumer) : shared(shared), consumer(consumer) {}

  DEVICE void begin(const Params& p, const OutputTile& tile) {
    const u32 col = column_of(tile, consumer * BOX_ROWS) + own_line();
    if (!ROWS_ON_M) UNROLL for (u32 i = 0; i < 2; ++i) bias[i] = bias_of(p, tile.problem, col + 8 * i);
  }

  template <u32 COUNT> DEVICE void take(const float (&sums)[COUNT]) {
    const auto value = [&](u32 i) { return HAS_BIAS && !ROWS_ON_M ? sums[i] + bias[i / 2 % 2] : sums[i]; };
    UNROLL for (u32 i = 0; i < TILE_ROWS / 4; ++i) {
      pairs[i] = i < COUNT / 2 ? Half::encode({value(2 * i), value(2 * i + 1)}) : 0;
    }
  }

  DEVICE void store(const Params& p, const OutputTile& tile) {
    const Mapped out = mapped<OUT_STORAGE>(p.out, p.out_map, tile.problem);
    UNROLL for (u32 index = 0; index < TILE_ROWS / BOX_ROWS; ++index) {
      if (index * BOX_ROWS >= tile.rows) break;
      drain(p, tile, out, fill(index, [&] { sync_threads<WARPGROUP>(consumer); }), index);
    }
  }

 protected:
  // Puts a piece into the next box, and returns which that is. `sync` joins all who read the box.
  template <class Sync> DEVICE u32 fill(u32 index, Sync sync) {
    const u32 slot = filled++ % EXIT_BOXES, m = threadIdx.x % WARPGROUP / WARP * 16 + lane_id() / 8 % 2 * 8;
    Box& box = shared.exits[consumer].boxes[slot];
    if (threadIdx.x % WARPGROUP == 0) await_store_sources<EXIT_BOXES - 1>();
    sync();
    // Each instruction moves this warp's 16 lines of the M side by 16 of the N side.
    UNROLL for (u32 run = 0; run < BOX_ROWS / 16; ++run) {
      const u32 n = 16 * run + lane_id() / 16 * 8;
      uint4& own = ROWS_ON_M ? box.chunk(m + lane_id() % 8, n / 8) : box.chunk(n + lane_id() % 8, m / 8);
      store_matrices<!ROWS_ON_M>(own, &pairs[PIECE_SUMS / 2 * index + 4 * run]);
    }
    publish_shared();
    sync();
    return slot;
  }

  DEVICE void drain(const Params& p, const OutputTile& tile, const Mapped& out, u32 slot, u32 index) {
    Box& box = shared.exits[consumer].boxes[slot];
    const Piece piece = piece_of(consumer, index, tile.rows);
    const u32 top = tile.row + piece.row, col = column_of(tile, piece.col), thread = threadIdx.x % WARPGROUP;
    if (piece.row + BOX_ROWS <= tile.rows) {
      if (thread == 0) store_box(box, *out.map, out.origin.moved(col, top));
    } else if (const u32 chunk = thread % 8; col + 8 * chunk < tile.problem.cols) {
      // A whole box would overwrite the next tile or group.
      const Matrix rows = p.out.matrix<OUT_STORAGE>(tile.problem);
      NO_UNROLL for (u32 row = thread / 8; piece.row + row < tile.rows; row += WARPGROUP / 8) {
        reinterpret_cast<uint4*>(rows.row(top + row))[col / 8 + chunk] = box.chunk(row, chunk);
      }
    }
    if (thread == 0) commit_stores();
  }

  Shared& shared;
  const u32 consumer;

 private:
  u32 filled = 0;
  float bias[2];
  u32 pairs[TILE_ROWS / 4];
};

// For everything else.
class SliceExit {
 public:
  DEVICE SliceExit(Shared& shared, u32 consumer) : slice(shared.exits[consumer].slice), consumer(consumer) {}

  DEVICE void begin(const Params&, const OutputTile&) {}

  template <u32 COUNT> DEVICE void take(const float (&sums)[COUNT]) {
    // A plain copy would let ptxas share registers between loops, and then serialise them all.
    UNROLL for (u32 i = 0; i < TILE_ROWS / 2; ++i) values[i] = i < COUNT ? sums[i] + 0.0f : 0;
  }

  DEVICE void store(const Params& p, const OutputTile& tile) {
    NO_UNROLL for (u32 done = 0; done < round_up(tile.rows, HEIGHT_STEP); done += Slice::HEIGHT) {
      with_constant<Slice::HEIGHT, TILE_ROWS>(done + 1,
                                              [&](auto end) { fill<decltype(end)::VALUE - Slice::HEIGHT>(); });
      sync_threads<WARPGROUP>(consumer);
      const Piece piece = piece_of(consumer, done / BOX_ROWS, tile.rows);
      const u32 top = piece.row + done % BOX_ROWS;
      slice.drain(p, tile.problem, tile.row + top, left_of(tile.rows, top, Slice::HEIGHT), tile.col + piece.col);
      sync_threads<WARPGROUP>(consumer);
    }
  }

 private:
  // The upper or lower half of a piece, after DONE rows of pieces.
  template <u32 DONE> DEVICE void fill() {
    const u32 line = threadIdx.x % WARPGROUP / WARP * 16;
    if constexpr (!ROWS_ON_M) {
      slice.put_columns(values + DONE / 2, line);
    } else if (line / Slice::HEIGHT == DONE % BOX_ROWS / Slice::HEIGHT) {
      slice.put_rows(values + DONE / BOX_ROWS * PIECE_SUMS, line % Slice::HEIGHT);
    }
  }

  Slice& slice;
  const u32 consumer;
  float values[TILE_ROWS / 2];
};
