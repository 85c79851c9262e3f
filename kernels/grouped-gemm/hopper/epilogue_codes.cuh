// What the epilogues that write FP8 share. They give the bytes of the activation in BF16 followed by the cast kernel,
// with power-of-two scales, and neither the BF16 nor a second kernel's read of it touches memory.
//
// A block of scales spans what several warps have accumulated. So the consumers take a tile in bands of 128 rows, which
// they round into their four boxes and read back in any order.
#pragma once
#include "common/line_io.cuh"
#include "common/scaling.cuh"
#include "common/tile_reduce.cuh"
#include "grouped-gemm/hopper/epilogue_swiglu.cuh"

constexpr Scaling LINE_BLOCKS = Scaling::Block1x128;
constexpr u32 BAND = Scheme<LINE_BLOCKS>::LENGTH, CONSUMER_THREADS = CONSUMERS * WARPGROUP;

// An overflow must reach the results, where a training loop looks for it.
DEVICE float block_scale(float amax) { return ScaleRule{0, true, true}.scale<E4M3>(amax, BF16::LARGEST); }

// Two BF16 magnitudes in a word, with junk for signs. NaN counts only where there is nothing else.
struct AmaxPair {
  u32 word;

  // Of two lines.
  static DEVICE AmaxPair of(const Line<Half>& first, const Line<Half>& second) {
    const u32 a = of_words(first).word, b = of_words(second).word;
    return AmaxPair{__byte_perm(a, b, 0x5410)}.with({__byte_perm(a, b, 0x7632)});
  }

  DEVICE AmaxPair with(AmaxPair other) const { return {packed_max<Half, Nan::Skip>(word, other.word)}; }
  DEVICE float operator[](u32 i) const { return fmaxf(0, fabsf(Half::decode(word, i))); }

 private:
  static DEVICE AmaxPair of_words(const Line<Half>& line) {
    return AmaxPair{line.words[0]}.with({line.words[1]}).with({line.words[2]}).with({line.words[3]});
  }
};

class BandEpilogue : public TmaStoreEpilogue {
 public:
  using TmaStoreEpilogue::TmaStoreEpilogue;

 protected:
  static DEVICE u32 thread() { return threadIdx.x - WARPGROUP; }
  static DEVICE void sync() { sync_named<CONSUMER_THREADS>(CONSUMERS); }

  // Fills the boxes with the band from row TOP. A consumer's subtiles keep to its own boxes.
  template <u32 TOP> DEVICE void stage_band(const WorkTile& tile) {
    sync();
    UNROLL for (u32 slot = 0, row = TOP; slot < BAND / BOX_ROWS && row < BLOCK_M; ++slot, row += BOX_ROWS) {
      if (row < tile.rows) put(row / BOX_ROWS, shared.epilogue[consumer].boxes[slot]);
    }
    if (PASS == Pass::Forward) fence_async_shared();
    sync();
  }

  // Eight columns of a row in the staged band, which starts at `top`.
  DEVICE Line<Half> staged_line(const WorkTile& tile, u32 top, u32 row, u32 col) const {
    const bool by_rows = subtile_of(1, top / BOX_ROWS, tile.rows).col == 0;
    const u32 down = row / BOX_ROWS, across = col / BOX_ROWS;
    Box& box = shared.epilogue[by_rows ? down : across].boxes[by_rows ? across : down];
    const uint4 chunk = box.chunk(row % BOX_ROWS, col % BOX_ROWS / 8);
    return {chunk.x, chunk.y, chunk.z, chunk.w};
  }
};
