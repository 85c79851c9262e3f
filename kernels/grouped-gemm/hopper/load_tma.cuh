// The loaders that fill a stage by TMA. One is made for each operand of each tile, and has:
//
//   bytes()                   what lands in this block's stage, for each k-block
//   load(stage, i, barrier)   starts the copies of the tile's `i`-th k-block, from one thread
#pragma once
#include "grouped-gemm/hopper/load_codes.cuh"
#include "grouped-gemm/hopper/load_saved.cuh"

// Beside four-bit weights, whole boxes of a few tokens would be most of what L2 delivers. A list has no descriptors for less.
constexpr u32 A_BOX_ROWS = EXPANDS && BLOCK_M == BOX_ROWS && M_STEP == 16 && !A::LISTED ? 16 : BOX_ROWS;

// The blocks of a cluster need the same boxes of A, so each loads its share and multicasts it. A low tile's last
// box runs into the next group, whose rows only feed accumulators that are dropped.
class TmaLoaderA {
 public:
  DEVICE TmaLoaderA(const Params& p, const WorkTile& tile)
      : tile(tile), view(p.a, p.a_map, tile.problem), boxes(ceil_div(tile.rows, A_BOX_ROWS)) {}

  DEVICE u32 bytes() const { return K_BOXES * boxes * A_BOX_ROWS * BOX_BYTES; }

  DEVICE void load(Stage& stage, u32 i, Barrier& full) const {
    NO_UNROLL for (u32 box = (cluster_rank() + i) % CLUSTER; box < boxes; box += CLUSTER) {
      UNROLL for (u32 j = 0; j < K_BOXES; ++j) {
        Box& target = *reinterpret_cast<Box*>(stage.a[0].chunks + j * BLOCK_M + box * A_BOX_ROWS);
        tma_load<CLUSTER>(target, view.map, view.at(tile.row + box * A_BOX_ROWS, k_at(tile, i) + j * BOX_K), full);
      }
    }
  }

 private:
  const WorkTile& tile;
  const TmaView<A::STORAGE, A::K_MAJOR> view;
  const u32 boxes;
};

// No other tile needs the B of a group that is one tile high.
DEVICE CacheHint weights_hint(const WorkTile& tile) {
  return tile.rows == tile.problem.m ? CacheHint::EvictFirst : CacheHint::EvictNormal;
}

class TmaLoaderB {
 public:
  DEVICE TmaLoaderB(const Params& p, const WorkTile& tile)
      : tile(tile), view(p.b, p.b_map, tile.problem), hint(weights_hint(tile)) {}

  DEVICE u32 bytes() const { return sizeof(Stage::b); }

  DEVICE void load(Stage& stage, u32 i, Barrier& full) const {
    UNROLL for (u32 box = 0; box < BLOCK_N / BOX_ROWS; ++box) {
      tma_load<1>(stage.b[box], view.map, view.at(column_of(tile, box * BOX_ROWS), k_at(tile, i)), full, hint);
    }
  }

 private:
  const WorkTile& tile;
  const TmaView<B::STORAGE, B::K_MAJOR> view;
  const CacheHint hint;
};

// Stands in for an operand that other warps bring.
struct NoLoader {
  DEVICE NoLoader(const Params&, const WorkTile&) {}
  DEVICE u32 bytes() const { return 0; }
  DEVICE void load(Stage&, u32, Barrier&) const {}
};

template <class LoaderA, class LoaderB> class TmaProducer {
 public:
  DEVICE void load(const Params& p, SharedStorage& shared, const WorkTile& tile) {
    const LoaderA a(p, tile);
    const LoaderB b(p, tile);
    NO_UNROLL for (u32 i = 0; i < k_blocks_of(tile); ++i, state.advance()) {
      if (EXPANDS && GATHERS && i % CODE_K_BLOCKS == 0) codes.load_stage(p, shared, tile, k_at(tile, i));
      shared.stage_pipeline.producer_acquire(state);
      if (!elect_one()) continue;
      Barrier& full = shared.stage_pipeline.full[state.index];
      full.arrive_expecting(a.bytes() + b.bytes());
      b.load(shared.stages[state.index], i, full);
      a.load(shared.stages[state.index], i, full);
      if constexpr (RELAYS) a.relay(shared, state);
    }
    NO_UNROLL for (u32 i = 0; i < saved_stages_of(tile); ++i, state.advance()) {
      shared.stage_pipeline.producer_acquire(state);
      if (!elect_one()) continue;
      SavedStage::at(shared, state.index).load(p, tile, i, shared.stage_pipeline.full[state.index]);
      if constexpr (RELAYS) a.relay_nothing(shared, state);
    }
  }

 private:
  PipelineState<STAGES> state;
  CodeProducer codes;
};
