// A consumer's end of the pipeline of stages, on which every mainloop is built.
#pragma once
#include "grouped-gemm/hopper/shared_storage.cuh"

class StageReader {
 public:
  DEVICE explicit StageReader(SharedStorage& shared) : shared(shared), a(shared.stages[0].a), b(shared.stages[0].b) {}

  // Gathered rows arrive as ordinary writes, which wgmma does not see without a fence.
  DEVICE void wait() {
    shared.stage_pipeline.consumer_wait(state);
    if (GATHERS) fence_async_shared();
  }

  // Starts the stage's instructions from the FIRST on, for the accumulators that begin at `subtile`. Without
  // SCALE_D they are overwritten.
  template <bool SCALE_D, u32 FIRST = 0, u32 COUNT> DEVICE void issue(float (&d)[COUNT], Subtile subtile) const {
    const u32 stage = state.index * u32(sizeof(Stage) / 16);
    const u32 row = stage + subtile.row * (BOX_BYTES / 16), col = stage + subtile.col * (BOX_BYTES / 16);
    wgmma_fence();
    issue_one<SCALE_D>(d, a.at(row, FIRST), b.at(col, FIRST));
    UNROLL for (u32 k = FIRST + 1; k < WGMMAS_PER_BOX; ++k) issue_one<true>(d, a.at(row, k), b.at(col, k));
    wgmma_commit();
  }

  // Moves on, and returns the stage that it has left, to be released once wgmma has read it.
  DEVICE u32 advance() {
    const u32 left = state.index;
    state.advance();
    return left;
  }

  // Every block of the cluster writes to a stage, so all are told.
  DEVICE void release(u32 stage) {
    if (lane_id() < CLUSTER) shared.stage_pipeline.empty[stage].arrive_in(lane_id());
  }

 private:
  template <bool SCALE_D, u32 COUNT> static DEVICE void issue_one(float (&d)[COUNT], u64 a, u64 b) {
    using Instruction = Either<SWAP_AB, Wgmma<B, A>, Wgmma<A, B>>;
    Instruction::issue<2 * COUNT, SCALE_D>(d, SWAP_AB ? b : a, SWAP_AB ? a : b);
  }

  SharedStorage& shared;
  PipelineState<STAGES> state;
  const SmemDescriptor<A::K_MAJOR> a;
  const SmemDescriptor<B::K_MAJOR> b;
};
