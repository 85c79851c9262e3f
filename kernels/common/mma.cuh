// The tensor core instructions of sm_80, and the layout of accumulators, which wgmma shares.
#pragma once
#include "common/formats.cuh"

// Where a thread's `i`-th accumulator lies: among its warp's 16 lines of the M side, and on the N side.
DEVICE u32 m_line_of(u32 i) { return lane_id() / 4 + i / 2 % 2 * 8; }
DEVICE u32 n_line_of(u32 i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

// 16 lines by 16 of K, as four 8x8 matrices: lines first, then K.
struct Fragment {
  u32 words[4];
};

// Lane l names row l % 8 of matrix l / 8.
template <bool TRANSPOSE> DEVICE Fragment ldmatrix(const uint4& row) {
  Fragment f;
#define LDMATRIX(modifier)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])       \
               : "r"(shared_address(&row)))
  if constexpr (TRANSPOSE)
    LDMATRIX(".trans");
  else
    LDMATRIX("");
  return f;
}

// Exchanges a fragment's lines with its K.
DEVICE Fragment transposed(const Fragment& f) {
  Fragment turned;
  UNROLL for (u32 w = 0; w < 4; ++w) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                 : "=r"(turned.words[w])
                 : "r"(f.words[w / 2 + w % 2 * 2]));
  }
  return turned;
}

// d[16 x 16] += a * b^T, in eight accumulators a thread.
template <class T> DEVICE void mma(float* d, const Fragment& a, const Fragment& b) {
#define MMA(type)                                                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32" type type                                         \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                          \
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b.words[half]), \
        "r"(b.words[half + 2]))
  UNROLL for (u32 half = 0; half < 2; ++half, d += 4) {
    if constexpr (is_same<T, BF16>)
      MMA(".bf16");
    else
      MMA(".f16");
  }
}
