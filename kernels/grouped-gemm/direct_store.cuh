// The store that can do everything: GELU, accumulation, any output type, any alignment. Accumulators pass
// through shared memory in F32, so that global memory is accessed along rows.
#pragma once
#include "common/activations.cuh"
#include "common/line_io.cuh"
#include "common/mma.cuh"
#include "grouped-gemm/problem.cuh"

// Takes single sums of one group to the output.
class ElementStore {
 public:
  DEVICE ElementStore(const Params& p, const Problem& problem)
      : out(p.out.matrix<OUT_STORAGE>(problem)), saved(GELU ? p.saved.matrix<OUT_STORAGE>(problem) : out) {}

  // Starts loading what a sum is added to, if anything.
  DEVICE float before(u32 row, u32 col) const { return ACCUMULATE ? load_element<OUT_TYPE>(out.row(row), col) : 0; }

  DEVICE void store(u32 row, u32 col, float sum, float before) const {
    if (GELU) store_element<OUT_TYPE>(saved.row(row), col, sum), sum = Gelu::at(sum).value;
    store_element<OUT_TYPE>(out.row(row), col, ACCUMULATE ? sum + before : sum);
  }

 private:
  const Matrix out, saved;
};

// Some rows of the output in shared memory, on their way out through one warpgroup.
class DirectStoreBuffer {
 public:
  static constexpr u32 ROWS = 32, COLS = 64;

  // Takes a warp's 16 columns from `col`, which were on the M side.
  DEVICE void put_columns(const float* accumulators, u32 col) {
    UNROLL for (u32 i = 0; i < ROWS / 2; ++i) at(n_line_of(i), col + m_line_of(i)) = accumulators[i];
  }

  // Takes a warp's 16 rows from `row`, which were on the M side.
  DEVICE void put_rows(const float* accumulators, u32 row) {
    // The swizzle repeats every 8 rows and 32 columns, so four addresses serve, which spares the caller's registers.
    UNROLL for (u32 i = 0; i < COLS / 2; ++i) {
      float* first = &at(row + m_line_of(0), n_line_of(i % 16 / 4 * 4));
      first[i / 2 % 2 * 8 * COLS + i / 16 * 32 + i % 2] = accumulators[i];
    }
  }

  // Stores up to `rows` rows, as the output's from `row` and `first_col`.
  DEVICE void store(const Params& p, const Problem& problem, u32 row, u32 rows, u32 first_col) {
    constexpr u32 STRIDE = WARPGROUP / COLS, EACH = ROWS / STRIDE;
    const u32 first = threadIdx.x % WARPGROUP / COLS, col = first_col + threadIdx.x % COLS;
    if (col >= problem.n) return;
    const ElementStore out(p, problem);

    float before[EACH];
    UNROLL for (u32 i = 0, r = first; i < EACH; ++i, r += STRIDE) {
      if (r < rows) before[i] = out.before(row + r, col);
    }
    UNROLL for (u32 i = 0, r = first; i < EACH; ++i, r += STRIDE) {
      if (r < rows) out.store(row + r, col, at(r, threadIdx.x % COLS), before[i]);
    }
  }

  // The same for sums that are only rounded, where all columns exist and the rows of `out` start at 16 bytes.
  DEVICE void store_lines(const Matrix& out, u32 row, u32 rows, u32 first_col) {
    constexpr u32 TEAM = COLS / 8, STRIDE = WARPGROUP / TEAM;
    const u32 col = threadIdx.x % TEAM * 8;
    UNROLL for (u32 i = 0, r = threadIdx.x % WARPGROUP / TEAM; i < ROWS / STRIDE; ++i, r += STRIDE) {
      const Line<F32> sums = reinterpret_cast<const Line<F32>&>(at(r, col));
      const Line<OUT_TYPE> line = make_line<OUT_TYPE>([&](u32 j) { return sums[j]; });
      if (r < rows) store_line<OUT_TYPE, true>(out.row(row + r), first_col + col, line);
    }
  }

 private:
  // The four rows that a warp writes at once go to different banks.
  DEVICE float& at(u32 row, u32 col) { return values[row][col ^ row / 2 % 4 * 8]; }

  float values[ROWS][COLS];
};
