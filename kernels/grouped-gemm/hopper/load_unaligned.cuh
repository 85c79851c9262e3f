// The warpgroup that loads both operands where TMA cannot address one of them: see `realign.cuh`. Each warp takes every
// fourth half of a box, and shifts one k-block into place while the next ones are in flight.
#pragma once
#include "grouped-gemm/hopper/shared_storage.cuh"
#include "grouped-gemm/realign.cuh"

// Those of each stage follow `SharedStorage`.
struct StageSpares {
  Spares a[BLOCK_M / WARP], b[BLOCK_N / WARP];
};
static_assert(!REALIGNS || sizeof(SharedStorage) + STAGES * sizeof(StageSpares) <= SHARED_BYTES);

// A consumer holds a stage until the next one is full, so two stages are never in flight.
constexpr u32 IN_FLIGHT = STAGES - 2;

// One warp's share of an operand of a tile, which has up to LINES of them from `first_line` on.
template <class Traits, u32 LINES> class UnalignedLoader {
 public:
  DEVICE UnalignedLoader(const Source<Traits>& source, u32 warp, u32 first_line, u32 lines)
      : source(source), warp(warp), first_line(first_line), lines(lines) {}

  // Starts loading where Gathered rows lie, for the `copy` at `k`.
  DEVICE void fetch_indices(u32 k) {
    UNROLL for (u32 turn = 0; Traits::GATHERED && turn < TURNS; ++turn) {
      indices[turn] = source.index_of(row_at(turn, k) + lane_id());
    }
  }

  DEVICE void copy(Box* boxes, Spares* spares, u32 k) const {
    NO_UNROLL for (u32 turn = 0; turn < TURNS && line_at(turn) < lines; ++turn) {
      const u32 col = Traits::K_MAJOR ? k : first_line + line_at(turn), index = turn ? indices[TURNS - 1] : indices[0];
      UnalignedRows<Traits>(boxes, spares, half_at(turn)).copy(source, row_at(turn, k), index, col);
    }
  }

  DEVICE void realign(Box* boxes, Spares* spares) const {
    NO_UNROLL for (u32 turn = 0; turn < TURNS && line_at(turn) < lines; ++turn) {
      UnalignedRows<Traits>(boxes, spares, half_at(turn)).realign();
    }
  }

 private:
  static constexpr u32 TURNS = ceil_div(LINES, WARPGROUP);
  static_assert(TURNS <= 2);

  DEVICE u32 half_at(u32 turn) const { return turn * REALIGNING_WARPS + warp; }
  DEVICE u32 line_at(u32 turn) const { return Traits::K_MAJOR ? half_at(turn) * WARP : half_at(turn) / 2 * BOX_ROWS; }
  DEVICE u32 row_at(u32 turn, u32 k) const {
    return Traits::K_MAJOR ? first_line + line_at(turn) : k + warp % 2 * WARP;
  }

  const Source<Traits> source;
  const u32 warp, first_line, lines;
  u32 indices[TURNS] = {};
};

template <class TraitsA, class TraitsB> class UnalignedProducer {
 public:
  DEVICE UnalignedProducer(SharedStorage& shared, u32 warp)
      : spares(reinterpret_cast<StageSpares*>(&shared + 1)), warp(warp) {}

  DEVICE void load(const Params& p, SharedStorage& shared, const WorkTile& tile) {
    const Problem& problem = tile.problem;
    UnalignedLoader<TraitsA, BLOCK_M> a({p, p.a, problem, problem.m}, warp, tile.row, tile.rows);
    UnalignedLoader<TraitsB, BLOCK_N> b({p, p.b, problem, problem.n}, warp, tile.col,
                                        left_of(problem.n, tile.col, BLOCK_N));
    a.fetch_indices(k_at(tile, 0)), b.fetch_indices(k_at(tile, 0));

    NO_UNROLL for (u32 i = 0, landed = filling.index; i < k_blocks_of(tile) + IN_FLIGHT; ++i) {
      if (i < k_blocks_of(tile)) {
        shared.stage_pipeline.producer_acquire(filling);
        b.copy(shared.stages[filling.index].b, spares[filling.index].b, k_at(tile, i));
        a.copy(shared.stages[filling.index].a, spares[filling.index].a, k_at(tile, i));
        filling.advance();
        if (!A::K_MAJOR) a.fetch_indices(k_at(tile, i + 1)), b.fetch_indices(k_at(tile, i + 1));
      }
      commit_copies();
      if (i < IN_FLIGHT) continue;

      await_copies<IN_FLIGHT>();
      __syncwarp();
      b.realign(shared.stages[landed].b, spares[landed].b);
      a.realign(shared.stages[landed].a, spares[landed].a);
      fence_async_shared();
      arrive_as_warp(shared.stage_pipeline.full[landed]);
      landed = landed + 1 < STAGES ? landed + 1 : 0;
    }
  }

 private:
  StageSpares* const spares;
  const u32 warp;
  PipelineState<STAGES> filling;
};
