// Which pairs each expert has, and which tiles this block takes. The pairs are few, so every block sorts them all for
// itself, and no kernel has to run first.
#pragma once
#include "moe/decode/params.cuh"

// `Decode::MOST_PAIRS` and `MOST_EXPERTS` on the host.
constexpr u32 MOST_PAIRS = 1024, MOST_EXPERTS = 512;

// What the sort needs only while it runs: each expert's count of pairs, and then where they start.
struct SortScratch {
  u32 counts[MOST_EXPERTS];
  u32 starts[MOST_EXPERTS];

  DEVICE void clear() {
    for (u32 expert = threadIdx.x; expert < MOST_EXPERTS; expert += THREADS) counts[expert] = 0;
  }
};

class Schedule {
 public:
  // The whole block calls this, some time after `scratch.clear()` and a barrier. The order within an expert is left to
  // chance: one block takes all of an expert's pairs for its columns, and a pair's sums do not depend on its place.
  DEVICE void sort(const RouterOutput& router, SortScratch& scratch) {
    constexpr u32 EACH = ceil_div(MOST_PAIRS, THREADS);
    uint2 ids[EACH];
    UNROLL for (u32 i = 0, pair = threadIdx.x; i < EACH; ++i, pair += THREADS) {
      ids[i] = pair < router.pairs() ? router.id(pair) : uint2{NONE};
    }
    u32 chosen[EACH], ranks[EACH];
    UNROLL for (u32 i = 0; i < EACH; ++i) {
      chosen[i] = router.expert_of(ids[i]);
      if (chosen[i] != NONE) ranks[i] = atomicAdd(&scratch.counts[chosen[i]], 1);
    }
    __syncthreads();
    NO_UNROLL for (u32 first = warp_id() * WARP; first < router.experts; first += THREADS) {
      list_experts(scratch, first, router.experts);
    }
    __syncthreads();
    UNROLL for (u32 i = 0; i < EACH; ++i) {
      if (chosen[i] != NONE) pairs[scratch.starts[chosen[i]] + ranks[i]] = threadIdx.x + i * THREADS;
    }
    __syncthreads();
  }

  // Calls `visit` with each tile of this block. All have the same weights to stream, so they are dealt in turn.
  template <class Visit> DEVICE void for_each_tile(const Params& p, Visit visit) const {
    const u32 columns = ceil_div(p.out.cols, OUT_COLS), tiles = from_lane(used, 0) * columns;
    NO_UNROLL for (u32 index = blockIdx.x; index < tiles; index += gridDim.x) {
      const u32 place = index / columns, col = index % columns * OUT_COLS;
      const u32 expert = from_lane(experts[place], 0), end = from_lane(ends[place], 0);
      NO_UNROLL for (u32 first = from_lane(place ? ends[place - 1] : 0, 0); first < end; first += BLOCK_M) {
        const bool is_last = index + gridDim.x >= tiles && first + BLOCK_M >= end;
        visit(Tile{expert, col, pairs + first, min(end - first, BLOCK_M), is_last});
      }
    }
  }

 private:
  // One scan counts pairs in the low half of a word, and the experts that have any in the high half.
  static DEVICE u32 tally(u32 count) { return count + (min(count, 1u) << 16); }

  // A warp lists those of the 32 experts from `first` that have pairs.
  DEVICE void list_experts(SortScratch& scratch, u32 first, u32 count) {
    u32 before = 0;
    _Pragma("unroll 4") for (u32 other = lane_id(); other < first; other += WARP) before +=
        tally(scratch.counts[other]);
    const u32 expert = first + lane_id(), own = scratch.counts[expert];
    const u32 through = warp_sum(before) + warp_scan(tally(own), Plus{}), end = u16(through), listed = through >> 16;
    scratch.starts[expert] = end - own;
    if (own) experts[listed - 1] = expert, ends[listed - 1] = end;
    if (expert == count - 1) used = listed;
  }

  u16 pairs[MOST_PAIRS];                          // by expert
  u16 experts[MOST_EXPERTS], ends[MOST_EXPERTS];  // those that have pairs, and where these end
  u32 used;
};
