// Global memory, moved in pieces of a chosen size.
#pragma once
#include "common/base.cuh"

#if LOAD_KIND == 4
#define LOAD_HINT ".L1::no_allocate"
#elif LOAD_KIND == 1
#define LOAD_HINT ".L2::256B"
#elif LOAD_KIND == 2
#define LOAD_HINT ".cg"
#else
#define LOAD_HINT ""
#endif
// The type that moves BYTES bytes in one instruction.
template <u32 BYTES>
using Word = Either<BYTES == 16, uint4, Either<BYTES == 8, uint2, Either<BYTES == 4, u32, Either<BYTES == 2, u16, u8>>>>;

// Loads data that is read once. It bypasses L1, which keeps offsets and tables there.
template <class W> DEVICE W load_once(const void* address) {
  W word;
  if constexpr (sizeof(W) == 16) {
    asm volatile("ld.global" LOAD_HINT ".v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
                 : "l"(address));
  } else if constexpr (sizeof(W) == 8) {
    asm volatile("ld.global" LOAD_HINT ".v2.u32 {%0, %1}, [%2];" : "=r"(word.x), "=r"(word.y) : "l"(address));
  } else {
    word = *static_cast<const W*>(address);
  }
  return word;
}

template <class W> DEVICE void store(void* address, W word) {
  __builtin_assume(__isGlobal(address));
#if STORE_HINT == 1
  __stcs(static_cast<W*>(address), word);
#elif STORE_HINT == 2
  __stcg(static_cast<W*>(address), word);
#else
  *static_cast<W*>(address) = word;
#endif
}

DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
