// The loader of an expanded B. It puts nothing into the stages of A, and fills those of the codes ahead of them.
//
// Rows of codes seldom start on a line of L2, so the next box needs the rest of each: none may be evicted early.
#pragma once
#include "grouped-gemm/block_scales.cuh"
#include "grouped-gemm/hopper/code_storage.cuh"
#include "grouped-gemm/hopper/tma_view.cuh"

class CodeLoader {
 public:
  // An MN-major box of four-bit codes also has those of the next tile.
  DEVICE CodeLoader(const Params& p, const WorkTile& tile) : p(p), tile(tile), view(p.b, p.b_map, tile.problem) {}

  DEVICE u32 bytes() const { return 0; }
  DEVICE void load(Stage&, u32, Barrier&) const {}

  // The whole warp calls this before the tile's `i`-th k-block.
  DEVICE void load_ahead(CodeStorage& codes, PipelineState<CODE_STAGES>& state, u32 i) const {
    if (i % CODE_K_BLOCKS != 0) return;
    const u32 k = k_at(tile, i);
    if (i == 0) prefetch_scales(0);
    prefetch_scales(k + CODE_K);
    codes.pipeline.producer_acquire(state);
    if (elect_one()) {
      Barrier& full = codes.pipeline.full[state.index];
      full.arrive_expecting(sizeof(CodeStage));
      UNROLL for (u32 box = 0; box < 2; ++box) {
        tma_load<1>(codes.stages[state.index].boxes[box], view.map, box_at(box, k), full);
        if (PREFETCHES && k + CODE_K < tile.problem.k) tma_prefetch(view.map, box_at(box, k + CODE_K));
      }
    }
    state.advance();
  }

 private:
  // Two stages cannot hide the latency of memory, and the highest tiles have no room for a third.
  static constexpr bool PREFETCHES = CODE_STAGES == 2;

  DEVICE Coord box_at(u32 box, u32 k) const {
    Coord at = B::K_MAJOR ? view.at(column_of(tile, box * BOX_ROWS), k) : view.at(tile.col, k + box * BOX_ROWS);
    if (B::Type::BITS == 4) at.col /= 2;
    return at;
  }

  // The consumers fetch their own scales, too shortly before they need them to wait for memory.
  DEVICE void prefetch_scales(u32 k) const {
    const Problem& problem = tile.problem;
    const BlockScales scales(p.b, problem);
    const u32 place = BLOCKS_ALONG_K ? k + CODE_K - 1 : tile.col;
    const u32 block = min(place, scale_extent(problem) - 1) / Format::LENGTH;
    UNROLL for (u32 i = 0; i < BLOCK_N; i += WARP) {
      const u32 first = BLOCKS_ALONG_K ? column_of(tile, i / BOX_ROWS * BOX_ROWS) + i % BOX_ROWS : k + i;
      prefetch_to_l2(scales.row(min(first + lane_id(), scale_lines(problem) - 1)) + scales.offset(block));
    }
  }

  const Params& p;
  const WorkTile& tile;
  const TmaView<B::STORAGE, B::K_MAJOR> view;
};
