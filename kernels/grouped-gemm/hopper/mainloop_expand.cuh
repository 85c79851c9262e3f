// The mainloop for an expanded B. B is on wgmma's M side, which may come from registers. So a consumer widens
// the codes of the next 64 of K while its wgmmas run, and the 16-bit values never touch memory.
//
// Nothing is in flight from one round to the next, or ptxas would keep the fragments of every tile height apart and run
// out of registers. The other consumer has the tensor cores meanwhile.
#pragma once
#include "common/wgmma_registers.cuh"
#include "grouped-gemm/block_scales.cuh"
#include "grouped-gemm/hopper/code_storage.cuh"
#include "grouped-gemm/hopper/stage_reader.cuh"

// The factors of one stage of codes. The rows of a checkpoint's scales start at any byte, which rules out TMA. The four
// lanes of a quad need the same ones, so each fetches a quarter, a stage ahead, and shuffles hand them out.
class QuadFactors {
 public:
  // The run of K that one `Factors` serves.
  static constexpr u32 DEPTH = BLOCKS_ALONG_K && Format::LENGTH > 16 ? 32 : 16;

  // `col` is the first of the warp's 16 columns.
  DEVICE void begin(const BlockScales& view, const Problem& problem, u32 col) {
    scales = view, lines = scale_lines(problem), extent = scale_extent(problem), this->col = col;
    UNROLL for (u32 i = 0; i < 2; ++i) rows[i] = scales.row(min(col + m_line_of(2 * i), lines - 1));
    fetch(0);
  }

  // Takes up the stage that was fetched, and starts fetching the one from `next_k`.
  DEVICE void advance(u32 next_k) {
    u32 largest = 0;
    UNROLL for (const auto& [a, b] : fetched) largest = max(largest, max(a, b));
    folded = EXPANSION != Expansion::Mxfp4 || __all_sync(ALL_LANES, Mxfp4Factors::can_fold(largest));
    UNROLL for (u32 i = 0; i < HELD; ++i) held[i] = Format::factors(fetched[i][0], fetched[i][1], true);
    if (!folded) UNROLL for (u32 i = 0; i < HELD; ++i) held[i] = Format::factors(fetched[i][0], fetched[i][1], false);
    fetch(next_k);
  }

  // For the `run`-th run of the stage's `box`-th 64 of K.
  DEVICE Format::Factors at(u32 box, u32 run) const {
    return __shfl_sync(ALL_LANES, held[run % HELD], box * (4 * BOX_K / CODE_K) + run / HELD, 4);
  }

  bool folded;

 private:
  static constexpr u32 HELD = CODE_K / DEPTH / 4;

  // Past the end there are only codes of zero, which any finite scale suits.
  DEVICE void fetch(u32 first_k) {
    const u32 own_k = first_k + lane_id() % 4 * HELD * DEPTH;
    UNROLL for (u32 i = 0, k = own_k; i < HELD; ++i, k += DEPTH) {
      UNROLL for (u32 j = 0; j < 2; ++j) {
        const u32 line = k + m_line_of(2 * j);
        const bool exists = BLOCKS_ALONG_K ? k < extent : line < lines && col < extent;
        const Format::Scale* scale = BLOCKS_ALONG_K ? rows[j] + scales.offset(own_k / Format::LENGTH) + i
                                                    : scales.row(line) + scales.offset(col / Format::LENGTH);
        fetched[i][j] = exists ? load<Format::Scale>(scale) : 0;
      }
    }
  }

  BlockScales scales;
  const Format::Scale* rows[2];
  u32 lines, extent, col;
  u32 fetched[HELD][2];
  Format::Factors held[HELD];
};

class MainloopExpand {
 public:
  static constexpr bool OVERWRITES = false;

  DEVICE MainloopExpand(SharedStorage& shared, u32 consumer)
      : storage(CodeStorage::after(shared)), stages(shared), consumer(consumer) {}

  DEVICE void begin(const Params& p, const WorkTile& tile) {
    const BlockScales scales(p.b, tile.problem);
    const u32 col = column_of(tile, consumer * BOX_ROWS) + warp_line();
    factors.begin(scales, tile.problem, col);
    tensor_scales = {p.a, scales, tile.problem};
    if (tile.problem.k > 0) enter_codes(0);
    prepare(0);
  }

  template <u32 COUNT> DEVICE void multiply(const WorkTile& tile, float (&accumulators)[COUNT]) {
    const u32 depth = tile.problem.k;
    u32 k = 0;
    NO_UNROLL do {
      stages.wait();
      UNROLL for (u32 box = 0; box < K_BOXES; ++box) {
        if (box > 0 && k >= depth) break;
        if (tensor_scales.turns_at(k)) UNROLL for (float& sum : accumulators) sum *= tensor_scales.ratio();
        issue(box, accumulators);
        k += BOX_K;
        const u32 index = BLOCK_K == CODE_K ? (box + 1) % K_BOXES : k % CODE_K / BOX_K;
        if (box + 1 == K_BOXES && index == 0 && k < depth) leave_codes(), enter_codes(k);
        prepare(index);
        wgmma_wait<0>();
        fence_operands<COUNT>(accumulators);
      }
      stages.release(stages.advance());
    }
    while (k < depth);
    leave_codes();
    const u32 col = column_of(tile, consumer * BOX_ROWS) + warp_line();
    UNROLL for (u32 i = 0; i < COUNT; ++i) accumulators[i] *= tensor_scales.of_line(col + m_line_of(i));
  }

 private:
  static constexpr u32 RUNS = BOX_K / QuadFactors::DEPTH;

  // Takes up the stage of codes that starts at `k`.
  DEVICE void enter_codes(u32 k) {
    factors.advance(k + CODE_K);
    storage.pipeline.consumer_wait(code_state);
  }

  DEVICE void leave_codes() {
    arrive_as_warp(storage.pipeline.empty[code_state.index]);
    code_state.advance();
  }

  // Reads and widens that stage's `index`-th 64 of K.
  DEVICE void prepare(u32 index) {
    const Box* boxes = storage.stages[code_state.index].boxes;
    UNROLL for (u32 i = 0; i < WGMMAS_PER_BOX; ++i) {
      widened[i] = B::K_MAJOR ? load_codes(boxes[consumer], warp_line(), index * BOX_K + 16 * i)
                              : load_codes(boxes[index], 16 * i, consumer * BOX_ROWS + warp_line());
    }
    UNROLL for (u32 run = 0; run < RUNS; ++run) of_run[run] = factors.at(index, run);
    widen(widened, factors.folded);
    UNROLL for (Fragment& fragment : widened) fence_fragment(fragment);
  }

  // Multiplies what was prepared by the stage's `box`-th 64 of K.
  template <u32 COUNT> DEVICE void issue(u32 box, float (&accumulators)[COUNT]) {
    Fragment fragments[WGMMAS_PER_BOX];
    UNROLL for (u32 i = 0; i < WGMMAS_PER_BOX; ++i) fragments[i] =
        scaled(widened[i], of_run[i * RUNS / WGMMAS_PER_BOX]);
    UNROLL for (Fragment& fragment : fragments) fence_fragment(fragment);
    wgmma_fence();
    UNROLL for (u32 i = 0; i < WGMMAS_PER_BOX; ++i) {
      wgmma_from_registers<A, 2 * COUNT>(accumulators, fragments[i], stages.a_descriptor(box * WGMMAS_PER_BOX + i));
    }
    wgmma_commit();
  }

  CodeStorage& storage;
  StageReader stages;
  const u32 consumer;
  PipelineState<CODE_STAGES> code_state;
  QuadFactors factors = {};
  TensorScales tensor_scales;
  Fragment widened[WGMMAS_PER_BOX];
  Format::Factors of_run[RUNS];
};
