// The first half of a cast: from the inputs to the values that get quantized.
//
// Tiles are cut from the output, so that scale blocks fall where they would without the fusion. A
// gated gradient [M, 2H] therefore reads dy and the gate once for each half; the blocks of the two
// halves run side by side, and the second read comes from L2.
#pragma once
#include "common/tile_reduce.cuh"
#include "transpose/gates.cuh"
#include "transpose/seams.cuh"

constexpr bool IS_GENERAL = FUSION == Fusion::GeneralForward || FUSION == Fusion::GeneralBackward;
constexpr bool IS_GATED_BACKWARD = FUSION == Fusion::GatedBackward || FUSION == Fusion::GeneralBackward;

// The input rows of this thread's patch. One that is gathered from outside the input reads as zeros.
struct InputRows {
  u32 rows[PATCH];

  DEVICE InputRows(const Params& p, const Window& window) {
    UNROLL for (u32 i = 0; i < PATCH; ++i) rows[i] = window.row_of(i);
    if constexpr (SOURCE == Source::Gathered) {
      bool stray = false;
      UNROLL for (u32 i = 0; i < PATCH; ++i) {
        const u32 index = rows[i] == NONE ? NONE : p.gather[rows[i]];
        stray |= rows[i] != NONE && index >= p.x.rows;
        rows[i] = index < p.x.rows ? index : NONE;
      }
      if (stray) p.tiling.groups.raise_fault();
    }
  }

  template <class ColOf> DEVICE Patch<INPUT> load(const Matrix& matrix, ColOf col_of) const {
    return load_patch<INPUT, ALIGNED>(matrix, [&](u32 i) { return rows[i]; }, col_of);
  }
};

// The patch of the elements that `pick(i, j)` gives the codes of.
template <class Pick> DEVICE Patch<INPUT> picked(Pick pick) {
  Patch<INPUT> patch{};
  UNROLL for (u32 i = 0; i < PATCH; ++i) {
    UNROLL for (u32 j = 0; j < PATCH; ++j) patch.lines[i].insert(j, pick(i, j));
  }
  return patch;
}

// Aligned runs are whole lines, or else single columns. Those are loaded as lines too, and taken apart in registers.
DEVICE bool has_single_columns(const Params& p) { return IS_GENERAL && ALIGNED && p.gating.run == 1; }

DEVICE auto runs_of(const Params& p) { return Runs<IS_GENERAL>{IS_GENERAL ? p.gating.run : p.x.cols / 2}; }

// The scales of the rows of this thread's patch.
class RowScales {
 public:
  DEVICE RowScales(const Params& p, const Window& window) : window(window) {
    UNROLL for (u32 i = 0; i < PATCH; ++i) {
      scales[i] =
          IS_GENERAL && p.gating.row_scales && window.row_of(i) != NONE ? p.gating.row_scales[window.row_of(i)] : 1;
    }
  }

  // Scales the `value` of element (i, j). Outside the tile it stays zero under any scale.
  DEVICE float operator()(u32 i, u32 j, float value) const {
    return IS_GENERAL && window.col_of(ALIGNED ? 0 : j) != NONE ? value * scales[i] : value;
  }

 private:
  const Window& window;
  float scales[PATCH];
};

template <class A> DEVICE Patch<F32> gated_forward(const Params& p, const Window& window, const InputRows& input) {
  const auto runs = runs_of(p);
  Patch<INPUT> a, b;
  if (has_single_columns(p)) {
    const u32 col = runs.a_of(window.col_of(0));
    const Patch<INPUT> pairs[2] = {input.load(p.x, [&](u32) { return col; }),
                                   input.load(p.x, [&](u32) { return col == NONE ? NONE : col + PATCH; })};
    a = picked([&](u32 i, u32 j) { return pairs[j / 4].lines[i].code(j % 4 * 2); });
    b = picked([&](u32 i, u32 j) { return pairs[j / 4].lines[i].code(j % 4 * 2 + 1); });
  } else {
    a = input.load(p.x, [&](u32 j) { return runs.a_of(window.col_of(j)); });
    b = input.load(p.x, [&](u32 j) { return runs.b_of(window.col_of(j)); });
  }
  const RowScales scaled(p, window);
  issue_loads();
  return make_patch<F32>([&](u32 i, u32 j) { return scaled(i, j, gate_at<A>(a(i, j), b(i, j), p.clamp).value()); });
}

// Adds up every thread's `sums` along the rows of the tile, in order.
DEVICE void store_row_scale_grads(const Matrix& parts, const Window& window, const PerLine& sums) {
  float own = 0;
  UNROLL for (u32 i = 0; i < PATCH; ++i) {
    float sum = sums[i];
    UNROLL for (u32 bit = 1; bit < PATCHES; bit *= 2) sum += from_partner(sum, bit);
    if (patch_col() == i) own = sum;
  }
  const u32 row = window.row_of(patch_col());
  if (patch_col() < PATCH && row != NONE) store_element<F32>(parts.row(row), window.col / TILE, own);
}

template <class A> DEVICE Patch<F32> gated_backward(const Params& p, const Tile& tile, const InputRows& input) {
  const Window window = window_of(tile);
  const auto runs = runs_of(p);
  const auto holds_a = [&](u32 j) {
    return has_single_columns(p) ? j % 2 == 0 : runs.holds_a(window.col_of(ALIGNED ? 0 : j));
  };
  const auto unit = [&](u32 j) { return runs.unit_of(window.col_of(j)); };
  Patch<INPUT> a, dy, b;
  if (has_single_columns(p)) {
    // A line of x goes with half a line of dy.
    const auto pairs = input.load(p.x, [&](u32 j) { return window.col_of(j); }), units = input.load(p.dy, unit);
    a = picked([&](u32 i, u32 j) { return pairs.lines[i].code(j & ~1); });
    b = picked([&](u32 i, u32 j) { return pairs.lines[i].code(j | 1); });
    dy = picked(
        [&](u32 i, u32 j) { return patch_col() % 2 ? units.lines[i].code(4 + j / 2) : units.lines[i].code(j / 2); });
  } else {
    a = input.load(p.x, [&](u32 j) { return runs.a_of(unit(j)); });
    dy = input.load(p.dy, unit);
    // The gradient of b needs b only to see whether it was clamped.
    b = input.load(p.x, [&](u32 j) { return holds_a(j) || is_same<A, ClampedSwiglu> ? runs.b_of(unit(j)) : NONE; });
  }
  if constexpr (SOURCE != Source::Gathered) {
    prefetch_ahead<INPUT, 4>(p.x, p.tiling, tile);
    prefetch_ahead<INPUT, 4>(p.dy, p.tiling, tile);
  }

  const RowScales scaled(p, window);
  issue_loads();
  PerLine sums{};
  const auto values = make_patch<F32>([&](u32 i, u32 j) {
    const Gate gate = gate_at<A>(a(i, j), b(i, j), p.clamp);
    if (holds_a(j)) sums.words[i] = as_bits(fmaf(dy(i, j), gate.value(), sums[i]));
    return gate.gradient(holds_a(j), scaled(i, j, dy(i, j)));
  });
  if (IS_GENERAL && p.gating.row_scale_grads.data) store_row_scale_grads(p.gating.row_scale_grads, window, sums);
  return values;
}

// This thread's values. They stay packed where no arithmetic touches them. Outside the tile they are zero.
template <class A> DEVICE auto fused_values(const Params& p, const Matrix& x, const Tile& tile) {
  const Window window = window_of(tile);
  const InputRows input(p, window);
  const auto load = [&](const Matrix& matrix) {
    // Unaligned words load faster than elements, but that makes two ragged stores slower still.
    constexpr bool BY_ELEMENTS = !ALIGNED && FUSION != Fusion::Move && !CAN_MOVE_SEAMS;
    if constexpr (SOURCE == Source::Gathered || BY_ELEMENTS) {
      return input.load(matrix, [&](u32 j) { return window.col_of(j); });
    } else {
      return load_patch<INPUT, ALIGNED>(matrix, window);
    }
  };

  if constexpr (FUSION == Fusion::Move || FUSION == Fusion::None) {
    const auto values = load(x);
    if (SOURCE == Source::Equal && COLUMNWISE && !shares_sectors_below(p)) {
      prefetch_ahead<INPUT, INPUT::BITS == 8 ? 3 : 6>(x, p.tiling, tile);
    }
    issue_loads();
    return values;
  } else if constexpr (FUSION == Fusion::Forward) {
    const auto a = load(x);
    issue_loads();
    return make_patch<F32>([&](u32 i, u32 j) {
      // Only the sigmoid is not 0 at 0.
      const bool is_outside = is_same<A, Sigmoid> && (window.row_of(i) == NONE || window.col_of(j) == NONE);
      return is_outside ? 0 : A::at(a(i, j)).value;
    });
  } else if constexpr (FUSION == Fusion::Backward) {
    const auto a = load(x), dy = load(p.dy);
    if (SOURCE == Source::Equal && ALIGNED && !shares_sectors_below(p)) {
      prefetch_ahead<INPUT, 2>(x, p.tiling, tile);
      prefetch_ahead<INPUT, 2>(p.dy, p.tiling, tile);
    }
    issue_loads();
    return make_patch<F32>([&](u32 i, u32 j) { return dy(i, j) * A::at(a(i, j)).slope; });
  } else if constexpr (IS_GATED_BACKWARD) {
    return gated_backward<A>(p, tile, input);
  } else {
    return gated_forward<A>(p, window, input);
  }
}
