// Hopper's warpgroup matrix instruction: d[64 x N] (+)= a[64 x 32 bytes] * b[N x 32 bytes]^T, with the
// accumulators d in the registers of four warps.
#pragma once
#include "common/hopper.cuh"
#include "common/mma.cuh"

// The instructions that take a box's 128 bytes of K.
constexpr u32 WGMMAS_PER_BOX = BOX_BYTES / 32;

// The matrix descriptors of an operand in shared memory that is made of swizzled boxes.
template <bool K_MAJOR> class SmemDescriptor {
 public:
  // The shuffle keeps ptxas from working the address out again in front of every use.
  DEVICE explicit SmemDescriptor(const Box* first)
      : low(from_lane(shared_address(first) % 0x40000 / 16 | LEADING_OFFSET, 0)) {}

  // For the `k`-th instruction along K, from `chunks` of 16 bytes after the first box.
  DEVICE u64 at(u32 chunks, u32 k) const {
    return u64(STRIDE_OFFSET | SWIZZLE_128B) << 32 | low + chunks + k * (K_MAJOR ? 32 : 16 * BOX_BYTES) / 16;
  }

 private:
  // An MN-major operand has a box for each 64 lines. Eight rows of a box take 1024 bytes.
  static constexpr u32 LEADING_OFFSET = sizeof(Box) / 16 << 16, STRIDE_OFFSET = 1024 / 16, SWIZZLE_128B = 1 << 30;
  u32 low;
};

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <u32 PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of the accumulators across a wait.
template <u32 COUNT> DEVICE void fence_operands(float* d) {
  UNROLL for (u32 i = 0; i < COUNT; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

// A `scale_d` of 0 that ptxas cannot see through, since grids have one dimension. The instruction then seems to read its
// accumulators, so they keep their registers from one use to the next, and two uses cannot overlap and spill.
DEVICE u32 opaque_zero() { return from_lane(blockIdx.y, 0); }

// clang-format off
// PTX wants each accumulator named, so the lists for every N are built up 16 columns at a time.
#define EIGHT(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define OPERANDS_16(c) EIGHT(c, 0)
#define OPERANDS_32(c) OPERANDS_16(c), EIGHT(c, 8)
#define OPERANDS_48(c) OPERANDS_32(c), EIGHT(c, 16)
#define OPERANDS_64(c) OPERANDS_48(c), EIGHT(c, 24)
#define OPERANDS_80(c) OPERANDS_64(c), EIGHT(c, 32)
#define OPERANDS_96(c) OPERANDS_80(c), EIGHT(c, 40)
#define OPERANDS_112(c) OPERANDS_96(c), EIGHT(c, 48)
#define OPERANDS_128(c) OPERANDS_112(c), EIGHT(c, 56)
#define OPERANDS_144(c) OPERANDS_128(c), EIGHT(c, 64)
#define OPERANDS_160(c) OPERANDS_144(c), EIGHT(c, 72)
#define OPERANDS_176(c) OPERANDS_160(c), EIGHT(c, 80)
#define OPERANDS_192(c) OPERANDS_176(c), EIGHT(c, 88)
#define OPERANDS_208(c) OPERANDS_192(c), EIGHT(c, 96)
#define OPERANDS_224(c) OPERANDS_208(c), EIGHT(c, 104)
#define OPERANDS_240(c) OPERANDS_224(c), EIGHT(c, 112)
#define OPERANDS_256(c) OPERANDS_240(c), EIGHT(c, 120)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_96 NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_112 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_128 NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_144 NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NAMES_160 NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_176 NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_192 NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_208 NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NAMES_224 NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_240 NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NAMES_256 NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

// After the accumulators come the descriptors, the flag `scale_d`, and the transposes that only 16-bit types have.
#define WGMMA(n, c, types, descriptors, flag, transposes)                                                    \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n types      \
               " {" NAMES_##n "}, " descriptors ", p, 1, 1" transposes "; }"                                 \
               : OPERANDS_##n(c) : "l"(a), "l"(b), "r"(scale_d), "n"(u32(!A::K_MAJOR)), "n"(u32(!B::K_MAJOR)))

#define WGMMA_BY_TYPE(n, c, descriptors, flag, transposes)                                          \
  if constexpr (are<BF16, BF16>) WGMMA(n, c, "k16.f32.bf16.bf16", descriptors, flag, transposes); \
  if constexpr (are<F16, F16>) WGMMA(n, c, "k16.f32.f16.f16", descriptors, flag, transposes);     \
  if constexpr (are<E4M3, E4M3>) WGMMA(n, c, "k32.f32.e4m3.e4m3", descriptors, flag, "");         \
  if constexpr (are<E4M3, E5M2>) WGMMA(n, c, "k32.f32.e4m3.e5m2", descriptors, flag, "");         \
  if constexpr (are<E5M2, E4M3>) WGMMA(n, c, "k32.f32.e5m2.e4m3", descriptors, flag, "");         \
  if constexpr (are<E5M2, E5M2>) WGMMA(n, c, "k32.f32.e5m2.e5m2", descriptors, flag, "");

#define WGMMA_FOR(n, descriptors, flag, transposes)                                           \
  if constexpr (N == n && FRESH) { WGMMA_BY_TYPE(n, "=f", descriptors, flag, transposes) } \
  if constexpr (N == n && !FRESH) { WGMMA_BY_TYPE(n, "+f", descriptors, flag, transposes) }

// The instruction for two operands in shared memory. `A` and `B` each have a `Type` and a `K_MAJOR`.
template <class A, class B> struct Wgmma {
  template <class X, class Y>
  static constexpr bool are = is_same<typename A::Type, X> && is_same<typename B::Type, Y>;

  // Where `scale_d` is 0, the accumulators are overwritten. They may then be FRESH: not set before.
  template <u32 N, bool FRESH> static DEVICE void issue(float* d, u64 a, u64 b, u32 scale_d) {
    static_assert(N % 16 == 0 && N <= 256);
    WGMMA_FOR(16, "%8, %9", "%10", ", %11, %12")
    WGMMA_FOR(32, "%16, %17", "%18", ", %19, %20")
    WGMMA_FOR(48, "%24, %25", "%26", ", %27, %28")
    WGMMA_FOR(64, "%32, %33", "%34", ", %35, %36")
    WGMMA_FOR(80, "%40, %41", "%42", ", %43, %44")
    WGMMA_FOR(96, "%48, %49", "%50", ", %51, %52")
    WGMMA_FOR(112, "%56, %57", "%58", ", %59, %60")
    WGMMA_FOR(128, "%64, %65", "%66", ", %67, %68")
    WGMMA_FOR(144, "%72, %73", "%74", ", %75, %76")
    WGMMA_FOR(160, "%80, %81", "%82", ", %83, %84")
    WGMMA_FOR(176, "%88, %89", "%90", ", %91, %92")
    WGMMA_FOR(192, "%96, %97", "%98", ", %99, %100")
    WGMMA_FOR(208, "%104, %105", "%106", ", %107, %108")
    WGMMA_FOR(224, "%112, %113", "%114", ", %115, %116")
    WGMMA_FOR(240, "%120, %121", "%122", ", %123, %124")
    WGMMA_FOR(256, "%128, %129", "%130", ", %131, %132")
  }
};
// clang-format on

// wgmma takes an F32 as TF32 by dropping its 13 lowest bits. This is what it drops.
DEVICE float tf32_remainder(float value) { return value - as_float(as_bits(value) & 0xFFFFE000); }

// The descriptor of an unswizzled matrix whose lines are consecutive chunks of 16 bytes, each read twice along K.
DEVICE u64 repeated_chunks(const void* first) { return u64(8) << 32 | shared_address(first) % 0x40000 / 16; }

// d[64 x 64] (+)= a[64 x 8] * b[64 x 8]^T in TF32. `a` has this thread's two lines at one K of the first four, then
// at one of the last four.
DEVICE void wgmma_tf32(float (&d)[32], const float (&a)[4], u64 b, u32 scale_d) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %37, 0; wgmma.mma_async.sync.aligned.m64n64k8.f32.tf32.tf32 {" NAMES_64
               "}, {%32, %33, %34, %35}, %36, p, 1, 1; }"
               : OPERANDS_64("+f")
               : "r"(as_bits(a[0])), "r"(as_bits(a[1])), "r"(as_bits(a[2])), "r"(as_bits(a[3])), "l"(b), "r"(scale_d));
}
