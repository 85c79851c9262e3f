// Philox4x32-10, a generator whose output is a pure function of a key and a counter.
#pragma once
#include "common/base.cuh"

DEVICE uint4 philox(u64 key, uint4 counter) {
  u32 low = u32(key), high = u32(key >> 32);
  UNROLL for (int round = 0; round < 10; ++round, low += 0x9E3779B9, high += 0xBB67AE85) {
    const u64 first = u64(counter.x) * 0xD2511F53, second = u64(counter.z) * 0xCD9E8D57;
    counter = {u32(second >> 32) ^ counter.y ^ low, u32(second), u32(first >> 32) ^ counter.w ^ high, u32(first)};
  }
  return counter;
}
