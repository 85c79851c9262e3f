// The activation's gradient and its casts as an epilogue: the product's gradient in both directions, and the units,
// which it computes again, columnwise. Tiles start at multiples of 128 rows of their group, so a band holds whole blocks
// of scales.
//
// A band's results first replace their inputs in shared memory. They are then cast a square of 128 x 128 at a time. Half
// a warp has eight lines of it, in whichever direction, so it finds their scales alone and writes whole cache lines.
#pragma once
#include "grouped-gemm/hopper/epilogue_codes.cuh"

// 128 x 128 results in two pairs of boxes. They are swizzled by patch, so that a row or a column of patches spans all banks.
struct Square {
  Box *upper, *lower;

  static DEVICE Line<Half>& line(Box* boxes, u32 row, u32 col) {
    return reinterpret_cast<Line<Half>&>(boxes[col / BOX_ROWS].chunks[row][col % BOX_ROWS / 8 ^ row / PATCH]);
  }

  // The patch from a row and a column on, with zeros after its first `rows`.
  DEVICE Patch<Half> patch(u32 row, u32 col, u32 rows = PATCH) const {
    const Line<Half>* first = &line(row < BOX_ROWS ? upper : lower, row % BOX_ROWS, col);
    Patch<Half> patch;
    UNROLL for (u32 i = 0; i < PATCH; ++i) patch.lines[i] = i < rows ? first[i * BOX_ROWS / 8] : Line<Half>{};
    return patch;
  }
};

// Eight lines of a square along an axis, which half a warp casts. Each of its lanes has one patch.
template <Axis AXIS> class Strip {
 public:
  // Rows from `rows` on give the zeros that end a group's columnwise codes.
  DEVICE Strip(const Square& square, u32 rows)
      : patch(AXIS == ROWS ? square.patch(first_line(), first_element())
                           : square.patch(first_element(), first_line(), left_of(rows, first_element(), PATCH))) {}

  // The largest magnitudes of two lines, `own_line()` among them. Each exchange halves what a lane has to pass on.
  DEVICE AmaxPair amax() const {
    const auto halve = [&](AmaxPair low, AmaxPair high, u32 bit) {
      const bool is_high = member() & bit;
      return (is_high ? high : low).with({from_partner((is_high ? low : high).word, bit)});
    };
    AmaxPair own = halve(halve(amax_of(0), amax_of(2), 8), halve(amax_of(1), amax_of(3), 8), 4);
    UNROLL for (u32 bit = 1; bit < 4; bit *= 2) own = own.with({from_partner(own.word, bit)});
    return own;
  }

  // The line whose scale this lane stores, if it `stores_scale`.
  DEVICE u32 own_line() const { return first_line() + member() / 4 * 2 + member() % 2; }
  DEVICE bool stores_scale() const { return member() % 4 < 2; }

  // Writes the square's first `lines` lines, of which the first starts at `codes`.
  DEVICE void store(ScalePair own, u8* codes, u64 pitch, u32 lines) const {
    Patch<Half> scaled;
    UNROLL for (u32 pair = 0; pair < PATCH / 2; ++pair) {
      const ScalePair scales{__shfl_sync(ALL_LANES, own.word, 4 * pair, PATCHES)};
      UNROLL for (u32 i = 0; i < PATCH; ++i) {
        const u32 line = AXIS == ROWS ? 2 * pair + i / 4 : i, word = AXIS == ROWS ? i % 4 : pair;
        scaled.lines[line].words[word] =
            (AXIS == ROWS ? scales.twice(i / 4) : scales).times(patch.lines[line].words[word]);
      }
    }
    u8* line = codes + first_line() * pitch + first_element();
    UNROLL for (u32 i = 0; i < PATCH; ++i, line += pitch) {
      const auto own_codes = make_line<E4M3>([&](u32 j) { return scaled.template along<AXIS>(i, j); });
      store_if(AXIS == COLUMNS || first_line() + i < lines, line, uint2{own_codes.words[0], own_codes.words[1]});
    }
  }

 private:
  DEVICE u32 member() const { return thread % PATCHES; }
  DEVICE u32 first_line() const { return thread / PATCHES * PATCH; }
  DEVICE u32 first_element() const { return member() * PATCH; }

  // Of this lane's part of a pair of lines.
  DEVICE AmaxPair amax_of(u32 pair) const {
    if (AXIS == ROWS) return AmaxPair::of(patch.lines[2 * pair], patch.lines[2 * pair + 1]);
    AmaxPair amax{patch.lines[0].words[pair]};
    UNROLL for (u32 i = 1; i < PATCH; ++i) amax = amax.with({patch.lines[i].words[pair]});
    return amax;
  }

  const u32 thread = consumer_thread();
  const Patch<Half> patch;
};

class BackwardCodesEpilogue : public TmaStoreEpilogue {
 public:
  using TmaStoreEpilogue::TmaStoreEpilogue;

  static DEVICE void prefetch(const Params& p, const WorkTile& tile) { prefetch_row_scales(p.swiglu, tile); }

  DEVICE void store(const Params& p, const WorkTile& tile, StageReader& stages) {
    const bool is_inside = tile.col < tile.problem.n;
    const Scales row_scales(p.swiglu, tile, consumer_thread());
    NO_UNROLL for (u32 top = 0; top < tile.rows; top += BAND) {
      const u32 rows = min(tile.rows - top, BAND), upper = stages.borrow();
      const Band band{top, rows, {upper, rows > BOX_ROWS ? stages.borrow() : upper}};
      if (is_inside) {
        sync_consumers();
        with_constant<BAND, round_up(BLOCK_M, BAND)>(top + 1,
                                                     [&](auto end) { stage<decltype(end)::VALUE - BAND>(tile); });
        sync_consumers();
        differentiate(p.swiglu, tile, band, row_scales);
        sync_consumers();
        cast(p, tile, band);
      }
      stages.give_back(band.stages[0]);
      if (rows > BOX_ROWS) stages.give_back(band.stages[1]);
    }
  }

 private:
  using Scales = RowScales<PATCHES, CONSUMER_THREADS>;

  struct Band {
    u32 top, rows;  // in the tile
    u32 stages[2];  // that have its upper and its lower half
  };

  // The squares are those of the product's gradient, and then that of the units.
  static constexpr u32 OF_UNITS = Units::LINES;
  DEVICE Square square(const Band& band, u32 index) const {
    const auto boxes = [&](u32 half) {
      return index == OF_UNITS ? shared.epilogue[half].boxes
                               : SavedStage::at(shared, band.stages[half]).boxes + 2 * index;
    };
    return {boxes(0), boxes(1)};
  }

  // Puts the units' gradient where the units will be, for the band from row TOP.
  template <u32 TOP> DEVICE void stage(const WorkTile& tile) {
    UNROLL for (u32 row = TOP; row < TOP + BAND && row < BLOCK_M; row += BOX_ROWS) {
      const Subtile subtile = subtile_of(consumer, row / BOX_ROWS, tile.rows);
      Box& box = shared.epilogue[subtile.row % BAND / BOX_ROWS].boxes[subtile.col / BOX_ROWS];
      if (row < tile.rows) put(row / BOX_ROWS, box);
    }
  }

  // Half a warp has a row, so it can overwrite what it has read. Each warp also leaves the largest of its units.
  DEVICE void differentiate(const Swiglu& s, const WorkTile& tile, const Band& band, const Scales& row_scales) {
    const u32 thread = consumer_thread(), unit = thread % PATCHES * 8, own_pass = thread % SWIGLU_LANES;
    AmaxPair amax{};
    float scale_grad = 0;
    NO_UNROLL for (u32 top = 0; top < band.rows; top += BOX_ROWS) {
      Box* const units = shared.epilogue[top / BOX_ROWS].boxes;
      Box* const product = SavedStage::at(shared, top ? band.stages[1] : band.stages[0]).boxes;
      Line<Half> dunits[Scales::IN_A_BOX];
      Units::Inputs inputs[Scales::IN_A_BOX];
      UNROLL for (u32 pass = 0; pass < Scales::IN_A_BOX; ++pass) {
        const u32 row = Scales::row_of(thread, pass);
        dunits[pass] = line_in(units, row, unit), inputs[pass] = inputs_in<BLOCK_N>(product, row, unit);
      }
      __syncwarp();
      UNROLL for (u32 pass = 0; pass < Scales::IN_A_BOX; ++pass) {
        const u32 row = Scales::row_of(thread, pass);
        const auto grads = Units::backward(dunits[pass], inputs[pass], row_scales.at(band.top + top, pass), s.clamp);
        Square::line(units, row, unit) = grads.units;
        UNROLL for (u32 line = 0; line < Units::LINES; ++line) {
          Square::line(product, row, Units::column(BLOCK_N, unit, line)) = grads.product.lines[line];
        }
        amax = amax.with({top + row < band.rows ? AmaxPair::of_words(grads.units).word : 0});
        if (top / Scales::TEAMS + pass == own_pass) scale_grad = grads.scale;
      }
    }
    shared.maxima.words[thread / WARP] = warp_max(as_bits(fmaxf(amax[0], amax[1])));
    // TMA will write to these stages again. The fence would wait for a store to global memory, so it comes first.
    fence_async_shared();
    const u32 row = Scales::row_of(thread, own_pass);
    store_scale_grad(s, tile.problem.start + tile.row + band.top + row, tile.col + unit, scale_grad, row < band.rows);
  }

  DEVICE void cast(const Params& p, const WorkTile& tile, const Band& band) const {
    const auto first_column = [&](u32 index) {
      return index == OF_UNITS ? tile.col : Units::block_column(tile.problem.n, tile.col, index, BAND);
    };
    NO_UNROLL for (u32 index = 0; index < OF_UNITS && p.codes.rowwise.data.data; ++index) {
      const Strip<ROWS> strip(square(band, index), band.rows);
      const u32 row = tile.problem.start + tile.row + band.top;
      store_strip(strip, strip.amax(), p.codes.rowwise, row, first_column(index), band.rows, false);
    }
    NO_UNROLL for (u32 index = 0; index <= OF_UNITS; ++index) {
      const Side& out = index == OF_UNITS ? p.codes.units : p.codes.columnwise;
      if (!out.data.data) continue;
      const Strip<COLUMNS> strip(square(band, index), band.rows);
      const bool is_tiled = index == OF_UNITS && p.codes.units_scaling == Scaling::Block128x128;
      const u32 padded_row = tile.problem.padded_start + tile.row + band.top;
      store_strip(strip, is_tiled ? amax_of_units() : strip.amax(), out, first_column(index), padded_row, BAND,
                  is_tiled);
    }
  }

  DEVICE AmaxPair amax_of_units() const {
    return {__byte_perm(warp_max(shared.maxima.words[consumer_thread() % CONSUMER_WARPS]), 0, 0x3232)};
  }

  // For a square that starts at a line and an element of `out`. If it `is_tiled`, it has a single scale.
  template <Axis AXIS> static DEVICE void store_strip(const Strip<AXIS>& strip, AmaxPair amax, const Side& out,
                                                      u32 line, u32 element, u32 lines, bool is_tiled) {
    const ScalePair scales = ScalePair::of(amax);
    strip.store(scales, out.data.row(line) + element, out.data.pitch, lines);
    const float stored = __frcp_rn(scales[strip.own_line() % 2]);
    if (is_tiled) {
      if (strip.stores_scale() && strip.own_line() == 0)
        out.scales.at<Scaling::Block128x128>(AXIS, line / BAND, element / BAND) = stored;
    } else if (strip.stores_scale() && strip.own_line() < lines) {
      out.scales.at<LINE_BLOCKS>(AXIS, line + strip.own_line(), element / BAND) = stored;
    }
  }
};
