// The two warps that load tokens by index, which Hopper's TMA cannot do. Eight
// lanes copy one row of a box, and the warps take turns at four rows. Their own instructions are what
// limits them, so a row must be whole chunks of 16 bytes.
#pragma once
#include "common/memory.cuh"
#include "grouped-gemm/hopper/shared_storage.cuh"

// This warp's 32 of 64 tokens: where each lies in the source, one in each lane.
class TokenIndices {
 public:
  // Starts loading the indices of the group's tokens from `first` on. Those from `end` on are not wanted.
  DEVICE void fetch(const Operand& operand, const Problem& problem, u32 first, u32 end) {
    const u32 token = first + lane_id() / 4 * 8 + warp_id() % 2 * 4 + lane_id() % 4;
    wanted = token < end;
    if (wanted) index = operand.index(problem.start + token);
  }

  // Waits for them, and starts copying their columns from `col` on into COUNT boxes.
  template <u32 COUNT> DEVICE void copy(const Params& p, const Operand& operand, Box* boxes, u32 col) const {
    const Matrix& source = operand.side.data;
    const u32 own = wanted ? operand.checked(p.groups, index) : NONE;
    const u32 chunk = lane_id() % 8, first_row = warp_id() % 2 * 4 + lane_id() / 8;
    const u8* column = source.data + 2 * u64(col + 8 * chunk);
    UNROLL for (u32 i = 0; i < BOX_ROWS / 8; ++i) {
      const u32 row = from_lane(own, 4 * i + lane_id() / 8);
      const u8* first = advanced(column, row, source.pitch);
      UNROLL for (u32 box = 0; box < COUNT; ++box) {
        // The swizzle repeats every eight rows.
        uint4* target = &boxes[box].chunk(first_row, chunk) + 8 * i * (BOX_BYTES / 16);
        const bool inside = row != NONE && col + 8 * chunk + box * BOX_ROWS < source.cols;
        copy_async_or_zero(*target, first + box * BOX_BYTES, inside);
      }
    }
  }

 private:
  u32 index;
  bool wanted;
};

class GatherProducer {
 public:
  DEVICE GatherProducer(SharedStorage&, u32) {}

  DEVICE void load(const Params& p, SharedStorage& shared, const WorkTile& tile) {
    if constexpr (A::K_MAJOR) {
      gather_along_m(p, shared, tile);
    } else {
      gather_along_k(p, shared, tile);
    }
  }

  // No copy may outlive its thread.
  DEVICE ~GatherProducer() { commit_copies(), await_copies<0>(); }

 private:
  static constexpr u32 A_BOXES = BLOCK_M / BOX_ROWS, B_BOXES = BLOCK_N / BOX_ROWS;

  // Where the tokens are the tile's rows, their indices serve every k-block.
  DEVICE void gather_along_m(const Params& p, SharedStorage& shared, const WorkTile& tile) {
    TokenIndices tokens[A_BOXES];
    UNROLL for (u32 box = 0; box < A_BOXES; ++box) {
      tokens[box].fetch(p.a, tile.problem, tile.row + box * BOX_ROWS, tile.row + tile.rows);
    }
    NO_UNROLL for (u32 i = 0; i < k_blocks_of(tile); ++i) {
      Stage& stage = acquire(shared);
      UNROLL for (u32 box = 0; box < A_BOXES; ++box) {
        if (box * BOX_ROWS < tile.rows) tokens[box].copy<1>(p, p.a, &stage.a[box], k_at(tile, i));
      }
      commit(shared);
    }
  }

  // Where they are K, each k-block has its own. Fetching takes about as long as a k-block, so it is done for several.
  DEVICE void gather_along_k(const Params& p, SharedStorage& shared, const WorkTile& tile) {
    constexpr u32 BATCH = A::GATHERED && B::GATHERED ? 2 : 4;
    NO_UNROLL for (u32 first = 0; first < k_blocks_of(tile); first += BATCH) {
      TokenIndices a[BATCH], b[BATCH];
      UNROLL for (u32 i = 0; i < BATCH; ++i) {
        if (A::GATHERED) a[i].fetch(p.a, tile.problem, k_at(tile, first) + i * BLOCK_K, tile.problem.k);
        if (B::GATHERED) b[i].fetch(p.b, tile.problem, k_at(tile, first) + i * BLOCK_K, tile.problem.k);
      }
      UNROLL for (u32 i = 0; i < BATCH; ++i) {
        if (first + i == k_blocks_of(tile)) break;
        Stage& stage = acquire(shared);
        if (A::GATHERED) a[i].copy<A_BOXES>(p, p.a, stage.a, tile.row);
        if (B::GATHERED) b[i].copy<B_BOXES>(p, p.b, stage.b, tile.col);
        commit(shared);
      }
    }
  }

  DEVICE Stage& acquire(SharedStorage& shared) {
    shared.stage_pipeline.producer_acquire(state);
    return shared.stages[state.index];
  }

  DEVICE void commit(SharedStorage& shared) {
    shared.stage_pipeline.full[state.index].arrive_after_copies();
    state.advance();
  }

  PipelineState<STAGES> state;
};
