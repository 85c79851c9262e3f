// The warpgroups of the Hopper kernel that multiply. Each owns 64 columns of the tile and all its rows.
#pragma once
#include "grouped-gemm/exit.cuh"
#include "grouped-gemm/wgmma.cuh"

class Consumer {
 public:
  DEVICE Consumer(Shared& shared, u32 index) : shared(shared), index(index) {}

  DEVICE void run(const Params& p) {
    TileQueue queue(shared);
    Either<BOX_EXIT, BoxExit, SliceExit> exit(shared.exits[index], index);
    for (OutputTile tile; queue.pop(tile);) {
      exit.begin(p, tile);
      if (steps_of(tile) == 0) {
        const float zeros[TILE_ROWS / 2] = {};
        exit.take(zeros);
      } else {
        with_constant<HEIGHT_STEP, TILE_ROWS>(tile.rows, [&](auto height) {
          constexpr u32 N = decltype(height)::VALUE;
          float sums[N / 2];
          if constexpr (FP8) {
            multiply_scaled<N>(tile, sums);
          } else {
            multiply<N>(tile, sums);
          }
          exit.take(sums);
        });
      }
      exit.store(p, tile);
    }
    await_store_sources<0>();
  }

 private:
  // Starts the stage's instructions from the FIRST on, for N rows from `row`.
  template <u32 N, bool ADD, u32 FIRST = 0> DEVICE void issue(float (&sums)[N / 2], u32 row = 0) {
    const Stage& stage = shared.stages[place.slot];
    const Descriptor<C_DEPTH_MAJOR> c(&stage.c[index]);
    const Descriptor<R_DEPTH_MAJOR> r(stage.r);
    wgmma_begin();
    wgmma<N, ADD, C_DEPTH_MAJOR, R_DEPTH_MAJOR>(sums, c.at(FIRST), r.at(FIRST, row));
    UNROLL for (u32 i = FIRST + 1; i < WGMMA_STEPS; ++i)
        wgmma<N, true, C_DEPTH_MAJOR, R_DEPTH_MAJOR>(sums, c.at(i), r.at(i, row));
    wgmma_commit();
  }

  // Every block of the cluster writes to this stage, so all are told.
  DEVICE void release(u32 slot) {
    if (lane_id() < CLUSTER) shared.steps.empty[slot].arrive_in(lane_id());
  }

  // One step is always in flight while the one before it is released.
  template <u32 N> DEVICE void multiply(const OutputTile& tile, float (&sums)[N / 2]) {
    shared.steps.await_full(place);
    if constexpr (R_DEPTH_MAJOR) {
      issue<N, false>(sums);
    } else {
      // Instructions that would meet only leading zeros are left out.
      with_constant<1, WGMMA_STEPS>(leading_zeros(tile) / 16 + 1,
                                    [&](auto n) { issue<N, false, decltype(n)::VALUE - 1>(sums); });
    }
    NO_UNROLL for (u32 step = 1; step < steps_of(tile); ++step) {
      const u32 before = place.slot;
      place.advance();
      shared.steps.await_full(place);
      issue<N, true>(sums);
      wgmma_wait<1>();
      release(before);
    }
    wgmma_wait<0>();
    pin(sums);
    release(place.slot);
    place.advance();
  }

  // The tensor core keeps too few bits for a long FP8 sum, and scales change with every step. So each
  // step is summed apart, then scaled and added in F32, while the other warpgroup multiplies.
  template <u32 N> DEVICE void multiply_scaled(const OutputTile& tile, float (&sums)[N / 2]) {
    // The step's own sums need registers too, so the highest tiles take two turns.
    constexpr u32 FIRST = TILE_ROWS > 192 && N > 128 ? round_up(N / 2, 16) : N;
    UNROLL for (float& sum : sums) sum = 0;
    NO_UNROLL for (u32 step = 0; step < steps_of(tile); ++step, place.advance()) {
      shared.steps.await_full(place);
      add_scaled<0, FIRST>(sums);
      if constexpr (FIRST < N) add_scaled<FIRST, N - FIRST>(sums);
      __syncwarp();
      release(place.slot);
    }
  }

  template <u32 ROW, u32 N> DEVICE void add_scaled(float* sums) {
    const StageScales& scales = shared.scales[place.slot];
    float part[N / 2];
    issue<N, false>(part, ROW);
    const float of_col[2] = {C_LINE_SCALES ? scales.c[own_col(index)] : 1,
                             C_LINE_SCALES ? scales.c[own_col(index) + 8] : 1};
    const float4* of_rows = reinterpret_cast<const float4*>(scales.r + ROW) + lane_id() % 4;
    // As many scales as there are registers for are fetched while the tensor core works.
    constexpr u32 AHEAD = C_LINE_SCALES ? 1 : 2;
    float4 ahead[AHEAD];
    UNROLL for (u32 run = 0; run < min(N / 16, AHEAD); ++run) ahead[run] = of_rows[4 * run];
    wgmma_wait<0>();
    pin(part);
    UNROLL for (u32 run = 0; run < N / 16; ++run) {
      const float4 four = run < AHEAD ? ahead[run % AHEAD] : of_rows[4 * run];
      const float of_row[4] = {four.x, four.y, four.z, four.w};
      UNROLL for (u32 i = 0; i < 8; ++i) {
        float& sum = sums[ROW / 2 + 8 * run + i];
        const float value = C_LINE_SCALES ? part[8 * run + i] * of_col[i / 2 % 2] : part[8 * run + i];
        sum = fmaf(value, of_row[i / 4 * 2 + i % 2], sum);
      }
    }
  }

  Shared& shared;
  const u32 index;
  StepPlace place;
};
