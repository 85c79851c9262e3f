// Promotion adds the partial sums of an FP8 k-block to the accumulators, each times the scales of its row and column.
#pragma once
#include "common/mma.cuh"
#include "grouped-gemm/portable/tile.cuh"
#include "grouped-gemm/scale_view.cuh"

// The lanes of a warp fetch one scale for each of its lines, and hand them to the threads that have those lines.
class Promotion {
 public:
  DEVICE Promotion(const Params& p, const WorkTile& tile)
      : problem(tile.problem),
        a(scales_of<A>(p.a, problem, problem.m)),
        b(scales_of<B>(p.b, problem, problem.n)),
        row(tile.row + warp_row() + lane_id()),
        col(tile.col + (B::LINE_SCALES ? warp_col() + lane_id() : 0)) {}

  // Starts loading a k-block's scales. Lines past the last feed only accumulators that are dropped.
  DEVICE void fetch(u32 k_block) {
    of_row = a.at(min(row, problem.m - 1), k_block);
    UNROLL for (u32 i = 0; i < COLS_EACH; ++i) of_cols[i] = b.at(min(col + i * WARP, problem.n - 1), k_block);
  }

  template <u32 STRIPS> DEVICE void apply(const Accumulators& partial, Accumulators& accumulators) const {
    const float own = B::LINE_SCALES ? of_row : of_row * of_cols[0];
    float rows[STRIPS][2];
    UNROLL for (u32 i = 0; i < 2 * STRIPS; ++i) rows[i / 2][i % 2] = from_lane(own, 8 * i + m_line_of(0));

    // Each turn takes one column, which has the accumulators i and i + 2 of every strip.
    UNROLL for (u32 i = 0; i < STRIP_ACCUMULATORS; i += i % 2 ? 3 : 1) {
      const float of_col = B::LINE_SCALES ? from_lane(of_cols[i / (WARP / 2) % COLS_EACH], n_line_of(i) % WARP) : 1;
      UNROLL for (u32 j = 0; j < 2 * STRIPS; ++j) {
        float& sum = accumulators[j / 2][i + j % 2 * 2];
        sum = fmaf(partial[j / 2][i + j % 2 * 2] * of_col, rows[j / 2][j % 2], sum);
      }
    }
  }

 private:
  static constexpr u32 COLS_EACH = B::LINE_SCALES ? WARP_COLS / WARP : 1;
  static_assert(!PROMOTES || WARP_ROWS == WARP);

  const Problem& problem;
  const ScaleView a;
  const decltype(scales_of<B>(Operand{}, Problem{}, 0)) b;
  const u32 row, col;
  float of_row, of_cols[COLS_EACH];
};
