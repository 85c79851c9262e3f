// One consumer's way through the stages, and the 16-bit product.
#pragma once
#include "grouped-gemm/pipeline.cuh"
#include "grouped-gemm/wgmma.cuh"

class Multiplier {
 public:
  DEVICE Multiplier(Shared& shared, u32 consumer)
      : shared(shared), consumer(consumer), r(shared.stages[0].r), c(shared.stages[0].c) {}

  // One step is always in flight while the one before it is released.
  template <u32 COUNT> DEVICE void multiply(const OutputTile& tile, float (&sums)[COUNT]) {
    const Piece piece = piece_of(consumer, 0, 2 * COUNT);
    await_stage();
    if constexpr (R_DEPTH_MAJOR) {
      issue<false>(sums, piece);
    } else {
      // Instructions that would meet only leading zeros are left out.
      with_constant<1, WGMMA_STEPS>(leading_zeros(tile) / 16 + 1,
                                    [&](auto n) { issue<false, decltype(n)::VALUE - 1>(sums, piece); });
    }
    NO_UNROLL for (u32 step = 1; step < steps_of(tile); ++step) {
      const u32 before = place.slot;
      place.advance();
      await_stage();
      issue<true>(sums, piece);
      wgmma_wait<1>();
      release(before);
    }
    wgmma_wait<0>();
    pin(sums);
    release(place.slot);
    place.advance();
  }

 protected:
  // Gathered rows arrive as ordinary writes, which wgmma does not see without a fence.
  DEVICE void await_stage() {
    shared.steps.await_full(place);
    if (GATHERS) publish_shared();
  }

  // Starts the stage's instructions from the FIRST on, for the sums that begin at `piece`.
  template <bool ADD, u32 FIRST = 0, u32 COUNT> DEVICE void issue(float (&sums)[COUNT], Piece piece) {
    const u32 stage = place.slot * u32(sizeof(Stage) / 16);
    const u32 row = stage + piece.row * (BOX_BYTES / 16), col = stage + piece.col * (BOX_BYTES / 16);
    wgmma_begin();
    wgmma<2 * COUNT, ADD>(sums, r.at(row, FIRST), c.at(col, FIRST));
    UNROLL for (u32 i = FIRST + 1; i < WGMMA_STEPS; ++i) wgmma<2 * COUNT, true>(sums, r.at(row, i), c.at(col, i));
    wgmma_commit();
  }

  // Every block of the cluster writes to this stage, so all are told.
  DEVICE void release(u32 slot) {
    if (lane_id() < CLUSTER) shared.steps.empty[slot].arrive_in(lane_id());
  }

  Shared& shared;
  const u32 consumer;
  StepPlace place;

 private:
  const Descriptor<R_DEPTH_MAJOR> r;
  const Descriptor<C_DEPTH_MAJOR> c;
};
