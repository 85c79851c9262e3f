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

// Ada and the small Blackwells multiply FP8 with mma.sync. For other GPUs, ptxas would widen it at every use.
#if (__CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200) && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204
constexpr bool HAS_FP8_MMA = true;
#else
constexpr bool HAS_FP8_MMA = false;
#endif

// clang-format off
#define MMA(shape, types, scales)                                                                     \
  asm("mma.sync.aligned." shape ".f32" types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"         \
      " {%0, %1, %2, %3}" scales ";"                                                                  \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                \
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b.words[half]),       \
        "r"(b.words[half + 2]), "r"(E8M0_ONE))

// Those Blackwells run the block-scaled form at twice the rate, so it is used with scales of 1.
#if __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1200 || defined(__CUDA_ARCH_FEAT_SM120_ALL)
#define MMA_FP8(types) \
  MMA("m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X", types ".f32.ue8m0", ", %10, {0, 0}, %10, {0, 0}")
#else
#define MMA_FP8(types) MMA("m16n8k32.row.col", types ".f32", "")
#endif

// d[16 x 16] += a * b^T, in eight accumulators a thread. FP8 fragments are 32 deep, and need HAS_FP8_MMA.
template <class T, class U = T> DEVICE void mma(float* d, const Fragment& a, const Fragment& b) {
  constexpr u32 E8M0_ONE = 127;
  UNROLL for (u32 half = 0; half < 2; ++half, d += 4) {
    if constexpr (is_same<T, BF16>) MMA("m16n8k16.row.col", ".bf16.bf16.f32", "");
    if constexpr (is_same<T, F16>) MMA("m16n8k16.row.col", ".f16.f16.f32", "");
    if constexpr (is_same<T, E4M3> && is_same<U, E4M3>) MMA_FP8(".e4m3.e4m3");
    if constexpr (is_same<T, E4M3> && is_same<U, E5M2>) MMA_FP8(".e4m3.e5m2");
    if constexpr (is_same<T, E5M2> && is_same<U, E4M3>) MMA_FP8(".e5m2.e4m3");
    if constexpr (is_same<T, E5M2> && is_same<U, E5M2>) MMA_FP8(".e5m2.e5m2");
  }
}
// clang-format on
