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
    if (IS_FP4) order_by_rows();
    __syncthreads();
  }

  // Calls `visit` with each tile of this block. They are dealt in turn. Where they are in the order of their rows, that goes
  // back and forth, so that the blocks which got the highest of one wave get the lowest of the next.
  template <class Visit> DEVICE void for_each_tile(const Params& p, Visit visit) const {
    const u32 columns = ceil_div(p.out.cols, OUT_COLS), tiles = from_lane(used, 0) * columns;
    NO_UNROLL for (u32 index = blockIdx.x, turn = blockIdx.x; index < tiles;) {
      const u32 rank = index / columns, col = index % columns * OUT_COLS, place = IS_FP4 ? order[rank] : rank;
      const u32 expert = from_lane(experts[place], 0), end = from_lane(ends[place], 0);
      const u32 next_turn = IS_FP4 ? gridDim.x - 1 - turn : turn;
      index += gridDim.x - turn + next_turn, turn = next_turn;
      NO_UNROLL for (u32 first = from_lane(start_of(place), 0); first < end; first += BLOCK_M) {
        visit(Tile{expert, col, pairs + first, min(end - first, BLOCK_M), index >= tiles && first + BLOCK_M >= end});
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

  DEVICE u32 start_of(u32 place) const { return place ? ends[place - 1] : 0; }

  // With wider weights, all tiles take the time of their stream. With four bits, the higher ones take longer.
  DEVICE void order_by_rows() {
    const auto key = [&](u32 place) { return (ends[place] - start_of(place)) * MOST_EXPERTS + place; };
    const u32 count = from_lane(used, 0);
    NO_UNROLL for (u32 place = from_lane(warp_id(), 0); place < count; place += THREADS / WARP) {
      u32 rank = 0;
      NO_UNROLL for (u32 first = 0; first < count; first += WARP) {
        const u32 other = min(first + lane_id(), count - 1);
        rank += __popc(__ballot_sync(ALL_LANES, first + lane_id() < count && key(other) > key(place)));
      }
      order[rank] = place;
    }
  }

  u16 pairs[MOST_PAIRS];                          // by expert
  u16 experts[MOST_EXPERTS], ends[MOST_EXPERTS];  // those that have pairs, and where these end
  u16 order[MOST_EXPERTS];                        // their places there, from the most pairs down
  u32 used;
};
