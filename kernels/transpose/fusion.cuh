// The first half of a cast: from the inputs to the values that get quantized.
//
// Tiles are cut from the output, so that scale blocks fall where they would without the fusion. A
// gated gradient [M, 2H] therefore reads dy and the gate once for each half; the blocks of the two
// halves run side by side, and the second read comes from L2.
#pragma once
#include "common/activations.cuh"
#include "transpose/params.cuh"

enum class Fusion { Move, None, Forward, Backward, GatedForward, GatedBackward };

// A gated unit is f(a) * g(b). These are f and g with their slopes.
struct Gate {
  Activated f, g;
};

struct ClampedSwiglu {};

template <class A> DEVICE Gate gate_at(float a, float b, const Clamp& clamp) {
  if constexpr (is_same<A, ClampedSwiglu>) {
    const Activated f = swish(fminf(a, clamp.limit), clamp.alpha);
    return {{f.value, a <= clamp.limit ? f.slope : 0},
            {fminf(fmaxf(b, -clamp.limit), clamp.limit) + clamp.offset, fabsf(b) <= clamp.limit ? 1.0f : 0.0f}};
  } else {
    return {A::at(a), {b, 1}};
  }
}

// Puts the tile columns of the two halves of a gated gradient next to each other in time.
DEVICE u32 pair_halves(u32 col_tile, u32 col_tiles) { return col_tile / 2 + col_tile % 2 * ceil_div(col_tiles, 2); }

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
};

// This thread's values. They stay packed where no arithmetic touches them. Outside the tile they are zero.
template <class A> DEVICE auto fused_values(const Params& p, const Matrix& x, const Tile& tile) {
  const Window window = window_of(tile);
  const InputRows input(p, window);
  const auto load = [&](const Matrix& matrix, auto col_of) {
    return load_patch<INPUT, ALIGNED>(matrix, [&](u32 i) { return input.rows[i]; }, col_of);
  };
  const auto same_col = [&](u32 j) { return window.col_of(j); };
  const u32 half = x.cols / 2;

  if constexpr (FUSION == Fusion::Move || FUSION == Fusion::None) {
    const auto values = load(x, same_col);
    if (SOURCE == Source::Equal && ALIGNED && COLUMNWISE) prefetch_tile<INPUT>(x, p.tiling, tile);
    return values;
  } else if constexpr (FUSION == Fusion::Forward) {
    const auto a = load(x, same_col);
    return make_patch<F32>([&](u32 i, u32 j) { return A::at(a(i, j)).value; });
  } else if constexpr (FUSION == Fusion::Backward) {
    const auto a = load(x, same_col), dy = load(p.dy, same_col);
    return make_patch<F32>([&](u32 i, u32 j) { return dy(i, j) * A::at(a(i, j)).slope; });
  } else if constexpr (FUSION == Fusion::GatedForward) {
    const auto a = load(x, same_col),
               b = load(x, [&](u32 j) { return same_col(j) == NONE ? NONE : same_col(j) + half; });
    return make_patch<F32>([&](u32 i, u32 j) {
      const Gate gate = gate_at<A>(a(i, j), b(i, j), p.clamp);
      return gate.f.value * gate.g.value;
    });
  } else {
    const auto is_left = [&](u32 j) { return same_col(ALIGNED ? 0 : j) < half; };
    const auto unit = [&](u32 j) { return is_left(j) || same_col(j) == NONE ? same_col(j) : same_col(j) - half; };
    // The right half needs b only to see whether it was clamped.
    const auto linear = [&](u32 j) {
      return unit(j) != NONE && (is_left(j) || is_same<A, ClampedSwiglu>) ? unit(j) + half : NONE;
    };
    const auto a = load(x, unit), dy = load(p.dy, unit), b = load(x, linear);
    if constexpr (SOURCE != Source::Gathered) {
      prefetch_tile<INPUT>(x, p.tiling, tile);
      prefetch_tile<INPUT>(p.dy, p.tiling, tile);
    }
    return make_patch<F32>([&](u32 i, u32 j) {
      const Gate gate = gate_at<A>(a(i, j), b(i, j), p.clamp);
      return is_left(j) ? gate.f.slope * dy(i, j) * gate.g.value : dy(i, j) * gate.f.value * gate.g.slope;
    });
  }
}
