// Gives each token one packet for each rank that has any of its experts. A rank's packets are in the order of the tokens.
//
// Each rank has a block, which reads all ids from L2. A warp has whole tokens and a lane one choice, so a ballot shows
// which of a token's choices is its first on that rank. That one stands for the packet.
//
// With no capacity a rank's packets follow those of the ranks before it, so an earlier launch counts them.
#include "common/base.cuh"

struct Params {
  const void* ids;
  u32* counts;  // of each rank, before any are dropped
  u32* rows;    // of each choice; null in the launch that only counts
  u32 id_bytes, tokens, top_k, experts_per_rank;
  u32 capacity, unused;  // 0 if there is none
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr u32 WARPS = THREADS / WARP, IN_FLIGHT = 8;
static_assert(WARPS == WARP);

// Calls `visit(pair, is_ours, is_first)` in all lanes, for this warp's share of the choices in order. Each choice is some
// block's: those with no expert are the first's. Id is unsigned, so a negative id is past the last expert.
template <class Id, class Visit> DEVICE void for_each_choice(const Params& p, Visit visit) {
  const u32 step = WARP / p.top_k * p.top_k, share = ceil_div(p.tokens, WARPS) * p.top_k;
  const u32 end = min((warp_id() + 1) * share, p.tokens * p.top_k);
  const u32 earlier_choices = (1u << lane_id()) - (1u << lane_id() / p.top_k * p.top_k);
  for (u32 first = warp_id() * share; first < end; first += IN_FLIGHT * step) {
    const auto pair = [&](u32 i) { return first + i * step + lane_id(); };
    const auto exists = [&](u32 i) { return lane_id() < step && pair(i) < end; };
    Id ids[IN_FLIGHT];
    UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) ids[i] = exists(i) ? static_cast<const Id*>(p.ids)[pair(i)] : Id(-1);
    UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) {
      const bool is_here = ids[i] - blockIdx.x * p.experts_per_rank < p.experts_per_rank;
      const bool is_nowhere = exists(i) && ids[i] >= gridDim.x * p.experts_per_rank;
      const u32 here = __ballot_sync(ALL_LANES, is_here);
      visit(pair(i), is_here || (is_nowhere && blockIdx.x == 0), is_here && !(here & earlier_choices));
    }
  }
}

DEVICE u32 first_row(const Params& p) {
  if (p.capacity) return blockIdx.x * p.capacity;
  u32 earlier = 0;
  for (u32 rank = lane_id(); rank < blockIdx.x; rank += WARP) earlier += p.counts[rank];
  return warp_sum(earlier);
}

template <class Id> DEVICE void plan(const Params& p) {
  __shared__ u32 count_in[WARPS];
  u32 count = 0;
  for_each_choice<Id>(p, [&](u32, bool, bool is_first) { count += is_first; });
  count_in[warp_id()] = warp_sum(count);
  __syncthreads();
  count = warp_sum(count_in[lane_id()]);
  if (threadIdx.x == 0 && (p.capacity || !p.rows)) p.counts[blockIdx.x] = count;
  if (!p.rows) return;

  const u32 start = first_row(p), room = p.capacity ? p.capacity : count;
  u32 next = warp_sum(lane_id() < warp_id() ? count_in[lane_id()] : 0);
  for_each_choice<Id>(p, [&](u32 pair, bool is_ours, bool is_first) {
    const u32 firsts = __ballot_sync(ALL_LANES, is_first), place = next + __popc(firsts & (1u << lane_id()) - 1);
    if (is_ours) p.rows[pair] = is_first && place < room ? start + place : NONE;
    next += __popc(firsts);
  });
}

extern "C" __global__ __launch_bounds__(THREADS) void exchange_plan(const __grid_constant__ Params p) {
  await_earlier_kernels();
  p.id_bytes == sizeof(u64) ? plan<u64>(p) : plan<u32>(p);
}
