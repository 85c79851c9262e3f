// The shared memory through which the warps talk. `Variant::shared_bytes` adds up the same on the host.
#pragma once
#include "moe/decode/schedule.cuh"

constexpr u32 CONSUMER_THREADS = CONSUMERS * WARPGROUP, TOKEN_WARPS = CASTS ? 4 : 2;
static_assert(THREADS == CONSUMER_THREADS + (TOKEN_WARPS + 2) * WARP);

// 128 bytes of each of a tile's rows, swizzled like a box.
struct alignas(1024) Slab {
  uint4 chunks[BLOCK_M][BOX_BYTES / 16];

  DEVICE uint4& chunk(u32 row, u32 index) { return chunks[row][index ^ row % 8]; }
};

constexpr u32 SLAB_K = CASTS ? BLOCK_K : BOX_BYTES * 8 / TYPE::BITS, SLABS = BLOCK_K / SLAB_K;

// One k-block of the weights and of the tokens.
struct Stage {
  Box weights[CONSUMERS];
  Slab tokens[SLABS];
};

// The scales that one line has in a k-block. A checkpoint's can start at any byte, so they arrive in the aligned words
// that hold them, after a `skew` of other bytes.
template <class S> struct ScaleWindow {
  static constexpr u32 SCALES = WEIGHT_TYPE::BITS > 4 ? 1 : is_same<S, E8M0> ? BLOCK_K / 32 : BLOCK_K / 16;
  static constexpr u32 BYTES = SCALES * sizeof(Bits<S>), WORD_BYTES = BYTES < 4 ? 4 : BYTES, WORDS = SCALES > 1 ? 2 : 1;

  Word<WORD_BYTES> words[WORDS];

  static DEVICE u32 skew(const void* first) { return reinterpret_cast<u64>(first) % WORD_BYTES; }

  DEVICE u32 at(u32 skew, u32 index) const {
    return reinterpret_cast<const Bits<S>*>(reinterpret_cast<const u8*>(words) + skew)[index];
  }
};

using Scale = Either<SCALED, SCALE_TYPE, F32>;
using Window = ScaleWindow<Scale>;

struct ScaleStage {
  Window lines[CONSUMERS][BOX_ROWS];
  float rows[BLOCK_M];  // where the tokens are cast
};

struct SharedStorage {
  Stage stages[STAGES];
  union {
    Slab product[CONSUMERS];
    SortScratch scratch;
  };
  uint4 scale_stages[SCALED ? STAGES * sizeof(ScaleStage) / 16 : 1];
  Schedule schedule;
  Pipeline<STAGES> pipeline;

  DEVICE ScaleStage& scales(u32 stage) { return reinterpret_cast<ScaleStage*>(scale_stages)[stage]; }

  DEVICE void init() {
    pipeline.init(1 + (CASTS ? 1 : TOKEN_WARPS * WARP) + (SCALED ? WARP : 0), CONSUMER_THREADS / WARP);
    Barrier::publish();
  }
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);

// Where the scales of a line of a consumer's box are. Lines past the last, which are never stored, repeat it.
class LineScales {
 public:
  LineScales() = default;

  DEVICE LineScales(const Params& p, const Tile& tile, u32 consumer, u32 line) {
    const StoredScaleView<Scale> view = p.scales[consumer].of_group<Scale>(tile.expert, p.lines);
    first = reinterpret_cast<const u8*>(view.row(min(tile.first_line(p, consumer) + line, p.lines - 1)));
    step = Window::SCALES > 1 ? Window::BYTES : view.block_stride * Window::BYTES;
  }

  DEVICE const u8* of(u32 k_block) const { return first + k_block * step; }
  DEVICE u32 skew(u32 k_block) const { return Window::skew(Window::SCALES > 1 ? first : of(k_block)); }

 private:
  const u8* first;
  u32 step;
};
