// A stable counting sort of (token, choice) pairs by expert, in one launch and with no workspace.
//
// Each expert has a block, which reads all ids twice from L2: to count those that come before its own,
// and to place its own. One more block places the pairs that belong to no expert, in the spare rows.
#include "moe/gates.cuh"

struct Params {
  const void* ids;
  Gates gates;
  u32* offsets;
  u32* fault;
  u32* rows;  // of each pair
  u32* row_tokens;
  float* row_gates;
  u32 id_bytes, experts;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr u32 WARPS = THREADS / WARP, IN_FLIGHT = 16, ROWS_IN_FLIGHT = 4;
static_assert(WARPS == WARP);

// Calls `visit(pair, key)` in all lanes, for this warp's share of the pairs in order. The key is the block that
// the pair belongs to, or NONE past the last pair. Id is unsigned, so a negative id is past the last expert.
template <class Id, class Visit> DEVICE void for_each_pair(const Params& p, Visit visit) {
  const u32 pairs = p.gates.pairs(), share = round_up(ceil_div(pairs, WARPS), WARP);
  const u32 end = min((warp_id() + 1) * share, pairs);
  for (u32 first = warp_id() * share; first < end; first += IN_FLIGHT * WARP) {
    const u32 pair = first + lane_id();
    const Id* ids = static_cast<const Id*>(p.ids) + pair;
    u32 keys[IN_FLIGHT];
    UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) keys[i] =
        pair + i * WARP < end ? min(ids[i * WARP], Id(p.experts)) : NONE;
    UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) visit(pair + i * WARP, keys[i]);
  }
}

template <class Id> DEVICE void sort(const Params& p) {
  __shared__ u32 lower_in[WARPS], own_in[WARPS];
  const u32 expert = blockIdx.x;

  u32 lower = 0, own = 0;
  for_each_pair<Id>(p, [&](u32, u32 key) { lower += key < expert, own += key == expert; });
  lower_in[warp_id()] = warp_sum(lower), own_in[warp_id()] = warp_sum(own);
  __syncthreads();
  const u32 start = warp_sum(lower_in[lane_id()]), end = start + warp_sum(own_in[lane_id()]);
  if (threadIdx.x == 0) p.offsets[expert] = start;

  // Few lanes own a pair at a time, so they only note it. All threads then finish the rows together.
  // Rows and pairs are checked, in case another stream has changed the ids since they were counted.
  u32 next = start + warp_sum(lane_id() < warp_id() ? own_in[lane_id()] : 0);
  for_each_pair<Id>(p, [&](u32 pair, u32 key) {
    const u32 owners = __ballot_sync(ALL_LANES, key == expert);
    const u32 row = next + __popc(owners & (1u << lane_id()) - 1);
    if (key == expert && row < end) p.row_tokens[row] = pair;
    next += __popc(owners);
  });
  __syncthreads();
  const bool routed = expert < p.experts;
  for (u32 first = start + threadIdx.x; first < end; first += ROWS_IN_FLIGHT * THREADS) {
    u32 pairs[ROWS_IN_FLIGHT];
    float gates[ROWS_IN_FLIGHT];
    UNROLL for (u32 i = 0; i < ROWS_IN_FLIGHT; ++i) {
      pairs[i] = min(p.row_tokens[min(first + i * THREADS, end - 1)], p.gates.pairs() - 1);
    }
    UNROLL for (u32 i = 0; i < ROWS_IN_FLIGHT; ++i) gates[i] = routed ? p.gates.load(pairs[i]) : 0;
    UNROLL for (u32 i = 0, row = first; i < ROWS_IN_FLIGHT && row < end; ++i, row += THREADS) {
      if (!routed && static_cast<const Id*>(p.ids)[pairs[i]] != Id(-1)) *p.fault = 1;
      p.rows[pairs[i]] = routed ? row : NONE;
      p.row_tokens[row] = routed ? p.gates.token_of(pairs[i]) : NONE;
      p.row_gates[row] = gates[i];
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void route(const __grid_constant__ Params p) {
  await_earlier_kernels();
  p.id_bytes == sizeof(u64) ? sort<u64>(p) : sort<u32>(p);
}
