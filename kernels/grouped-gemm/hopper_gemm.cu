// The grouped GEMM for Hopper: one persistent, warp-specialised block on each SM.
//
//   warp 0   loads operands by TMA      warps 2, 3    load FP8 scales or narrow codes, or gather tokens
//   warp 1   schedules tiles            warps 4..11   run the mainloop and the epilogue
//                                       warps 12..15  exist only to load unaligned operands
//
// A tile is up to BLOCK_M rows of 128 columns, so decode is the same kernel with low tiles and more stages. The
// blocks of a cluster take the same rows and neighbouring columns, so they always belong to one group.
//
// Constants: PASS, TRANSPOSED; A_TYPE, B_TYPE, OUT_TYPE; A_STORAGE, B_STORAGE, OUT_STORAGE; B_LINE_SCALES, B_SCALES,
// EXPANSION; BIAS, GELU, ACCUMULATE; BLOCK_M, STAGES, EPILOGUE, EPILOGUE_STAGES; ACTIVATION, GATE_UP; B_PAIRED;
// REALIGNS, SPLITS_K.
#include "grouped-gemm/hopper/consumer.cuh"
#include "grouped-gemm/hopper/epilogue_accumulate.cuh"
#include "grouped-gemm/hopper/epilogue_borrowing.cuh"
#include "grouped-gemm/hopper/epilogue_codes_backward.cuh"
#include "grouped-gemm/hopper/epilogue_codes_forward.cuh"
#include "grouped-gemm/hopper/epilogue_f32.cuh"
#include "grouped-gemm/hopper/load_codes.cuh"
#include "grouped-gemm/hopper/load_gather.cuh"
#include "grouped-gemm/hopper/load_pair.cuh"
#include "grouped-gemm/hopper/load_scales.cuh"
#include "grouped-gemm/hopper/load_tma.cuh"
#include "grouped-gemm/hopper/load_unaligned.cuh"
#include "grouped-gemm/hopper/mainloop.cuh"
#include "grouped-gemm/hopper/mainloop_expand.cuh"
#include "grouped-gemm/hopper/mainloop_fp8.cuh"
#include "grouped-gemm/hopper/round_robin.cuh"
#include "grouped-gemm/hopper/split_k.cuh"

// The policies that the constants choose.
constexpr bool A_BY_TMA = !A::GATHERED && !REALIGNS, B_BY_TMA = !B::GATHERED && !REALIGNS;
using LoaderA = Either<RELAYS, RelayLoaderA, Either<A_BY_TMA, TmaLoaderA, NoLoader>>;
using LoaderB = Either<B_BY_TMA && !EXPANDS, Either<B_PAIRED, PairLoaderB, TmaLoaderB>, NoLoader>;
using Producer = TmaProducer<LoaderA, LoaderB>;
using SecondProducer = Either<PROMOTES, ScaleProducer, Either<GATHERS, GatherProducer, CodeProducer>>;
using Promotion = Either<SWAP_AB, SwappedPromotion, Either<OUTER_SCALES, OuterProductPromotion, RowPromotion>>;
using Mainloop = Either<PROMOTES, MainloopFp8<Promotion>, Either<EXPANDS, MainloopExpand, Mainloop16>>;
using SwigluEpilogue = Either<PASS == Pass::Forward, SwigluForwardEpilogue, SwigluBackwardEpilogue>;
using CodesEpilogue = Either<PASS == Pass::Forward, ForwardCodesEpilogue, BackwardCodesEpilogue>;
using HalfEpilogue = Either<ACCUMULATE, AccumulateEpilogue, Either<LENDS_STAGE, BorrowingEpilogue, TmaStoreEpilogue>>;
using PlainEpilogue = Either<OUT_TYPE::BITS == 32, F32Epilogue, HalfEpilogue>;
using TileEpilogue = Either<EPILOGUE == Epilogue::DirectStore, DirectStoreEpilogue,
                            Either<EPILOGUE == Epilogue::TmaStore, PlainEpilogue,
                                   Either<EPILOGUE == Epilogue::Swiglu, SwigluEpilogue, CodesEpilogue>>>;
using ChosenEpilogue = Either<SPLITS_K, SplitKEpilogue, TileEpilogue>;

// The warpgroups share the registers that the block starts with. Warps 2 and 3 need more where they gather.
constexpr u32 PRODUCER_REGISTERS = REALIGNS ? 32 : !GATHERS ? 40 : A::GATHERED && GatherShare::MOST > 2 ? 72 : 56;
constexpr u32 REALIGNING_REGISTERS = PROMOTES ? 64 : 96;
constexpr u32 CONSUMER_REGISTERS = ((REALIGNS ? 4 * 128 - REALIGNING_REGISTERS : 3 * 168) - PRODUCER_REGISTERS) / 2;

DEVICE void produce(const Params& p, SharedStorage& shared, u32 warp) {
  TileQueue queue(shared);
  if (warp == 0) {
    Producer producer;
    for (WorkTile tile; queue.pop(tile);) producer.load(p, shared, tile), ChosenEpilogue::prefetch(p, tile);
  } else if (warp == 1) {
    const auto push = [&](const WorkTile& tile) { queue.push(tile); };
    // Beside realigning loads in FP8, this warp has no registers to weigh tiles.
    if (BLOCK_M == BOX_ROWS || SPLITS_K || REALIGNS && PROMOTES || p.takes_turns) {
      for_each_tile_in_turn(p, push);
    } else {
      TileScheduler().for_each_tile(p, push);
    }
    queue.push({});
  } else if (LOADER_WARPS > 0 && warp - 2 < LOADER_WARPS) {
    SecondProducer producer(shared, warp % 2);
    for (WorkTile tile; queue.pop(tile);) producer.load(p, shared, tile);
  }
}

// The launch says how many slices there are.
#if SPLITS_K
#define CLUSTER_DIMS
#else
#define CLUSTER_DIMS __cluster_dims__(CLUSTER, 1, 1)
#endif

extern "C" __global__ __launch_bounds__(THREADS, 1) CLUSTER_DIMS void hopper_gemm(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) u8 memory[];
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(memory);
  const u32 warp = from_lane(warp_id(), 0);

  if (threadIdx.x == 0) {
    if (EXPANDS) CodeStorage::after(shared).init();
    shared.init();
    if (A_BY_TMA && !A::LISTED) p.a_map.prefetch();
    if (B_BY_TMA && !B::LISTED) p.b_map.prefetch();
  }
  sync_cluster();
  await_earlier_kernels();

  if (warp < WARPGROUP / WARP) {
    shrink_registers<PRODUCER_REGISTERS>();
    produce(p, shared, warp);
  } else if (REALIGNS && warp >= THREADS / WARP - REALIGNING_WARPS) {
    shrink_registers<REALIGNING_REGISTERS>();
    // Worked out anew, or FP8 would spill `warp`.
    const u32 own = from_lane(warp_id() % (WARPGROUP / WARP), 0);
    if constexpr (REALIGNS) UnalignedProducer<A, B>(shared, own).run(p);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    consume<Mainloop, ChosenEpilogue>(p, shared, warp / (WARPGROUP / WARP) - 1);
  }
  // No block may leave while its partner can still signal it.
  sync_cluster();
}
