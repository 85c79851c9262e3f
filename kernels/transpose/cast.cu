// Every transpose and fused cast. A block reads one 128x128 tile into registers, applies the fusion,
// finds its scales, and writes it rowwise, columnwise or both. With neither, it only takes the amax.
// Blocks are short-lived and several share an SM, so the loads of some cover the arithmetic of others.
//
// Constants: INPUT, OUTPUT; FUSION, ACTIVATION; SCALING; ROWWISE, COLUMNWISE, DBIAS; SOURCE;
// ALIGNED (the inputs can be loaded as vectors); RESIDENT (blocks that must fit on an SM).
#include "transpose/fusion.cuh"
#include "transpose/quantize.cuh"

// A block's tile, the tensors that it belongs to, and its rank among the blocks that share them.
struct Job {
  Tile tile;
  const Matrix& x;
  const Quantized& out;
  u32 entry;  // of its scale and amax
  u32 rank, peers;
};

// A gather with more rows than its input reads each of them again, from tiles that lie far apart. So it goes down one
// column of tiles at a time, whose part of the input stays in L2.
DEVICE TileIndex tile_index(const Params& p, u32 number, u32 tiles) {
  if (SOURCE != Source::Gathered || p.tiling.groups.rows <= p.x.rows) return p.tiling.index(number);
  const u32 row_tiles = tiles / p.tiling.col_tiles;
  return {number % row_tiles, number / row_tiles};
}

DEVICE Job find_job(const Params& p) {
  // An amax pass runs backwards, so the cast after it starts on what is still in L2.
  const u32 block = ROWWISE || COLUMNWISE ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  if constexpr (SOURCE == Source::List) {
    const u32 count = p.tiling.groups.count;
    Cursor cursor(count, [&](u32 i) {
      return i < count ? ceil_div(p.x_list[i].rows, TILE) * ceil_div(p.x_list[i].cols, TILE) : 0;
    });
    Found tensor{};
    cursor.seek(block, tensor);
    const Matrix& x = p.x_list[tensor.index];
    const Tiling tiling = Tiling::whole(x.rows, x.cols);
    const u32 rank = block - tensor.first_unit;
    return {tiling.locate<false>(tiling.index(rank)), x, p.out_list[tensor.index], tensor.index, rank, tensor.units};
  } else {
    TileIndex index = tile_index(p, block, gridDim.x);
    if (FUSION == Fusion::GatedBackward) index.col = pair_halves(index.col, p.tiling.col_tiles);
    const Tile tile = p.tiling.locate<SOURCE != Source::Equal>(index);
    return {tile, p.x, p.out, tile.group, block, gridDim.x};
  }
}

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

template <class T> DEVICE void quantize(const Params& p, const Job& job, const Patch<T>& values, float given) {
  const Tile& tile = job.tile;
  if constexpr (FUSION == Fusion::Move) {
    store_codes(values, job.out, tile);
  } else if constexpr (SCALING == Scaling::PerTensor) {
    const float amax = patch_amax(values), scale = p.scale_is_amax ? p.rule.scale<OUTPUT>(given, F32::LARGEST) : given;
    quantize_tile(values, scale, job.out, tile);
    // A wide copy that is not transposed has no scale, as in Transformer Engine.
    if (tile.leads && (OUTPUT::BITS == 8 || COLUMNWISE)) store_tile_scale(scale, job.out, tile);
    if (p.amax) merge_amax(p.amax + job.entry, amax);
  } else if constexpr (SCALING == Scaling::Block128x128) {
    const float scale = p.rule.scale<OUTPUT>(block_amax(patch_amax(values)), INPUT::LARGEST);
    quantize_tile(values, scale, job.out, tile);
    store_tile_scale(scale, job.out, tile);
  } else if constexpr (S::MXFP8 && !is_same<T, INPUT>) {
    quantize_lines(make_patch<INPUT>(values), p.rule, job.out, tile);
  } else {
    quantize_lines(values, p.rule, job.out, tile);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void cast(const __grid_constant__ Params p) {
  await_earlier_kernels();
  if (is_set(p.noop)) return;
  const Job job = find_job(p);

  if (job.tile.rows > 0) {
    const float given = SCALING == Scaling::PerTensor && p.scale ? p.scale[job.entry] : 1;
    const auto values = fused_values<ACTIVATION>(p, job.x, job.tile);
    __shared__ LinePartials sums;
    if constexpr (DBIAS) sums.put<COLUMNS>(column_sums(values, given));
    quantize(p, job, values, given);
    if constexpr (DBIAS) {
      // A later kernel adds up the rows of tiles, in a fixed order.
      __syncthreads();
      float* const row = p.partial_sums + u64(job.tile.padded_row / TILE) * p.tiling.cols + job.tile.col;
      if (threadIdx.x < job.tile.cols) row[threadIdx.x] = sums.fold<TILE>(threadIdx.x, 0, Plus{});
    }
  }
  if constexpr (SCALING != Scaling::PerTensor) {
    const u64 worker = u64(job.rank) * THREADS + threadIdx.x, workers = u64(job.peers) * THREADS;
    if (ROWWISE) job.out.sides[ROWS].scales.zero_padding<SCALING>(ROWS, worker, workers);
    if (COLUMNWISE) job.out.sides[COLUMNS].scales.zero_padding<SCALING>(COLUMNS, worker, workers);
  }
}
