// The mainloops whose operands both stay in shared memory. Weights are on wgmma's M side, and rows on its N side.
//
// Each sums a row exactly as the grouped GEMM does: the same instructions, up K from 0, with the same promotion. That is
// what gives a token the same bits in decode and in prefill. A mainloop has:
//
//   begin(p, tile)                    before the tile's first stage
//   multiply(p, tile, accumulators)   adds the product to them
#pragma once
#include "moe/decode/shared_storage.cuh"

// What `Wgmma` wants to know of an operand.
template <class T, bool IS_K_MAJOR = true> struct SharedOperand {
  using Type = T;
  static constexpr bool K_MAJOR = IS_K_MAJOR;
};

// A consumer's end of the pipeline.
class StageReader {
 public:
  DEVICE StageReader(SharedStorage& shared, u32 consumer)
      : shared(shared),
        consumer(consumer),
        weights(reinterpret_cast<Box*>(&shared.stages[0].weights[consumer])),
        tokens(reinterpret_cast<Box*>(shared.stages[0].tokens)) {}

  // Tiles are multiples of this high.
  static constexpr u32 M_STEP = 16;

  DEVICE void begin(const Params&, const Tile&) {}

 protected:
  DEVICE Stage& wait() {
    shared.pipeline.consumer_wait(state);
    return shared.stages[state.index];
  }

  DEVICE void release() {
    arrive_as_warp(shared.pipeline.empty[state.index]);
    state.advance();
  }

  // The descriptor for the `step`-th instruction on a slab of tokens.
  DEVICE u64 tokens_at(u32 slab, u32 step) const { return tokens.at(offset() + slab * (sizeof(Slab) / 16), step); }

  // Multiplies the stage's box of weights by its first slab, both of type T, and waits for that.
  template <class Tokens, bool FRESH, u32 COUNT> DEVICE void multiply_stage(float (&sums)[COUNT]) {
    using Instruction = Wgmma<SharedOperand<WEIGHT_TYPE, !TRANSPOSED>, SharedOperand<Tokens>>;
    wgmma_fence();
    Instruction::template issue<2 * COUNT, FRESH>(sums, weights.at(offset(), 0), tokens_at(0, 0), !FRESH);
    UNROLL for (u32 step = 1; step < WGMMAS_PER_BOX; ++step) {
      Instruction::template issue<2 * COUNT, false>(sums, weights.at(offset(), step), tokens_at(0, step), 1);
    }
    wgmma_commit();
    wgmma_wait<0>();
    fence_operands<COUNT>(sums);
  }

  SharedStorage& shared;
  const u32 consumer;
  PipelineState<STAGES> state;

 private:
  DEVICE u32 offset() const { return state.index * u32(sizeof(Stage) / 16); }

  const SmemDescriptor<!TRANSPOSED> weights;
  const SmemDescriptor<true> tokens;
};

// For 16-bit weights. Memory is far slower than the tensor core, so a stage is given back as early as it can be.
class DirectMainloop : public StageReader {
 public:
  using StageReader::StageReader;

  template <u32 COUNT> DEVICE void multiply(const Params& p, const Tile&, float (&accumulators)[COUNT]) {
    NO_UNROLL for (u32 left = k_blocks_of(p); left > 0; --left) {
      wait();
      fence_async_shared();
      multiply_stage<TYPE, false>(accumulators);
      release();
    }
  }
};

// A reader that also finds the scales of this thread's two lines.
class ScaledReader : public StageReader {
 public:
  using StageReader::StageReader;

  DEVICE void begin(const Params& p, const Tile& tile) {
    UNROLL for (u32 line = 0; line < 2; ++line) lines[line] = {p, tile, consumer, own_line(2 * line)};
  }

 protected:
  DEVICE ScaleStage& scales() const { return shared.scales(state.index); }

  // The bits of a line's `index`-th scale in the stage, which holds `k_block`.
  DEVICE u32 scale_at(u32 line, u32 k_block, u32 index = 0) const {
    return scales().lines[consumer][own_line(2 * line)].at(lines[line].skew(k_block), index);
  }

 private:
  LineScales lines[2];
};

// For FP8 weights by FP8 tokens.
class CastMainloop : public ScaledReader {
 public:
  using ScaledReader::ScaledReader;

  template <u32 COUNT> DEVICE void multiply(const Params& p, const Tile& tile, float (&accumulators)[COUNT]) {
    NO_UNROLL for (u32 k_block = 0; k_block < k_blocks_of(p); ++k_block) {
      wait();
      float partial[COUNT];
      const float of_lines[2] = {Scale::decode(scale_at(0, k_block), 0), Scale::decode(scale_at(1, k_block), 0)};
      multiply_stage<E4M3, true>(partial);
      UNROLL for (u32 i = 0; i < COUNT; ++i) {
        const float of_row = scales().rows[n_line_of(i)], of_line = of_lines[i / 2 % 2];
        accumulators[i] = METHOD == Method::CastByLines ? fmaf(partial[i] * of_line, of_row, accumulators[i])
                                                        : fmaf(partial[i], of_row * of_line, accumulators[i]);
      }
      release();
    }
  }
};
