// The split along K, for products with few tiles. The blocks of a cluster multiply one slice of K each, and then share out
// the tile. Each sends its sums through distributed shared memory to their owners, who add them in the order of the slices.
#pragma once
#include "grouped-gemm/hopper/shared_storage.cuh"

// One warp's sums for 8 rows of its 16 columns. Those of a tile are numbered row by row, and owned by the blocks in turn.
struct SumsFragment {
  float4 lanes[WARP];
};

// It follows `SharedStorage`. A block that owns fragment f finds it, from every slice in order, at f - slice().
constexpr u32 MOST_SLICES = 8;
using SliceInbox = SumsFragment[BLOCK_M / 8 * CONSUMER_WARPS + MOST_SLICES];
static_assert(!SPLITS_K || SWAP_AB && CLUSTER == 1 && sizeof(SharedStorage) + sizeof(SliceInbox) <= SHARED_BYTES);

class SplitKEpilogue {
 public:
  DEVICE SplitKEpilogue(SharedStorage& shared, u32 consumer)
      : pipeline(shared.slice_pipeline),
        inbox(reinterpret_cast<SumsFragment*>(&shared + 1)),
        warp(consumer * (WARPGROUP / WARP) + warp_line() / 16) {}

  static DEVICE void prefetch(const Params&, const WorkTile&) {}

  DEVICE void begin(const Params&, const WorkTile& tile) {
    fragments = ceil_div(tile.rows, 8) * CONSUMER_WARPS;
    const u32 bytes = ceil_div(fragments - slice(), slices()) * slices() * sizeof(SumsFragment);
    if (warp == 0 && lane_id() == 0) pipeline.full[0].arrive_expecting(bytes);
  }

  template <u32 COUNT> DEVICE void take(const float (&sums)[COUNT]) {
    pipeline.producer_acquire(state);
    UNROLL for (u32 i = 0; i < COUNT; i += 4) {
      const u32 fragment = i / 4 * CONSUMER_WARPS + warp, owner = fragment % slices();
      const float4 four{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
      if (fragment < fragments) {
        store_to_twin(inbox[fragment - owner + slice()].lanes[lane_id()], four, owner, pipeline.full[0]);
      }
    }
  }

  DEVICE void store(const Params& p, const WorkTile& tile) {
    const ElementStore out(p, tile.problem);
    pipeline.consumer_wait(state);
    NO_UNROLL for (u32 first = warp * slices(); first + slice() < fragments; first += CONSUMER_WARPS * slices()) {
      const u32 fragment = first + slice();
      const auto row_of = [&](u32 i) { return fragment / CONSUMER_WARPS * 8 + n_line_of(i); };
      const auto col_of = [&](u32 i) { return tile.col + fragment % CONSUMER_WARPS * 16 + m_line_of(i); };
      const auto exists = [&](u32 i) { return row_of(i) < tile.rows && col_of(i) < tile.problem.n; };

      float before[4];
      UNROLL for (u32 i = 0; i < 4; ++i) before[i] = exists(i) ? out.before(tile.row + row_of(i), col_of(i)) : 0;
      const float4 total = total_of(first);
      const float sums[4] = {total.x, total.y, total.z, total.w};
      UNROLL for (u32 i = 0; i < 4; ++i) {
        if (exists(i)) out.store(tile.row + row_of(i), col_of(i), sums[i], before[i]);
      }
    }
    __syncwarp();
    if (lane_id() < slices()) pipeline.empty[0].arrive_in(lane_id());
    state.advance();
  }

 private:
  DEVICE float4 total_of(u32 first) const {
    float4 total = inbox[first].lanes[lane_id()];
    UNROLL for (u32 rank = 1; rank < MOST_SLICES; ++rank) {
      const float4 part = inbox[first + rank].lanes[lane_id()];
      if (rank < slices()) total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    return total;
  }

  Pipeline<1>& pipeline;
  SumsFragment* const inbox;
  const u32 warp;
  u32 fragments;  // of the tile
  PipelineState<1> state;
};
