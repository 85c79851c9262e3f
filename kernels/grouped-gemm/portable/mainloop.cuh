// The mainloop. While a step is multiplied, the next one's fragments are read and later k-blocks are copied. The block
// syncs once for each k-block, before its last step, whose fragments are in registers by then.
#pragma once
#include "grouped-gemm/block_scales.cuh"
#include "grouped-gemm/portable/promotion.cuh"

// The policies of one operand: see `loaders.cuh` and `readers.cuh`.
template <class ItsLoader, class ItsReader> struct OperandPolicy {
  using Loader = ItsLoader;
  using Reader = ItsReader;
};

template <class PolicyA, class PolicyB, u32 DEPTH> class Mainloop {
  using LoaderA = typename PolicyA::Loader;
  using LoaderB = typename PolicyB::Loader;
  using ReaderA = typename PolicyA::Reader;
  using ReaderB = typename PolicyB::Reader;
  static_assert(ReaderA::PARTS == ReaderB::PARTS);

 public:
  struct Stage {
    typename LoaderA::Stage a;
    typename LoaderB::Stage b;
  };

  using Stages = Stage[DEPTH];

  DEVICE Mainloop(const Params& p, Stages& stages, const WorkTile& tile)
      : tensor_scales(p, tile.problem),
        stages(stages),
        k(tile.problem.k),
        load_a(p, p.a, tile.problem, tile.row, tile.problem.m),
        load_b(p, p.b, tile.problem, tile.col, tile.problem.n),
        read_a(warp_row()),
        read_b(warp_col()),
        promotion(p, tile) {}

  // Starts the first copies.
  DEVICE void start() {
    NO_UNROLL for (u32 k_block = 0; k_block < DEPTH - 1; ++k_block) {
      load_a.copy(stages[k_block].a, k_block), load_b.copy(stages[k_block].b, k_block);
      commit_copies();
    }
  }

  // Adds the product to this warp's first STRIPS of rows. With none, the warp only copies.
  template <u32 STRIPS> DEVICE void multiply(Accumulators& accumulators) {
    Stage *current = &stages[0], *vacant = &stages[DEPTH - 1];
    await(*current);
    Step step = read<STRIPS>(*current, 0);
    NO_UNROLL for (u32 k_block = 0; k_block < ceil_div(k, BLOCK_K); ++k_block) {
      Accumulators partial = {};
      if (tensor_scales.turns_at(k_block * BLOCK_K)) change_unit(accumulators);
      if (PROMOTES && STRIPS > 0) promotion.fetch(k_block);
      UNROLL for (u32 index = 0; index < STEPS; ++index) {
        // Token counts are ragged, and half of their last k-block is often zeros.
        if (PASS == Pass::Wgrad && !PROMOTES && index == STEPS / 2 && k <= k_block * BLOCK_K + BLOCK_K / 2) break;
        if (index == STEPS - 1) {
          vacant = current;
          current = current == &stages[DEPTH - 1] ? &stages[0] : current + 1;
          await(*current);
        }
        const Step next = read<STRIPS>(*current, (index + 1) % STEPS);
        if (index == 0) load_a.copy(vacant->a, k_block + DEPTH - 1);
        if (index == STEP_OF_B) load_b.copy(vacant->b, k_block + DEPTH - 1), commit_copies();
        multiply<STRIPS>(step, PROMOTES ? partial : accumulators);
        step = next;
      }
      if constexpr (PROMOTES && STRIPS > 0) promotion.apply<STRIPS>(partial, accumulators);
    }
    // The copies past the last k-block still write their zeros.
    await_copies<0>();
  }

  const TensorScales tensor_scales;

 private:
  // Copies are spread over two steps, unless they are wanted within the same k-block.
  static constexpr u32 STEP_OF_B = DEPTH > 2;

  struct Step {
    typename ReaderA::Raw a[ROW_STRIPS];
    typename ReaderB::Raw b[COL_STRIPS];
  };

  DEVICE void change_unit(Accumulators& accumulators) const {
    UNROLL for (auto& strip : accumulators) UNROLL for (float& sum : strip) sum *= tensor_scales.ratio();
  }

  DEVICE void await(Stage& stage) {
    await_copies<DEPTH - 2>();
    load_a.finish(stage.a), load_b.finish(stage.b);
    sync_named<THREADS>(0);
  }

  template <u32 STRIPS> DEVICE Step read(const Stage& stage, u32 index) const {
    Step step = {};
    if constexpr (STRIPS > 0) {
      UNROLL for (u32 strip = 0; strip < STRIPS; ++strip) step.a[strip] = read_a.read(stage.a, strip, index);
      UNROLL for (u32 strip = 0; strip < COL_STRIPS; ++strip) step.b[strip] = read_b.read(stage.b, strip, index);
    }
    return step;
  }

  template <u32 STRIPS> DEVICE void multiply(const Step& step, Accumulators& sums) const {
    if constexpr (STRIPS > 0) {
      UNROLL for (u32 part = 0; part < ReaderA::PARTS; ++part) {
        Fragment rows[STRIPS];
        UNROLL for (u32 i = 0; i < STRIPS; ++i) rows[i] = read_a.fragment(step.a[i], part);
        UNROLL for (u32 j = 0; j < COL_STRIPS; ++j) {
          const Fragment cols = read_b.fragment(step.b[j], part);
          UNROLL for (u32 i = 0; i < STRIPS; ++i) {
            mma<typename ReaderA::Type, typename ReaderB::Type>(&sums[i][8 * j], rows[i], cols);
          }
        }
      }
    }
  }

  Stages& stages;
  const u32 k;
  LoaderA load_a;
  LoaderB load_b;
  const ReaderA read_a;
  const ReaderB read_b;
  Promotion promotion;
};
