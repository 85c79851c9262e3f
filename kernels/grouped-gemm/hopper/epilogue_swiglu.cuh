// SwiGLU and its gradient as epilogues. The product is rounded into boxes as usual, and read back
// along rows, eight lanes to a row. The units are a multiple of 64, so a box is all inside or all outside.
#pragma once
#include "common/line_io.cuh"
#include "grouped-gemm/hopper/epilogue.cuh"

DEVICE Line<Half> line_in(Box& box, u32 row) {
  const uint4 chunk = box.chunk(row, threadIdx.x % SWIGLU_LANES);
  return {chunk.x, chunk.y, chunk.z, chunk.w};
}

// The token in a row of the tile. The last one stands in for those past it.
DEVICE u32 token_of(const WorkTile& tile, u32 row) { return tile.problem.start + tile.row + min(row, tile.rows - 1); }

// One consumer has 64 columns of the gate and the other the same of up. Each saves its own, and they share the rows.
class SwigluForwardEpilogue : public TmaStoreEpilogue {
 public:
  using TmaStoreEpilogue::TmaStoreEpilogue;

  DEVICE void begin(const Params& p, const WorkTile& tile) {
    UNROLL for (u32 i = 0; i < BLOCK_M / STRIDE; ++i) {
      scales[i] = p.swiglu.scale(token_of(tile, own_row() + i * STRIDE));
    }
  }

  DEVICE void store(const Params& p, const WorkTile& tile) {
    if (tile.col >= tile.problem.n) return;
    const OutView saved(p.out, p.out_map, tile.problem);
    const u32 unit = column_of(tile, 0) + threadIdx.x % SWIGLU_LANES * 8;
    UNROLL for (u32 top = 0; top < BLOCK_M; top += BOX_ROWS) {
      if (top >= tile.rows) break;
      const u32 slot = stage(top / BOX_ROWS, [] { sync_named<CONSUMERS * WARPGROUP>(CONSUMERS); });
      store_subtile(p, tile, saved, slot, top / BOX_ROWS);
      UNROLL for (u32 i = 0; i < BOX_ROWS / STRIDE; ++i) {
        const u32 row = own_row() + i * STRIDE;
        const Line<Half> a = line_in(shared.epilogue[0].boxes[slot], row),
                         b = line_in(shared.epilogue[1].boxes[slot], row);
        const Line<Half> value = swiglu_forward(a, b, scales[top / STRIDE + i]);
        if (top + row < tile.rows) store_line<Half, true>(p.swiglu.out.row(token_of(tile, top + row)), unit, value);
      }
    }
  }

 private:
  static constexpr u32 STRIDE = CONSUMERS * WARPGROUP / SWIGLU_LANES;
  static DEVICE u32 own_row() { return (threadIdx.x - WARPGROUP) / SWIGLU_LANES; }

  float scales[BLOCK_M / STRIDE];
};

// What the forward pass saved is fetched one subtile ahead, from L2, where `prefetch` has brought it.
class SwigluBackwardEpilogue : public TmaStoreEpilogue {
 public:
  using TmaStoreEpilogue::TmaStoreEpilogue;

  static DEVICE void prefetch(const Params& p, const WorkTile& tile) {
    const Swiglu& s = p.swiglu;
    const u32 unit = tile.col + lane_id() % 2 * BOX_ROWS, col = unit + lane_id() / 2 % 2 * s.units();
    if (unit >= s.units()) return;
    NO_UNROLL for (u32 row = BOX_ROWS + lane_id() / 4; row < tile.rows; row += WARP / 4) {
      prefetch_to_l2(s.saved.row(token_of(tile, row)) + u64(col) * sizeof(u16));
    }
  }

  DEVICE void begin(const Params& p, const WorkTile& tile) {
    if (unit(tile) < tile.problem.n) UNROLL for (u32 i = 0; i < EACH; ++i) fetch(p.swiglu, tile, 0, i);
  }

  DEVICE void store(const Params& p, const WorkTile& tile) {
    if (unit(tile) >= tile.problem.n) return;
    const Swiglu& s = p.swiglu;
    NO_UNROLL for (u32 top = 0; top < tile.rows; top += BOX_ROWS) {
      u32 slot;
      with_constant<BOX_ROWS, BLOCK_M>(top + 1, [&](auto end) {
        slot = stage(decltype(end)::VALUE / BOX_ROWS - 1, [&] { sync_named<WARPGROUP>(consumer); });
      });
      UNROLL for (u32 i = 0; i < EACH; ++i) {
        const Saved now = saved[i];
        if (top + BOX_ROWS < tile.rows) fetch(s, tile, top + BOX_ROWS, i);
        const Line<Half> g = line_in(shared.epilogue[consumer].boxes[slot], own_row(i));
        const SwigluGrads<Half> grads = swiglu_backward(g, now.a, now.b, now.scale);
        if (top + own_row(i) >= tile.rows) continue;
        const u32 token = token_of(tile, top + own_row(i));
        store_line<Half, true>(s.out.row(token), unit(tile), grads.a);
        store_line<Half, true>(s.out.row(token), s.units() + unit(tile), grads.b);
        store_scale_grad(s, token, unit(tile), grads.scale);
      }
    }
  }

 private:
  static constexpr u32 STRIDE = WARPGROUP / SWIGLU_LANES, EACH = BOX_ROWS / STRIDE;
  static DEVICE u32 own_row(u32 i) { return threadIdx.x % WARPGROUP / SWIGLU_LANES + i * STRIDE; }
  DEVICE u32 unit(const WorkTile& tile) const {
    return column_of(tile, consumer * BOX_ROWS) + threadIdx.x % SWIGLU_LANES * 8;
  }

  DEVICE void fetch(const Swiglu& s, const WorkTile& tile, u32 top, u32 i) {
    const u32 token = token_of(tile, top + own_row(i));
    const auto line = [&](u32 col) { return load_line<Half, true>(s.saved.row(token), col); };
    saved[i] = {line(unit(tile)), line(s.units() + unit(tile)), s.scale(token)};
  }

  struct Saved {
    Line<Half> a, b;
    float scale;
  } saved[EACH];
};
