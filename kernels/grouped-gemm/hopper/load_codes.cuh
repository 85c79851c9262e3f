// The producer of an expanded B, which fills the stages of the codes.
//
// Rows of codes seldom start on a line of L2, so the next box needs the rest of each: none may be evicted early.
#pragma once
#include "grouped-gemm/block_scales.cuh"
#include "grouped-gemm/hopper/code_storage.cuh"
#include "grouped-gemm/hopper/tma_view.cuh"

static_assert(!EXPANDS || B::K_MAJOR || !PAIRS_HALVES, "an MN-major box has neighbouring columns");

// It runs on warp 2, which refills a stage as soon as that is free. If that warp gathers, the TMA warp stands in.
class CodeProducer {
 public:
  CodeProducer() = default;
  DEVICE CodeProducer(SharedStorage&, u32) {}

  DEVICE void load(const Params& p, SharedStorage& shared, const WorkTile& tile) {
    NO_UNROLL for (u32 k = 0; k < tile.problem.k; k += CODE_K) load_stage(p, shared, tile, k);
  }

  // The whole warp calls this. An MN-major box of four-bit codes also has those of the next tile.
  DEVICE void load_stage(const Params& p, SharedStorage& shared, const WorkTile& tile, u32 k) {
    CodeStorage& codes = CodeStorage::after(shared);
    const TmaView<B::STORAGE, B::K_MAJOR> view(p.b, p.b_map, tile.problem);
    if (k == 0) prefetch_scales(p, tile, 0);
    prefetch_scales(p, tile, k + CODE_K);
    codes.pipeline.producer_acquire(state);
    if (elect_one()) {
      Barrier& full = codes.pipeline.full[state.index];
      full.arrive_expecting(sizeof(CodeStage));
      UNROLL for (u32 box = 0; box < 2; ++box) {
        tma_load<1>(codes.stages[state.index].boxes[box], view.map, box_at(view, tile, box, k), full);
      }
    }
    state.advance();
  }

 private:
  template <class View> static DEVICE Coord box_at(const View& view, const WorkTile& tile, u32 box, u32 k) {
    Coord at = B::K_MAJOR ? view.at(column_of(tile, box * BOX_ROWS), k) : view.at(tile.col, k + box * BOX_ROWS);
    if (B::Type::BITS == 4) at.col /= 2;
    return at;
  }

  // The consumers fetch their own scales, too shortly before they need them to wait for memory.
  static DEVICE void prefetch_scales(const Params& p, const WorkTile& tile, u32 k) {
    const Problem& problem = tile.problem;
    const BlockScales scales(p.b, problem);
    const u32 place = BLOCKS_ALONG_K ? k + CODE_K - 1 : tile.col;
    const u32 block = min(place, scale_extent(problem) - 1) / Format::LENGTH;
    UNROLL for (u32 i = 0; i < BLOCK_N; i += WARP) {
      const u32 first = BLOCKS_ALONG_K ? column_of(tile, i / BOX_ROWS * BOX_ROWS) + i % BOX_ROWS : k + i;
      // Columnwise MXFP8 has a row of scales for each block, so the lanes take all four of the stage's.
      const u32 own_block = EXPANSION == Expansion::Mxfp8Columnwise ? block - min(block, lane_id() % 4) : block;
      prefetch_to_l2(scales.row(min(first + lane_id(), scale_lines(problem) - 1)) + scales.offset(own_block));
    }
  }

  PipelineState<CODE_STAGES> state;
};
