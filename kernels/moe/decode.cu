// One projection of a small batch, from the router's ids. Its time goes to streaming the chosen experts' weights, so
// all else is arranged to keep that stream going.
//
//   warps 0..7    run the mainloop and the epilogue     warp 10   loads the weights
//   warps 8, 9    gather the tokens                     warp 11   loads their scales
//
// The down projection follows the up projection, which releases it as its own stream ends. The ids and the weights are
// older than both, so only the gather waits: the first stages of weights arrive while the up projection finishes.
//
// Constants: PROJECTION, ACTIVATION, BIAS; TYPE, WEIGHT_TYPE, SCALE_TYPE, TRANSPOSED, METHOD; BLOCK_M, STAGES.
#include "common/dispatch.cuh"
#include "moe/decode/epilogue.cuh"
#include "moe/decode/mainloop_expand.cuh"
#include "moe/decode/producers.cuh"

using ExpandMainloop = Either<WEIGHT_TYPE::BITS == 4, Fp4Mainloop, Fp8Mainloop>;
using Mainloop = Either<METHOD == Method::Direct, DirectMainloop, Either<CASTS, CastMainloop, ExpandMainloop>>;

DEVICE void consume(const Params& p, SharedStorage& shared, u32 consumer) {
  Mainloop mainloop(shared, consumer);
  shared.schedule.for_each_tile(p, [&](const Tile& tile) {
    Epilogue epilogue(p, shared, tile, consumer);
    mainloop.begin(p, tile);
    with_constant<Mainloop::M_STEP, BLOCK_M>(tile.rows, [&](auto height) {
      float accumulators[decltype(height)::VALUE / 2] = {};
      mainloop.multiply(p, tile, accumulators);
      epilogue.take(accumulators);
    });
    epilogue.store(p, tile);
  });
}

// A block that takes at most half of the shared memory takes at most half of the registers too.
constexpr u32 BLOCKS_IN_SM = SHARED_BYTES <= 116 * 1024 ? 2 : 1;

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_IN_SM) void decode(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) u8 memory[];
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(memory);
  constexpr u32 FIRST_PRODUCER = CONSUMER_THREADS / WARP, WEIGHT_WARP = FIRST_PRODUCER + TOKEN_WARPS;
  const u32 warp = from_lane(warp_id(), 0);

  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == WEIGHT_WARP * WARP) p.maps[0].prefetch(), p.maps[1].prefetch();
  shared.scratch.clear();
  __syncthreads();
  if (IS_UP) await_previous_kernel();
  shared.schedule.sort(p.router, shared.scratch);

  if (warp < FIRST_PRODUCER) {
    consume(p, shared, warp / (WARPGROUP / WARP));
  } else if (warp < WEIGHT_WARP) {
    if (!IS_UP) await_earlier_kernels();
    CASTS ? cast_tokens(p, shared, warp - FIRST_PRODUCER) : gather_tokens(p, shared);
  } else if (warp == WEIGHT_WARP) {
    load_weights(p, shared);
  } else if (SCALED) {
    load_scales(p, shared);
  }
}
