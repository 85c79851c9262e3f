// Sums the rows of each group, for bias gradients. A block takes 32 columns of one group; its warps
// share the rows, and their totals are added in order, so the result repeats bit for bit.
//
// Constants: INPUT, OUTPUT, SUMMANDS.
#include "common/formats.cuh"
#include "common/tiling.cuh"

// Which rows belong to a group: an equal share, its routed rows, one for each row of tiles that those
// make, or a matrix of its own.
enum class Summands { Equal, Routed, RoutedTiles, Listed };

struct Params {
  Matrix x;
  const Matrix* x_list;
  Groups groups;
  const float* noop;
  Matrix out;  // a row for each group
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr u32 WARPS = THREADS / WARP;

DEVICE Matrix rows_of(const Params& p, u32 group) {
  if constexpr (SUMMANDS == Summands::Listed) return p.x_list[group];
  Span span{group * (p.x.rows / p.out.rows), p.x.rows / p.out.rows};
  if constexpr (SUMMANDS != Summands::Equal) {
    GroupReader reader(p.groups);
    const Found tiles = Cursor(p.groups.count, [&](u32 g) { return ceil_div(reader.read(g).rows, TILE); }).at(group);
    span = SUMMANDS == Summands::Routed ? reader.span(group) : Span{tiles.first_unit, tiles.units};
  }
  return {p.x.row(span.start), p.x.pitch, span.rows, p.x.cols};
}

extern "C" __global__ __launch_bounds__(THREADS) void column_sums(const __grid_constant__ Params p) {
  __shared__ float of_warp[WARPS][WARP];
  await_earlier_kernels();
  if (is_set(p.noop)) return;

  const u32 strips = ceil_div(p.out.cols, WARP), group = blockIdx.x / strips,
            col = blockIdx.x % strips * WARP + lane_id();
  const Matrix x = rows_of(p, group);
  float sum = 0;
  _Pragma("unroll 8") for (u32 row = warp_id(); row < (col < x.cols ? x.rows : 0); row += WARPS) {
    sum += load_element<INPUT>(x.row(row), col);
  }
  of_warp[warp_id()][lane_id()] = sum;
  __syncthreads();
  if (warp_id() > 0 || col >= p.out.cols) return;
  UNROLL for (u32 warp = 1; warp < WARPS; ++warp) sum += of_warp[warp][lane_id()];
  store_element<OUTPUT>(p.out.row(group), col, sum);
}
