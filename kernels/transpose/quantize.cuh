// The second half of a cast: from a tile of values to its scales and codes, in one or both directions.
#pragma once
#include "common/tile_reduce.cuh"
#include "transpose/params.cuh"

using S = Scheme<SCALING>;

__device__ constexpr bool is_written(Axis axis) { return axis == ROWS ? ROWWISE : COLUMNWISE; }

template <class T> DEVICE void store_codes(const Patch<T>& codes, const Quantized& out, const Tile& tile) {
  if constexpr (ROWWISE) store_lines<ROWS>(codes, out.sides[ROWS].data, window_of(tile));
  if constexpr (COLUMNWISE) store_columnwise<SCALING>(codes, out.sides[COLUMNS].data, tile);
}

// The axes are constants here: a parameter that is indexed by thread is read lane by lane, even ahead of a branch.
DEVICE void store_tile_scale(float scale, const Quantized& out, const Tile& tile) {
  if (threadIdx.x > 0) return;
  UNROLL for (u32 side = ROWS; side <= COLUMNS; ++side) {
    const Axis axis = Axis(side);
    if (!is_written(axis) || !out.sides[axis].scales.data) continue;
    const auto [line, block] = scale_origin<SCALING>(axis, tile);
    out.sides[axis].scales.at<SCALING>(axis, line, block) = __frcp_rn(scale);
  }
}

DEVICE auto line_block_scale(float amax, const ScaleRule& rule) {
  if constexpr (S::MXFP8) {
    return mxfp8_scale<OUTPUT>(amax);
  } else {
    const float scale = rule.scale<OUTPUT>(amax, INPUT::LARGEST);
    return BlockScale<float>{scale, __frcp_rn(scale)};
  }
}

// Each line has its own scales. The tile's 128 rows and 128 columns get one thread each to work them
// out, so no division is done twice and the scales are stored coalesced.
template <class T>
DEVICE void quantize_lines(const Patch<T>& values, const ScaleRule& rule, const Quantized& out, const Tile& tile) {
  constexpr Nan NAN_RULE = S::MXFP8 ? Nan::Keep : Nan::Skip;
  constexpr u32 BLOCKS = TILE / S::LENGTH;
  __shared__ LinePartials maxima[2];
  __shared__ alignas(16) float multipliers[2][BLOCKS][TILE];

  if constexpr (ROWWISE) maxima[ROWS].put<ROWS>(line_maxima<ROWS, NAN_RULE>(values));
  if constexpr (COLUMNWISE) maxima[COLUMNS].put<COLUMNS>(line_maxima<COLUMNS, NAN_RULE>(values));
  __syncthreads();
  if (const Axis axis = Axis(threadIdx.x / TILE); is_written(axis)) {
    const u32 line = threadIdx.x % TILE;
    const Scales& scales = out.sides[axis].scales;
    const ScaleOrigin origin = scale_origin<SCALING>(axis, tile);
    UNROLL for (u32 block = 0; block < BLOCKS; ++block) {
      const auto scale = line_block_scale(maxima[axis].fold<S::LENGTH>(line, block, MaxMagnitude<NAN_RULE>{}), rule);
      multipliers[axis][block][line] = scale.multiplier;
      if (line < (axis == ROWS ? tile.rows : tile.cols) && origin.block + block < scales.blocks) {
        scales.at<SCALING>(axis, origin.line + line, origin.block + block) = scale.stored;
      }
    }
  }
  __syncthreads();

  const auto own = [&](Axis axis, u32 across, u32 along) {
    return reinterpret_cast<const PerLine&>(multipliers[axis][along * PATCH / S::LENGTH][across * PATCH]);
  };
  if constexpr (ROWWISE) {
    const PerLine scale = own(ROWS, patch_row(), patch_col());
    const auto codes = make_patch<OUTPUT>([&](u32 i, u32 j) { return values(i, j) * scale[i]; });
    store_lines<ROWS>(codes, out.sides[ROWS].data, window_of(tile));
  }
  if constexpr (COLUMNWISE) {
    const PerLine scale = own(COLUMNS, patch_col(), patch_row());
    const auto codes = make_patch<OUTPUT>([&](u32 i, u32 j) { return values(i, j) * scale[j]; });
    store_columnwise<SCALING>(codes, out.sides[COLUMNS].data, tile);
  }
}
