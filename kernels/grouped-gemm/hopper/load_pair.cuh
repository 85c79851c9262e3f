// The loader for weights that are two tensors of one shape, such as a gate and an up projection. Their output features
// follow each other: along N in the forward pass, and along K in dgrad. Each has whole boxes of them.
#pragma once
#include "grouped-gemm/hopper/load_tma.cuh"

class PairLoaderB {
 public:
  DEVICE PairLoaderB(const Params& p, const WorkTile& tile)
      : tile(tile),
        first(p.b, p.b_map, tile.problem),
        second(second_of(p), p.second_b_map, tile.problem),
        hint(weights_hint(tile)) {}

  DEVICE u32 bytes() const { return sizeof(Stage::b); }

  DEVICE void load(Stage& stage, u32 i, Barrier& full) const {
    const u32 half = (ALONG_N ? tile.problem.n : tile.problem.k) / 2;
    UNROLL for (u32 box = 0; box < BLOCK_N / BOX_ROWS; ++box) {
      u32 line = column_of(tile, box * BOX_ROWS), k = k_at(tile, i);
      u32& feature = ALONG_N ? line : k;
      if (feature < half) {
        tma_load<1>(stage.b[box], first.map, first.at(line, k), full, hint);
      } else {
        feature -= half;
        tma_load<1>(stage.b[box], second.map, second.at(line, k), full, hint);
      }
    }
  }

 private:
  static constexpr bool ALONG_N = PASS == Pass::Forward;

  // Only its descriptors differ from the first's.
  static DEVICE Operand second_of(const Params& p) {
    Operand second = p.b;
    second.maps = p.second_b_maps;
    return second;
  }

  const WorkTile& tile;
  const TmaView<B::STORAGE, B::K_MAJOR> first, second;
  const CacheHint hint;
};
