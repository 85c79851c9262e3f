// The 16-point random Hadamard transform of a 128x128 tile, or its inverse.
//
// Constants: ELEMENT; ALONG (the input's axis); TRANSPOSED; INVERSE; ALIGNED; RESIDENT.
#include "common/tile_io.cuh"
#include "hadamard/rht16.cuh"

struct Params {
  Tiling tiling;  // of x
  Matrix x, out;
  u64 signs;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void rht(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const Tile tile = p.tiling.locate<false>(p.tiling.index(blockIdx.x));
  const auto y = rht16<ALONG>(load_patch<ELEMENT, ALIGNED>(p.x, window_of(tile)), INVERSE ? 0 : p.signs);

  // The matrix is symmetric, so the inverse only moves the signs to the outputs.
  constexpr Axis STORED = TRANSPOSED ? COLUMNS : ROWS;
  const u32 signs = p.signs >> PATCH * half_of_block<ALONG>();
  const auto out = make_patch<ELEMENT>([&](u32 i, u32 j) {
    const u32 line = STORED == ALONG ? i : j, place = STORED == ALONG ? j : i;
    return INVERSE ? fmaf(y(line, place), sign_of(signs, place, 1), 0.0f) : y(line, place);
  });
  const u32 row = TRANSPOSED ? tile.col : tile.row, col = TRANSPOSED ? tile.row : tile.col;
  store_lines<STORED>(out, p.out, {row, left_of(p.out.rows, row, TILE), col, left_of(p.out.cols, col, TILE)});
}
