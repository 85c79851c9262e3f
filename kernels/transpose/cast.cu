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

// Stores codes that are the input times `scale` in both directions.
template <class T> DEVICE void store_tile(const Params& p, const Job& job, const Patch<T>& codes, float scale) {
  if constexpr (CAN_MOVE_SEAMS) {
    if (moves_seams(p, job.out)) return Seams<T>::store_codes(codes, job.x, scale, job.out, job.tile);
  }
  store_codes(codes, job.out, job.tile);
}

// One scale covers the tile, so both directions have the same codes.
template <class T> DEVICE void quantize_tile(const Params& p, const Job& job, const Patch<T>& values, float scale) {
  store_tile(p, job, make_patch<OUTPUT>([&](u32 i, u32 j) { return values(i, j) * scale; }), scale);
}

template <class T> DEVICE void quantize(const Params& p, const Job& job, const Patch<T>& values, float given) {
  const Tile& tile = job.tile;
  if constexpr (FUSION == Fusion::Move) {
    store_tile(p, job, values, 1);
  } else if constexpr (SCALING == Scaling::PerTensor) {
    const float amax = patch_amax(values), scale = p.scale_is_amax ? p.rule.scale<OUTPUT>(given, F32::LARGEST) : given;
    // The reductions wait for all warps. With two of them, that is quicker ahead of the stores.
    if (DBIAS && p.amax) merge_amax(p.amax + job.entry, amax);
    quantize_tile(p, job, values, scale);
    // A wide copy that is not transposed has no scale, as in Transformer Engine.
    if (tile.leads && (OUTPUT::BITS == 8 || COLUMNWISE)) store_tile_scale(scale, job.out, tile);
    if (!DBIAS && p.amax) merge_amax(p.amax + job.entry, amax);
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

// MXFP8 in both directions leaves too little of the 48 KiB that most GPUs allow. Its sums borrow the staging memory, which
// it writes only after the barriers of `quantize_lines`.
DEVICE LinePartials& memory_for_sums() {
  if constexpr (S::MXFP8 && ROWWISE && COLUMNWISE) {
    return *reinterpret_cast<LinePartials*>(Staging<OUTPUT>::memory());
  } else {
    __shared__ LinePartials sums;
    return sums;
  }
}

// A later kernel adds up the rows of tiles, in a fixed order.
DEVICE void store_partial_sums(const Params& p, const Tile& tile, const PerLine& own) {
  LinePartials& sums = memory_for_sums();
  sums.put<COLUMNS>(own);
  __syncthreads();
  float* const row = p.partial_sums + u64(tile.padded_row / TILE) * p.tiling.cols + tile.col;
  if (threadIdx.x < tile.cols) store_kept(row + threadIdx.x, sums.fold<TILE>(threadIdx.x, 0, Plus{}));
}

DEVICE void cast_tile(const Params& p, const Job& job) {
  const float given = SCALING == Scaling::PerTensor && p.scale ? p.scale[job.entry] : 1;
  const auto values = fused_values<ACTIVATION>(p, job.x, job.tile);
  if constexpr (DBIAS) store_partial_sums(p, job.tile, column_sums(values, given));
  quantize(p, job, values, given);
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

// Whether tiles are taken one column at a time. A gather with more rows than its input reads each of them again, from
// tiles that lie far apart, and a column's part of the input stays in L2. Tiles that share sectors with those below, and
// with no others, then write them together.
DEVICE bool goes_down(const Params& p) {
  if (SOURCE == Source::Gathered) return p.tiling.groups.rows > p.x.rows;
  return ALIGNED && !IS_GATED_BACKWARD && shares_sectors_below(p) && !splits_sectors(p.out, ROWS);
}

DEVICE TileIndex tile_index(const Params& p, u32 number, u32 tiles) {
  const u32 row_tiles = SOURCE == Source::Equal ? p.tiling.row_tiles : tiles / p.tiling.col_tiles;
  const u32 rank = in_order(number, tiles), run = goes_down(p) ? row_tiles : p.tiling.col_tiles;
  TileIndex index = goes_down(p) ? TileIndex{rank % run, rank / run} : TileIndex{rank / run, rank % run};
  if (IS_GATED_BACKWARD && runs_of(p).run == p.x.cols / 2) index.col = pair_halves(index.col, p.tiling.col_tiles);
  return index;
}

// Waits for the earlier kernels, and then says whether to do anything.
DEVICE bool may_start(const Params& p) {
  await_earlier_kernels();
  return !is_set(p.noop);
}

// The first blocks start while the kernel before them drains, and memory would idle until it has ended. A prefetch
// reads no value, so it need not wait. All that is asked for must stay well inside L2.
DEVICE void prefetch_if_first(const Params& p, const Tile& tile) {
  constexpr bool HAS_DY = FUSION == Fusion::Backward;
  constexpr u32 FIRST_TILES = ((HAS_DY ? 8 : 12) << 20) / (TILE * TILE * INPUT::BITS / 8);
  if (blockIdx.x >= FIRST_TILES) return;
  prefetch_tile<INPUT>(p.x, tile.row, tile.col);
  if (HAS_DY) prefetch_tile<INPUT>(p.dy, tile.row, tile.col);
}

// Each tile has a block, which finds it from the parameter alone.
DEVICE void cast_equal(const Params& p) {
  const Tile tile = p.tiling.locate(tile_index(p, blockIdx.x, gridDim.x));
  prefetch_if_first(p, tile);
  if (!may_start(p)) return;
  // In the other order, a 1x128 cast spills.
  zero_padding(p.out, blockIdx.x, gridDim.x);
  if (tile.rows > 0) cast_tile(p, {tile, p.x, p.out, tile.group});
}

DEVICE void cast_routed(const Params& p) {
  if (!may_start(p)) return;
  const RoutedTiles<S::SCALES_ROWS_ALONE && !COLUMNWISE && !DBIAS> tiles(p.tiling);
  tiles.for_each([&](u32 number) {
    const Tile tile = tiles.locate(tile_index(p, number, tiles.count()));
    if (tile.rows > 0) cast_tile(p, {tile, p.x, p.out, tile.group});
  });
  zero_padding(p.out, blockIdx.x, gridDim.x);
}

DEVICE void cast_list(const Params& p) {
  if (!may_start(p)) return;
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
  if constexpr (SOURCE == Source::Equal) {
    cast_equal(p);
  } else if constexpr (SOURCE == Source::List) {
    cast_list(p);
  } else {
    cast_routed(p);
  }
}
