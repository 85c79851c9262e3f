// The grouped GEMM for Hopper: one persistent block on each SM, fed by TMA.
//
// Output rows, which are tokens in the forward pass and in dgrad, mostly lie on the N side of wgmma. N
// steps by 16 where M is fixed at 64, so a group of any size wastes 8 rows on average, and decode is
// the same kernel with low tiles and more stages. The blocks of a cluster take the same rows and
// neighbouring columns, so they always belong to one group.
//
//   warp 0       loads operands          warps 2, 3    load FP8 scales, or gather tokens
//   warp 1       deals tiles             warps 4..11   multiply and store
//
// Constants: PASS; R_INPUT, C_INPUT, OUTPUT; R_STORAGE, C_STORAGE, OUT_STORAGE; C_LINE_SCALES;
// BIAS, GELU, ACCUMULATE; TILE_ROWS, STAGES, EXIT, EXIT_BOXES.
#include "grouped-gemm/consume.cuh"
#include "grouped-gemm/gather.cuh"
#include "grouped-gemm/produce.cuh"

// The block starts with 168 registers a thread. Warps 2 and 3 need more where they gather.
constexpr u32 PRODUCER_REGISTERS = GATHERS ? 56 : 40, CONSUMER_REGISTERS = (3 * 168 - PRODUCER_REGISTERS) / 2;

extern "C" __global__ __launch_bounds__(THREADS, 1)
    __cluster_dims__(CLUSTER, 1, 1) void hopper_gemm(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const u32 warp = from_lane(warp_id(), 0);

  if (threadIdx.x == 0) {
    shared.init();
    if (R_STORAGE != Storage::Listed && !R_GATHERED) p.r_map.prefetch();
    if (C_STORAGE != Storage::Listed && !C_GATHERED) p.c_map.prefetch();
  }
  sync_cluster();
  await_earlier_kernels();

  if (warp < WARPGROUP / WARP) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) {
      load_operands(p, shared);
    } else if (warp == 1) {
      TileQueue queue(shared);
      for_each_tile(p, [&](const OutputTile& tile) { queue.push(tile); });
      queue.push({});
    } else if constexpr (FP8) {
      load_scales(p, shared, warp % 2);
    } else if constexpr (GATHERS) {
      gather_tokens(p, shared);
    }
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    consume(p, shared, warp / (WARPGROUP / WARP) - 1);
  }
  // No block may leave while its partner can still signal it.
  sync_cluster();
}
