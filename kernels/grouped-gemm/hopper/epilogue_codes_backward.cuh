// The activation's gradient and its casts as an epilogue: the product's gradient in both directions, and the units,
// which it computes again, columnwise. Tiles start at multiples of 128 rows of their group, so a band holds whole blocks
// of scales. As in the cast kernel a thread has patches of 8 x 8, which serve both directions.
//
// A warp's patches cover 32 rows by 64 units, so it writes whole sectors either way, straight from its registers.
#pragma once
#include "grouped-gemm/hopper/epilogue_codes.cuh"

// The scales of a band, worked out in the boxes once those have been read. A set is 128 lines of one output: the rows of
// each 128 columns of the gradient, then those columns, then the units.
class BandScales {
 public:
  static constexpr u32 OF_ROWS = 0, OF_COLUMNS = Units::LINES, OF_UNITS = 2 * Units::LINES, SETS = OF_UNITS + 1;

  // Takes the maxima of the patch that has the `across`-th eight lines of a set, and their `along`-th eight elements.
  template <Axis AXIS> DEVICE void put(u32 set, u32 across, u32 along, const Patch<Half>& patch) {
    maxima[set][along][across] = packed_maxima<AXIS>(patch);
  }

  // Has all lines of the set share one scale, by giving each the maximum of every warp.
  DEVICE void put_for_all(u32 set, const Patch<Half>& patch) {
    const float amax = as_float(warp_max(as_bits(patch_amax(patch))));
    const u32 pair = Half::encode({amax, amax});
    maxima[set][warp_id() % CONSUMER_WARPS * 2 + lane_id() / PATCHES][lane_id() % PATCHES] = {pair, pair, pair, pair};
  }

  // Works out the scales of two neighbouring lines, and returns them.
  DEVICE float2 settle(u32 set, u32 line) {
    const auto part = [&](u32 along) { return AmaxPair{maxima[set][along][line / PATCH].words[line % PATCH / 2]}; };
    AmaxPair pair = part(0);
    UNROLL for (u32 along = 1; along < PATCHES; ++along) pair = pair.with(part(along));
    return reinterpret_cast<float2&>(multipliers[set][line]) = {block_scale(pair[0]), block_scale(pair[1])};
  }

  DEVICE PerLine of(u32 set, u32 across) const { return reinterpret_cast<const PerLine*>(multipliers[set])[across]; }

 private:
  template <Axis AXIS> static DEVICE Line<Half> packed_maxima(const Patch<Half>& patch) {
    Line<Half> packed;
    UNROLL for (u32 w = 0; w < PATCH / 2; ++w) {
      AmaxPair pair{patch.lines[0].words[w]};
      UNROLL for (u32 i = 1; i < PATCH; ++i) pair = pair.with({patch.lines[i].words[w]});
      packed.words[w] = AXIS == COLUMNS ? pair.word : AmaxPair::of(patch.lines[2 * w], patch.lines[2 * w + 1]).word;
    }
    return packed;
  }

  Line<Half> maxima[SETS][PATCHES][PATCHES + 1];  // the 1 spreads a row's patches over the banks
  alignas(16) float multipliers[SETS][BAND];
};

class BackwardCodesEpilogue : public BandEpilogue {
 public:
  using BandEpilogue::BandEpilogue;

  static DEVICE void prefetch(const Params& p, const WorkTile& tile) { prefetch_saved(p.swiglu, tile, 0); }

  DEVICE void store(const Params& p, const WorkTile& tile) {
    if (tile.col >= tile.problem.n) return;
    NO_UNROLL for (u32 top = 0; top < tile.rows; top += BAND) {
      const Band band{tile.problem.start + tile.row + top, min(tile.rows - top, BAND),
                      tile.problem.padded_start + tile.row + top, tile.col};
      const Saved saved = fetch(p.swiglu, band);
      with_constant<BAND, round_up(BLOCK_M, BAND)>(top + 1,
                                                   [&](auto end) { stage_band<decltype(end)::VALUE - BAND>(tile); });
      const Values values = differentiate(p.swiglu, tile, top, band, saved);
      sync();
      put_maxima(p.codes, values);
      sync();
      UNROLL for (u32 first = 0; first < BandScales::SETS * BAND; first += 2 * CONSUMER_THREADS) {
        if (const u32 line = first + 2 * thread(); line < BandScales::SETS * BAND)
          settle(p, band, line / BAND, line % BAND);
      }
      sync();
      store_codes(p, band, values);
    }
  }

 private:
  struct Band {
    u32 row, rows;   // in packed buffers
    u32 padded_row;  // in columnwise ones
    u32 unit;
  };

  struct Saved {
    Units::Inputs inputs[PATCH];
    float scales[PATCH];
  };

  struct Values {
    Patch<Half> gradient[Units::LINES], units;
  };

  // This thread's patch, among the band's 16 x 16.
  static DEVICE u32 down() { return thread() / (2 * WARP) * 4 + lane_id() / SWIGLU_LANES; }
  static DEVICE u32 right() { return thread() / WARP % 2 * SWIGLU_LANES + lane_id() % SWIGLU_LANES; }
  static DEVICE u32 own_rows(const Band& band) { return left_of(band.rows, PATCH * down(), PATCH); }
  // Where one of its patches of the gradient lies, among the band's and among all columns.
  static DEVICE u32 place_of(u32 line) { return Units::column(BAND, PATCH * right(), line) / PATCH; }
  static DEVICE u32 column_of(const Swiglu& s, const Band& band, u32 line) {
    return Units::column(Units::in_a_row(s), band.unit + PATCH * right(), line);
  }

  DEVICE BandScales& scales() const {
    static_assert(EPILOGUE != Epilogue::SwigluCodes || sizeof(BandScales) <= sizeof(shared.epilogue));
    return reinterpret_cast<BandScales&>(shared.epilogue);
  }

  // Rows past the group's last are zeros, which give the zeros that end its columnwise codes.
  static DEVICE Saved fetch(const Swiglu& s, const Band& band) {
    Saved saved;
    const u32 first = band.row + PATCH * down();
    const u8* row = s.saved.row(first);
    UNROLL for (u32 i = 0; i < PATCH; ++i, row += s.saved.pitch) {
      UNROLL for (u32 line = 0; line < Units::LINES; ++line) {
        saved.inputs[i].lines[line] = load_line<Half, true>(row, column_of(s, band, line), i < own_rows(band));
      }
      saved.scales[i] = i < own_rows(band) ? s.scale(first + i) : 0;
    }
    return saved;
  }

  DEVICE Values differentiate(const Swiglu& s, const WorkTile& tile, u32 top, const Band& band, const Saved& saved) {
    Values values;
    UNROLL for (u32 i = 0; i < PATCH; ++i) {
      const u32 row = PATCH * down() + i;
      const Line<Half> g = i < own_rows(band) ? staged_line(tile, top, row, PATCH * right()) : Line<Half>{};
      const auto grads = Units::backward(g, saved.inputs[i], saved.scales[i], s.clamp);
      UNROLL for (u32 line = 0; line < Units::LINES; ++line) values.gradient[line].lines[i] = grads.product.lines[line];
      values.units.lines[i] = grads.units;
      if (i < own_rows(band)) store_scale_grad(s, band.row + row, band.unit + PATCH * right(), grads.scale);
    }
    return values;
  }

  DEVICE void put_maxima(const SwigluCodes& out, const Values& values) {
    UNROLL for (u32 line = 0; line < Units::LINES; ++line) {
      const u32 block = place_of(line) / PATCHES, place = place_of(line) % PATCHES;
      scales().put<ROWS>(BandScales::OF_ROWS + block, down(), place, values.gradient[line]);
      scales().put<COLUMNS>(BandScales::OF_COLUMNS + block, place, down(), values.gradient[line]);
    }
    if (out.units_scaling == Scaling::Block128x128) {
      scales().put_for_all(BandScales::OF_UNITS, values.units);
    } else {
      scales().put<COLUMNS>(BandScales::OF_UNITS, right(), down(), values.units);
    }
  }

  // Works out and stores the scales of two neighbouring lines of a set.
  DEVICE void settle(const Params& p, const Band& band, u32 set, u32 line) {
    const float2 multipliers = scales().settle(set, line);
    const float stored[2] = {__frcp_rn(multipliers.x), __frcp_rn(multipliers.y)};
    const auto store_both = [&](const Side& side, u32 first, u32 lines, u32 block) {
      UNROLL for (u32 i = 0; i < 2; ++i) {
        if (side.data.data && line + i < lines) side.scales.at<LINE_BLOCKS>(ROWS, first + line + i, block) = stored[i];
      }
    };
    const u32 col = Units::block_column(Units::in_a_row(p.swiglu), band.unit, set % Units::LINES, BAND);
    const u32 block = band.padded_row / BAND;
    if (set < BandScales::OF_COLUMNS) {
      store_both(p.codes.rowwise, band.row, band.rows, col / BAND);
    } else if (set < BandScales::OF_UNITS) {
      store_both(p.codes.columnwise, col, BAND, block);
    } else if (p.codes.units_scaling == LINE_BLOCKS) {
      store_both(p.codes.units, band.unit, BAND, block);
    } else if (p.codes.units.data.data && line == 0) {
      p.codes.units.scales.at<Scaling::Block128x128>(COLUMNS, band.unit / BAND, block) = stored[0];
    }
  }

  DEVICE void store_codes(const Params& p, const Band& band, const Values& values) {
    const u32 row = band.row + PATCH * down(), padded_row = band.padded_row + PATCH * down();
    UNROLL for (u32 line = 0; line < Units::LINES; ++line) {
      const u32 block = place_of(line) / PATCHES, col = column_of(p.swiglu, band, line);
      const PerLine of_rows = scales().of(BandScales::OF_ROWS + block, down());
      const PerLine of_columns = scales().of(BandScales::OF_COLUMNS + block, place_of(line) % PATCHES);
      store_patch<ROWS>(values.gradient[line], of_rows, p.codes.rowwise.data, row, col, own_rows(band));
      store_patch<COLUMNS>(values.gradient[line], of_columns, p.codes.columnwise.data, col, padded_row, PATCH);
    }
    const PerLine of_units = scales().of(BandScales::OF_UNITS, right());
    store_patch<COLUMNS>(values.units, of_units, p.codes.units.data, band.unit + PATCH * right(), padded_row, PATCH);
  }

  // Writes the first `lines` lines of a patch along an axis, as rows of `out` if that is wanted.
  template <Axis AXIS> static DEVICE void store_patch(const Patch<Half>& patch, const PerLine& multipliers,
                                                      const Matrix& out, u32 row, u32 col, u32 lines) {
    if (!out.data) return;
    u8* line = out.row(row) + col;
    UNROLL for (u32 i = 0; i < PATCH; ++i, line += out.pitch) {
      const auto scaled = [&](u32 j) { return patch.template along<AXIS>(i, j) * multipliers[i]; };
      store_line<E4M3, true>(line, 0, make_line<E4M3>(scaled), i < lines);
    }
  }
};
