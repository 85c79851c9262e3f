// A narrow B under a 16-bit A: how its codes and scales become fragments. Both kernels use it.
//
// Codes are read as they are stored, 16 rows by 16 columns to a fragment, and an MN-major B is transposed afterwards.
// So dgrad reads the weights of the forward pass. A thread has two rows of a fragment, and one `Factors` for both.
#pragma once
#include "common/expand.cuh"
#include "common/mma.cuh"
#include "grouped-gemm/scale_view.cuh"

constexpr bool B_COLUMNWISE = EXPANSION == Expansion::Mxfp8Columnwise || EXPANSION == Expansion::Nvfp4Columnwise;
constexpr bool IS_MXFP8 = EXPANSION == Expansion::Mxfp8 || EXPANSION == Expansion::Mxfp8Columnwise;
constexpr bool IS_NVFP4 = EXPANSION == Expansion::Nvfp4 || EXPANSION == Expansion::Nvfp4Columnwise;

// A format has:
//
//   LENGTH, Scale           the codes that share a scale, and its type
//   factors(a, b, folded)   what the scales of a thread's two lines turn into
//   widen(codes)            the first step for a pair, which needs no scale
//   scale<LINE>(pair, f)    the second, which gives a pair of A's type
struct Bf16Factors {
  using Factors = u32;
  template <u32 LINE> static DEVICE u32 scale(u32 pair, Factors factors) {
    return pair_as<A::Type>(multiply_pairs(pair, repeated<LINE>(factors)));
  }
};

struct Mxfp4Format : Bf16Factors {
  static constexpr u32 LENGTH = 32;
  using Scale = u8;
  static DEVICE Factors factors(u32 a, u32 b, bool folded) {
    return folded ? Mxfp4Factors::folded(a, b) : Mxfp4Factors::plain(a, b);
  }
  static DEVICE u32 widen(u32 codes) { return TinyPair::of_byte(codes, lane_id() % 4); }
};

struct Nvfp4Format : Bf16Factors {
  static constexpr u32 LENGTH = 16;
  using Scale = u8;
  static DEVICE Factors factors(u32 a, u32 b, bool) { return Nvfp4Factors::folded(a, b); }
  static DEVICE u32 widen(u32 codes) { return TinyPair::of_byte(codes, lane_id() % 4); }
};

struct Mxfp8Format : Bf16Factors {
  static constexpr u32 LENGTH = 32;
  using Scale = u8;
  static DEVICE Factors factors(u32 a, u32 b, bool) { return Mxfp4Factors::plain(a, b); }
  static DEVICE u32 widen(u32 codes) { return expand_fp8<BF16, B::Type>(codes, 1); }
};

// FP8 under scales of type S. Their products with the codes are not exact in 16 bits, so they are taken in F32.
template <class S> struct Fp8Format {
  static constexpr u32 LENGTH = 128;
  using Scale = Bits<S>;
  using Factors = u64;
  static DEVICE Factors factors(u32 a, u32 b, bool) {
    return as_bits(S::decode(a, 0)) | u64(as_bits(S::decode(b, 0))) << 32;
  }
  static DEVICE u32 widen(u32 codes) { return codes; }
  template <u32 LINE> static DEVICE u32 scale(u32 codes, Factors factors) {
    return expand_fp8<A::Type, B::Type>(codes, as_float(factors >> 32 * LINE));
  }
};

using Format = Either<
    EXPANSION == Expansion::Mxfp4, Mxfp4Format,
    Either<IS_NVFP4, Nvfp4Format, Either<IS_MXFP8, Mxfp8Format, Fp8Format<Either<B::STORED, B::StoredScale, F32>>>>>;

// Whether blocks run along K. If not, each place along K has a line of scales.
constexpr bool BLOCKS_ALONG_K = B::K_MAJOR || B_COLUMNWISE;

// The codes of the fragment at `row` and `col` of a box, each word with those of one pair. Four-bit words have the pairs
// of the whole quad, which `widen` picks from.
DEVICE Fragment load_codes(const Box& box, u32 row, u32 col) {
  // `Box::chunk`, as one exclusive or: `row` is a multiple of 16, so both of a thread's rows have the same swizzle.
  const u32 own = (row + m_line_of(0)) * BOX_BYTES + m_line_of(0) * 16, byte = col * B::Type::BITS / 8;
  const u8* chunk = reinterpret_cast<const u8*>(&box) + (own ^ byte / 16 * 16);
  Fragment codes;
  UNROLL for (u32 line = 0; line < 2; ++line, chunk += 8 * BOX_BYTES) {
    if constexpr (B::Type::BITS == 4) {
      const uint2 half = reinterpret_cast<const uint2*>(chunk)[byte / 8 % 2];
      codes.words[line] = half.x, codes.words[2 + line] = half.y;
    } else {
      const u16* pairs = reinterpret_cast<const u16*>(chunk) + lane_id() % 4;
      codes.words[line] = pairs[0], codes.words[2 + line] = pairs[4];
    }
  }
  return codes;
}

// The first step from codes to a fragment. `folded` is what its factors were made with, and the same in all lanes.
template <u32 COUNT> DEVICE void widen(Fragment (&fragments)[COUNT], bool folded) {
  const auto for_each_pair = [&](auto change) {
    UNROLL for (Fragment& fragment : fragments) { UNROLL for (u32& pair : fragment.words) pair = change(pair); }
  };
  for_each_pair([](u32 codes) { return Format::widen(codes); });
  if (!folded) for_each_pair([](u32 tiny) { return TinyPair::restored(tiny); });
}

// The second step, which gives a fragment of B.
DEVICE Fragment scaled(Fragment fragment, Format::Factors factors) {
  if (!B::K_MAJOR && BLOCKS_ALONG_K) fragment = transposed(fragment);
  UNROLL for (u32 w = 0; w < 4; w += 2) {
    fragment.words[w] = Format::scale<0>(fragment.words[w], factors);
    fragment.words[w + 1] = Format::scale<1>(fragment.words[w + 1], factors);
  }
  return BLOCKS_ALONG_K ? fragment : transposed(fragment);
}
