// A consumer's end of the pipeline of stages, on which every mainloop is built.
#pragma once
#include "grouped-gemm/hopper/shared_storage.cuh"

// Whether the consumers have a few registers more than the FP8 mainloop needs.
constexpr bool SPARE_REGISTERS = EPILOGUE == Epilogue::TmaStore && OUT_TYPE::BITS == 16 && !REALIGNS;

// Whether a high tile's last stage is lent to the epilogue: see `epilogue_borrowing.cuh`.
constexpr bool LENDS_STAGE =
    SPARE_REGISTERS && !SWAP_AB && !OUTER_SCALES && EPILOGUE_STAGES == 2 && !ACCUMULATE && !SPLITS_K;

class StageReader {
 public:
  DEVICE explicit StageReader(SharedStorage& shared) : shared(shared), a(shared.stages[0].a), b(shared.stages[0].b) {}

  DEVICE void wait() { shared.stage_pipeline.consumer_wait(state), fence(); }

  // If so, `fence` is all that is left of `wait`.
  DEVICE bool is_full() { return shared.stage_pipeline.full[state.index].has_ended(state.phase); }

  // Gathered rows arrive as ordinary writes, which wgmma does not see without a fence.
  DEVICE void fence() const {
    if (GATHERS && !RELAYS) fence_async_shared();
  }

  // Starts the stage's instructions from the FIRST on, for the COUNT accumulators that begin at `subtile`.
  // The caller commits them.
  template <u32 COUNT, bool FRESH, u32 FIRST = 0> DEVICE void issue(float* d, Subtile subtile, u32 scale_d) const {
    const u32 row = offset + subtile.row * (BOX_BYTES / 16), col = offset + subtile.col * (BOX_BYTES / 16);
    wgmma_fence();
    issue_one<COUNT, FRESH>(d, a.at(row, FIRST), b.at(col, FIRST), scale_d);
    UNROLL for (u32 k = FIRST + 1; k < WGMMAS_PER_BOX; ++k) issue_one<COUNT, false>(d, a.at(row, k), b.at(col, k), 1);
  }

  // For a mainloop that issues its own instructions: A of the stage's `k`-th.
  DEVICE u64 a_descriptor(u32 k) const {
    return a.at(offset + k / WGMMAS_PER_BOX * BLOCK_M * (BOX_BYTES / 16), k % WGMMAS_PER_BOX);
  }

  // Moves on, and returns the stage that it has left, to be released once wgmma has read it.
  DEVICE u32 advance() {
    const u32 left = state.index;
    state.advance();
    offset = state.index == 0 ? 0 : offset + u32(sizeof(Stage) / 16);
    return left;
  }

  // Every block of the cluster writes to a stage, so all are told.
  DEVICE void release(u32 stage) {
    if constexpr (HOLDS_BARRIERS) {
      if (empty_barriers) Barrier::arrive_at(empty_barriers + stage * u32(sizeof(Barrier)));
    } else {
      if (lane_id() < CLUSTER) shared.stage_pipeline.empty[stage].arrive_in(slice() + lane_id());
    }
  }

  // If it `lends` the stage to the epilogue for its results, the warp that starts the stores holds it back.
  DEVICE void release_or_lend(u32 stage, bool lends) {
    holds_stage = LENDS_STAGE && lends && starts_stores;
    if (!holds_stage) release(stage);
  }

  // Releases what was held back, once TMA has read it. The next tile calls this with its first k-block in flight.
  DEVICE void release_lent() {
    if (!holds_stage) return;
    tma_store_wait<1>();
    __syncwarp();
    release(last());
    holds_stage = false;
  }

  // The stage that it has left last.
  DEVICE u32 last() const { return state.index == 0 ? STAGES - 1 : state.index - 1; }

  // In FP8, every stage has scales, which are released on their own.
  DEVICE const ScaleStage& scales() const { return shared.scales[scale_state.index]; }
  DEVICE void release_scales() {
    arrive_as_warp(shared.scale_pipeline.empty[scale_state.index]);
    scale_state.advance();
  }

  // For an epilogue, which reads a stage itself: waits for the next, and returns which that is.
  DEVICE u32 borrow() {
    shared.stage_pipeline.consumer_wait(state);
    if (PROMOTES) release_scales();
    return advance();
  }

  // All that was read of it must have been used. A load that has only been issued could be overtaken by the next TMA copy.
  DEVICE void give_back(u32 stage) { __syncwarp(), release(stage); }

 private:
  // In the highest FP8 tiles, each instruction between two turns leaves the tensor core idle. So the barriers' address
  // is kept in a register, where the shuffle stops ptxas from working it out again.
  static constexpr bool HOLDS_BARRIERS = SPARE_REGISTERS && !SWAP_AB && !OUTER_SCALES && CLUSTER > 1;
  DEVICE u32 barriers_of_lane() const {
    const u32 twin = twin_address(shared.stage_pipeline.empty, lane_id() % CLUSTER);
    return from_lane(lane_id() < CLUSTER ? twin : 0, lane_id());
  }

  template <u32 COUNT, bool FRESH> static DEVICE void issue_one(float* d, u64 a, u64 b, u32 scale_d) {
    using Instruction = Either<SWAP_AB, Wgmma<B, A>, Wgmma<A, B>>;
    if constexpr (REALIGNS && COUNT == 128) {
      // No instruction may need more registers than the block starts with, and four warpgroups start with 128.
      issue_one<64, FRESH>(d, a, b, scale_d);
      issue_one<64, FRESH>(d + 64, a + 2 * sizeof(Box) / 16, b, scale_d);
    } else {
      Instruction::issue<2 * COUNT, FRESH>(d, SWAP_AB ? b : a, SWAP_AB ? a : b, scale_d);
    }
  }

  SharedStorage& shared;
  PipelineState<STAGES> state;
  PipelineState<SCALE_STAGES> scale_state;
  const u32 empty_barriers = HOLDS_BARRIERS ? barriers_of_lane() : 0;
  const bool starts_stores = LENDS_STAGE && from_lane(warp_line(), 0) == 0;
  bool holds_stage = false;
  u32 offset = 0;  // of the stage, in chunks of 16 bytes
  const SmemDescriptor<A::K_MAJOR> a;
  const SmemDescriptor<B::K_MAJOR> b;
};
