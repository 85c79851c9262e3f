// The two warpgroups of the Hopper kernel that multiply and store. Each owns half of every tile.
#pragma once
#include "grouped-gemm/promote.cuh"
#include "grouped-gemm/swiglu_exit.cuh"

using SwigluExit = Either<PASS == Pass::Forward, SwigluForwardExit, SwigluBackwardExit>;
using ChosenExit = Either<EXIT == Exit::Slices, SliceExit, Either<EXIT == Exit::Boxes, BoxExit, SwigluExit>>;

// Every height has a loop of its own. Debug builds, which compile far more slowly, round up to fewer.
#ifdef __CUDACC_DEBUG__
constexpr u32 LOOP_STEP = BOX_ROWS;
#else
constexpr u32 LOOP_STEP = HEIGHT_STEP;
#endif

DEVICE void consume(const Params& p, Shared& shared, u32 consumer) {
  TileQueue queue(shared);
  Either<FP8, Promoter, Multiplier> multiplier(shared, consumer);
  ChosenExit exit(shared, consumer);
  for (;;) {
    // The tile is unpacked again for the way out, so that it takes one register meanwhile.
    const SpreadTile spread = queue.pop();
    const OutputTile tile = *spread;
    if (tile.rows == 0) break;
    exit.begin(p, tile);
    if (steps_of(tile) == 0) {
      float sums[TILE_ROWS / 2];
      start_sums(p, tile, consumer, sums);
      exit.take(sums);
    } else {
      with_constant<LOOP_STEP, TILE_ROWS>(tile.rows, [&](auto height) {
        float sums[decltype(height)::VALUE / 2];
        if (FP8) start_sums(p, tile, consumer, sums);
        multiplier.multiply(tile, sums);
        exit.take(sums);
      });
    }
    exit.store(p, *spread);
  }
  await_store_sources<0>();
}
