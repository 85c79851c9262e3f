// Sums the rows of each group, for bias gradients. The rows are dealt to 16 partial sums, which are then
// added in order, so the result repeats bit for bit. A block takes 32 columns at a time. Each of its warps
// takes one partial sum of a tall group, or the whole of a low one.
//
// Constants: INPUT, OUTPUT, SUMMANDS.
#include "common/formats.cuh"
#include "common/memory.cuh"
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
// Groups with fewer rows than this on average are taken in batches. `column_sums.rs` sizes the grid to match.
constexpr u32 LOW_ROWS = 32;

// Returns the function from a group to its summands. All threads must call it.
DEVICE auto summands_by_group(const Params& p) {
  const auto rows_of = [&p](Span span) { return Matrix{p.x.row(span.start), p.x.pitch, span.rows, p.out.cols}; };
  if constexpr (SUMMANDS == Summands::Listed) {
    return [&p](u32 group) {
      const Matrix& x = p.x_list[group];
      return Matrix{x.data, x.pitch, x.rows, p.out.cols};
    };
  } else if constexpr (SUMMANDS == Summands::Equal) {
    return [=, each = p.x.rows / p.out.rows](u32 group) { return rows_of({group * each, each}); };
  } else {
    return [=, lookup = GroupLookup(p.groups, RowTiles{})](u32 group) {
      auto cursor = lookup.cursor(lookup.before_item(group));
      const Found tiles = cursor.at(group);
      return rows_of(SUMMANDS == Summands::Routed ? cursor.items().span(group) : Span{tiles.first_unit, tiles.units});
    };
  }
}

DEVICE float load_summand(const Matrix& x, u32 row, u32 col) {
  constexpr bool ARE_FROM_CAST =
      is_same<INPUT, F32> && (SUMMANDS == Summands::Equal || SUMMANDS == Summands::RoutedTiles);
  return ARE_FROM_CAST ? load_kept(reinterpret_cast<const float*>(x.row(row)) + col)
                       : load_element<INPUT>(x.row(row), col);
}

DEVICE float partial_sum(const Matrix& x, u32 col, u32 part) {
  float sum = 0;
  _Pragma("unroll 8") for (u32 row = part; row < (col < x.cols ? x.rows : 0); row += WARPS) {
    sum += load_summand(x, row, col);
  }
  return sum;
}

// Takes four partial sums side by side, so that a load for each is in flight. More would cost the fourth block on an SM.
DEVICE void sum_by_warp(const Matrix& x, u32 col, u8* out) {
  constexpr u32 PARTS = 4;
  if (col >= x.cols) return;
  float total = 0;
  NO_UNROLL for (u32 first_part = 0; first_part < WARPS; first_part += PARTS) {
    float sums[PARTS] = {};
    NO_UNROLL for (u32 row = first_part; row < x.rows; row += WARPS) {
      UNROLL for (u32 i = 0; i < PARTS; ++i) {
        const float summand = load_summand(x, min(row + i, x.rows - 1), col);
        sums[i] += row + i < x.rows ? summand : 0;
      }
    }
    UNROLL for (float sum : sums) total += sum;
  }
  store_element<OUTPUT>(out, col, total);
}

DEVICE void sum_by_block(const Matrix& x, u32 col, u8* out) {
  __shared__ float sums[WARPS][WARP];
  float sum = sums[warp_id()][lane_id()] = partial_sum(x, col, warp_id());
  __syncthreads();
  if (warp_id() > 0 || col >= x.cols) return;
  UNROLL for (u32 part = 1; part < WARPS; ++part) sum += sums[part][lane_id()];
  store_element<OUTPUT>(out, col, sum);
}

// Takes one strip of a group for each warp. Those that turn out tall are left to the block.
template <class SummandsOf> DEVICE void sum_batch(const Params& p, SummandsOf summands_of, u32 first, u32 col) {
  __shared__ bool is_tall[WARPS];
  const u32 own = first + warp_id();
  const Matrix x = own < p.out.rows ? summands_of(own) : Matrix{};
  is_tall[warp_id()] = x.rows > 2 * LOW_ROWS;
  if (x.rows <= 2 * LOW_ROWS) sum_by_warp(x, col, p.out.row(own));
  __syncthreads();
  NO_UNROLL for (u32 left = __ballot_sync(ALL_LANES, lane_id() < WARPS && is_tall[lane_id()]); left; left &= left - 1) {
    const u32 group = first + __ffs(left) - 1;
    sum_by_block(summands_of(group), col, p.out.row(group));
    __syncthreads();
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void column_sums(const __grid_constant__ Params p) {
  // This kernel is too short to hide the launch of the next.
  admit_next_kernel();
  await_earlier_kernels();
  if (is_set(p.noop)) return;
  const auto summands_of = summands_by_group(p);
  const bool in_batches = SUMMANDS != Summands::Listed && p.out.rows >= WARPS && p.x.rows / LOW_ROWS < p.out.rows;
  const u32 strips = ceil_div(p.out.cols, WARP);
  for_each_tile_of(strips * (in_batches ? ceil_div(p.out.rows, WARPS) : p.out.rows), [&](u32 unit) {
    const u32 index = unit / strips, col = unit % strips * WARP + lane_id();
    if (in_batches) {
      sum_batch(p, summands_of, index * WARPS, col);
    } else {
      sum_by_block(summands_of(index), col, p.out.row(index));
    }
  });
}
