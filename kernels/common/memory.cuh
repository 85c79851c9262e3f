// Global memory, moved in pieces of a chosen size. Cache hints are left out on purpose: on an H100,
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

DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
