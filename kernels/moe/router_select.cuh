// A warp's choice among one token's experts. They are compared by integer keys, so that one warp reduction finds the
// best, and every value has its place in the order.
#pragma once
#include "moe/router_scores.cuh"

// Below the key of every value: no expert, one that is taken, or one whose group is out.
constexpr u32 EXCLUDED = 0;

// A NaN comes first, as in `torch.topk`, so that it reaches the gates. Adding zero makes the two zeros tie.
DEVICE u32 key_of(float value) {
  const u32 bits = as_bits(value + 0.0f);
  return is_nan(value) ? NONE : bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE float value_of(u32 key) { return as_float(key >> 31 ? key & ~(1u << 31) : ~key); }

// Keeps the groups whose two best experts add up to the most. Lane `g` reads group `g` through `shared`.
DEVICE void limit_groups(const Router& router, u32 experts, u32 (&keys)[PER_LANE], u32* shared) {
  const u32 size = experts / router.groups, group = lane_id();
  UNROLL for (u32 i = 0; i < PER_LANE; ++i) shared[expert_at(i)] = keys[i];
  __syncwarp();

  u32 best = EXCLUDED, second = EXCLUDED;
  const u32* own = shared + min(group, router.groups - 1) * size;
  _Pragma("unroll 8") for (u32 member = 0; member < size; ++member) {
    second = max(second, min(best, own[member])), best = max(best, own[member]);
  }
  const u32 key = key_of(value_of(best) + value_of(second));

  u32 rank = 0;
  _Pragma("unroll 8") for (u32 other = 0; other < router.groups; ++other) {
    const u32 others_key = from_lane(key, other);
    rank += others_key > key || (others_key == key && other < group);
  }
  const u32 kept = __ballot_sync(ALL_LANES, rank < router.kept_groups);
  UNROLL for (u32 i = 0; i < PER_LANE; ++i) {
    if (!(kept >> min(expert_at(i) / size, WARP - 1) & 1)) keys[i] = EXCLUDED;
  }
}

// The largest `value(i)` from FIRST on, in a tree. One warp alone has nothing else with which to hide a chain's latency.
template <u32 COUNT, u32 FIRST = 0, class Value> DEVICE u32 largest(Value value) {
  if constexpr (COUNT == 1) {
    return value(FIRST);
  } else {
    return max(largest<COUNT / 2, FIRST>(value), largest<COUNT / 2, FIRST + COUNT / 2>(value));
  }
}

// Gives lane `j` the expert with the j-th largest key, or NONE from `top_k` on. The lower of two equals goes first.
DEVICE u32 select_top_k(u32 top_k, u32 (&keys)[PER_LANE]) {
  u32 choice = NONE;
  for (u32 j = 0; j < top_k; ++j) {
    const u32 own = largest<PER_LANE>([&](u32 i) { return keys[i]; }), best = warp_max(own);
    const u32 inverted_id = largest<PER_LANE>([&](u32 i) { return keys[i] == own ? ~expert_at(i) : 0; });
    const u32 winner = ~warp_max(own == best ? inverted_id : 0);
    UNROLL for (u32 i = 0; i < PER_LANE; ++i) {
      if (expert_at(i) == winner) keys[i] = EXCLUDED;
    }
    if (lane_id() == j) choice = winner;
  }
  return choice;
}
