// The mainloop for an expanded B. B is on wgmma's M side, which may come from registers. So a consumer widens
// the codes of the next 64 of K while its wgmmas run, and the 16-bit values never touch memory.
//
// Nothing is in flight from one round to the next, or ptxas would keep the fragments of every tile height apart and run
// out of registers. The other consumer has the tensor cores meanwhile. A scheduler has only those two warps, so a round
// is as long as its chain of latencies: each load and barrier test starts well ahead of its use, and branches are few.
#pragma once
#include "grouped-gemm/hopper/code_reader.cuh"
#include "grouped-gemm/hopper/stage_reader.cuh"

class MainloopExpand {
 public:
  static constexpr bool OVERWRITES = false;

  DEVICE MainloopExpand(SharedStorage& shared, u32 consumer)
      : stages(shared),
        codes(shared, consumer),
        consumer(consumer),
        first_empty(from_lane(twin_address(shared.stage_pipeline.empty, lane_id() % CLUSTER), lane_id())) {}

  // Starts loading a tile's first scales, while the tile before it is stored.
  DEVICE void prefetch(const Params& p, const WorkTile& tile) {
    if (tile.rows == 0) return;
    codes.factors.begin(BlockScales(p.b, tile.problem), tile.problem, first_column(tile));
    tensor_scales = {p, tile.problem};
  }

  // What comes before the first round, once for all heights.
  DEVICE void begin(const WorkTile& tile) {
    if (tile.problem.k > 0) codes.enter();
    first_round = codes.read(0);
    first_round.widen();
    if (!first_round.is_folded()) first_round.restore();
    if (tile.problem.k > 0) stages.wait();
  }

  template <u32 COUNT> DEVICE void multiply(const WorkTile& tile, float (&accumulators)[COUNT]) {
    const u32 depth = tile.problem.k;
    // A member that all heights worked on would have too many uses to be kept in registers.
    Round round = first_round;
    u32 k = 0;
    NO_UNROLL do {
      u32 done = NONE;
      UNROLL for (u32 box = 0; box < K_BOXES; ++box) {
        if (box > 0 && k >= depth) break;
        if (tensor_scales.turns_at(k)) UNROLL for (float& sum : accumulators) sum *= tensor_scales.ratio();
        k += BOX_K;
        const Round current = round;
        round = codes.read(BLOCK_K == CODE_K ? (box + 1) % K_BOXES : k % CODE_K / BOX_K);
        issue(current, box, accumulators);

        const bool has_read_stage = (box + 2) % K_BOXES == 0 && (BLOCK_K == CODE_K || (k + BOX_K) % CODE_K == 0);
        u32 left = NONE;
        if (has_read_stage && k + BOX_K < depth) left = codes.leave(), codes.enter();
        if (box + 1 == K_BOXES) done = stages.advance();
        prepare(round, box + 1 == K_BOXES, k < depth);
        codes.release(left);
        wgmma_wait<0>();
        fence_operands<COUNT>(accumulators);
      }
      release(K_BOXES > 1 && done == NONE ? stages.advance() : done);
    }
    while (k < depth);
    codes.release(codes.leave());
    UNROLL for (u32 i = 0; i < COUNT; ++i) accumulators[i] *= tensor_scales.of_line(first_column(tile) + m_line_of(i));
  }

  StageReader stages;

 private:
  DEVICE u32 first_column(const WorkTile& tile) const { return column_of(tile, consumer * BOX_ROWS) + warp_line(); }

  // `StageReader::release`, with no integer instruction to queue behind the other consumer's widening.
  DEVICE void release(u32 stage) const {
    if (lane_id() < CLUSTER) Barrier::arrive_at(first_empty + stage * sizeof(Barrier));
  }

  // Starts multiplying a round by the k-block's `box`-th 64 of K.
  template <u32 COUNT> DEVICE void issue(Round current, u32 box, float (&accumulators)[COUNT]) {
    current.scale();
    wgmma_fence();
    UNROLL for (u32 i = 0; i < WGMMAS_PER_BOX; ++i) {
      wgmma_from_registers<A, 2 * COUNT>(accumulators, current.fragments[i],
                                         stages.a_descriptor(box * WGMMAS_PER_BOX + i));
    }
    wgmma_commit();
  }

  // Widens the round that was read, and waits for its tokens if it `starts_k_block` and `exists`. The branches before and after the
  // widening also keep ptxas from moving it in front of the wgmmas, or behind the wait for them.
  DEVICE void prepare(Round& round, bool starts_k_block, bool exists) {
    const bool must_wait = starts_k_block && !stages.is_full() && exists;
    round.widen();
    if (must_wait || !round.is_folded()) {
      if (!round.is_folded()) round.restore();
      if (must_wait) stages.wait();
    }
    if (starts_k_block) stages.fence();
  }

  CodeReader codes;
  const u32 consumer, first_empty;
  TensorScales tensor_scales = {};
  Round first_round;
};
