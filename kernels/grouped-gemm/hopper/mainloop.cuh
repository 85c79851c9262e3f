// The mainloop for 16-bit operands, which sums all of K in the tensor cores.
#pragma once
#include "common/dispatch.cuh"
#include "grouped-gemm/hopper/stage_reader.cuh"

class Mainloop16 {
  struct Nothing {
    DEVICE void operator()() const {}
  };

 public:
  static constexpr bool OVERWRITES = true;

  DEVICE Mainloop16(SharedStorage& shared, u32 consumer) : stages(shared), consumer(consumer) {}

  // One k-block is always in flight while the one before it is released. But realigning loads are slower than the
  // tensor core, and must not wait for their next stage. `meanwhile` is called with the first k-block in flight.
  template <u32 COUNT, class Meanwhile = Nothing>
  DEVICE void multiply(const WorkTile& tile, float (&accumulators)[COUNT], Meanwhile meanwhile = {}) {
    const Subtile first = subtile_of(consumer, 0, 2 * COUNT);
    stages.wait();
    if constexpr (A::K_MAJOR || SPLITS_K || REALIGNS) {
      stages.issue<COUNT, true>(accumulators, first, 0);
    } else {
      // Instructions that would meet only leading zeros are left out.
      with_constant<1, WGMMAS_PER_BOX>(leading_zeros(tile) / 16 + 1, [&](auto n) {
        stages.issue<COUNT, true, decltype(n)::VALUE - 1>(accumulators, first, 0);
      });
    }
    wgmma_commit();
    meanwhile();
    NO_UNROLL for (u32 i = 1; i < k_blocks_of(tile); ++i) {
      const u32 before = stages.advance();
      if (REALIGNS) wgmma_wait<0>(), stages.release(before);
      stages.wait();
      stages.issue<COUNT, false>(accumulators, first, 1);
      wgmma_commit();
      if (!REALIGNS) wgmma_wait<1>(), stages.release(before);
    }
    wgmma_wait<0>();
    fence_operands<COUNT>(accumulators);
    stages.release(stages.advance());
  }

  StageReader stages;

 private:
  const u32 consumer;
};
