// Global memory, moved in pieces of a chosen size. Bulk data has no cache hints on purpose: on an H100,
// loads that bypass L1 cost a copy 4%.
#pragma once
#include "common/base.cuh"

// The type that moves BYTES bytes in one instruction.
template <u32 BYTES> using Word =
    Either<BYTES == 16, uint4, Either<BYTES == 8, uint2, Either<BYTES == 4, u32, Either<BYTES == 2, u16, u8>>>>;

// These tell the compiler that an address which came out of a table is global.
template <class W> DEVICE W load(const void* address) {
  __builtin_assume(__isGlobal(address));
  return *static_cast<const W*>(address);
}

template <class W> DEVICE void store(void* address, W word) {
  __builtin_assume(__isGlobal(address));
  *static_cast<W*>(address) = word;
}

// Stores under a predicate. The compiler would branch around a plain one and all that leads up to it, and could then not
// interleave that work with its neighbours'.
DEVICE void store_if(bool is_wanted, void* address, u32 word) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2; }" ::"r"(u32(is_wanted)), "l"(address),
               "r"(word));
}
DEVICE void store_if(bool is_wanted, void* address, uint2 word) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.u32 [%1], {%2, %3}; }" ::"r"(u32(is_wanted)),
               "l"(address), "r"(word.x), "r"(word.y));
}
DEVICE void store_if(bool is_wanted, void* address, uint4 word) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5}; }" ::"r"(u32(is_wanted)),
      "l"(address), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w));
}

// `index * bytes` further on, in one multiply-add that the compiler does not take apart.
template <class T> DEVICE const T* advanced(const T* first, u32 index, u32 bytes) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first) : "r"(index), "r"(bytes));
  return first;
}

DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// A value that the next kernel reads once. L2 keeps it while bulk data streams by, until `load_kept` releases it.
DEVICE void store_kept(float* address, float value) {
#if __CUDA_ARCH__ >= 800
  u64 policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
  asm volatile("st.global.L2::cache_hint.f32 [%0], %1, %2;" ::"l"(address), "f"(value), "l"(policy) : "memory");
#else
  *address = value;
#endif
}

DEVICE float load_kept(const float* address) {
#if __CUDA_ARCH__ >= 800
  u64 policy;
  float value;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("ld.global.L2::cache_hint.f32 %0, [%1], %2;" : "=f"(value) : "l"(address), "l"(policy));
  return value;
#else
  return *address;
#endif
}

// Keeps the loads before it from sinking to their first use, where each would wait on its own.
DEVICE void issue_loads() { __syncwarp(); }

// Asynchronous copies to shared memory, from sm_80 on. This one starts the first `bytes` of 16, and
// fills the rest with zeros.
DEVICE void copy_async(uint4& target, const void* source, u32 bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(&target)), "l"(source), "r"(bytes)
               : "memory");
}

// All 16 or none, which takes fewer instructions. With none, `source` may be anything.
DEVICE void copy_async_or_zero(uint4& target, const void* source, bool copies) {
  asm volatile("{ .reg .pred none; setp.eq.u32 none, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, none; }" ::"r"(
                   shared_address(&target)),
               "l"(source), "r"(u32(copies))
               : "memory");
}

// Likewise for a word of 4, 8 or 16 bytes, whose neighbours L1 keeps.
template <class W> DEVICE void copy_word_async(W& target, const void* source, u32 bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(&target)), "l"(source),
               "n"(sizeof(W)), "r"(bytes)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <u32 PENDING> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
