// The bias. It joins the accumulators in F32, so no epilogue knows of it.
#pragma once
#include "common/mma.cuh"
#include "grouped-gemm/problem.cuh"

struct NoBias;
constexpr bool HAS_BIAS = !is_same<BIAS, NoBias>;

// Columns past the last, which are never stored, repeat it.
template <class T = BIAS> DEVICE float bias_at(const Params& p, const Problem& problem, u32 col) {
  if constexpr (HAS_BIAS) return load_element<T>(p.bias.row(problem.group), min(col, problem.n - 1));
  return 0;
}

// For accumulators with the output's columns on the tensor core's M side, where a thread has only two.
class BiasOnM {
 public:
  // Starts loading it for a warp's 16 columns from `col`.
  DEVICE BiasOnM(const Params& p, const Problem& problem, u32 col)
      : values{bias_at(p, problem, col + m_line_of(0)), bias_at(p, problem, col + m_line_of(2))} {}

  template <u32 COUNT> DEVICE void add_to(float (&accumulators)[COUNT]) const {
    if (HAS_BIAS) UNROLL for (u32 i = 0; i < COUNT; ++i) accumulators[i] += values[i / 2 % 2];
  }

 private:
  float values[2];
};

// With columns on the N side a thread has too many to hold, so its accumulators start from them. These are
// the COUNT accumulators of the columns from `col`.
template <u32 COUNT>
DEVICE void start_from_bias(const Params& p, const Problem& problem, u32 col, float* accumulators) {
  UNROLL for (u32 i = 0; i < COUNT; ++i) accumulators[i] = bias_at(p, problem, col + n_line_of(i));
}
