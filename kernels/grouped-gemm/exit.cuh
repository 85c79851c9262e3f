// The two ways from a consumer's accumulators to the output. A tile's height picks one of many loops,
// each with accumulators of its own; `take` brings them together again, so that `store` exists once.
#pragma once
#include "grouped-gemm/pipeline.cuh"

template <u32 N> struct Constant {
  static constexpr u32 VALUE = N;
};

// Calls `body` with the least multiple of STEP above LOW that reaches `value`, as a constant.
template <u32 STEP, u32 HIGH, u32 LOW = 0, class Body> DEVICE void with_constant(u32 value, Body body) {
  constexpr u32 MIDDLE = (LOW + HIGH) / (2 * STEP) * STEP;
  if constexpr (LOW + STEP == HIGH) {
    body(Constant<HIGH>{});
  } else if (value > MIDDLE) {
    with_constant<STEP, HIGH, MIDDLE>(value, body);
  } else {
    with_constant<STEP, MIDDLE, LOW>(value, body);
  }
}

// The first of this thread's two columns in the tile. The other is 8 further.
DEVICE u32 own_col(u32 consumer) { return consumer * BOX_ROWS + threadIdx.x % WARPGROUP / WARP * 16 + lane_id() / 4; }

// For 16-bit results that overwrite. They are transposed into boxes, which TMA stores while the next
// tile is under way.
class BoxExit {
 public:
  DEVICE BoxExit(ExitMemory& memory, u32 consumer) : memory(memory), consumer(consumer) {}

  DEVICE void begin(const Params& p, const OutputTile& tile) {
    UNROLL for (u32 i = 0; i < 2; ++i) bias[i] = bias_of(p, tile.problem, tile.col + own_col(consumer) + 8 * i);
  }

  template <u32 COUNT> DEVICE void take(const float (&sums)[COUNT]) {
    const auto value = [&](u32 i) { return HAS_BIAS ? sums[i] + bias[i / 2 % 2] : sums[i]; };
    UNROLL for (u32 i = 0; i < TILE_ROWS / 4; ++i) pairs[i] =
        i < COUNT / 2 ? Half::encode({value(2 * i), value(2 * i + 1)}) : 0;
  }

  DEVICE void store(const Params& p, const OutputTile& tile) {
    const u32 col = tile.col + consumer * BOX_ROWS, thread = threadIdx.x % WARPGROUP;
    const Mapped out = mapped<OUT_STORAGE>(p.out, p.out_map, tile.problem);
    UNROLL for (u32 top = 0; top < TILE_ROWS; top += BOX_ROWS) {
      if (top >= tile.rows) break;
      Box& box = memory.boxes[stored++ % EXIT_BOXES];
      if (thread == 0) await_store_sources<EXIT_BOXES - 1>();
      sync_warpgroup(consumer);
      UNROLL for (u32 row = 0; row < BOX_ROWS; row += 16) {
        uint4& own = box.chunk(row + lane_id() / 16 * 8 + lane_id() % 8, thread / WARP * 2 + lane_id() / 8 % 2);
        store_matrices_transposed(own, &pairs[(top + row) / 4]);
      }
      publish_shared();
      sync_warpgroup(consumer);

      if (top + BOX_ROWS <= tile.rows) {
        if (thread == 0) store_box(box, *out.map, out.origin.moved(col, tile.row + top));
      } else if (const u32 chunk = thread % 8; col + 8 * chunk < tile.problem.cols) {
        // A whole box would overwrite the next tile or group.
        const Matrix rows = p.out.matrix<OUT_STORAGE>(tile.problem);
        NO_UNROLL for (u32 row = thread / 8; top + row < tile.rows; row += WARPGROUP / 8) {
          reinterpret_cast<uint4*>(rows.row(tile.row + top + row))[col / 8 + chunk] = box.chunk(row, chunk);
        }
      }
      if (thread == 0) commit_stores();
    }
  }

 private:
  using Half = Either<is_same<OUTPUT, F16>, F16, BF16>;
  ExitMemory& memory;
  const u32 consumer;
  u32 stored = 0;
  float bias[2];
  u32 pairs[TILE_ROWS / 4];
};

// For everything else.
class SliceExit {
 public:
  DEVICE SliceExit(ExitMemory& memory, u32 consumer) : slice(memory.slice), consumer(consumer) {}

  DEVICE void begin(const Params&, const OutputTile&) {}

  template <u32 COUNT> DEVICE void take(const float (&sums)[COUNT]) {
    // A plain copy would let ptxas share registers between loops, and then serialise them all.
    UNROLL for (u32 i = 0; i < TILE_ROWS / 2; ++i) values[i] = i < COUNT ? sums[i] + 0.0f : 0;
  }

  DEVICE void store(const Params& p, const OutputTile& tile) {
    NO_UNROLL for (u32 top = 0; top < tile.rows; top += Slice::HEIGHT) {
      with_constant<Slice::HEIGHT, TILE_ROWS>(top + 1, [&](auto end) {
        slice.put(values, (decltype(end)::VALUE - Slice::HEIGHT) / 2, threadIdx.x % WARPGROUP / WARP * 16);
      });
      sync_warpgroup(consumer);
      slice.drain(p, tile.problem, tile.row + top, tile.rows - top, tile.col + consumer * BOX_ROWS);
      sync_warpgroup(consumer);
    }
  }

 private:
  Slice& slice;
  const u32 consumer;
  float values[TILE_ROWS / 2];
};
