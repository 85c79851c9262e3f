// One projection of a small batch, from the router's ids. Its time goes to streaming the chosen experts' weights, so
// all else is arranged to keep that stream going.
//
// The first warps run the mainloop and the epilogue. Of the rest, two gather the tokens or four cast them, one loads the
// weights, and one loads their scales.
//
// The up projection releases the down projection as its own stream ends. The ids and the weights are older than both, so
// only the gather waits: the first stages of weights arrive while the up projection finishes.
//
// Constants: PROJECTION, ACTIVATION, BIAS; TYPE, WEIGHT_TYPE, SCALE_TYPE, TRANSPOSED, METHOD; BLOCK_M, LINES, STAGES.
#include "common/dispatch.cuh"
#include "moe/decode/epilogue.cuh"
#include "moe/decode/mainloop_expand.cuh"
#include "moe/decode/producers.cuh"

using ExpandMainloop = Either<IS_FP4, Fp4Mainloop, Fp8Mainloop>;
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

extern "C" __global__ __launch_bounds__(THREADS, 1) void decode(const __grid_constant__ Params p) {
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
    consume(p, shared, warp / CONSUMER_WARPS);
  } else if (warp < WEIGHT_WARP) {
    if (!IS_UP) await_earlier_kernels();
    CASTS ? cast_tokens(p, shared, warp - FIRST_PRODUCER) : gather_tokens(p, shared);
  } else if (warp == WEIGHT_WARP) {
    load_weights(p, shared);
  } else if (SCALED) {
    load_scales(p, shared);
  }
}
