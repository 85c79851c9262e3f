// The two warpgroups that multiply and store. Each owns half of every tile.
#pragma once
#include "common/dispatch.cuh"
#include "grouped-gemm/bias.cuh"
#include "grouped-gemm/hopper/stage_reader.cuh"
#include "grouped-gemm/hopper/tile_queue.cuh"

// Every height has a mainloop of its own. Debug builds, which compile far more slowly, round up to fewer. So do
// kernels that wait for their loaders anyway.
#ifdef __CUDACC_DEBUG__
constexpr u32 MAINLOOP_STEP = BOX_ROWS;
#else
constexpr u32 MAINLOOP_STEP = REALIGNS ? BOX_ROWS : M_STEP;
#endif

// `AccumulateEpilogue` begins by waiting for the last tile's stores. `Mainloop16` hides that behind a k-block.
constexpr bool BEGINS_LATE =
    ACCUMULATE && EPILOGUE == Epilogue::TmaStore && OUT_TYPE::BITS == 16 && !PROMOTES && !EXPANDS && !SPLITS_K;

template <u32 COUNT>
DEVICE void start_accumulators(const Params& p, const WorkTile& tile, u32 consumer, float (&accumulators)[COUNT]) {
  if constexpr (SWAP_AB) {
    UNROLL for (float& accumulator : accumulators) accumulator = 0;
  } else {
    UNROLL for (u32 first = 0; first < COUNT; first += SUBTILE_ACCUMULATORS) {
      const u32 col = column_of(tile, subtile_of(consumer, first / SUBTILE_ACCUMULATORS, tile.rows).col);
      start_from_bias<SUBTILE_ACCUMULATORS>(p, tile.problem, col, accumulators + first);
    }
  }
}

// A mainloop has `multiply(tile, accumulators)`, which adds the product to them unless it OVERWRITES.
template <class Mainloop, class Epilogue> DEVICE void consume(const Params& p, SharedStorage& shared, u32 consumer) {
  TileQueue queue(shared);
  Mainloop mainloop(shared, consumer);
  Epilogue epilogue(shared, consumer);
  if constexpr (EXPANDS) mainloop.prefetch(p, queue.peek().unpack());
  for (;;) {
    // The tile is unpacked again for the store, so that it takes one register meanwhile.
    const PackedTile packed = queue.pop();
    const WorkTile tile = packed.unpack();
    if (tile.rows == 0) break;

    const BiasOnM bias(p, tile.problem, column_of(tile, consumer * BOX_ROWS) + warp_line());
    const auto finish = [&](auto& accumulators) {
      if (SWAP_AB && slice() == 0) bias.add_to(accumulators);
      epilogue.take(accumulators);
    };
    if (!BEGINS_LATE || k_blocks_of(tile) == 0) epilogue.begin(p, tile);
    if constexpr (EXPANDS) mainloop.begin(tile);
    if (k_blocks_of(tile) == 0) {
      float accumulators[BLOCK_M / 2];
      start_accumulators(p, tile, consumer, accumulators);
      finish(accumulators);
    } else {
      with_constant<MAINLOOP_STEP, BLOCK_M>(tile.rows, [&](auto height) {
        float accumulators[decltype(height)::VALUE / 2];
        if (!Mainloop::OVERWRITES) start_accumulators(p, tile, consumer, accumulators);
        if constexpr (BEGINS_LATE) {
          mainloop.multiply(tile, accumulators, [&] { epilogue.begin(p, tile); });
        } else {
          mainloop.multiply(tile, accumulators);
        }
        finish(accumulators);
      });
    }
    if constexpr (EXPANDS) mainloop.prefetch(p, queue.peek().unpack());
    if constexpr (READS_SAVED || LENDS_STAGE) {
      epilogue.store(p, packed.unpack(), mainloop.stages);
    } else {
      epilogue.store(p, packed.unpack());
    }
    // Without this, ptxas may take the loop for divergent, and keep wgmma's descriptors out of the uniform registers.
    if (EXPANDS) __syncwarp();
  }
  tma_store_wait<0>();
}
