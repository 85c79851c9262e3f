// The moves between tokens and the rows of their choices. A thread has eight columns of one token.
//
// Constants: COMBINE; TYPE; BIAS (its type, or NoBias); ALIGNED (every eight columns start at a multiple of 16 bytes).
#include "common/groups.cuh"
#include "common/line_io.cuh"
#include "moe/choice_rows.cuh"

struct NoBias;

constexpr u32 IN_FLIGHT = 4;

// What a combine adds to each row, times its gate.
struct ExpertBias {
  Matrix biases;  // a row for each expert
  Groups experts;
  const float* row_gates;

  // For each row, the last expert that starts at or before it. The searches take their steps together.
  DEVICE void experts_of(const u32 (&rows)[IN_FLIGHT], u32 (&found)[IN_FLIGHT]) const {
    UNROLL for (u32& expert : found) expert = 0;
    for (u32 step = 1u << 31 >> __clz(experts.count); step > 0; step /= 2) {
      UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) {
        const u32 next = min(found[i] + step, experts.count - 1);
        if (u32(experts.offset(next)) <= rows[i]) found[i] = next;
      }
    }
  }
};

// The biases of a few rows, which are all loaded before any is used.
template <class T> class BiasLines {
 public:
  DEVICE BiasLines(const ExpertBias& bias, const u32 (&rows)[IN_FLIGHT], u32 col, u32 count) {
    u32 experts[IN_FLIGHT];
    bias.experts_of(rows, experts);
    UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) {
      lines[i] = load_line<T, ALIGNED>(bias.biases.row(experts[i]), col, rows[i] == NONE ? 0 : count);
      gates[i] = rows[i] == NONE ? 0 : bias.row_gates[rows[i]];
    }
  }

  DEVICE void add_to(float (&sums)[8], u32 i) const {
    UNROLL for (u32 j = 0; j < 8; ++j) sums[j] = fmaf(gates[i], lines[i][j], sums[j]);
  }

 private:
  Line<T> lines[IN_FLIGHT];
  float gates[IN_FLIGHT];
};

template <> class BiasLines<NoBias> {
 public:
  DEVICE BiasLines(const ExpertBias&, const u32 (&)[IN_FLIGHT], u32, u32) {}
  DEVICE void add_to(float (&)[8], u32) const {}
};

struct Params {
  Matrix tokens, routed;
  ChoiceRows rows;
  const float* row_gates;  // if they are to be applied
  u32 lines, unused;       // of eight columns, in a row
  ExpertBias bias;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

// Calls `visit` with the rows of a few choices at a time. A choice that has none has NONE.
template <class Visit> DEVICE void for_rows_of(const Params& p, u32 token, Visit visit) {
  for (u32 first = 0; first < p.rows.top_k; first += IN_FLIGHT) {
    u32 rows[IN_FLIGHT];
    UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) rows[i] = p.rows.fetch(token, first + i);
    UNROLL for (u32& row : rows) row = p.rows.checked(row);
    visit(rows);
  }
}

// Reading a token once and scattering it moves half as much as a gather, whose source would not stay in L2.
DEVICE void dispatch(const Params& p, u32 token, u32 col, u32 count) {
  const Line<TYPE> line = load_line<TYPE, ALIGNED>(p.tokens.row(token), col, count);
  for_rows_of(p, token, [&](const u32(&rows)[IN_FLIGHT]) {
    UNROLL for (u32 row : rows) store_line<TYPE, ALIGNED>(p.routed.row(row), col, line, row == NONE ? 0 : count);
  });
}

// Each token fetches its rows. That needs no atomics, so the sum has a fixed order.
DEVICE void combine(const Params& p, u32 token, u32 col, u32 count) {
  float sums[8] = {};
  for_rows_of(p, token, [&](const u32(&rows)[IN_FLIGHT]) {
    Line<TYPE> lines[IN_FLIGHT];
    UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) {
      lines[i] = load_line<TYPE, ALIGNED>(p.routed.row(rows[i]), col, rows[i] == NONE ? 0 : count);
    }
    const BiasLines<BIAS> biases(p.bias, rows, col, count);
    UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) {
      const float gate = p.row_gates && rows[i] != NONE ? p.row_gates[rows[i]] : 1;
      UNROLL for (u32 j = 0; j < 8; ++j) sums[j] = fmaf(gate, lines[i][j], sums[j]);
      biases.add_to(sums, i);
    }
  });
  store_line<TYPE, ALIGNED>(p.tokens.row(token), col, make_line<TYPE>([&](u32 j) { return sums[j]; }), count);
}

extern "C" __global__ __launch_bounds__(THREADS) void choices(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
  const u32 token = index / p.lines, col = (index - u64(token) * p.lines) * 8;
  if (token < p.tokens.rows) (COMBINE ? combine : dispatch)(p, token, col, left_of(p.tokens.cols, col, 8));
}
