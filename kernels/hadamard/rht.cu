// The 16-point random Hadamard transform of a 128x128 tile, or its inverse.
//
// Constants: ELEMENT; TRANSPOSED (the columnwise form); INVERSE; ALIGNED; RESIDENT.
#include "common/tile_io.cuh"
#include "hadamard/rht16.cuh"

struct Params {
  Tiling tiling;  // of x
  Matrix x, out;
  u64 signs;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr Axis STORED = TRANSPOSED ? COLUMNS : ROWS;

// The result, with the output's rows as its lines.
DEVICE Patch<ELEMENT> transform(const Patch<ELEMENT>& x, u32 signs) {
  if constexpr (INVERSE) {
    // The matrix is symmetric, so the inverse only moves the signs to the outputs.
    const auto y = rht16<ROWS>(x, 0);
    return make_patch<ELEMENT>([&](u32 i, u32 j) {
      const u32 line = TRANSPOSED ? j : i, place = TRANSPOSED ? i : j;
      return fmaf(y(line, place), sign_of(signs >> PATCH * half_of_block<ROWS>(), place, 1), 0.0f);
    });
  } else {
    return make_patch<ELEMENT>(rht16<STORED>(x, signs));
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void rht(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const Tile tile = p.tiling.locate(p.tiling.index(blockIdx.x));
  const auto out = transform(load_patch<ELEMENT, ALIGNED>(p.x, window_of(tile)), p.signs);
  const u32 row = TRANSPOSED ? tile.col : tile.row, col = TRANSPOSED ? tile.row : tile.col;
  store_lines<STORED>(out, p.out, {row, left_of(p.out.rows, row, TILE), col, left_of(p.out.cols, col, TILE)});
}
