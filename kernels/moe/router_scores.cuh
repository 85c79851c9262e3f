// What every step of the router knows of one token. A warp has the token, so nothing depends on the rest of the batch.
// Lane `l` holds experts l, l + 32 and so on, and choice l.
#pragma once
#include "moe/gates.cuh"

enum class Scoring : u32 { Softmax, Sigmoid };

struct Router {
  Scoring scoring;
  u32 top_k, renormalizes;
  u32 groups, kept_groups;  // 0 with no group limit
  float scale;

  // `peak` is the largest of the logits whose scores will be added up. An exact division would branch for every expert.
  DEVICE float score(float logit, float peak) const {
    const float exponential = expf(scoring == Scoring::Softmax ? logit - peak : -logit);
    return scoring == Scoring::Softmax ? exponential : __fdividef(1, 1 + exponential);
  }

  // The derivative of a score's logarithm.
  DEVICE float log_slope(float score) const { return scoring == Scoring::Softmax ? 1 : 1 - score; }

  // Sigmoids can all be zero.
  DEVICE float divisor(float sum) const { return scoring == Scoring::Softmax ? sum : sum + 1e-20f; }
};

// The chosen experts, as [tokens, top_k] integers of either width.
struct Ids {
  void* data;
  u64 bytes;

  // NONE unless it is one of `experts`.
  DEVICE u32 load(u32 pair, u32 experts) const {
    const u64 id = bytes == sizeof(u64) ? static_cast<const u64*>(data)[pair] : static_cast<const u32*>(data)[pair];
    return id < experts ? id : NONE;
  }

  DEVICE void store(u32 pair, u32 id) const {
    if (bytes == sizeof(u64)) static_cast<u64*>(data)[pair] = id;
    if (bytes == sizeof(u32)) static_cast<u32*>(data)[pair] = id;
  }
};

DEVICE u32 expert_at(u32 i) { return i * WARP + lane_id(); }

// A logit whose score is zero.
DEVICE float no_logit() { return as_float(0xFF800000); }

class TokenScores {
 public:
  DEVICE TokenScores(const Router& router, const Matrix& all, u32 token) : router(router), row(all.row(token)) {
    UNROLL for (u32 i = 0; i < PER_LANE; ++i) logits[i] = logit(expert_at(i) < all.cols ? expert_at(i) : NONE);
  }

  // Fills in `scores`, which `share` and `gate` need unless the gates are renormalized.
  DEVICE void score_all() {
    float own_peak = no_logit(), own_sum = 0;
    UNROLL for (float logit : logits) own_peak = max(own_peak, logit);
    peak = warp_reduce(own_peak, Greatest{});
    UNROLL for (u32 i = 0; i < PER_LANE; ++i) scores[i] = router.score(logits[i], peak), own_sum += scores[i];
    reciprocal = 1 / router.divisor(warp_reduce(own_sum, Plus{}));
  }

  // An expert's part of all scores: under a softmax, its probability.
  DEVICE float share(u32 i) const { return scores[i] * reciprocal; }

  struct Gate {
    float unscaled, log_slope;
  };

  // Each lane passes its choice, or NONE.
  DEVICE Gate gate(u32 id) const {
    const float own = logit(id);
    const float score = router.score(own, router.renormalizes ? warp_reduce(own, Greatest{}) : peak);
    if (router.renormalizes) return {score / router.divisor(warp_reduce(score, Plus{})), router.log_slope(score)};
    return {router.scoring == Scoring::Softmax ? score * reciprocal : score, router.log_slope(score)};
  }

  float logits[PER_LANE], scores[PER_LANE];

 private:
  DEVICE float logit(u32 expert) const { return expert == NONE ? no_logit() : load_element<TYPE>(row, expert); }

  const Router& router;
  const u8* row;
  float peak = 0, reciprocal = 0;
};
