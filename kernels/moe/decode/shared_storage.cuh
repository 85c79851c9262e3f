// The shared memory through which the warps talk. `Decode::shared_bytes` adds up the same on the host.
#pragma once
#include "moe/decode/schedule.cuh"

constexpr u32 CONSUMER_THREADS = CONSUMERS * CONSUMER_WARPS * WARP, TOKEN_WARPS = CASTS ? 4 : 2;
static_assert(THREADS == CONSUMER_THREADS + (TOKEN_WARPS + 2) * WARP);

// 128 bytes of each of some rows, swizzled like a box.
template <u32 HEIGHT> struct alignas(1024) Swizzled {
  uint4 chunks[HEIGHT][BOX_BYTES / 16];

  DEVICE uint4& chunk(u32 row, u32 index) { return chunks[row][index ^ row % 8]; }
};

using Slab = Swizzled<BLOCK_M>;

// Where a chunk of a slab's row lies if the tokens are permuted. Four lanes read neighbouring chunks of a row, and the next
// four those of the next row, which this puts in other banks.
DEVICE u32 spread(u32 index) { return index % 4 * 2 + index / 4; }

constexpr u32 SLAB_K = CASTS ? BLOCK_K : BOX_BYTES * 8 / TYPE::BITS, SLABS = BLOCK_K / SLAB_K;

// One k-block of the weights and of the tokens.
struct Stage {
  Swizzled<LINES> weights[CONSUMERS];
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
  Window lines[CONSUMERS][LINES];
  float rows[BLOCK_M];  // where the tokens are cast
};

struct SharedStorage {
  Stage stages[STAGES];
  union {
    uint4 product[BLOCK_M][CONSUMERS * LINES / 8 + 1];  // the odd pitch spreads a column over the banks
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
    line = min(tile.first_line(p, consumer) + line, p.lines - 1);
    // Every line of four-bit weights has scales of its own, which is far quicker to work out.
    const Bits<Scale>* all = static_cast<const Bits<Scale>*>(p.scales[consumer].data);
    first =
        reinterpret_cast<const u8*>(IS_FP4 ? all + (tile.expert * p.lines + line) * view.line_stride : view.row(line));
    step = view.block_stride * Window::BYTES;
  }

  DEVICE const u8* of(u32 k_block) const { return first + k_block * (Window::SCALES > 1 ? Window::BYTES : step); }
  DEVICE u32 skew(u32 k_block) const { return Window::skew(Window::SCALES > 1 ? first : of(k_block)); }

 private:
  const u8* first;
  u32 step;
};
