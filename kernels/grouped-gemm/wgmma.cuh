// Hopper's warpgroup matrix instruction: sums[64 x N] (+)= a[64 x 32 bytes] * b[N x 32 bytes]^T, with
// both operands in shared memory and the sums in the registers of four warps.
#pragma once
#include "common/formats.cuh"
#include "grouped-gemm/schedule.cuh"

// Names a matrix in shared memory that is made of swizzled boxes.
template <bool DEPTH_MAJOR> class Descriptor {
 public:
  DEVICE explicit Descriptor(const Box* first) : low(shared_address(first) % 0x40000 / 16 | NEXT_BOX) {}

  // The part for the `step`-th instruction along the depth, from `chunks` of 16 bytes after the first box.
  DEVICE u64 at(u32 chunks, u32 step) const {
    return u64(NEXT_ROWS | SWIZZLED) << 32 | low + chunks + step * (DEPTH_MAJOR ? 32 : 16 * BOX_BYTES) / 16;
  }

 private:
  // Where lines run along memory, each 64 of them have their own box. Eight rows of a box take 1024 bytes.
  static constexpr u32 NEXT_BOX = sizeof(Box) / 16 << 16, NEXT_ROWS = 1024 / 16, SWIZZLED = 1 << 30;
  u32 low;
};

// The instructions that one box is deep.
constexpr u32 WGMMA_STEPS = BOX_BYTES / 32;

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <u32 PENDING> DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving uses of the sums across a wait.
template <u32 COUNT> DEVICE void pin(float (&sums)[COUNT]) {
  UNROLL for (u32 i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// PTX wants each accumulator named, so the lists for every N are built up 16 columns at a time.
#define SUMS(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define SUMS_16(c) SUMS(c, 0)
#define SUMS_32(c) SUMS_16(c), SUMS(c, 8)
#define SUMS_48(c) SUMS_32(c), SUMS(c, 16)
#define SUMS_64(c) SUMS_48(c), SUMS(c, 24)
#define SUMS_80(c) SUMS_64(c), SUMS(c, 32)
#define SUMS_96(c) SUMS_80(c), SUMS(c, 40)
#define SUMS_112(c) SUMS_96(c), SUMS(c, 48)
#define SUMS_128(c) SUMS_112(c), SUMS(c, 56)
#define SUMS_144(c) SUMS_128(c), SUMS(c, 64)
#define SUMS_160(c) SUMS_144(c), SUMS(c, 72)
#define SUMS_176(c) SUMS_160(c), SUMS(c, 80)
#define SUMS_192(c) SUMS_176(c), SUMS(c, 88)
#define SUMS_208(c) SUMS_192(c), SUMS(c, 96)
#define SUMS_224(c) SUMS_208(c), SUMS(c, 104)
#define SUMS_240(c) SUMS_224(c), SUMS(c, 112)
#define SUMS_256(c) SUMS_240(c), SUMS(c, 120)
#define NAMES_16 "%2, %3, %4, %5, %6, %7, %8, %9"
#define NAMES_32 NAMES_16 ", %10, %11, %12, %13, %14, %15, %16, %17"
#define NAMES_48 NAMES_32 ", %18, %19, %20, %21, %22, %23, %24, %25"
#define NAMES_64 NAMES_48 ", %26, %27, %28, %29, %30, %31, %32, %33"
#define NAMES_80 NAMES_64 ", %34, %35, %36, %37, %38, %39, %40, %41"
#define NAMES_96 NAMES_80 ", %42, %43, %44, %45, %46, %47, %48, %49"
#define NAMES_112 NAMES_96 ", %50, %51, %52, %53, %54, %55, %56, %57"
#define NAMES_128 NAMES_112 ", %58, %59, %60, %61, %62, %63, %64, %65"
#define NAMES_144 NAMES_128 ", %66, %67, %68, %69, %70, %71, %72, %73"
#define NAMES_160 NAMES_144 ", %74, %75, %76, %77, %78, %79, %80, %81"
#define NAMES_176 NAMES_160 ", %82, %83, %84, %85, %86, %87, %88, %89"
#define NAMES_192 NAMES_176 ", %90, %91, %92, %93, %94, %95, %96, %97"
#define NAMES_208 NAMES_192 ", %98, %99, %100, %101, %102, %103, %104, %105"
#define NAMES_224 NAMES_208 ", %106, %107, %108, %109, %110, %111, %112, %113"
#define NAMES_240 NAMES_224 ", %114, %115, %116, %117, %118, %119, %120, %121"
#define NAMES_256 NAMES_240 ", %122, %123, %124, %125, %126, %127, %128, %129"

// The instruction's depth and a type's name.
#define DEPTH_BF16 "k16"
#define DEPTH_F16 "k16"
#define DEPTH_E4M3 "k32"
#define DEPTH_E5M2 "k32"
#define TYPE_BF16 ".bf16"
#define TYPE_F16 ".f16"
#define TYPE_E4M3 ".e4m3"
#define TYPE_E5M2 ".e5m2"
#define PASTE(prefix, name) prefix##name
#define LOOK_UP(prefix, name) PASTE(prefix, name)

#define WGMMA(n, constraint, add, a_type, b_type, majors)                                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n LOOK_UP(DEPTH_, a_type) ".f32"                         \
               LOOK_UP(TYPE_, a_type) LOOK_UP(TYPE_, b_type) " {" NAMES_##n "}, %0, %1, " add ", 1, 1" majors ";" \
               : "+l"(a), "+l"(b), SUMS_##n(constraint))

#define WGMMA_WITH(n, constraint, add)                                                     \
  if constexpr (ROWS_ON_M) WGMMA(n, constraint, add, R_INPUT, C_INPUT, "");                \
  else if constexpr (FP8) WGMMA(n, constraint, add, C_INPUT, R_INPUT, "");                 \
  else if constexpr (C_DEPTH_MAJOR) WGMMA(n, constraint, add, C_INPUT, R_INPUT, ", 0, 0"); \
  else if constexpr (R_DEPTH_MAJOR) WGMMA(n, constraint, add, C_INPUT, R_INPUT, ", 1, 0"); \
  else WGMMA(n, constraint, add, C_INPUT, R_INPUT, ", 1, 1");

#define WGMMA_FOR(n)                                        \
  if constexpr (N == n && ADD) { WGMMA_WITH(n, "+f", "1") } \
  if constexpr (N == n && !ADD) { WGMMA_WITH(n, "=f", "0") }

// Multiplies the matrices that two descriptors name. Without ADD, the sums are overwritten.
template <u32 N, bool ADD> DEVICE void wgmma(float (&d)[N / 2], u64 r, u64 c) {
  static_assert(N % 16 == 0 && N <= 256);
  u64 a = ROWS_ON_M ? r : c, b = ROWS_ON_M ? c : r;
  WGMMA_FOR(16) WGMMA_FOR(32) WGMMA_FOR(48) WGMMA_FOR(64) WGMMA_FOR(80) WGMMA_FOR(96) WGMMA_FOR(112) WGMMA_FOR(128)
  WGMMA_FOR(144) WGMMA_FOR(160) WGMMA_FOR(176) WGMMA_FOR(192) WGMMA_FOR(208) WGMMA_FOR(224) WGMMA_FOR(240) WGMMA_FOR(256)
}
