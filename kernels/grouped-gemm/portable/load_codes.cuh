// The loader of an expanded B. Its codes pass through registers and reach shared memory in A's type, so that each is
// expanded once for all warps, and the readers see 16-bit values. A thread has one row of a stage.
#pragma once
#include "grouped-gemm/block_scales.cuh"
#include "grouped-gemm/portable/loaders.cuh"

struct ExpandedB : B {
  using Type = A::Type;
};

// With more than two stages, a k-block stays in registers until the next one is copied.
template <u32 DEPTH> class ExpandingLoader {
 public:
  using Stage = BoxStage;

  DEVICE ExpandingLoader(const Params& p, const Operand& operand, const Problem& problem, u32 first_line, u32 end_line)
      : source(p, operand, problem, end_line), scales(operand, problem), first_line(first_line) {}

  DEVICE void copy(Stage& stage, u32 k_block) {
    if (DEPTH > 2 && k_block > 0) expand();
    target = &stage;
    origin = {first_line, k_block, threadIdx.x};
    const u32 count = source.elements_from(origin.row, origin.col, BOX_ROWS);
    fetch_codes(source.address(origin.row, origin.col), count);
    UNROLL for (u32 run = 0; !SCALES_ACROSS && run < RUNS; ++run) {
      fetched[run] = run * Format::LENGTH < count ? scale_at(origin.row, origin.col / Format::LENGTH + run) : 0;
    }
  }

  DEVICE void finish(Stage&) {
    if (DEPTH == 2) expand();
  }

 private:
  static constexpr u32 BITS = B::Type::BITS, WORDS = BOX_ROWS * BITS / 32, RUNS = ceil_div(BOX_ROWS, Format::LENGTH);
  // Whether each code of a row has a scale of its own.
  static constexpr bool SCALES_ACROSS = BLOCKS_ALONG_K && !B::K_MAJOR;

  DEVICE u32 scale_at(u32 line, u32 block) const {
    return load<Format::Scale>(scales.row(line) + scales.offset(block));
  }

  DEVICE void fetch_codes(const u8* first, u32 count) {
    const u32 bytes = ceil_div(count * BITS, 8);
    UNROLL for (u32 word = 0; word < WORDS; word += 4) {
      uint4 chunk = {};
      if (ALIGNED && 4 * word < bytes) chunk = load<uint4>(first + 4 * word);
      codes[word] = chunk.x, codes[word + 1] = chunk.y, codes[word + 2] = chunk.z, codes[word + 3] = chunk.w;
    }
    UNROLL for (u32 byte = 0; !ALIGNED && byte < 4 * WORDS; ++byte) {
      if (byte < bytes) codes[byte / 4] |= u32(load<u8>(first + byte)) << byte % 4 * 8;
    }
  }

  DEVICE void expand() {
    UNROLL for (u32 chunk = 0; chunk < BOX_BYTES / 16; ++chunk) {
      const u32 first = 4 * chunk;
      target->boxes[threadIdx.x / BOX_ROWS].chunk(threadIdx.x % BOX_ROWS, chunk) = {
          pair_at(first), pair_at(first + 1), pair_at(first + 2), pair_at(first + 3)};
    }
  }

  DEVICE u32 pair_at(u32 index) const {
    constexpr u32 IN_WORD = 16 / BITS;
    constexpr bool FOLDED = EXPANSION != Expansion::Mxfp4;
    u32 pair = Format::widen(codes[index / IN_WORD], index % IN_WORD);
    if (!FOLDED) pair = TinyPair::restored(pair);
    if constexpr (SCALES_ACROSS) {
      const auto of_column = [&](u32 col) {
        return source.rows_from(origin.row, col) ? scale_at(col, origin.row / Format::LENGTH) : 0;
      };
      const u32 col = origin.col + 2 * index;
      return multiply_pairs(pair, Format::factors(of_column(col), of_column(col + 1), FOLDED));
    }
    return Format::scale<0>(pair, Format::factors(fetched[2 * index / Format::LENGTH], 0, FOLDED));
  }

  const Source<B> source;
  const BlockScales scales;
  const u32 first_line;

  // The k-block that is in registers.
  Stage* target;
  BoxOrigin<B> origin = {0, 0, 0};
  u32 codes[WORDS], fetched[RUNS];
};
