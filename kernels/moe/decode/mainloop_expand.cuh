// The mainloops for narrow weights under 16-bit tokens, which expand the weights in registers.
//
// They take mma.sync. With so few rows the tensor core has little to do, and what counts is that each warp runs on its
// own, with no fence and no wait, so that the expansion keeps the integer units busy.
#pragma once
#include "common/expand.cuh"
#include "moe/decode/mainloops.cuh"

// d[16 x 8] += a * b^T, where `b0` and `b1` have the halves of K.
template <class T> DEVICE void mma_n8(float* d, const Fragment& a, u32 b0, u32 b1) {
#define MMA_N8(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32" type type                      \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<T, BF16>)
    MMA_N8(".bf16");
  else
    MMA_N8(".f16");
}

// The line that this lane names to ldmatrix, for a fragment of its warp's 16. The chunk is the next from lane 16 on.
DEVICE u32 fragment_line() { return warp_id() % (WARPGROUP / WARP) * 16 + lane_id() % 16; }

// For FP8 weights. A k-block's codes are multiplied as they are, and its sums are scaled in F32.
class Fp8Mainloop : public ScaledReader {
 public:
  using ScaledReader::ScaledReader;
  static constexpr u32 M_STEP = 8;

  template <u32 COUNT> DEVICE void multiply(const Params& p, const Tile&, float (&accumulators)[COUNT]) {
    NO_UNROLL for (u32 k_block = 0; k_block < k_blocks_of(p); ++k_block) {
      Stage& stage = wait();
      float partial[COUNT] = {};
      UNROLL for (u32 k = 0; k < BLOCK_K; k += 32) multiply_run(stage, k, partial);
      const float scales[2] = {Scale::decode(scale_at(0, k_block), 0), Scale::decode(scale_at(1, k_block), 0)};
      UNROLL for (u32 i = 0; i < COUNT; ++i) accumulators[i] = fmaf(partial[i], scales[i / 2 % 2], accumulators[i]);
      release();
    }
  }

 private:
  // Two steps from `k`. ldmatrix gives a thread four neighbouring codes of each, so it takes the same four of a token.
  template <u32 COUNT> DEVICE void multiply_run(Stage& stage, u32 k, float (&sums)[COUNT]) {
    const Fragment codes = ldmatrix<false>(stage.weights[consumer].chunk(fragment_line(), k / 16 + lane_id() / 16));
    UNROLL for (u32 step = 0; step < 2; ++step) {
      Fragment weights;
      UNROLL for (u32 w = 0; w < 4; ++w) weights.words[w] = widen(codes.words[2 * step + w % 2] >> w / 2 * 16);
      UNROLL for (u32 first = 0; first < COUNT; first += 4) {
        const u32 index = k % SLAB_K / 8 + 2 * step + lane_id() % 4 / 2;
        const uint4& chunk = stage.tokens[k / SLAB_K].chunk(2 * first + lane_id() / 4, index);
        const uint2 tokens = reinterpret_cast<const uint2*>(&chunk)[lane_id() % 2];
        mma_n8<TYPE>(sums + first, weights, tokens.x, tokens.y);
      }
    }
  }

  // BF16 holds every code, so there is nothing to round.
  static DEVICE u32 widen(u32 codes) {
    const float2 values = decode_pair<WEIGHT_TYPE>(codes);
    return is_same<TYPE, BF16> ? __byte_perm(as_bits(values.x), as_bits(values.y), 0x7632)
                               : TYPE::encode({values.x, values.y});
  }
};

// What the codes of one stage are multiplied by. The four lanes of a quad have the same two lines, so each prepares the
// factors of one slab.
class Fp4Factors {
 public:
  static constexpr bool IS_MX = is_same<Scale, E8M0>;
  static constexpr u32 LENGTH = IS_MX ? 32 : 16, IN_SLAB = SLAB_K / LENGTH;

  // `scale_at(line, index)` gives the bits of the stage's scales.
  template <class ScaleAt> DEVICE explicit Fp4Factors(ScaleAt scale_at) {
    u32 codes[IN_SLAB][2], largest = 0;
    UNROLL for (u32 i = 0; i < IN_SLAB; ++i) {
      UNROLL for (u32 line = 0; line < 2; ++line) {
        codes[i][line] = scale_at(line, lane_id() % 4 * IN_SLAB + i);
        largest = max(largest, codes[i][line]);
      }
    }
    UNROLL for (u32 i = 0; i < IN_SLAB; ++i) held[i] =
        (IS_MX ? Mxfp4Factors::folded : Nvfp4Factors::folded)(codes[i][0], codes[i][1]);
    is_folded = !IS_MX || __all_sync(ALL_LANES, Mxfp4Factors::can_fold(largest));
    if (!is_folded) UNROLL for (u32 i = 0; i < IN_SLAB; ++i) held[i] = Mxfp4Factors::plain(codes[i][0], codes[i][1]);
  }

  // Both lines' factors for the block at `k` of a slab.
  DEVICE u32 at(u32 slab, u32 k) const { return __shfl_sync(ALL_LANES, held[k / LENGTH], slab, 4); }

  bool is_folded;

 private:
  u32 held[IN_SLAB];
};

// For MXFP4 and NVFP4. Each step takes the K that it takes in the grouped GEMM, so the sums have the same bits.
class Fp4Mainloop : public ScaledReader {
 public:
  using ScaledReader::ScaledReader;
  static constexpr u32 M_STEP = 8;

  DEVICE void begin(const Params& p, const Tile& tile) {
    ScaledReader::begin(p, tile);
    const StoredScaleView<Scale> view = p.scales[consumer].of_group<Scale>(tile.expert, p.lines);
    UNROLL for (u32 line = 0; !Fp4Factors::IS_MX && line < 2; ++line) {
      tensor_scales[line] = view.tensor_scale(min(tile.first_line(p, consumer) + own_line(2 * line), p.lines - 1));
    }
  }

  template <u32 COUNT> DEVICE void multiply(const Params& p, const Tile&, float (&accumulators)[COUNT]) {
    NO_UNROLL for (u32 k_block = 0; k_block < k_blocks_of(p); ++k_block) {
      Stage& stage = wait();
      const Fp4Factors factors([&](u32 line, u32 index) { return scale_at(line, k_block, index); });
      const u32 slabs = min(ceil_div(p.input.cols - k_block * BLOCK_K, SLAB_K), SLABS);
      if (slabs == SLABS && factors.is_folded) {
        UNROLL for (u32 slab = 0; slab < SLABS; ++slab) multiply_slab(stage, slab, factors, true, accumulators);
      } else {
        NO_UNROLL for (u32 slab = 0; slab < slabs; ++slab)
            multiply_slab(stage, slab, factors, factors.is_folded, accumulators);
      }
      release();
    }
    UNROLL for (u32 i = 0; !Fp4Factors::IS_MX && i < COUNT; ++i) accumulators[i] *=
        tensor_scales[i / 2 % 2] * Nvfp4Factors::REST;
  }

 private:
  template <u32 COUNT>
  DEVICE void multiply_slab(Stage& stage, u32 slab, const Fp4Factors& factors, bool is_folded, float (&sums)[COUNT]) {
    UNROLL for (u32 k = 0; k < SLAB_K; k += 32) {
      const u32 first = factors.at(slab, k), second = Fp4Factors::IS_MX ? first : factors.at(slab, k + 16);
      Fragment weights[2];
      expand_line<0>(stage, slab * SLAB_K + k, {first, second}, is_folded, weights);
      expand_line<1>(stage, slab * SLAB_K + k, {first, second}, is_folded, weights);
      UNROLL for (u32 top = 0; top < 2 * COUNT; top += 8) {
        const Fragment tokens = ldmatrix<false>(stage.tokens[slab].chunk(top + lane_id() % 8, k / 8 + lane_id() / 8));
        mma_n8<TYPE>(sums + top / 2, weights[0], tokens.words[0], tokens.words[1]);
        mma_n8<TYPE>(sums + top / 2, weights[1], tokens.words[2], tokens.words[3]);
      }
    }
  }

  // One of this thread's lines, in the fragments of the two steps from `k`.
  template <u32 LINE>
  DEVICE void expand_line(Stage& stage, u32 k, uint2 factors, bool is_folded, Fragment (&weights)[2]) {
    const uint4 chunk = stage.weights[consumer].chunk(own_line(2 * LINE), k / 32);
    const u32 words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
    UNROLL for (u32 w = 0; w < 4; ++w) {
      const u32 tiny = TinyPair::of_byte(words[w], lane_id() % 4),
                factor = repeated<LINE>(w < 2 ? factors.x : factors.y);
      weights[w / 2].words[2 * (w % 2) + LINE] =
          pair_as<TYPE>(multiply_pairs(is_folded ? tiny : TinyPair::restored(tiny), factor));
    }
  }

  float tensor_scales[2];
};
