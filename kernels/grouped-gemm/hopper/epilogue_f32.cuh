// Stores F32 results by TMA, two boxes to a subtile. To accumulate, TMA adds them to the output in L2, so the old
// values never come to the SM.
#pragma once
#include "grouped-gemm/hopper/epilogue.cuh"

class F32Epilogue : public Results {
 public:
  DEVICE F32Epilogue(SharedStorage& shared, u32) : shared(shared) {}

  // An addition that misses L2 holds up those behind it. A lane takes a box.
  static DEVICE void prefetch(const Params& p, const WorkTile& tile) {
    constexpr u32 ACROSS = BLOCK_N / BOX_COLS;
    const u32 row = lane_id() / ACROSS * BOX_ROWS, col = lane_id() % ACROSS * BOX_COLS;
    if (!ACCUMULATE || row >= tile.rows) return;
    const OutView out(p.out, p.out_map, tile.problem);
    tma_prefetch(out.map, out.at(tile.row + row, tile.col + col));
  }

  DEVICE void begin(const Params&, const WorkTile&) {}

  DEVICE void store(const Params& p, const WorkTile& tile) {
    const OutView out(p.out, p.out_map, tile.problem);
    // Worked out anew, since FP8 wgrad has no register to keep it in.
    const u32 consumer = from_lane(threadIdx.x / WARPGROUP, 0) - 1;
    const bool leads = threadIdx.x % WARPGROUP == 0;
    UNROLL for (u32 index = 0; index < BLOCK_M / BOX_ROWS; ++index) {
      if (index * BOX_ROWS >= tile.rows) break;
      Box* pair = shared.epilogue[consumer].boxes + staged++ % PAIRS * 2;
      if (leads) tma_store_wait<PAIRS - 1>();
      sync_named<WARPGROUP>(consumer);
      stage(pair, values + index * SUBTILE_ACCUMULATORS);
      fence_async_shared();
      sync_named<WARPGROUP>(consumer);

      const Subtile subtile = subtile_of(consumer, index, tile.rows);
      NO_UNROLL for (u32 half = 0; half < 2; ++half) {
        store_box<ACCUMULATE>(p, tile, out, pair[half], subtile.row, tile.col + subtile.col + half * BOX_COLS);
      }
      if (leads) tma_store_commit();
    }
  }

 private:
  static constexpr u32 BOX_COLS = BOX_BYTES / sizeof(float), PAIRS = (EPILOGUE_STAGES + 1) / 2;

  static DEVICE void stage(Box* pair, const float* subtile) {
    const auto at = [&](u32 row, u32 col) {
      return reinterpret_cast<float*>(&pair[col / BOX_COLS].chunk(row, col % BOX_COLS / 4)) + col % 4;
    };
    // The swizzle repeats every 8 rows, so a few addresses serve, which spares registers.
    constexpr u32 EIGHT_ROWS = 8 * BOX_COLS, NEXT_BOX = BOX_ROWS * BOX_COLS;
    if constexpr (SWAP_AB) {
      UNROLL for (u32 i = 0; i < SUBTILE_ACCUMULATORS; ++i) {
        at(n_line_of(i % 4), warp_line() + m_line_of(i))[i / 4 * EIGHT_ROWS] = subtile[i];
      }
    } else {
      UNROLL for (u32 i = 0; i < SUBTILE_ACCUMULATORS; i += 2) {
        float* first = at(warp_line() + m_line_of(0), n_line_of(i % 16)) + i / 2 % 2 * EIGHT_ROWS + i / 16 * NEXT_BOX;
        *reinterpret_cast<float2*>(first) = {subtile[i], subtile[i + 1]};
      }
    }
  }

  SharedStorage& shared;
  u32 staged = 0;
};
