// The epilogue that can do everything: bias, GELU, accumulation, any output type, any alignment.
// Accumulators pass through shared memory in F32, so that global memory is accessed along rows.
#pragma once
#include "common/activations.cuh"
#include "common/formats.cuh"
#include "grouped-gemm/problem.cuh"

// Where a thread's `i`-th sum lies: among its warp's 16 lines of the tensor core's M side, and on the N side.
DEVICE u32 m_line_of(u32 i) { return lane_id() / 4 + i / 2 % 2 * 8; }
DEVICE u32 n_line_of(u32 i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

struct NoBias;
constexpr bool HAS_BIAS = !is_same<BIAS, NoBias>;

template <class T = BIAS> DEVICE float bias_of(const Params& p, const Problem& problem, u32 col) {
  if constexpr (HAS_BIAS) return col < problem.cols ? load_element<T>(p.bias.row(problem.group), col) : 0;
  return 0;
}

// A piece of the output in shared memory, on its way out through one warpgroup.
class Slice {
 public:
  static constexpr u32 HEIGHT = 32, WIDTH = 64;

  // Takes a warp's 16 columns from `col`, which were on the M side.
  DEVICE void put_columns(const float* sums, u32 col) {
    UNROLL for (u32 i = 0; i < HEIGHT / 2; ++i) at(n_line_of(i), col + m_line_of(i)) = sums[i];
  }

  // Takes a warp's 16 rows from `row`, which were on the M side.
  DEVICE void put_rows(const float* sums, u32 row) {
    // The swizzle repeats every 8 rows and 32 columns, so four addresses serve, which spares the caller's registers.
    UNROLL for (u32 i = 0; i < WIDTH / 2; ++i) {
      (&at(row + m_line_of(0), n_line_of(i % 16 / 4 * 4)))[i / 2 % 2 * 8 * WIDTH + i / 16 * 32 + i % 2] = sums[i];
    }
  }

  // Finishes up to `rows` rows, as the output's from `row` and `first_col`.
  DEVICE void drain(const Params& p, const Problem& problem, u32 row, u32 rows, u32 first_col) {
    constexpr u32 STRIDE = WARPGROUP / WIDTH, EACH = HEIGHT / STRIDE;
    const u32 first = threadIdx.x % WARPGROUP / WIDTH, col = first_col + threadIdx.x % WIDTH;
    if (col >= problem.cols) return;
    const Matrix out = p.out.matrix<OUT_STORAGE>(problem), saved = GELU ? p.saved.matrix<OUT_STORAGE>(problem) : out;
    const float bias = bias_of(p, problem, col);

    float before[EACH];
    UNROLL for (u32 i = 0, r = first; i < EACH; ++i, r += STRIDE) {
      if (ACCUMULATE && r < rows) before[i] = load_element<OUTPUT>(out.row(row + r), col);
    }
    UNROLL for (u32 i = 0, r = first; i < EACH; ++i, r += STRIDE) {
      if (r >= rows) continue;
      float value = at(r, threadIdx.x % WIDTH);
      if (HAS_BIAS) value += bias;
      if (GELU) store_element<OUTPUT>(saved.row(row + r), col, value), value = Gelu::at(value).value;
      if (ACCUMULATE) value += before[i];
      store_element<OUTPUT>(out.row(row + r), col, value);
    }
  }

 private:
  // The four rows that a warp writes at once go to different banks.
  DEVICE float& at(u32 row, u32 col) { return values[row][col ^ row / 2 % 4 * 8]; }

  float values[HEIGHT][WIDTH];
};
