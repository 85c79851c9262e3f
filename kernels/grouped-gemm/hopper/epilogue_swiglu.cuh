// SwiGLU, its relatives and their gradients as epilogues. The product is rounded into boxes as usual, and read back
// along rows, eight lanes to a row. The units are a multiple of 64, so a box is all inside or all outside.
#pragma once
#include "common/line_io.cuh"
#include "grouped-gemm/hopper/epilogue.cuh"

using Units = SwigluUnits<Half, ACTIVATION, GATE_UP>;

// The eight columns from `col` on. By default they are this lane's.
DEVICE Line<Half> line_in(Box& box, u32 row, u32 col = threadIdx.x % SWIGLU_LANES * 8) {
  const uint4 chunk = box.chunk(row, col / 8);
  return {chunk.x, chunk.y, chunk.z, chunk.w};
}

// The token in a row of the tile. The last one stands in for those past it.
DEVICE u32 token_of(const WorkTile& tile, u32 row) { return tile.problem.start + tile.row + min(row, tile.rows - 1); }

// The consumers' two boxes hold the inputs of 64 gated units, or of 128 plain ones. Each saves its own, and they share
// the rows.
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
    UNROLL for (u32 top = 0; top < BLOCK_M; top += BOX_ROWS) {
      if (top >= tile.rows) break;
      const u32 slot = stage(top / BOX_ROWS, [] { sync_named<CONSUMERS * WARPGROUP>(CONSUMERS); });
      if (p.swiglu.keeps_product) store_subtile(p, tile, saved, slot, top / BOX_ROWS);
      UNROLL for (u32 i = 0; i < BOX_ROWS / STRIDE; ++i) {
        const u32 row = own_row() + i * STRIDE;
        UNROLL for (u32 first = 0; first < UNITS; first += BOX_ROWS) {
          const u32 own = first + threadIdx.x % SWIGLU_LANES * 8, unit = tile.col / Units::LINES + own;
          const Line<Half> value = Units::forward(inputs_of(slot, row, own), scales[top / STRIDE + i], p.swiglu.clamp);
          const bool is_inside = top + row < tile.rows && (first == 0 || unit < tile.problem.n);
          if (is_inside) store_line<Half, true>(p.swiglu.out.row(token_of(tile, top + row)), unit, value);
        }
      }
    }
  }

 private:
  static constexpr u32 STRIDE = CONSUMERS * WARPGROUP / SWIGLU_LANES, UNITS = BLOCK_N / Units::LINES;
  static DEVICE u32 own_row() { return (threadIdx.x - WARPGROUP) / SWIGLU_LANES; }

  // Side by side, the boxes are laid out like a row of the product that has only the tile's units.
  DEVICE Units::Inputs inputs_of(u32 slot, u32 row, u32 unit) const {
    Units::Inputs inputs;
    UNROLL for (u32 i = 0; i < Units::LINES; ++i) {
      const u32 col = Units::column(UNITS, unit, i);
      inputs.lines[i] = line_in(shared.epilogue[col / BOX_ROWS].boxes[slot], row, col % BOX_ROWS);
    }
    return inputs;
  }

  float scales[BLOCK_M / STRIDE];
};

// Has one warp ask L2 for what the forward pass saved of a tile, from row `top` on.
DEVICE void prefetch_saved(const Swiglu& s, const WorkTile& tile, u32 top) {
  const u32 units = Units::in_a_row(s), unit = tile.col + lane_id() % 2 * BOX_ROWS, block = lane_id() / 2 % 2;
  if (unit >= units || block >= Units::LINES) return;
  const u32 col = Units::block_column(units, unit, block, BOX_ROWS);
  NO_UNROLL for (u32 row = top + lane_id() / 4; row < tile.rows; row += WARP / 4) {
    prefetch_to_l2(s.saved.row(token_of(tile, row)) + u64(col) * sizeof(u16));
  }
}

// What the forward pass saved is fetched one subtile ahead, from L2, where `prefetch` has brought it.
class SwigluBackwardEpilogue : public TmaStoreEpilogue {
 public:
  using TmaStoreEpilogue::TmaStoreEpilogue;

  static DEVICE void prefetch(const Params& p, const WorkTile& tile) { prefetch_saved(p.swiglu, tile, BOX_ROWS); }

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
        const Line<Half> dunits = line_in(shared.epilogue[consumer].boxes[slot], own_row(i));
        const Units::Grads grads = Units::backward(dunits, now.inputs, now.scale, s.clamp);
        if (top + own_row(i) >= tile.rows) continue;
        const u32 token = token_of(tile, top + own_row(i));
        UNROLL for (u32 line = 0; line < Units::LINES; ++line) {
          store_line<Half, true>(s.out.row(token), column(s, tile, line), grads.product.lines[line]);
        }
        if (s.units_again.data) store_line<Half, true>(s.units_again.row(token), unit(tile), grads.units);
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
  DEVICE u32 column(const Swiglu& s, const WorkTile& tile, u32 line) const {
    return Units::column(Units::in_a_row(s), unit(tile), line);
  }

  DEVICE void fetch(const Swiglu& s, const WorkTile& tile, u32 top, u32 i) {
    const u32 token = token_of(tile, top + own_row(i));
    UNROLL for (u32 line = 0; line < Units::LINES; ++line) {
      saved[i].inputs.lines[line] = load_line<Half, true>(s.saved.row(token), column(s, tile, line));
    }
    saved[i].scale = s.scale(token);
  }

  struct Saved {
    Units::Inputs inputs;
    float scale;
  } saved[EACH];
};
