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
DEVICE u32 fragment_line() { return warp_id() % CONSUMER_WARPS * 16 + lane_id() % 16; }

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

// What the codes of one stage are multiplied by. The four lanes of a quad have the same two lines, so each prepares a
// quarter of their factors. A run is 32 of K: one block of MXFP4, or an even and an odd one of NVFP4.
class Fp4Factors {
 public:
  static constexpr bool IS_MX = is_same<Scale, E8M0>;

  // `scale_at(line, block)` gives the bits of the stage's scales.
  template <class ScaleAt> DEVICE explicit Fp4Factors(ScaleAt scale_at) {
    const u32 member = lane_id() % 4;
    u32 codes[HELD][2], largest = 0;
    UNROLL for (u32 i = 0; i < HELD; ++i) {
      UNROLL for (u32 line = 0; line < 2; ++line) {
        codes[i][line] = scale_at(line, IS_MX ? member * HELD + i : 2 * (member % 2 * HELD + i) + member / 2);
        largest = max(largest, codes[i][line]);
      }
      held[i] = (IS_MX ? Mxfp4Factors::folded : Nvfp4Factors::folded)(codes[i][0], codes[i][1]);
    }
    is_folded = !IS_MX || __all_sync(ALL_LANES, Mxfp4Factors::can_fold(largest));
    if (!is_folded) UNROLL for (u32 i = 0; i < HELD; ++i) held[i] = Mxfp4Factors::plain(codes[i][0], codes[i][1]);
  }

  // Both lines' factors for one half of one of a slab's two runs.
  DEVICE u32 at(u32 slab, u32 run, u32 half) const {
    if (IS_MX) return __shfl_sync(ALL_LANES, held[run], slab, 4);
    // A plain choice would become an index, and put them in local memory.
    const u32 is_odd = -(slab % 2), own = held[run] & ~is_odd | held[HELD - 2 + run] & is_odd;
    return __shfl_sync(ALL_LANES, own, slab / 2 + 2 * half, 4);
  }

  bool is_folded;

 private:
  static constexpr u32 HELD = IS_MX ? 2 : 4;

  u32 held[HELD];
};

// For MXFP4 and NVFP4. Unless it PERMUTES, each step takes the K that it takes in the grouped GEMM, so the sums have the
// same bits.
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
    NO_UNROLL for (i32 left = ceil_div(p.input.cols, SLAB_K); left > 0; left -= SLABS) {
      Stage& stage = wait();
      const Fp4Factors factors([&](u32 line, u32 block) { return scale_at(line, 0, block); });
      if (left >= i32(SLABS) && factors.is_folded) {
        UNROLL for (u32 slab = 0; slab < SLABS; ++slab) multiply_slab(stage, slab, factors, true, accumulators);
      } else {
        NO_UNROLL for (u32 slab = 0; slab < min(u32(left), SLABS); ++slab) {
          multiply_slab(stage, slab, factors, factors.is_folded, accumulators);
        }
      }
      release();
    }
    UNROLL for (u32 i = 0; !Fp4Factors::IS_MX && i < COUNT; ++i) {
      accumulators[i] *= tensor_scales[i / 2 % 2] * Nvfp4Factors::REST;
    }
  }

 private:
  template <u32 COUNT>
  DEVICE void multiply_slab(Stage& stage, u32 slab, const Fp4Factors& factors, bool is_folded, float (&sums)[COUNT]) {
    Fragment pairs[2][2];
    PERMUTES ? pairs_by_words(stage, slab, pairs) : pairs_in_order(stage, slab, pairs);
    UNROLL for (u32 run = 0; run < 2; ++run) {
      // A thread's word lies in one half of the run.
      u32 both = factors.at(slab, run, PERMUTES ? lane_id() % 4 / 2 : 0);
      scale(pairs[run][0], both, is_folded);
      if (!PERMUTES && !Fp4Factors::IS_MX) both = factors.at(slab, run, 1);
      scale(pairs[run][1], both, is_folded);
      UNROLL for (u32 top = 0; top < 2 * COUNT; top += 8) {
        const Fragment tokens = tokens_of(stage.tokens[slab], top, run);
        mma_n8<TYPE>(sums + top / 2, pairs[run][0], tokens.words[0], tokens.words[1]);
        mma_n8<TYPE>(sums + top / 2, pairs[run][1], tokens.words[2], tokens.words[3]);
      }
    }
  }

  // The tiny pairs of a slab's two runs, for two steps each. A thread takes one byte of every word of its lines.
  DEVICE void pairs_in_order(Stage& stage, u32 slab, Fragment (&pairs)[2][2]) const {
    UNROLL for (u32 i = 0; i < 4; ++i) {
      const u32 run = i / 2, line = i % 2;
      const uint4 chunk = stage.weights[consumer].chunk(own_line(2 * line), 2 * slab + run);
      const u32 words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
      UNROLL for (u32 j = 0; j < 4; ++j) pairs[run][j / 2].words[j % 2 * 2 + line] =
          TinyPair::of_byte(words[j], lane_id() % 4);
    }
  }

  // Likewise, where it takes one whole word of each line in each run.
  DEVICE void pairs_by_words(Stage& stage, u32 slab, Fragment (&pairs)[2][2]) const {
    const Fragment codes = ldmatrix<false>(stage.weights[consumer].chunk(fragment_line(), 2 * slab + lane_id() / 16));
    UNROLL for (u32 i = 0; i < 4; ++i) {
      const u32 run = i / 2, line = i % 2;
      UNROLL for (u32 j = 0; j < 4; ++j) pairs[run][j / 2].words[j % 2 * 2 + line] =
          TinyPair::of_word(codes.words[i], j);
    }
  }

  static DEVICE void scale(Fragment& pairs, u32 factors, bool is_folded) {
    UNROLL for (u32 w = 0; w < 4; ++w) {
      const u32 pair = is_folded ? pairs.words[w] : TinyPair::restored(pairs.words[w]);
      pairs.words[w] = pair_as<TYPE>(multiply_pairs(pair, w % 2 ? repeated<1>(factors) : repeated<0>(factors)));
    }
  }

  // The eight tokens from `top`, in the two steps of a run.
  static DEVICE Fragment tokens_of(Slab& tokens, u32 top, u32 run) {
    if (!PERMUTES) return ldmatrix<false>(tokens.chunk(top + lane_id() % 8, 4 * run + lane_id() / 8));
    const auto [a, b, c, d] = tokens.chunk(top + lane_id() / 4, spread(4 * run + lane_id() % 4));
    if (!IS_UP) return {a, b, c, d};
    // Elements j and j + 4 of the eight make a pair, as the codes do.
    return {__byte_perm(a, c, 0x5410), __byte_perm(a, c, 0x7632), __byte_perm(b, d, 0x5410), __byte_perm(b, d, 0x7632)};
  }

  float tensor_scales[2];
};
