// The shared memory through which the warps talk. `Config::shared_bytes` adds up the same on the host.
#pragma once
#include "grouped-gemm/direct_store.cuh"
#include "grouped-gemm/hopper/tile.cuh"

// Those that load both operands, gathered or not, where one is unaligned.
constexpr u32 REALIGNING_WARPS = REALIGNS ? WARPGROUP / WARP : 0;
constexpr bool GATHERS = (A::GATHERED || B::GATHERED) && !REALIGNS;
// Whether the blocks of a cluster pass each other the A that they gather.
constexpr bool RELAYS = A::GATHERED && CLUSTER > 1;
// The warps that load what TMA cannot: scales, or gathered tokens. Or else one that loads codes.
constexpr u32 LOADER_WARPS = PROMOTES || GATHERS ? 2 : EXPANDS;
static_assert(STAGES >= 2 && !(PROMOTES && GATHERS));

// One k-block of both operands.
struct OperandStage {
  Box b[BLOCK_N / BOX_ROWS];
  Box a[BLOCK_M / BOX_ROWS];
};

// Or of A alone, where B is expanded.
struct TokenStage {
  static constexpr Box* b = nullptr;
  Box a[K_BOXES * BLOCK_M / BOX_ROWS];  // all rows of the first box along K, then of the next
};
using Stage = Either<EXPANDS, TokenStage, OperandStage>;

// Whether the tensor core multiplies the scales of A by those of B: see `OuterProductPromotion`.
constexpr bool OUTER_SCALES = B::LINE_SCALES && !SWAP_AB;

// The scales of one k-block. Where a single scale covers all of B, it is multiplied into `a` already.
struct alignas(16) ScaleStage {
  float a[BLOCK_M];
  float b[OUTER_SCALES ? 4 * BLOCK_N : B::LINE_SCALES ? BLOCK_N : 4];

  // On the N side, the four of every 16 lines that one thread has are kept together.
  template <bool ON_M> static DEVICE u32 place_of(u32 line) {
    return ON_M ? line : line / 16 * 16 + line % 8 / 2 * 4 + line / 8 % 2 * 2 + line % 2;
  }
};

// The highest tiles leave no room for a set of scales in every stage, so scales go round in buffers of their own, an even
// number for the two warps. Those warps acquire a buffer and then arrive at the full barrier of its stage. With no more
// buffers than stages, a free buffer proves that this barrier's earlier phase is over.
constexpr u32 SCALE_STAGES = (512 / BLOCK_M < STAGES ? 512 / BLOCK_M : STAGES) / 2 * 2;

// Where a consumer's results wait to be stored.
union EpilogueStorage {
  Box boxes[EPILOGUE_STAGES];
  DirectStoreBuffer direct;
};

// Where the other block of the cluster leaves its rows' maxima: see `ForwardCodesEpilogue`. The backward pass has
// the maxima of its own warps there.
constexpr bool EXCHANGES_MAXIMA = EPILOGUE == Epilogue::SwigluCodes && GATES_UNITS;
struct MaximaMailbox {
  Pipeline<1> pipeline;
  u32 words[EPILOGUE == Epilogue::SwigluCodes ? BLOCK_M / 2 : 1];
};

struct SharedStorage {
  Stage stages[STAGES];
  EpilogueStorage epilogue[CONSUMERS];
  ScaleStage scales[PROMOTES ? SCALE_STAGES : 1];
  Pipeline<STAGES> stage_pipeline;
  Pipeline<SCALE_STAGES> scale_pipeline;  // only its empty barriers are used
  Pipeline<2> tile_pipeline;
  Pipeline<1> slice_pipeline;
  Barrier source_full[CONSUMERS];  // for an epilogue that loads into its boxes
  WorkTile tiles[2];
  Barrier gathered[RELAYS ? STAGES : 1];  // this block's part of a stage has landed
  MaximaMailbox maxima;

  DEVICE void init() {
    const u32 loaders = RELAYS ? 1 : GATHERS ? LOADER_WARPS * WARP : PROMOTES + REALIGNING_WARPS;
    stage_pipeline.init(1 + loaders, CLUSTER * CONSUMER_WARPS);
    if (RELAYS)
      for (Barrier& barrier : gathered) barrier.init(LOADER_WARPS * WARP);
    if (PROMOTES) scale_pipeline.init(1, CONSUMER_WARPS);
    tile_pipeline.init(1, 1 + LOADER_WARPS + REALIGNING_WARPS + CONSUMER_WARPS);
    if (EXCHANGES_MAXIMA) maxima.pipeline.init(1, CONSUMER_WARPS);
    if (SPLITS_K) slice_pipeline.init(1, slices() * CONSUMER_WARPS);
    if (ACCUMULATE) UNROLL for (Barrier& barrier : source_full) barrier.init(1);
    Barrier::publish();
  }
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);
