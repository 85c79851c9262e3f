// Copies rows and adds or drops the zero rows that follow them. The padded side is the one cut into
// chunks, so one launch spreads evenly over tensors or groups of any sizes.
//
// Constants: MODE, WORD_BYTES, WORDS.
#include "common/chunk.cuh"
#include "common/groups.cuh"

enum class Mode { Tensor, List, PadGroups, UnpadGroups };

struct Params {
  Matrix source, target;
  Groups groups;
  i32* padded_offsets;
  const Matrix *sources, *targets;
  u32 tensors;
  u32 element_bits;
  u32 multiple;
  u32 unused;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

DEVICE u32 words_in_row(const Params& p, u32 cols) { return (u64(cols) * p.element_bits + 7) / 8 / WORD_BYTES; }

// The target is filled from as many rows as its source has.
DEVICE void resize_tensor(const Params& p, const Matrix source, const Matrix target, u32 chunk_index) {
  const Chunk chunk(chunk_index, words_in_row(p, target.cols));
  u32 from[WORDS], to[WORDS];
  UNROLL for (u32 k = 0; k < WORDS; ++k) {
    from[k] = chunk.row[k] < min(source.rows, target.rows) ? chunk.row[k] : NONE;
    to[k] = chunk.row[k] < target.rows ? chunk.row[k] : NONE;
  }
  chunk.move(source, from, target, to);
}

// Each target has whole chunks of its own.
DEVICE void resize_list(const Params& p) {
  Cursor cursor(p.tensors, [&](u32 index) {
    if (index >= p.tensors) return 0u;
    const Matrix& target = p.targets[index];
    return u32((u64(target.rows) * words_in_row(p, target.cols) + CHUNK - 1) / CHUNK);
  });
  Found tensor;
  if (!cursor.seek(blockIdx.x, tensor)) return;
  resize_tensor(p, p.sources[tensor.index], p.targets[tensor.index], blockIdx.x - tensor.first_unit);
}

// Walks the groups with their padded rows as the units.
DEVICE auto padded_cursor(const Params& p, GroupReader& reader) {
  return Cursor(p.groups.count, [&](u32 group) { return round_up(reader.read(group).rows, p.multiple); });
}

DEVICE void write_padded_offsets(const Params& p) {
  GroupReader reader(p.groups);
  auto cursor = padded_cursor(p, reader);
  if (lane_id() == 0) p.padded_offsets[0] = 0;
  do {
    const Found group = cursor.own();
    if (group.index < p.groups.count) p.padded_offsets[group.index + 1] = group.first_unit + group.units;
  } while (cursor.next_window());
}

// Chunks run through the padded buffer with no regard for groups, so one may meet several.
DEVICE void resize_groups(const Params& p) {
  check_offsets(p.groups);
  if (MODE == Mode::PadGroups && blockIdx.x == 0 && warp_id() == 1) write_padded_offsets(p);
  const u32 row_words = words_in_row(p, p.target.cols);
  if (row_words == 0) return;

  const Chunk chunk(blockIdx.x, row_words);
  u32 packed[WORDS], padded[WORDS];
  UNROLL for (u32 k = 0; k < WORDS; ++k) packed[k] = padded[k] = NONE;
  GroupReader reader(p.groups);
  auto cursor = padded_cursor(p, reader);
  Found group;
  for (u32 row = chunk.first_row; row <= chunk.last_row && cursor.seek(row, group);
       row = group.first_unit + group.units) {
    const Span span = reader.span(group.index);
    UNROLL for (u32 k = 0; k < WORDS; ++k) {
      const u32 within = chunk.row[k] - group.first_unit;
      if (within < span.rows) packed[k] = span.start + within;
      if (within < (MODE == Mode::PadGroups ? group.units : span.rows)) padded[k] = chunk.row[k];
    }
  }
  if constexpr (MODE == Mode::PadGroups) {
    chunk.move(p.source, packed, p.target, padded);
  } else {
    chunk.move(p.source, padded, p.target, packed);
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void pad(const __grid_constant__ Params p) {
  await_earlier_kernels();
  if constexpr (MODE == Mode::Tensor) {
    resize_tensor(p, p.source, p.target, blockIdx.x);
  } else if constexpr (MODE == Mode::List) {
    resize_list(p);
  } else {
    resize_groups(p);
  }
}
