// The activation and its rowwise cast as an epilogue. A team of lanes has one row of the tile's units at a time, and keeps
// its rows in registers until their scales are known.
//
// A gated tile has only 64 units, so a block of scales spans the cluster, whose blocks exchange their rows' maxima.
#pragma once
#include "grouped-gemm/hopper/epilogue_codes.cuh"

class ForwardCodesEpilogue : public TmaStoreEpilogue {
 public:
  using TmaStoreEpilogue::TmaStoreEpilogue;

  static DEVICE void prefetch(const Params& p, const WorkTile& tile) { prefetch_row_scales(p.swiglu, tile); }

  DEVICE void store(const Params& p, const WorkTile& tile) {
    thread = consumer_thread();
    const Scales scales(p.swiglu, tile, thread);
    Line<Half> units[PASSES] = {};
    if (tile.col < tile.problem.n) activate<0>(p, tile, scales, units);

    const ScalePair pair = ScalePair::of(row_amax(units));
    const Side& out = p.codes.rowwise;
    const u32 first_token = tile.problem.start + tile.row, unit = first_unit(tile) + 8 * member();
    if (first_unit(tile) % BAND == 0 && tile.col < tile.problem.n && row_of(member()) < tile.rows) {
      out.scales.at<LINE_BLOCKS>(ROWS, first_token + row_of(member()), first_unit(tile) / BAND) =
          __frcp_rn(pair[member() % 2]);
    }
    u8* line = out.data.row(first_token + row_of(0)) + unit;
    const u32 rows = unit < out.data.cols ? tile.rows : 0;
    UNROLL for (u32 pass = 0; pass < PASSES; ++pass, line += TEAMS * out.data.pitch) {
      const ScalePair scale = ScalePair{__shfl_sync(ALL_LANES, pair.word, pass / 2 * 2, TEAM)}.twice(pass % 2);
      UNROLL for (u32& word : units[pass].words) word = scale.times(word);
      const Line<E4M3> codes = make_line<E4M3>([&](u32 j) { return units[pass][j]; });
      store_if(row_of(pass) < rows, line, uint2{codes.words[0], codes.words[1]});
    }
  }

 private:
  static constexpr u32 UNITS = BLOCK_N / Units::LINES, TEAM = UNITS / 8, TEAMS = CONSUMER_THREADS / TEAM;
  static constexpr u32 PASSES = BLOCK_M / TEAMS;
  using Scales = RowScales<TEAM, CONSUMER_THREADS>;

  DEVICE u32 member() const { return thread % TEAM; }
  DEVICE u32 row_of(u32 pass) const { return thread / TEAM + pass * TEAMS; }
  static DEVICE u32 first_unit(const WorkTile& tile) { return tile.col / Units::LINES; }

  // Fills the boxes with the band from row TOP. A consumer's subtiles keep to its own boxes.
  template <u32 TOP> DEVICE void stage_band(const WorkTile& tile) {
    sync_consumers();
    UNROLL for (u32 slot = 0, row = TOP; slot < BAND / BOX_ROWS && row < BLOCK_M; ++slot, row += BOX_ROWS) {
      if (row < tile.rows) put(row / BOX_ROWS, shared.epilogue[consumer].boxes[slot]);
    }
    fence_async_shared();
    sync_consumers();
  }

  // Eight columns of a row in the staged band, which starts at `top`.
  DEVICE Line<Half> staged_line(const WorkTile& tile, u32 top, u32 row, u32 col) const {
    const bool by_rows = subtile_of(1, top / BOX_ROWS, tile.rows).col == 0;
    const u32 down = row / BOX_ROWS, across = col / BOX_ROWS;
    return line_in(shared.epilogue[by_rows ? down : across].boxes + (by_rows ? across : down), row % BOX_ROWS,
                   col % BOX_ROWS);
  }

  // Saves the product and computes the units, band by band from row TOP on.
  template <u32 TOP>
  DEVICE void activate(const Params& p, const WorkTile& tile, const Scales& scales, Line<Half>* units) {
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
      const float scale = scales.at(0, pass);
      if (Units::LINES == 2 || exists) units[pass] = Units::forward(inputs, scale, p.swiglu.clamp);
    }
    if constexpr (TOP + BAND < BLOCK_M) {
      if (TOP + BAND < tile.rows) activate<TOP + BAND>(p, tile, scales, units);
    }
  }

  // The largest magnitudes among the 128 units of two rows, `row_of(member())` among them.
  DEVICE AmaxPair row_amax(const Line<Half> (&units)[PASSES]) {
    AmaxPair own{};
    UNROLL for (u32 pass = 0; pass < PASSES; pass += 2) {
      AmaxPair pair = AmaxPair::of(units[pass], units[pass + 1]);
      UNROLL for (u32 bit = 1; bit < TEAM; bit *= 2) pair = pair.with({from_partner(pair.word, bit)});
      if (member() / 2 == pass / 2) own = pair;
    }
    if constexpr (EXCHANGES_MAXIMA) own = own.with(exchange(own));
    return own;
  }

  // Returns what the same thread of the other block has. Neighbouring lanes have the same.
  DEVICE AmaxPair exchange(AmaxPair own) {
    Pipeline<1>& pipeline = shared.maxima.pipeline;
    u32& word = shared.maxima.words[thread / TEAM * (PASSES / 2) + member() % PASSES / 2];
    if (thread == 0) pipeline.full[0].arrive_expecting(sizeof(shared.maxima.words));
    pipeline.producer_acquire(state);
    if (member() % 2 == 0 && member() < PASSES) store_to_twin(word, own.word, cluster_rank() ^ 1, pipeline.full[0]);
    pipeline.consumer_wait(state);
    const AmaxPair other{word};
    __syncwarp();
    if (lane_id() == 0) pipeline.empty[0].arrive_in(cluster_rank() ^ 1);
    state.advance();
    return other;
  }

  u32 thread;
  PipelineState<1> state;
};
