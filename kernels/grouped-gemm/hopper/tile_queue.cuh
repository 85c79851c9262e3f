// How tiles get from the scheduler's warp to all the others.
#pragma once
#include "grouped-gemm/hopper/shared_storage.cuh"

// A tile in one register of a warp, a word to a lane. Shuffling it out also tells the compiler that what
// steers the warp is the same in all its lanes.
class PackedTile {
 public:
  DEVICE explicit PackedTile(const WorkTile& tile)
      : word(reinterpret_cast<const u32*>(&tile)[min(lane_id(), WORDS - 1)]) {}

  DEVICE WorkTile unpack() const {
    WorkTile tile;
    UNROLL for (u32 i = 0; i < WORDS; ++i) reinterpret_cast<u32*>(&tile)[i] = from_lane(word, i);
    return tile;
  }

 private:
  static constexpr u32 WORDS = sizeof(WorkTile) / sizeof(u32);
  u32 word;
};

// One warp's end of the queue. A tile with no rows closes it.
class TileQueue {
 public:
  DEVICE explicit TileQueue(SharedStorage& shared) : shared(shared) {}

  DEVICE void push(const WorkTile& tile) {
    shared.tile_pipeline.producer_acquire(state);
    __syncwarp();
    if (lane_id() == 0) shared.tiles[state.index] = tile, shared.tile_pipeline.full[state.index].arrive();
    state.advance();
  }

  DEVICE PackedTile peek() {
    shared.tile_pipeline.consumer_wait(state);
    return PackedTile(shared.tiles[state.index]);
  }

  DEVICE PackedTile pop() {
    const PackedTile tile = peek();
    arrive_as_warp(shared.tile_pipeline.empty[state.index]);
    state.advance();
    return tile;
  }

  DEVICE bool pop(WorkTile& tile) { return (tile = pop().unpack()).rows > 0; }

 private:
  SharedStorage& shared;
  PipelineState<2> state;
};
