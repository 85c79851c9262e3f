// The activation and its rowwise cast as an epilogue. A team of lanes has one row of the tile's units at a time, and keeps
// its rows in registers until their scales are known.
//
// A gated tile has only 64 units, so a block of scales spans the cluster, whose blocks exchange their rows' maxima.
#pragma once
#include "grouped-gemm/hopper/epilogue_codes.cuh"

class ForwardCodesEpilogue : public BandEpilogue {
 public:
  using BandEpilogue::BandEpilogue;

  DEVICE void store(const Params& p, const WorkTile& tile) {
    float scales[PASSES];
    UNROLL for (u32 pass = 0; pass < PASSES; ++pass) scales[pass] = p.swiglu.scale(token_of(tile, row_of(pass)));
    Line<Half> units[PASSES] = {};
    if (tile.col < tile.problem.n) activate<0>(p, tile, scales, units);

    const float amax = row_amax(units), scale = block_scale(amax);
    const Side& out = p.codes.rowwise;
    const u32 first_token = tile.problem.start + tile.row, unit = first_unit(tile) + 8 * member();
    if (first_unit(tile) % BAND == 0 && tile.col < tile.problem.n && row_of(member()) < tile.rows) {
      out.scales.at<LINE_BLOCKS>(ROWS, first_token + row_of(member()), first_unit(tile) / BAND) = __frcp_rn(scale);
    }
    u8* line = out.data.row(first_token + row_of(0)) + unit;
    const u32 rows = unit < out.data.cols ? tile.rows : 0;
    UNROLL for (u32 pass = 0; pass < PASSES; ++pass, line += TEAMS * out.data.pitch) {
      const float own = __shfl_sync(ALL_LANES, scale, pass, TEAM);
      const Line<E4M3> codes = make_line<E4M3>([&](u32 j) { return units[pass][j] * own; });
      store_line<E4M3, true>(line, 0, codes, row_of(pass) < rows);
    }
  }

 private:
  static constexpr u32 UNITS = BLOCK_N / Units::LINES, TEAM = UNITS / 8, TEAMS = CONSUMER_THREADS / TEAM;
  static constexpr u32 PASSES = BLOCK_M / TEAMS;

  static DEVICE u32 member() { return thread() % TEAM; }
  static DEVICE u32 row_of(u32 pass) { return thread() / TEAM + pass * TEAMS; }
  static DEVICE u32 first_unit(const WorkTile& tile) { return tile.col / Units::LINES; }

  // Saves the product and computes the units, band by band from row TOP on.
  template <u32 TOP>
  DEVICE void activate(const Params& p, const WorkTile& tile, const float* scales, Line<Half>* units) {
    if (threadIdx.x % WARPGROUP == 0) tma_store_wait<0>();
    stage_band<TOP>(tile);
    const OutView saved(p.out, p.out_map, tile.problem);
    UNROLL for (u32 slot = 0, row = TOP; slot < BAND / BOX_ROWS; ++slot, row += BOX_ROWS) {
      if (row < tile.rows && p.swiglu.keeps_product) store_subtile(p, tile, saved, slot, row / BOX_ROWS);
    }
    UNROLL for (u32 pass = TOP / TEAMS; pass < (TOP + BAND) / TEAMS && pass < PASSES; ++pass) {
      if (pass * TEAMS % BOX_ROWS == 0 && pass * TEAMS >= tile.rows) return;
      Units::Inputs inputs;
      UNROLL for (u32 line = 0; line < Units::LINES; ++line) {
        inputs.lines[line] = staged_line(tile, TOP, row_of(pass) - TOP, Units::column(UNITS, 8 * member(), line));
      }
      const bool exists = first_unit(tile) + 8 * member() < Units::in_a_row(p.swiglu);
      if (Units::LINES == 2 || exists) units[pass] = Units::forward(inputs, scales[pass], p.swiglu.clamp);
    }
    if constexpr (TOP + BAND < BLOCK_M) {
      if (TOP + BAND < tile.rows) activate<TOP + BAND>(p, tile, scales, units);
    }
  }

  // The largest magnitude among the 128 units of row `row_of(member())`.
  DEVICE float row_amax(const Line<Half> (&units)[PASSES]) {
    AmaxPair own{};
    UNROLL for (u32 pass = 0; pass < PASSES; pass += 2) {
      AmaxPair pair = AmaxPair::of(units[pass], units[pass + 1]);
      UNROLL for (u32 bit = 1; bit < TEAM; bit *= 2) pair = pair.with({from_partner(pair.word, bit)});
      if (member() / 2 == pass / 2) own = pair;
    }
    if constexpr (EXCHANGES_MAXIMA) own = own.with(exchange(own));
    return own[member() % 2];
  }

  // Returns what the same thread of the other block has. Neighbouring lanes have the same.
  DEVICE AmaxPair exchange(AmaxPair own) {
    Pipeline<1>& pipeline = shared.maxima.pipeline;
    u32& word = shared.maxima.words[thread() / TEAM * (PASSES / 2) + member() % PASSES / 2];
    if (thread() == 0) pipeline.full[0].arrive_expecting(sizeof(shared.maxima.words));
    pipeline.producer_acquire(state);
    if (member() % 2 == 0 && member() < PASSES) store_to_twin(word, own.word, cluster_rank() ^ 1, pipeline.full[0]);
    pipeline.consumer_wait(state);
    const AmaxPair other{word};
    __syncwarp();
    if (lane_id() == 0) pipeline.empty[0].arrive_in(cluster_rank() ^ 1);
    state.advance();
    return other;
  }

  PipelineState<1> state;
};
