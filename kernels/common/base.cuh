// The vocabulary of every kernel. NVRTC has no standard headers, so it starts from nothing.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xFFFFFFFF;
// A row or column that does not exist. Real ones are below 2^31.
constexpr u32 NONE = 0xFFFFFFFF;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <bool FIRST, class A, class B> struct Choice {
  using Type = A;
};
template <class A, class B> struct Choice<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B> using Either = typename Choice<FIRST, A, B>::Type;

__device__ constexpr u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
__device__ constexpr u32 round_up(u32 a, u32 b) { return ceil_div(a, b) * b; }

// How much of a run of `total` lies at `start` or later, up to `most`.
DEVICE u32 left_of(u32 total, u32 start, u32 most) { return start < total ? min(total - start, most) : 0; }

DEVICE u32 lane_id() { return threadIdx.x % WARP; }
DEVICE u32 warp_id() { return threadIdx.x / WARP; }

template <class T> DEVICE T from_lane(T value, u32 lane) { return __shfl_sync(ALL_LANES, value, lane); }
template <class T> DEVICE T from_partner(T value, u32 bit) { return __shfl_xor_sync(ALL_LANES, value, bit); }

// Combines the values of all lanes, for all lanes.
template <class T, class Combine> DEVICE T warp_reduce(T value, Combine combine) {
  UNROLL for (u32 bit = WARP / 2; bit > 0; bit /= 2) value = combine(value, from_partner(value, bit));
  return value;
}

// Combines the values of the lanes up to and including this one.
template <class T, class Combine> DEVICE T warp_scan(T value, Combine combine) {
  UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) {
    const T earlier = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane_id() >= distance) value = combine(earlier, value);
  }
  return value;
}

struct Plus {
  template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};

struct Greatest {
  template <class T> DEVICE T operator()(T a, T b) const { return max(a, b); }
};

DEVICE u32 warp_sum(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(ALL_LANES, value);
#else
  return warp_reduce(value, Plus{});
#endif
}

DEVICE u32 warp_max(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(ALL_LANES, value);
#else
  return warp_reduce(value, Greatest{});
#endif
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Lets the next kernel be scheduled, once every block has called this. That one still waits for this one to end.
DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Kernels are launched so that they may start while the one before them drains. Each calls this
// before it reads or writes global memory.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  admit_next_kernel();
}

// Whether an optional no-op flag is set.
DEVICE bool is_set(const float* flag) { return flag && *flag == 1.0f; }

// The lines that something runs along.
enum Axis : u32 { ROWS, COLUMNS };

// A row-major matrix in global memory.
struct Matrix {
  u8* data;
  u64 pitch;  // bytes from one row to the next
  u32 rows, cols;

  DEVICE u8* row(u32 index) const { return data + index * pitch; }
};
