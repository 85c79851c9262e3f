// The shared memory for the codes of an expanded B. A box of them is deeper than one of A, so they go round in stages of
// their own. `Expansion::shared_bytes` adds up the same on the host.
#pragma once
#include "grouped-gemm/hopper/shared_storage.cuh"

// A box for each consumer if the codes are K-major, or else for each 64 of K.
struct CodeStage {
  Box boxes[2];
};
constexpr u32 CODE_K_BLOCKS = CODE_K / BLOCK_K;
// They fill what is left, but for a page of barriers.
constexpr u32 CODE_STAGES = EXPANDS ? (SHARED_BYTES - sizeof(SharedStorage) - 1024) / sizeof(CodeStage) : 2;

struct CodeStorage {
  CodeStage stages[CODE_STAGES];
  Pipeline<CODE_STAGES> pipeline;

  static DEVICE CodeStorage& after(SharedStorage& shared) { return *reinterpret_cast<CodeStorage*>(&shared + 1); }

  DEVICE void init() { pipeline.init(1, CONSUMER_WARPS); }
};
static_assert(CODE_STAGES >= 2);
