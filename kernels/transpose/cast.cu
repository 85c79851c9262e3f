// Every transpose and fused cast. A block reads one 128x128 tile into registers, applies the fusion,
// finds its scales, and writes it rowwise, columnwise or both. With neither, it only takes the amax.
// Blocks are short-lived and several share an SM, so the loads of some cover the arithmetic of others.
//
// Constants: INPUT, OUTPUT; FUSION, ACTIVATION; SCALING; ROWWISE, COLUMNWISE, DBIAS; SOURCE;
// ALIGNED (the inputs can be loaded as vectors); RESIDENT (blocks that must fit on an SM).
#include "transpose/fusion.cuh"
#include "transpose/quantize.cuh"
#include "transpose/seams.cuh"

// A tile, and the tensors that it belongs to.
struct Job {
  Tile tile;
  const Matrix& x;
  const Quantized& out;
  u32 entry;  // of its scale and amax
};

// The sums of this thread's columns. Codes that are only moved stand for their value times `given`.
template <class T> DEVICE PerLine column_sums(const Patch<T>& values, float given) {
  const auto value = [&](u32 i, u32 j) { return FUSION == Fusion::Move ? values(i, j) * given : values(i, j); };
  PerLine sums;
  UNROLL for (u32 j = 0; j < PATCH; ++j) {
    float sum = value(0, j);
    UNROLL for (u32 i = 1; i < PATCH; ++i) sum += value(i, j);
    sums.words[j] = as_bits(sum);
  }
  return sums;
}

// One scale covers the tile, so both directions have the same codes.
template <class T> DEVICE void quantize_tile(const Params& p, const Job& job, const Patch<T>& values, float scale) {
  const auto codes = make_patch<OUTPUT>([&](u32 i, u32 j) { return values(i, j) * scale; });
  if constexpr (CAN_MOVE_SEAMS) {
    if (must_move_seams(p, job.out)) return Seams<OUTPUT>::store_codes(codes, job.x, scale, job.out, job.tile);
  }
  store_codes(codes, job.out, job.tile);
}

template <class T> DEVICE void quantize(const Params& p, const Job& job, const Patch<T>& values, float given) {
  const Tile& tile = job.tile;
  if constexpr (FUSION == Fusion::Move) {
    store_codes(values, job.out, tile);
  } else if constexpr (SCALING == Scaling::PerTensor) {
    const float amax = patch_amax(values), scale = p.scale_is_amax ? p.rule.scale<OUTPUT>(given, F32::LARGEST) : given;
    quantize_tile(p, job, values, scale);
    // A wide copy that is not transposed has no scale, as in Transformer Engine.
    if (tile.leads && (OUTPUT::BITS == 8 || COLUMNWISE)) store_tile_scale(scale, job.out, tile);
    if (p.amax) merge_amax(p.amax + job.entry, amax);
  } else if constexpr (SCALING == Scaling::Block128x128) {
    const float scale = p.rule.scale<OUTPUT>(block_amax(patch_amax(values)), INPUT::LARGEST);
    quantize_tile(p, job, values, scale);
    store_tile_scale(scale, job.out, tile);
  } else if constexpr (S::MXFP8 && !is_same<T, INPUT>) {
    quantize_lines(make_patch<INPUT>(values), p.rule, job.out, tile);
  } else {
    quantize_lines(values, p.rule, job.out, tile);
  }
}

DEVICE void cast_tile(const Params& p, const Job& job) {
  const float given = SCALING == Scaling::PerTensor && p.scale ? p.scale[job.entry] : 1;
  const auto values = fused_values<ACTIVATION>(p, job.x, job.tile);
  __shared__ LinePartials sums;
  if constexpr (DBIAS) sums.put<COLUMNS>(column_sums(values, given));
  quantize(p, job, values, given);
  if constexpr (DBIAS) {
    // A later kernel adds up the rows of tiles, in a fixed order.
    __syncthreads();
    float* const row = p.partial_sums + u64(job.tile.padded_row / TILE) * p.tiling.cols + job.tile.col;
    if (threadIdx.x < job.tile.cols) store_kept(row + threadIdx.x, sums.fold<TILE>(threadIdx.x, 0, Plus{}));
  }
}

// Does one of `shares` equal shares of zeroing the scales' padding.
DEVICE void zero_padding(const Quantized& out, u32 share, u32 shares) {
  if constexpr (SCALING != Scaling::PerTensor) {
    const u64 worker = u64(share) * THREADS + threadIdx.x, workers = u64(shares) * THREADS;
    if (ROWWISE) out.sides[ROWS].scales.zero_padding<SCALING>(ROWS, worker, workers);
    if (COLUMNWISE) out.sides[COLUMNS].scales.zero_padding<SCALING>(COLUMNS, worker, workers);
  }
}

// An amax pass runs backwards, so the cast after it starts on what is still in L2.
DEVICE u32 in_order(u32 number, u32 tiles) { return ROWWISE || COLUMNWISE ? number : tiles - 1 - number; }

// A gather with more rows than its input reads each of them again, from tiles that lie far apart. So it goes down one
// column of tiles at a time, whose part of the input stays in L2.
DEVICE TileIndex tile_index(const Params& p, u32 number, u32 tiles) {
  if (SOURCE != Source::Gathered || p.tiling.groups.rows <= p.x.rows) return p.tiling.index(number);
  const u32 row_tiles = tiles / p.tiling.col_tiles;
  return {number % row_tiles, number / row_tiles};
}

DEVICE void cast_buffer(const Params& p) {
  const Tiles<SOURCE != Source::Equal, S::SCALES_ROWS_ALONE && !COLUMNWISE && !DBIAS> tiles(p.tiling);
  tiles.for_each([&](u32 number) {
    TileIndex index = tile_index(p, in_order(number, tiles.count()), tiles.count());
    if (IS_GATED_BACKWARD && runs_of(p).run == p.x.cols / 2) index.col = pair_halves(index.col, p.tiling.col_tiles);
    const Tile tile = tiles.locate(index);
    if (tile.rows > 0) cast_tile(p, {tile, p.x, p.out, tile.group});
  });
  zero_padding(p.out, blockIdx.x, gridDim.x);
}

DEVICE void cast_list(const Params& p) {
  const u32 count = p.tiling.groups.count, tiles = p.tiling.row_tiles;
  const ListLookup lookup(count, [&](u32 i) {
    return i < count ? ceil_div(p.x_list[i].rows, TILE) * ceil_div(p.x_list[i].cols, TILE) : 0;
  });
  for_each_tile_of(tiles, [&](u32 number) {
    const Found tensor = lookup.find(in_order(number, tiles));
    const Matrix& x = p.x_list[tensor.index];
    const Quantized& out = p.out_list[tensor.index];
    const Tiling tiling = Tiling::whole(x.rows, x.cols);
    const u32 rank = in_order(number, tiles) - tensor.first_unit;
    cast_tile(p, {tiling.locate(tiling.index(rank)), x, out, tensor.index});
    zero_padding(out, rank, tensor.units);
  });
}

// A plain transpose is faster with fewer blocks than would fit.
constexpr u32 LEAST_RESIDENT = FUSION == Fusion::Move && RESIDENT > 4 ? 4 : RESIDENT;

extern "C" __global__ __launch_bounds__(THREADS, LEAST_RESIDENT) void cast(const __grid_constant__ Params p) {
  await_earlier_kernels();
  if (is_set(p.noop)) return;
  if constexpr (SOURCE == Source::List) {
    cast_list(p);
  } else {
    cast_buffer(p);
  }
}
