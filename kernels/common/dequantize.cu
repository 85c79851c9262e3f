// Multiplies a tile's codes by their scales. Transposed data is loaded as it lies and turned back
// on the way out, unless it is wanted AS_STORED.
//
// Constants: INPUT, OUTPUT, SCALING, COLUMNWISE, AS_STORED, ROUTED, ALIGNED.
#include "common/quantized.cuh"

struct Params {
  Tiling tiling;
  Side x;
  Matrix out;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

using S = Scheme<SCALING>;
constexpr Axis AXIS = COLUMNWISE ? COLUMNS : ROWS;
constexpr bool TRANSPOSED = COLUMNWISE && S::COLUMNWISE_IS_TRANSPOSED;
// The lines of the stored patch that blocks run along.
constexpr Axis STORED_AXIS = TRANSPOSED ? ROWS : AXIS;

// The scales of this thread's part of each of its lines. All are loaded before any is used, so that they take one latency.
DEVICE void load_scales(const Side& x, const Tile& tile, float (&values)[PATCH]) {
  const Scales& scales = x.scales;
  constexpr bool PER_LINE = SCALING != Scaling::PerTensor && SCALING != Scaling::Block128x128;
  auto [line, block] = scale_origin<SCALING>(AXIS, tile);
  if (PER_LINE) {
    line += patch_across<STORED_AXIS>() * PATCH;
    block += patch_along<STORED_AXIS>() * PATCH / S::LENGTH;
  }
  UNROLL for (float& value : values) value = 1;
  if (!scales.data || line >= scales.lines || block >= scales.blocks) return;

  const float amax = S::NVFP4 && x.amax ? x.amax[tile.group] : 0;
  S::Stored stored[PATCH];
  UNROLL for (u32 i = 0; i < PATCH; ++i) stored[i] =
      scales.at<SCALING>(AXIS, min(line + PER_LINE * i, scales.lines - 1), block);
  // With no amax, NVFP4 gives codes times their block's scale alone.
  UNROLL for (u32 i = 0; i < PATCH; ++i) values[i] =
      S::NVFP4 && !x.amax ? E4M3::decode(stored[i], 0) : S::value(stored[i], amax);
}

DEVICE void dequantize_tile(const Params& p, const Tile& tile) {
  const Window stored = COLUMNWISE ? columnwise_window<SCALING>(p.x.data, tile) : window_of(tile);
  const auto codes = load_patch<INPUT, ALIGNED>(p.x.data, stored);
  float scales[PATCH];
  load_scales(p.x, tile, scales);
  const auto value = [&](u32 i, u32 j) { return codes(i, j) * scales[STORED_AXIS == ROWS ? i : j]; };
  if constexpr (TRANSPOSED && !AS_STORED) {
    store_lines<COLUMNS>(make_patch<OUTPUT>([&](u32 i, u32 j) { return value(j, i); }), p.out, window_of(tile));
  } else {
    store_lines<ROWS>(make_patch<OUTPUT>(value), p.out, AS_STORED ? stored : window_of(tile));
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void dequantize(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const Tiles<ROUTED, S::SCALES_ROWS_ALONE && !COLUMNWISE> tiles(p.tiling);
  tiles.for_each([&](u32 number) {
    const Tile tile = tiles.locate(p.tiling.index(number));
    if (tile.rows > 0) dequantize_tile(p, tile);
  });
}
