// The grouped GEMM for sm_80 and later. A block computes tiles of 128x128 with cp.async, ldmatrix and mma.sync, within
// the 99 KiB of shared memory that the smallest of those GPUs give it.
//
// Constants: those of the problem and the epilogue; ALIGNED (rows of both operands start at 16 bytes).
#include "grouped-gemm/bias.cuh"
#include "grouped-gemm/portable/epilogue.cuh"
#include "grouped-gemm/portable/load_codes.cuh"
#include "grouped-gemm/portable/mainloop.cuh"
#include "grouped-gemm/portable/readers.cuh"
#include "grouped-gemm/portable/scheduler.cuh"

constexpr u32 STAGES = ALIGNED ? 3 : 2;

// The policies that the constants choose.
using PolicyA = OperandPolicy<Either<ALIGNED, AlignedLoader<A>, RealigningLoader<A, 0>>, Reader<A, true>>;
using PlainB = OperandPolicy<Either<ALIGNED, AlignedLoader<B>, RealigningLoader<B, WARPS - 4>>, Reader<B, false>>;
using PolicyB = Either<EXPANDS, OperandPolicy<ExpandingLoader<STAGES>, Reader<ExpandedB, false>>, PlainB>;
using ChosenMainloop = Mainloop<PolicyA, PolicyB, STAGES>;

union SharedStorage {
  ChosenMainloop::Stages stages;
  WarpBuffer of_warps[WARPS];
  TileBuffer results;
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);

DEVICE void compute_tile(const Params& p, SharedStorage& shared, const WorkTile& tile) {
  ChosenMainloop mainloop(p, shared.stages, tile);
  mainloop.start();
  Accumulators accumulators = {};
  const u32 col = tile.col + warp_col();
  if (!IS_NVFP4)
    UNROLL for (auto& strip : accumulators) start_from_bias<STRIP_ACCUMULATORS>(p, tile.problem, col, strip);

  // A few tokens take a single strip, or the tensor cores of small GPUs could not keep up with the weights.
  // Realigning loads are too much code to have more than one mainloop.
  const u32 rows = left_of(tile.rows, warp_row(), WARP_ROWS);
  if (ALIGNED && rows == 0) {
    mainloop.multiply<0>(accumulators);
  } else if (ALIGNED && PASS != Pass::Wgrad && rows <= STRIP) {
    mainloop.multiply<1>(accumulators);
  } else {
    mainloop.multiply<ROW_STRIPS>(accumulators);
  }
  // NVFP4's tensor scales must leave the bias out.
  UNROLL for (u32 i = 0; IS_NVFP4 && i < STRIP_ACCUMULATORS; ++i) {
    const float scale = mainloop.tensor_scales.of_line(col + n_line_of(i)),
                bias = bias_at(p, tile.problem, col + n_line_of(i));
    UNROLL for (auto& strip : accumulators) strip[i] = strip[i] * scale + bias;
  }

  __syncthreads();
  if (const Matrix out = p.out.matrix<OUT_STORAGE>(tile.problem); WarpBuffer::suits(out, tile.problem)) {
    if (rows > 0) shared.of_warps[warp_id()].store(accumulators, out, tile);
    return;
  }
  if (rows > 0) shared.results.put(accumulators);
  __syncthreads();
  shared.results.store(p, tile);
}

extern "C" __global__ __launch_bounds__(THREADS, 256 / THREADS) void portable_gemm(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) u8 memory[];
  await_earlier_kernels();
  for_each_tile(p, [&](const WorkTile& tile) { compute_tile(p, *reinterpret_cast<SharedStorage*>(memory), tile); });
}
