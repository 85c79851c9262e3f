// The mainloop for FP8. The tensor core keeps too few bits for a long sum, and scales change with every k-block.
// So each k-block is summed apart, then promoted: scaled and added in F32, while the other consumer multiplies.
// The partial sums need registers too, so the highest tiles take several turns at a k-block.
//
// A consumer's promotion takes about as long as the other's wgmmas, and whatever else stands between two turns
// leaves the tensor core idle. So the next stage is waited for while the consumer's own wgmmas are in flight.
#pragma once
#include "grouped-gemm/hopper/promotion.cuh"
#include "grouped-gemm/hopper/stage_reader.cuh"

template <class Promotion> class MainloopFp8 {
 public:
  static constexpr bool OVERWRITES = false;

  DEVICE MainloopFp8(SharedStorage& shared, u32 consumer) : stages(shared), consumer(consumer) {}

  template <u32 COUNT> DEVICE void multiply(const WorkTile& tile, float (&accumulators)[COUNT]) {
    // Only full tiles are common enough to be worth the code.
    constexpr u32 UNROLLED = 2 * COUNT == BLOCK_M && !REALIGNS ? Promotion::UNROLLED : 1;
    // To ptxas the partial sums live from tile to tile. Clearing them frees their registers for the epilogue.
    if (!SPARE_REGISTERS) partial = {}, promotion = {};
    stages.wait();
    _Pragma("unroll UNROLLED") for (u32 left = k_blocks_of(tile); left > 0; --left) {
      take_turns<0>(accumulators, left > 1 && !REALIGNS);
      stages.release_scales();
      // Realigning loads are the slower side, so they get a stage back before the next is waited for.
      if (REALIGNS && left > 1) stages.wait();
    }
  }

  StageReader stages;

 private:
  // Takes the turns from the INDEX-th on. `continues` is whether to wait for another k-block meanwhile.
  template <u32 INDEX, u32 COUNT> DEVICE void take_turns(float (&accumulators)[COUNT], bool continues) {
    constexpr u32 FIRST = INDEX * Promotion::TURN;
    constexpr bool IS_LAST = COUNT - FIRST <= Promotion::TURN;
    constexpr u32 OWN = IS_LAST ? COUNT - FIRST : Promotion::TURN;
    const ScaleStage& scales = stages.scales();
    const Subtile subtile = subtile_of(consumer, FIRST / SUBTILE_ACCUMULATORS, 2 * COUNT);

    // Swapped tiles take a single turn, which cannot overlap another, so their partial sums may be fresh.
    const auto issue = [&] { stages.issue<OWN, SWAP_AB>(partial.sums, subtile, SWAP_AB ? 0 : overwrite); };
    promotion.template multiply<INDEX>(scales, subtile, overwrite, issue);
    if (LENDS_STAGE && IS_LAST) stages.release_lent();
    const u32 finished = IS_LAST ? stages.advance() : NONE;
    if (IS_LAST && continues) stages.wait();

    wgmma_wait<0>();
    fence_operands<OWN>(partial.sums);
    if (IS_LAST) stages.release_or_lend(finished, COUNT > 2 * SUBTILE_ACCUMULATORS && !continues);
    promotion.template apply<OWN>(scales, partial.sums, accumulators + FIRST);
    fence_operands<OWN>(accumulators + FIRST);
    if constexpr (!IS_LAST) take_turns<INDEX + 1>(accumulators, continues);
  }

  const u32 consumer, overwrite = opaque_zero();
  Promotion promotion = {};
  struct {
    float sums[Promotion::TURN];
  } partial = {};
};
