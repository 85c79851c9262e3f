// Where the scales of an expanded B are. Each kind of storage has a view of one group's:
//
//   row(line)            the first scale of a line
//   offset(block)        how far from there a block's is. The four from a multiple of 4 are neighbours in four-bit formats
//   tensor_scale(line)   NVFP4's second level, in units of TENSOR_UNIT
#pragma once
#include "grouped-gemm/expansion.cuh"
#include "grouped-gemm/problem.cuh"

// The lines of scales that a group has, and the codes along each.
DEVICE u32 scale_lines(const Problem& problem) { return BLOCKS_ALONG_K ? problem.n : problem.k; }
DEVICE u32 scale_extent(const Problem& problem) { return BLOCKS_ALONG_K ? problem.k : problem.n; }

// The tensor scale of NVFP4 that a cast wrote is its amax times this.
constexpr float AMAX_UNIT = 1 / (E4M3::LARGEST * E2M1::LARGEST), TENSOR_UNIT = B::STORED ? 1 : AMAX_UNIT;

template <class Traits> class CheckpointScales {
 public:
  CheckpointScales() = default;
  DEVICE CheckpointScales(const Operand& b, const Problem& problem)
      : view(scales_of<Traits>(b, problem, scale_lines(problem))) {}

  DEVICE const Format::Scale* row(u32 line) const {
    return B::Type::BITS == 4 ? view.first + u64(line) * view.line_stride : view.row(line);
  }
  DEVICE u32 offset(u32 block) const { return B::Type::BITS == 4 ? block : block * view.block_stride; }
  DEVICE float tensor_scale(u32 line) const { return view.tensor_scale(line); }
  DEVICE u32 second_matrix() const { return view.split; }

 private:
  StoredScaleView<typename Traits::StoredScale> view;
};

class Fp8CastScales {
 public:
  Fp8CastScales() = default;
  DEVICE Fp8CastScales(const Operand& b, const Problem& problem)
      : view(cast_scales<B::STORAGE>(b, problem, scale_lines(problem))) {
    static const float ONE = 1;
    if (!view.first) view.first = &ONE;
  }

  DEVICE const u32* row(u32 line) const { return reinterpret_cast<const u32*>(view.first) + view.offset_of(line); }
  DEVICE u64 offset(u32 block) const { return u64(block) * view.k_block_stride; }

 private:
  ScaleView view;
};

// What the MXFP8 and NVFP4 casts write: see `Scales::at`.
class MicroCastScales {
 public:
  MicroCastScales() = default;
  DEVICE MicroCastScales(const Operand& b, const Problem& problem)
      : swizzled(b.scaling == Scaling::Mxfp8Swizzled || b.scaling == Scaling::Nvfp4Swizzled) {
    const Side& side = B::LISTED ? b.listed(problem.group) : b.side;
    const u32 group = B::LISTED ? 0 : problem.group;
    const bool by_block = !swizzled && EXPANSION == Expansion::Mxfp8Columnwise;
    line_stride = by_block ? 1 : side.scales.padded_blocks;
    block_stride = by_block ? side.scales.padded_lines : 1;
    first_line = B_COLUMNWISE ? 0 : group * scale_lines(problem);
    const u32 start = B::STORAGE == Storage::Padded ? problem.padded_start : group * round_up(problem.k, 128);
    first = static_cast<const u8*>(side.scales.data) + offset(B_COLUMNWISE ? start / Format::LENGTH : 0);
    amax = side.amax + group;
  }

  DEVICE const u8* row(u32 line) const {
    line += first_line;
    if (!swizzled) return first + u64(line) * line_stride;
    return first + u64(line / 128 * 128) * line_stride + 16 * (line % 32) + line % 128 / 32 * 4;
  }
  DEVICE u64 offset(u32 block) const { return swizzled ? u64(block / 4) * 512 + block % 4 : u64(block) * block_stride; }
  DEVICE float tensor_scale(u32) const { return load<float>(amax); }
  DEVICE u32 second_matrix() const { return NONE; }

 private:
  const u8* first;
  const float* amax;
  u32 first_line, line_stride, block_stride;
  bool swizzled;
};

using BlockScales =
    Either<B::STORED, CheckpointScales<B>, Either<sizeof(Format::Scale) == 1, MicroCastScales, Fp8CastScales>>;

// NVFP4's second level, which multiplies the F32 sums. If A was expanded from NVFP4, that was without its own.
//
// Gate and up need not share it, and in dgrad they follow each other along K. There the sums change their unit.
class TensorScales {
 public:
  TensorScales() = default;

  // It only starts loads, so it waits for none.
  template <class View = BlockScales> DEVICE TensorScales(const Params& p, const Problem& problem) {
    if constexpr (IS_NVFP4) {
      const View b(p.b, problem);
      has_amax = p.a.side.amax != nullptr;
      if (has_amax) amax = load<float>(p.a.side.amax + problem.group);
      split = b.second_matrix();
      first = b.tensor_scale(0), second = b.tensor_scale(max(scale_lines(problem), 1u) - 1);
    }
  }

  // Whether the sums must be multiplied by `ratio` before the products from `k` on are added.
  DEVICE bool turns_at(u32 k) const { return TURNS && k == split; }
  DEVICE float ratio() const { return first / last_unit(); }

  // What the finished sums of a line of B are multiplied by.
  DEVICE float of_line(u32 line) const {
    if (!IS_NVFP4) return 1;
    const float of_b = (TURNS ? last_unit() : line < split ? first : second) * TENSOR_UNIT;
    return of_b * (Nvfp4Factors::REST * (has_amax ? amax * AMAX_UNIT : 1));
  }

 private:
  static constexpr bool TURNS = IS_NVFP4 && B::STORED && !BLOCKS_ALONG_K;

  // A matrix of zeros has a scale of zero, which is no unit.
  DEVICE float last_unit() const {
    const float least = fmaxf(fabsf(first) * 0x1p-60f, 0x1p-126f);
    return fabsf(second) < least ? least : second;
  }

  float first, second, amax;
  u32 split;
  bool has_amax;
};
