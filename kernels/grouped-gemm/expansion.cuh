// A narrow B under a 16-bit A: how its codes and scales become 16-bit pairs. Both kernels use it.
#pragma once
#include "common/expand.cuh"
#include "grouped-gemm/scale_view.cuh"

constexpr bool B_COLUMNWISE = EXPANSION == Expansion::Mxfp8Columnwise || EXPANSION == Expansion::Nvfp4Columnwise;
constexpr bool IS_MXFP8 = EXPANSION == Expansion::Mxfp8 || EXPANSION == Expansion::Mxfp8Columnwise;
constexpr bool IS_NVFP4 = EXPANSION == Expansion::Nvfp4 || EXPANSION == Expansion::Nvfp4Columnwise;

// A format has:
//
//   LENGTH, Scale           the codes that share a scale, and its type
//   factors(a, b, folded)   what the scales of a thread's two lines turn into
//   widen(codes, i)         the first step for the `i`-th pair of a word, which needs no scale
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
  static DEVICE u32 widen(u32 codes, u32 i) { return TinyPair::of_byte(codes, i); }
};

struct Nvfp4Format : Bf16Factors {
  static constexpr u32 LENGTH = 16;
  using Scale = u8;
  static DEVICE Factors factors(u32 a, u32 b, bool) { return Nvfp4Factors::folded(a, b); }
  static DEVICE u32 widen(u32 codes, u32 i) { return TinyPair::of_byte(codes, i); }
};

struct Mxfp8Format : Bf16Factors {
  static constexpr u32 LENGTH = 32;
  using Scale = u8;
  static DEVICE Factors factors(u32 a, u32 b, bool) { return Mxfp4Factors::plain(a, b); }
  static DEVICE u32 widen(u32 codes, u32 i) { return expand_fp8<BF16, B::Type>(codes >> 16 * i, 1); }
};

// FP8 under scales of type S. Their products with the codes are not exact in 16 bits, so they are taken in F32.
template <class S> struct Fp8Format {
  static constexpr u32 LENGTH = 128;
  using Scale = Bits<S>;
  using Factors = u64;
  static DEVICE Factors factors(u32 a, u32 b, bool) {
    return as_bits(S::decode(a, 0)) | u64(as_bits(S::decode(b, 0))) << 32;
  }
  static DEVICE u32 widen(u32 codes, u32 i) { return codes >> 16 * i; }
  template <u32 LINE> static DEVICE u32 scale(u32 codes, Factors factors) {
    return expand_fp8<A::Type, B::Type>(codes, as_float(factors >> 32 * LINE));
  }
};

using Format = Either<
    EXPANSION == Expansion::Mxfp4, Mxfp4Format,
    Either<IS_NVFP4, Nvfp4Format, Either<IS_MXFP8, Mxfp8Format, Fp8Format<Either<B::STORED, B::StoredScale, F32>>>>>;

// Whether blocks run along K. If not, each place along K has a line of scales.
constexpr bool BLOCKS_ALONG_K = B::K_MAJOR || B_COLUMNWISE;
