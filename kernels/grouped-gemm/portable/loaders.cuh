// Loaders copy an operand's k-blocks to shared memory. All threads make one for each operand of each tile, and it has:
//
//   Stage                   where one k-block of the tile's 128 lines lies
//   copy(stage, k_block)    starts the copies, with zeros outside the operand. The k-blocks come in order, and go on
//                           past the last
//   finish(stage)           follows once this thread's copies have landed, and before the block syncs
#pragma once
#include "grouped-gemm/portable/tile.cuh"
#include "grouped-gemm/realign.cuh"

// 128 bytes of K for each line, or for each 64 lines 64 of K.
struct BoxStage {
  Box boxes[TILE / BOX_ROWS];
};

// The row and the column of the source that a row of a `BoxStage` starts at.
template <class Traits> struct BoxOrigin {
  u32 row, col;

  DEVICE BoxOrigin(u32 first_line, u32 k_block, u32 place)
      : row(Traits::K_MAJOR ? first_line + place : k_block * BLOCK_K + place % BOX_ROWS),
        col(Traits::K_MAJOR ? k_block * BLOCK_K : first_line + place / BOX_ROWS * BOX_ROWS) {}
};

// For rows that are whole, aligned chunks of 16 bytes, or end in zeros up to one. Eight threads copy a row of a box.
template <class Traits> class AlignedLoader {
 public:
  using Stage = BoxStage;

  DEVICE AlignedLoader(const Params& p, const Operand& operand, const Problem& problem, u32 first_line, u32 end_line)
      : source(p, operand, problem, end_line), first_line(first_line) {
    fetch_indices(0);
  }

  DEVICE void copy(Stage& stage, u32 k_block) {
    uint4* const first = &stage.boxes[0].chunk(own_row(), threadIdx.x % 8);
    UNROLL for (u32 run = 0; run < PASSES; run += RUN) {
      const auto [top, left] = BoxOrigin<Traits>(first_line, k_block, run * AT_ONCE);
      const u32 row = top + own_row(), col = left + threadIdx.x % 8 * (16 / Source<Traits>::ELEMENT_BYTES);
      const u32 rows = source.rows_from(row, col);
      const u8* address = source.address(row, col);
      UNROLL for (u32 pass = 0; pass < RUN; ++pass, address += AT_ONCE * source.pitch()) {
        bool exists = pass * AT_ONCE < rows;
        if constexpr (Traits::GATHERED) {
          const u32 gathered = source.gathered_row(row + pass * AT_ONCE, indices[pass]);
          exists &= gathered != NONE;
          address = source.address(gathered, col);
        }
        // The swizzle repeats every eight rows.
        copy_async_or_zero(first[(run + pass) * THREADS], address, exists);
      }
    }
    if (!Traits::K_MAJOR) fetch_indices(k_block + 1);
  }

  DEVICE void finish(Stage&) {}

 private:
  static constexpr u32 AT_ONCE = THREADS / 8, PASSES = TILE / AT_ONCE;
  // The passes that go down the same columns.
  static constexpr u32 RUN = (Traits::K_MAJOR ? TILE : BOX_ROWS) / AT_ONCE;

  static DEVICE u32 own_row() { return threadIdx.x / 8; }

  DEVICE void fetch_indices(u32 k_block) {
    UNROLL for (u32 pass = 0; Traits::GATHERED && pass < RUN; ++pass) {
      indices[pass] = source.index_of(BoxOrigin<Traits>(first_line, k_block, pass * AT_ONCE).row + own_row());
    }
  }

  const Source<Traits> source;
  const u32 first_line;
  u32 indices[RUN];
};

// For rows that start at any element. Four warps take 32 rows each.
template <class Traits, u32 FIRST_WARP> class RealigningLoader {
  static constexpr u32 PARTS = TILE / WARP;

 public:
  struct Stage : BoxStage {
    Spares spares[PARTS];
  };

  DEVICE RealigningLoader(const Params& p, const Operand& operand, const Problem& problem, u32 first_line, u32 end_line)
      : copier({p, operand, problem, end_line}, part(), first_line, end_line - first_line, 0) {
    if (takes_part()) copier.fetch_index(0);
  }

  DEVICE void copy(Stage& stage, u32 k_block) {
    if (!takes_part()) return;
    copier.copy(place_in(stage), k_block * BLOCK_K);
    if (!Traits::K_MAJOR) copier.fetch_index((k_block + 1) * BLOCK_K);
  }

  DEVICE void finish(Stage& stage) {
    __syncwarp();
    if (takes_part()) shift_rows<2>(place_in(stage), place_in(stage).note());
  }

 private:
  static DEVICE u32 part() { return warp_id() - FIRST_WARP; }
  static DEVICE bool takes_part() { return WARPS == PARTS || part() < PARTS; }
  static DEVICE RowsPlace place_in(Stage& stage) { return {stage.boxes, stage.spares, part()}; }

  RowCopier<Traits> copier;
};
