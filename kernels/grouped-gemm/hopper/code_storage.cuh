// The shared memory for the codes of an expanded B. A box of them is deeper than one of A, so they go round in stages of
// their own. `Expansion::shared_bytes` adds up the same on the host.
#pragma once
#include "grouped-gemm/hopper/shared_storage.cuh"

// A box for each consumer if the codes are K-major, or else for each 64 of K.
struct CodeStage {
  Box boxes[2];
};
constexpr u32 CODE_K_BLOCKS = CODE_K / BLOCK_K;
// Enough never to hold back the stages of A.
constexpr u32 CODE_STAGES = ceil_div(STAGES - 1, CODE_K_BLOCKS) + 1;

struct CodeStorage {
  CodeStage stages[CODE_STAGES];
  Pipeline<CODE_STAGES> pipeline;

  static DEVICE CodeStorage& after(SharedStorage& shared) { return *reinterpret_cast<CodeStorage*>(&shared + 1); }

  DEVICE void init() { pipeline.init(1, CONSUMER_WARPS); }
};
static_assert(!EXPANDS || sizeof(SharedStorage) + sizeof(CodeStorage) <= SHARED_BYTES);
