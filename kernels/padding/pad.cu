// Copies rows and adds or drops the zero rows that follow them. The target is the side that is cut
// into chunks, so one launch spreads evenly over tensors or groups of any sizes.
//
// Constants: MODE, WORD_BYTES, WORDS.
#include "common/lookup.cuh"
#include "padding/chunks.cuh"

enum class Mode { Tensor, List, PadGroups, UnpadGroups };

struct Params {
  Matrix source, target;
  Groups groups;
  i32* padded_offsets;
  const Matrix *sources, *targets;
  u32 tensors;
  u32 element_bits;
  u32 multiple;
  u32 extent;   // a list's chunks, or the rows of the target that a routing can reach
  u64 is_flat;  // whether chunks are `FlatChunk`s
};
static_assert(sizeof(Params) == PARAMS_BYTES);

DEVICE u32 words_in_row(const Params& p, u32 cols) { return (u64(cols) * p.element_bits + 7) / 8 / WORD_BYTES; }

// The target is filled from as many rows as its source has.
template <class C> DEVICE void resize_tensor(const Params& p, const Matrix& source, const Matrix target, u32 index) {
  C chunk(source, target, words_in_row(p, target.cols), index);
  chunk.add({{0, target.rows}, 0, min(source.rows, target.rows)});
  chunk.move();
}

// Each target has whole chunks of its own.
template <class C> DEVICE void resize_list(const Params& p) {
  const ListLookup lookup(p.tensors, [&](u32 index) {
    return index < p.tensors ? C::count(p.targets[index].rows, words_in_row(p, p.targets[index].cols)) : 0;
  });
  for_each_unit(p.extent, [&](u32 chunk) {
    const Found tensor = lookup.find(chunk);
    resize_tensor<C>(p, p.sources[tensor.index], p.targets[tensor.index], chunk - tensor.first_unit);
  });
}

[[maybe_unused]] constexpr bool PADS = MODE == Mode::PadGroups;

// Every block rounds up every group, so it divides only once.
class PaddedRows {
 public:
  DEVICE explicit PaddedRows(u32 multiple) : multiple(multiple), reciprocal(0xFFFFFFFF / multiple) {}

  DEVICE u32 operator()(u32 rows) const {
    // The quotient may be one too small.
    const u32 most = rows + multiple - 1, excess = most - __umulhi(most, reciprocal) * multiple;
    return most - min(excess, excess - multiple);
  }

 private:
  u32 multiple, reciprocal;
};

using Lookup = GroupLookup<PaddedRows>;

// One warp of each block takes its share, 32 groups at a time.
DEVICE void write_padded_offsets(const Params& p, const Lookup& lookup) {
  if (blockIdx.x == 0 && lane_id() == 0) p.padded_offsets[0] = 0;
  for_each_unit(ceil_div(p.groups.count, WARP), [&](u32 window) {
    auto cursor = lookup.cursor(lookup.before_item(window * WARP));
    cursor.at(window * WARP);
    const Found group = cursor.own();
    if (group.index < p.groups.count) p.padded_offsets[group.index + 1] = group.first_unit + group.units;
  });
}

// Chunks run through the target with no regard for groups, so one may meet several.
template <class C> DEVICE void resize_chunk(const Lookup& lookup, C chunk) {
  u32 row = chunk.first_row;
  const auto checkpoint = [&] { return PADS ? lookup.before_unit(row) : lookup.before_row(row); };
  auto cursor = lookup.cursor(checkpoint());
  Found group;
  while (PADS ? cursor.seek(row, group) : cursor.seek_where([&] { return cursor.items().own_end() > row; }, group)) {
    const Span packed = cursor.items().span(group.index), padded{group.first_unit, group.units};
    const Span source = PADS ? packed : padded, target = PADS ? padded : packed;
    chunk.add({target, source.start, packed.rows});
    row = target.start + target.rows;
    if (row > chunk.last_row) break;
    // The rest of these 32 may be empty, and many more after them.
    if (cursor.ends_at(group)) cursor.skip_to(checkpoint());
  }
  chunk.move();
}

template <class C> DEVICE void resize_groups(const Params& p) {
  const Lookup lookup(p.groups, PaddedRows(p.multiple));
  if (PADS && warp_id() == 1) write_padded_offsets(p, lookup);
  const u32 row_words = words_in_row(p, p.target.cols), rows = PADS ? lookup.units_within(p.extent) : p.extent;
  for_each_unit(C::count(rows, row_words),
                [&](u32 index) { resize_chunk(lookup, C(p.source, p.target, row_words, index)); });
}

template <class C> DEVICE void resize(const Params& p) {
  if constexpr (MODE == Mode::Tensor) {
    resize_tensor<C>(p, p.source, p.target, blockIdx.x);
  } else if constexpr (MODE == Mode::List) {
    resize_list<C>(p);
  } else {
    resize_groups<C>(p);
  }
}

// Left to choose how many blocks share an SM, ptxas spills for sm_80.
#if __CUDA_ARCH__ == 900
#define BOUNDS __launch_bounds__(THREADS)
#else
#define BOUNDS __launch_bounds__(THREADS, 1)
#endif

extern "C" __global__ BOUNDS void pad(const __grid_constant__ Params p) {
  await_earlier_kernels();
  if constexpr (PIECE_WORDS > 1) {
    if (p.is_flat) return resize<FlatChunk>(p);
  }
  resize<RowChunk>(p);
}
