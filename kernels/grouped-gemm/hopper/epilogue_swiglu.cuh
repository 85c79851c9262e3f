// SwiGLU, its relatives and their gradients as epilogues. The product is rounded into boxes as usual, and read back
// along rows, eight lanes to a row. The units are a multiple of 64, so a box is all inside or all outside.
#pragma once
#include "common/line_io.cuh"
#include "grouped-gemm/hopper/epilogue.cuh"
#include "grouped-gemm/hopper/load_saved.cuh"
#include "grouped-gemm/hopper/stage_reader.cuh"

constexpr u32 CONSUMER_THREADS = CONSUMERS * WARPGROUP;

// This thread among the consumers. It is read afresh, or all that follows from it would be held through the mainloop.
DEVICE u32 consumer_thread() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread - WARPGROUP;
}

DEVICE void sync_consumers() { sync_named<CONSUMER_THREADS>(CONSUMERS); }

// The eight columns from `col` on, of boxes that lie side by side.
DEVICE Line<Half> line_in(Box* boxes, u32 row, u32 col) {
  const uint4 chunk = boxes[col / BOX_ROWS].chunk(row, col % BOX_ROWS / 8);
  return {chunk.x, chunk.y, chunk.z, chunk.w};
}

// The inputs of the eight units from `unit` on, where the boxes hold a product of UNITS.
template <u32 UNITS> DEVICE Units::Inputs inputs_in(Box* boxes, u32 row, u32 unit) {
  Units::Inputs inputs;
  UNROLL for (u32 i = 0; i < Units::LINES; ++i) inputs.lines[i] = line_in(boxes, row, Units::column(UNITS, unit, i));
  return inputs;
}

DEVICE void store_line_if(bool is_wanted, u8* row, u32 col, const Line<Half>& line) {
  store_if(is_wanted, row + u64(col) * sizeof(u16), uint4{line.words[0], line.words[1], line.words[2], line.words[3]});
}

// The token in a row of the tile. The last one stands in for those past it.
DEVICE u32 token_of(const WorkTile& tile, u32 row) { return tile.problem.start + tile.row + min(row, tile.rows - 1); }

// The scales of a tile's rows, for WORKERS threads that take them in passes, a TEAM of lanes to each row. The lanes of a
// team share the loads of its passes.
template <u32 TEAM, u32 WORKERS> class RowScales {
 public:
  static constexpr u32 TEAMS = WORKERS / TEAM, IN_A_BOX = BOX_ROWS / TEAMS;
  static DEVICE u32 row_of(u32 worker, u32 pass) { return worker / TEAM + pass * TEAMS; }

  RowScales() = default;
  DEVICE RowScales(const Swiglu& s, const WorkTile& tile, u32 worker) {
    UNROLL for (u32 i = 0; i < EACH; ++i) own[i] = s.scale(token_of(tile, row_of(worker, i * TEAM + worker % TEAM)));
  }

  // For a pass over the box from row `top` on. The whole warp calls this.
  DEVICE float at(u32 top, u32 pass) const {
    return __shfl_sync(ALL_LANES, top < TEAM * TEAMS ? own[0] : own[EACH - 1], top / TEAMS + pass, TEAM);
  }

 private:
  static constexpr u32 EACH = ceil_div(BLOCK_M, WORKERS);
  static_assert(EACH <= 2);
  float own[EACH];
};

// Has one warp ask L2 for them, where the mainloop has no register to load them ahead.
DEVICE void prefetch_row_scales(const Swiglu& s, const WorkTile& tile) {
  if (s.scales) prefetch_to_l2(s.scales + token_of(tile, 8 * lane_id() + 7));
}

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
    Line<Half> units[BLOCK_M / STRIDE][RUNS] = {};
    UNROLL for (u32 top = 0; top < BLOCK_M; top += BOX_ROWS) {
      if (top >= tile.rows) break;
      const u32 slot = stage(top / BOX_ROWS, [] { sync_consumers(); });
      if (p.swiglu.keeps_product) store_subtile(p, tile, saved, slot, top / BOX_ROWS);
      UNROLL for (u32 row = 0, pass = top / STRIDE; row < BOX_ROWS; row += STRIDE, ++pass) {
        UNROLL for (u32 run = 0; run < RUNS; ++run) {
          const Units::Inputs inputs = inputs_of(slot, row + own_row(), own_unit(run));
          units[pass][run] = Units::forward(inputs, scales[pass], p.swiglu.clamp);
        }
      }
    }
    // These come last, since the fence of each subtile would wait for them.
    u8* line = p.swiglu.out.row(tile.problem.start + tile.row + own_row());
    UNROLL for (u32 pass = 0; pass < BLOCK_M / STRIDE; ++pass, line += STRIDE * p.swiglu.out.pitch) {
      UNROLL for (u32 run = 0; run < RUNS; ++run) {
        const u32 unit = tile.col / Units::LINES + own_unit(run);
        const bool exists = own_row() + pass * STRIDE < tile.rows && (run == 0 || unit < tile.problem.n);
        store_line_if(exists, line, unit, units[pass][run]);
      }
    }
  }

 private:
  static constexpr u32 STRIDE = CONSUMERS * WARPGROUP / SWIGLU_LANES, UNITS = BLOCK_N / Units::LINES;
  static constexpr u32 RUNS = UNITS / BOX_ROWS;
  static DEVICE u32 own_row() { return (threadIdx.x - WARPGROUP) / SWIGLU_LANES; }
  static DEVICE u32 own_unit(u32 run) { return run * BOX_ROWS + threadIdx.x % SWIGLU_LANES * 8; }

  // Side by side, the boxes are laid out like a row of the product that has only the tile's units.
  DEVICE Units::Inputs inputs_of(u32 slot, u32 row, u32 unit) const {
    Units::Inputs inputs;
    UNROLL for (u32 i = 0; i < Units::LINES; ++i) {
      const u32 col = Units::column(UNITS, unit, i);
      inputs.lines[i] = line_in(shared.epilogue[col / BOX_ROWS].boxes + slot, row, col % BOX_ROWS);
    }
    return inputs;
  }

  float scales[BLOCK_M / STRIDE];
};

// Each consumer has its own 64 units, and stores their results straight from its registers.
class SwigluBackwardEpilogue : public TmaStoreEpilogue {
 public:
  using TmaStoreEpilogue::TmaStoreEpilogue;

  DEVICE void begin(const Params& p, const WorkTile& tile) { row_scales = {p.swiglu, tile, worker()}; }

  DEVICE void store(const Params& p, const WorkTile& tile, StageReader& stages) {
    NO_UNROLL for (u32 top = 0; top < tile.rows; top += BOX_ROWS) {
      Box* const box = shared.epilogue[consumer].boxes + staged++ % EPILOGUE_STAGES;
      if (EPILOGUE_STAGES == 1) sync_named<WARPGROUP>(consumer);
      with_constant<BOX_ROWS, BLOCK_M>(top + 1, [&](auto end) { put(decltype(end)::VALUE / BOX_ROWS - 1, *box); });
      if (SavedStage::PARTS > 1 && consumer == 1) stages.give_back(stages.borrow());
      const u32 stage = stages.borrow();
      sync_named<WARPGROUP>(consumer);
      if (column_of(tile, consumer * BOX_ROWS) < tile.problem.n) {
        differentiate(p.swiglu, tile, top, box, SavedStage::at(shared, stage));
      }
      stages.give_back(stage);
      if (SavedStage::PARTS > 1 && consumer == 0) stages.give_back(stages.borrow());
    }
  }

 private:
  using Scales = RowScales<SWIGLU_LANES, WARPGROUP>;
  static constexpr u32 PASSES = Scales::IN_A_BOX;

  static DEVICE u32 worker() { return threadIdx.x % WARPGROUP; }
  DEVICE u32 own_unit() const { return consumer * BOX_ROWS + threadIdx.x % SWIGLU_LANES * 8; }

  DEVICE void differentiate(const Swiglu& s, const WorkTile& tile, u32 top, Box* box, SavedStage& saved) {
    Line<Half> dunits[PASSES];
    Units::Inputs inputs[PASSES];
    UNROLL for (u32 pass = 0; pass < PASSES; ++pass) {
      const u32 row = Scales::row_of(worker(), pass);
      dunits[pass] = line_in(box, row, own_unit() % BOX_ROWS);
      inputs[pass] = inputs_in<SavedStage::UNITS>(saved.boxes, row, own_unit() % SavedStage::UNITS);
    }
    const u32 unit = tile.col + own_unit(), own_pass = threadIdx.x % SWIGLU_LANES;
    float scale_grad = 0;
    UNROLL for (u32 pass = 0; pass < PASSES; ++pass) {
      const u32 row = Scales::row_of(worker(), pass), token = tile.problem.start + tile.row + top + row;
      const Units::Grads grads = Units::backward(dunits[pass], inputs[pass], row_scales.at(top, pass), s.clamp);
      const bool exists = top + row < tile.rows;
      UNROLL for (u32 line = 0; line < Units::LINES; ++line) {
        store_line_if(exists, s.out.row(token), Units::column(tile.problem.n, unit, line), grads.product.lines[line]);
      }
      store_line_if(exists && s.units_again.data, s.units_again.row(token), unit, grads.units);
      if (pass == own_pass) scale_grad = grads.scale;
    }
    const u32 row = top + Scales::row_of(worker(), own_pass);
    store_scale_grad(s, tile.problem.start + tile.row + row, unit, scale_grad, own_pass < PASSES && row < tile.rows);
  }

  Scales row_scales;
};
