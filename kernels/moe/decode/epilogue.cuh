// Takes a tile from the accumulators to the output. The product and its bias are rounded into shared memory, and read
// back along rows, eight columns of the output to a thread. It rounds as the grouped GEMM's epilogues do.
#pragma once
#include "common/line_io.cuh"
#include "moe/decode/shared_storage.cuh"

class Epilogue {
 public:
  // Starts the loads that the mainloop hides.
  DEVICE Epilogue(const Params& p, SharedStorage& shared, const Tile& tile, u32 consumer) : shared(shared) {
    UNROLL for (u32 i = 0; i < PASSES; ++i) {
      if (IS_UP && own_row(i) < tile.rows) gates[i] = p.router.gates.load(tile.pairs[own_row(i)]);
    }
    UNROLL for (u32 line = 0; HAS_BIAS && line < 2; ++line) {
      const u32 col = min(tile.product_col(p, consumer) + own_line(2 * line), p.bias.cols - 1);
      bias[line] = load_code<Bias>(p.bias.row(tile.expert), col);
    }
  }

  template <u32 COUNT> DEVICE void take(float (&accumulators)[COUNT]) {
    UNROLL for (u32 i = 0; HAS_BIAS && i < COUNT; ++i) accumulators[i] += Bias::decode(bias[i / 2 % 2], 0);
    sync_named<CONSUMER_THREADS>(0);
    // Each instruction moves this warp's 16 lines of 16 rows.
    const u32 chunk = warp_id() * 2 + lane_id() / 8 % 2;
    UNROLL for (u32 run = 0; run < ceil_div(COUNT, 8); ++run) {
      const Line<TYPE> pairs = make_line<TYPE>([&](u32 j) { return accumulators[min(8 * run + j, COUNT - 1)]; });
      stmatrix<true>(shared.product[16 * run + lane_id() / 16 * 8 + lane_id() % 8][chunk], pairs.words);
    }
  }

  DEVICE void store(const Params& p, const Tile& tile) {
    sync_named<CONSUMER_THREADS>(0);
    const u32 index = threadIdx.x % ROW_THREADS, col = tile.col + 8 * index;
    UNROLL for (u32 i = 0; i < PASSES; ++i) {
      const u32 row = own_row(i);
      if (row >= tile.rows || col >= p.out.cols) break;
      store_line<TYPE, true>(p.out.row(tile.pairs[row]), col, result(p, row, index, gates[i]));
    }
  }

 private:
  static constexpr bool HAS_BIAS = !is_same<BIAS, Absent>;
  using Bias = Either<HAS_BIAS, BIAS, F32>;
  static constexpr u32 ROW_THREADS = OUT_COLS / 8, TOGETHER = CONSUMER_THREADS / ROW_THREADS;
  static constexpr u32 PASSES = ceil_div(BLOCK_M, TOGETHER);

  static DEVICE u32 own_row(u32 pass) { return pass * TOGETHER + threadIdx.x / ROW_THREADS; }

  // The `index`-th eight of a row's columns of the product.
  DEVICE Line<TYPE> product_line(u32 row, u32 index) const {
    const uint4 chunk = shared.product[row][index];
    return {chunk.x, chunk.y, chunk.z, chunk.w};
  }

  // The `index`-th eight of a row's columns of the output.
  template <class Activation = ACTIVATION>
  DEVICE Line<TYPE> result(const Params& p, u32 row, u32 index, float gate) const {
    if constexpr (is_same<Activation, Absent>) {
      return product_line(row, index);
    } else {
      constexpr bool ALTERNATES = PROJECTION == Projection::Interleaved;
      const Line<TYPE> lines[2] = {
          product_line(row, ALTERNATES ? 2 * index : index),
          IS_GATED ? product_line(row, ALTERNATES ? 2 * index + 1 : index + LINES / 8) : Line<TYPE>{}};
      return make_line<TYPE>([&](u32 j) {
        // The down projection gets its units permuted at no cost: j and j + 4 make a pair.
        if (PERMUTES) j = j / 2 + j % 2 * 4;
        const auto input = [&](u32 which) { return ALTERNATES ? lines[j / 4][j % 4 * 2 + which] : lines[which][j]; };
        return gate_at<Activation>(input(0), IS_GATED ? input(1) : 1, p.clamp).value() * gate;
      });
    }
  }

  SharedStorage& shared;
  float gates[PASSES];
  u32 bias[2];
};
