// The split along K, for products with few tiles. The blocks of a cluster multiply one slice of K each, and add up their
// sums through distributed shared memory, in the order of the slices. The first block then has the tile's epilogue.
#pragma once
#include "grouped-gemm/hopper/shared_storage.cuh"

// A block's sums, four to a chunk. They follow `SharedStorage`.
struct SliceSums {
  static constexpr u32 CHUNKS = BLOCK_M / 8;
  float4 chunks[CHUNKS][CONSUMERS * WARPGROUP];
};
static_assert(!SPLITS_K || SWAP_AB && CLUSTER == 1 && sizeof(SharedStorage) + sizeof(SliceSums) <= SHARED_BYTES);

// A thread meets only the threads that have its own place in the other blocks.
template <class Inner> class SplitKEpilogue {
 public:
  DEVICE SplitKEpilogue(SharedStorage& shared, u32 consumer)
      : shared(shared), inner(shared, consumer), thread(consumer * WARPGROUP + threadIdx.x % WARPGROUP) {}

  static DEVICE void prefetch(const Params& p, const WorkTile& tile) {
    if (slice() == 0) Inner::prefetch(p, tile);
  }

  DEVICE void begin(const Params& p, const WorkTile& tile) {
    if (slice() == 0) inner.begin(p, tile);
  }

  template <u32 COUNT> DEVICE void take(const float (&sums)[COUNT]) {
    UNROLL for (u32 i = 0; i < COUNT; i += 4) own(i / 4) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  }

  DEVICE void store(const Params& p, const WorkTile& tile) {
    sync_slices(shared.slice_barriers[0]);
    NO_UNROLL for (u32 chunk = slice(); chunk < ceil_div(tile.rows, 8); chunk += slices()) add_up(own(chunk));
    sync_slices(shared.slice_barriers[1]);
    phase ^= 1;
    if (slice() != 0) return;

    float totals[BLOCK_M / 2];
    UNROLL for (u32 chunk = 0; chunk < SliceSums::CHUNKS; ++chunk) {
      const float4 four = own(chunk);
      totals[4 * chunk] = four.x, totals[4 * chunk + 1] = four.y;
      totals[4 * chunk + 2] = four.z, totals[4 * chunk + 3] = four.w;
    }
    inner.take(totals);
    inner.store(p, tile);
  }

 private:
  static constexpr u32 MOST_SLICES = 8;

  DEVICE float4& own(u32 chunk) { return reinterpret_cast<SliceSums*>(&shared + 1)->chunks[chunk][thread]; }

  // Leaves the total of every block's `chunk` in the first block.
  static DEVICE void add_up(float4& chunk) {
    float4 parts[MOST_SLICES];
    UNROLL for (u32 rank = 0; rank < MOST_SLICES; ++rank) parts[rank] = in_block(min(rank, slices() - 1), chunk);
    float4 total = parts[0];
    UNROLL for (u32 rank = 1; rank < MOST_SLICES; ++rank) {
      const float4 part = parts[rank];
      if (rank < slices()) total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    in_block(0, chunk) = total;
  }

  // Joins the consumers of all blocks. One barrier could not tell a warp's next arrival from another's late one.
  DEVICE void sync_slices(Barrier& barrier) {
    fence_cluster();
    __syncwarp();
    if (lane_id() < slices()) barrier.arrive_in(lane_id());
    barrier.wait(phase);
    fence_cluster();
  }

  SharedStorage& shared;
  Inner inner;
  const u32 thread;
  u32 phase = 0;
};
