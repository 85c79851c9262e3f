// The router: from logits to ids and gates, its backward pass, and what a balancing loss needs. That takes two steps,
// so that sums over tokens have a fixed order.
//
// Constants: STEP; TYPE (of the logits); PER_LANE (at least the experts over 32).
#include "moe/router_select.cuh"

enum class Step { Forward, Backward, BalanceParts, BalanceTotals };

struct Params {
  Router router;
  Matrix logits, dlogits;
  Ids ids;
  Gates gates;         // or their gradients
  const float* bias;   // may be null
  float* mean_scores;  // or their gradients, which may be null
  u32* counts;
  float* parts;  // for each block, its sums of scores and then its counts
  u64 part_count;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr u32 WARPS = THREADS / WARP;

// This lane's choice of a token, if there is one.
DEVICE u32 pair_of(const Params& p, u32 token) {
  return lane_id() < p.router.top_k ? token * p.router.top_k + lane_id() : NONE;
}

DEVICE void forward(const Params& p, u32 token) {
  __shared__ u32 shared[WARPS][PER_LANE * WARP];
  const Router& router = p.router;
  const u32 experts = p.logits.cols;
  float bias[PER_LANE];
  UNROLL for (u32 i = 0; i < PER_LANE; ++i) bias[i] = p.bias && expert_at(i) < experts ? p.bias[expert_at(i)] : 0;
  TokenScores scores(router, p.logits, token);

  // Logits are in the order of their scores, and stay apart where those round to one value.
  const bool by_score = p.bias || router.groups;
  if (by_score || !router.renormalizes) scores.score_all();
  u32 keys[PER_LANE];
  UNROLL for (u32 i = 0; i < PER_LANE; ++i) {
    const float score = router.scoring == Scoring::Softmax ? scores.share(i) : scores.scores[i];
    keys[i] = expert_at(i) < experts ? key_of(by_score ? score + bias[i] : scores.logits[i]) : EXCLUDED;
  }
  if (router.groups) limit_groups(router, experts, keys, shared[warp_id()]);

  const u32 id = select_top_k(router.top_k, keys), pair = pair_of(p, token);
  const float gate = scores.gate(id).unscaled * router.scale;
  if (pair != NONE) p.ids.store(pair, id), p.gates.store(pair, gate);
}

// Each term is a value, times the slope of its logarithm, times its gradient. Where values are shares of a sum, that
// gradient loses its mean, which is weighted by those shares.
DEVICE void backward(const Params& p, u32 token) {
  const Router& router = p.router;
  const u32 experts = p.logits.cols, pair = pair_of(p, token);
  const u32 id = pair != NONE ? p.ids.load(pair, experts) : NONE;
  const float dgate = id != NONE ? p.gates.load(pair) * router.scale : 0;
  TokenScores scores(router, p.logits, token);
  scores.score_all();

  const TokenScores::Gate gate = scores.gate(id);
  const float mean = warp_reduce(id != NONE ? gate.unscaled * dgate : 0, Plus{});
  const float of_choice = gate.unscaled * gate.log_slope * (router.renormalizes ? dgate - mean : dgate);
  const bool shares_all = router.scoring == Scoring::Softmax && !router.renormalizes;
  float dlogits[PER_LANE];
  UNROLL for (u32 i = 0; i < PER_LANE; ++i) dlogits[i] = shares_all ? -scores.share(i) * mean : 0;
  for (u32 j = 0; j < router.top_k; ++j) {
    const u32 expert = from_lane(id, j);
    const float term = from_lane(of_choice, j);
    UNROLL for (u32 i = 0; i < PER_LANE; ++i) {
      if (expert_at(i) == expert) dlogits[i] += term;
    }
  }

  if (p.mean_scores) {
    float dshares[PER_LANE], own = 0;
    UNROLL for (u32 i = 0; i < PER_LANE; ++i) {
      dshares[i] = expert_at(i) < experts ? p.mean_scores[expert_at(i)] / p.logits.rows : 0;
      own += scores.share(i) * dshares[i];
    }
    const float mean = warp_reduce(own, Plus{});
    UNROLL for (u32 i = 0; i < PER_LANE; ++i) {
      dlogits[i] += scores.share(i) * router.log_slope(scores.scores[i]) * (dshares[i] - mean);
    }
  }
  UNROLL for (u32 i = 0; i < PER_LANE; ++i) {
    if (expert_at(i) < experts) store_element<TYPE>(p.dlogits.row(token), expert_at(i), dlogits[i]);
  }
}

DEVICE void balance_parts(const Params& p, u32 first_token) {
  __shared__ float sums[WARPS][PER_LANE * WARP];
  __shared__ u32 counts[PER_LANE * WARP];
  const u32 experts = p.logits.cols;
  for (u32 expert = threadIdx.x; expert < experts; expert += THREADS) counts[expert] = 0;
  __syncthreads();

  float own[PER_LANE] = {};
  for (u32 token = first_token; token < p.logits.rows; token += gridDim.x * WARPS) {
    const u32 pair = pair_of(p, token), id = pair != NONE ? p.ids.load(pair, experts) : NONE;
    TokenScores scores(p.router, p.logits, token);
    scores.score_all();
    UNROLL for (u32 i = 0; i < PER_LANE; ++i) own[i] += scores.share(i);
    if (id != NONE) atomicAdd(counts + id, 1);
  }
  UNROLL for (u32 i = 0; i < PER_LANE; ++i) sums[warp_id()][expert_at(i)] = own[i];
  __syncthreads();

  float* part = p.parts + 2 * blockIdx.x * experts;
  for (u32 expert = threadIdx.x; expert < experts; expert += THREADS) {
    float sum = 0;
    UNROLL for (u32 warp = 0; warp < WARPS; ++warp) sum += sums[warp][expert];
    part[expert] = sum, part[experts + expert] = as_float(counts[expert]);
  }
}

DEVICE void balance_totals(const Params& p, u32 expert) {
  const u32 experts = p.logits.cols;
  float sum = 0;
  u32 count = 0;
  for (u32 part = lane_id(); part < p.part_count; part += WARP) {
    sum += p.parts[2 * part * experts + expert], count += as_bits(p.parts[(2 * part + 1) * experts + expert]);
  }
  sum = warp_reduce(sum, Plus{}), count = warp_sum(count);
  if (lane_id() == 0) p.mean_scores[expert] = sum / max(p.logits.rows, 1u), p.counts[expert] = count;
}

extern "C" __global__ __launch_bounds__(THREADS) void router(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const u32 warp = blockIdx.x * WARPS + warp_id();
  if (STEP == Step::Forward && warp < p.logits.rows) forward(p, warp);
  if (STEP == Step::Backward && warp < p.logits.rows) backward(p, warp);
  if (STEP == Step::BalanceParts) balance_parts(p, warp);
  if (STEP == Step::BalanceTotals && warp < p.logits.cols) balance_totals(p, warp);
}
