// wgmma with its M side in registers, for 16-bit types: each warp has a `Fragment` of its own 16 lines.
#pragma once
#include "common/wgmma.cuh"

// Keeps the compiler from finishing a fragment after the `wgmma_fence` that must follow it.
DEVICE void fence_fragment(Fragment& fragment) {
  UNROLL for (u32& word : fragment.words) asm volatile("" : "+r"(word)::"memory");
}

// clang-format off
#define WGMMA_REGISTERS(n, type, a0, a1, a2, a3, descriptor, transpose)                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32" type type " {" NAMES_##n "},"            \
               " {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #descriptor ", 1, 1, 1, %" #transpose ";"  \
               : OPERANDS_##n("+f")                                                                      \
               : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "l"(b), "n"(u32(!B::K_MAJOR)))

#define WGMMA_REGISTERS_FOR(n, ...)                                                                \
  if constexpr (N == n && is_same<typename B::Type, BF16>) WGMMA_REGISTERS(n, ".bf16", __VA_ARGS__); \
  if constexpr (N == n && is_same<typename B::Type, F16>) WGMMA_REGISTERS(n, ".f16", __VA_ARGS__);

// d[64 x N] += a * b^T. `B` has a `Type` and a `K_MAJOR`. The instruction reads `a` until it has been waited for.
template <class B, u32 N> DEVICE void wgmma_from_registers(float* d, const Fragment& a, u64 b) {
  static_assert(N % 16 == 0 && N <= 256);
  WGMMA_REGISTERS_FOR(16, 8, 9, 10, 11, 12, 13)
  WGMMA_REGISTERS_FOR(32, 16, 17, 18, 19, 20, 21)
  WGMMA_REGISTERS_FOR(48, 24, 25, 26, 27, 28, 29)
  WGMMA_REGISTERS_FOR(64, 32, 33, 34, 35, 36, 37)
  WGMMA_REGISTERS_FOR(80, 40, 41, 42, 43, 44, 45)
  WGMMA_REGISTERS_FOR(96, 48, 49, 50, 51, 52, 53)
  WGMMA_REGISTERS_FOR(112, 56, 57, 58, 59, 60, 61)
  WGMMA_REGISTERS_FOR(128, 64, 65, 66, 67, 68, 69)
  WGMMA_REGISTERS_FOR(144, 72, 73, 74, 75, 76, 77)
  WGMMA_REGISTERS_FOR(160, 80, 81, 82, 83, 84, 85)
  WGMMA_REGISTERS_FOR(176, 88, 89, 90, 91, 92, 93)
  WGMMA_REGISTERS_FOR(192, 96, 97, 98, 99, 100, 101)
  WGMMA_REGISTERS_FOR(208, 104, 105, 106, 107, 108, 109)
  WGMMA_REGISTERS_FOR(224, 112, 113, 114, 115, 116, 117)
  WGMMA_REGISTERS_FOR(240, 120, 121, 122, 123, 124, 125)
  WGMMA_REGISTERS_FOR(256, 128, 129, 130, 131, 132, 133)
}
// clang-format on
