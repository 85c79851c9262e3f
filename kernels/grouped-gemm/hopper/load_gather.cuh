// The two warps that load tokens by index, which Hopper's TMA cannot do. Eight
// lanes copy one row of a box, and the warps take turns at four rows. Their own instructions are what
// limits them, so a row must be whole chunks of 16 bytes.
//
// L2 cannot feed every block a whole A, and these copies have no multicast. So each block of a cluster gathers half of
// A's boxes, and its TMA warp relays them to the other.
#pragma once
#include "common/memory.cuh"
#include "grouped-gemm/hopper/load_saved.cuh"

constexpr u32 A_BOXES = BLOCK_M / BOX_ROWS, B_BOXES = BLOCK_N / BOX_ROWS;

// The boxes of a tile's A that one block gathers.
struct GatherShare {
  static constexpr u32 MOST = ceil_div(A_BOXES, CLUSTER);
  u32 first, boxes;

  DEVICE GatherShare(const WorkTile& tile, u32 rank) {
    const u32 all = ceil_div(tile.rows, BOX_ROWS), each = ceil_div(all, CLUSTER);
    first = CLUSTER > 1 ? rank * each : 0;
    boxes = min(all - first, each);
  }
};

// The TMA warp's loader for a gathered A that the cluster shares.
class RelayLoaderA {
 public:
  DEVICE RelayLoaderA(const Params&, const WorkTile& tile)
      : own(tile, cluster_rank()), received(GatherShare(tile, cluster_rank() ^ 1).boxes) {}

  DEVICE u32 bytes() const { return K_BOXES * received * sizeof(Box); }
  DEVICE void load(Stage&, u32, Barrier&) const {}

  // Waits for this block's boxes, and hands them to the consumers of both blocks.
  DEVICE void relay(SharedStorage& shared, PipelineState<STAGES> state) const {
    shared.gathered[state.index].wait(state.phase);
    fence_async_shared();
    Barrier& full = shared.stage_pipeline.full[state.index];
    UNROLL for (u32 first = 0; first < K_BOXES * A_BOXES; first += A_BOXES) {
      if (own.boxes)
        copy_to_twin(shared.stages[state.index].a + first + own.first, own.boxes, cluster_rank() ^ 1, full);
    }
    full.arrive();
  }

  // For a stage that has no A.
  static DEVICE void relay_nothing(SharedStorage& shared, PipelineState<STAGES> state) {
    shared.gathered[state.index].wait(state.phase);
    shared.stage_pipeline.full[state.index].arrive();
  }

 private:
  const GatherShare own;
  const u32 received;
};

// The rows of a box that one lane copies a chunk of, and where they lie in the source.
class GatheredRows {
 public:
  static constexpr u32 COUNT = BOX_ROWS / 8;

  // Each lane of the warp has the index of one of its 32 rows, or NONE for zeros.
  DEVICE void take(u32 index) {
    UNROLL for (u32 i = 0; i < COUNT; ++i) indices[i] = from_lane(index, 4 * i + lane_id() / 8);
  }

  // Starts copying their columns from `col` on into `count` boxes, of at most MOST, that are STRIDE apart. A deep k-block
  // leaves out the rows from `rows` on.
  template <u32 MOST, u32 STRIDE = 1>
  DEVICE void copy(const Matrix& source, Box* boxes, u32 col, u32 count = MOST, u32 rows = BOX_ROWS) const {
    const u32 chunk = lane_id() % 8, first_row = warp_id() % 2 * 4 + lane_id() / 8;
    const u8* column = source.data + 2 * u64(col + 8 * chunk);
    UNROLL for (u32 i = 0; i < COUNT; ++i) {
      if (K_BOXES > 1 && 8 * i >= rows) break;
      const u8* first = advanced(column, indices[i], source.pitch);
      UNROLL for (u32 box = 0; box < MOST; ++box) {
        // The swizzle repeats every eight rows. One comparison covers a missing row and a column past the last.
        uint4* target = &boxes[box * STRIDE].chunk(first_row, chunk) + 8 * i * (BOX_BYTES / 16);
        const u32 end = col + 8 * chunk + box * BOX_ROWS < source.cols ? source.rows : 0;
        if (box < count) copy_async_or_zero(*target, first + box * BOX_BYTES, indices[i] < end);
      }
    }
  }

 private:
  u32 indices[COUNT];
};

// The indices of this warp's 32 of 64 tokens, one in each lane, while they are being loaded.
class TokenIndices {
 public:
  // For the group's tokens from `first` on. Those from `end` on, or before the group, will be zeros.
  DEVICE void fetch(const Operand& operand, const Problem& problem, u32 first, u32 end) {
    const u32 token = first + lane_id() / 4 * 8 + warp_id() % 2 * 4 + lane_id() % 4;
    wanted = token < end;
    if (wanted) index = operand.index(problem.start + token);
  }

  DEVICE GatheredRows wait(const Params& p, const Operand& operand) const {
    GatheredRows rows;
    rows.take(wanted ? operand.checked(p.groups, index) : NONE);
    return rows;
  }

 private:
  u32 index;
  bool wanted;
};

class GatherProducer {
 public:
  DEVICE GatherProducer(SharedStorage&, u32) {}

  DEVICE void load(const Params& p, SharedStorage& shared, const WorkTile& tile) {
    if constexpr (A::K_MAJOR) {
      gather_along_m(p, shared, tile);
    } else {
      gather_along_k(p, shared, tile);
    }
  }

  // No copy may outlive its thread.
  DEVICE ~GatherProducer() { commit_copies(), await_copies<0>(); }

 private:
  // Where the tokens are the tile's rows, their indices serve every k-block.
  DEVICE void gather_along_m(const Params& p, SharedStorage& shared, const WorkTile& tile) {
    const GatherShare share(tile, cluster_rank());
    TokenIndices tokens[GatherShare::MOST];
    UNROLL for (u32 box = 0; box < GatherShare::MOST; ++box) {
      tokens[box].fetch(p.a, tile.problem, tile.row + (share.first + box) * BOX_ROWS, tile.row + tile.rows);
    }
    GatheredRows rows[GatherShare::MOST];
    UNROLL for (u32 box = 0; box < GatherShare::MOST; ++box) rows[box] = tokens[box].wait(p, p.a);

    NO_UNROLL for (u32 i = 0; i < k_blocks_of(tile); ++i) {
      Box* const boxes = acquire(shared).a + share.first;
      UNROLL for (u32 box = 0; box < GatherShare::MOST; ++box) {
        if (box >= share.boxes) break;
        const u32 left = tile.rows - (share.first + box) * BOX_ROWS;
        rows[box].copy<K_BOXES, A_BOXES>(p.a.side.data, boxes + box, k_at(tile, i), K_BOXES, left);
      }
      commit(shared);
    }
    NO_UNROLL for (u32 i = 0; i < saved_stages_of(tile); ++i) acquire(shared), commit(shared);
  }

  // Where they are K, each k-block has its own. Their loads queue behind the copies, so they start a batch ahead.
  struct Batch {
    static constexpr u32 K_BLOCKS = A::GATHERED && B::GATHERED ? 1 : 2;
    TokenIndices a[K_BLOCKS], b[K_BLOCKS];

    DEVICE Batch(const Params& p, const WorkTile& tile, u32 first) {
      UNROLL for (u32 i = 0; i < K_BLOCKS; ++i) {
        const u32 end = first + i < k_blocks_of(tile) ? tile.problem.k : 0;
        if (A::GATHERED) a[i].fetch(p.a, tile.problem, k_at(tile, first + i), end);
        if (B::GATHERED) b[i].fetch(p.b, tile.problem, k_at(tile, first + i), end);
      }
    }
  };

  DEVICE void gather_along_k(const Params& p, SharedStorage& shared, const WorkTile& tile) {
    const GatherShare share(tile, cluster_rank());
    const u32 a_col = tile.row + share.first * BOX_ROWS;
    Batch next(p, tile, 0);
    NO_UNROLL for (u32 first = 0; first < k_blocks_of(tile); first += Batch::K_BLOCKS) {
      const Batch batch = next;
      next = Batch(p, tile, first + Batch::K_BLOCKS);
      UNROLL for (u32 i = 0; i < Batch::K_BLOCKS; ++i) {
        if (first + i == k_blocks_of(tile)) break;
        GatheredRows a, b;
        if (A::GATHERED) a = batch.a[i].wait(p, p.a);
        if (B::GATHERED) b = batch.b[i].wait(p, p.b);
        Stage& stage = acquire(shared);
        if (A::GATHERED) a.copy<GatherShare::MOST>(p.a.side.data, stage.a + share.first, a_col, share.boxes);
        if (B::GATHERED) b.copy<B_BOXES>(p.b.side.data, stage.b, tile.col);
        commit(shared);
      }
    }
  }

  DEVICE Stage& acquire(SharedStorage& shared) {
    shared.stage_pipeline.producer_acquire(state);
    return shared.stages[state.index];
  }

  DEVICE void commit(SharedStorage& shared) {
    (RELAYS ? shared.gathered : shared.stage_pipeline.full)[state.index].arrive_after_copies();
    state.advance();
  }

  PipelineState<STAGES> state;
};
