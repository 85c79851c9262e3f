// What a router gives: an id and a gate for each (token, choice) pair.
#pragma once
#include "moe/gates.cuh"

struct RouterOutput {
  const void* ids;
  Gates gates;
  u32 id_bytes, experts;

  DEVICE u32 pairs() const { return gates.pairs(); }
  DEVICE u32 top_k() const { return gates.matrix.cols; }

  // The two words of an id. They are loaded with no branch, so that several ids can be in flight.
  DEVICE uint2 id(u32 pair) const {
    const u32* words = static_cast<const u32*>(ids) + pair * (id_bytes / 4);
    return {words[0], id_bytes == 8 ? words[1] : 0};
  }

  // NONE where the expert is not here, which a negative id says too.
  DEVICE u32 expert_of(uint2 id) const { return id.x < experts && id.y == 0 ? id.x : NONE; }
};
