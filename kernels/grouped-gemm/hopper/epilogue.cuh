// Epilogues take a tile from a consumer's accumulators to the output. Each consumer makes one, and for every tile:
//
//   prefetch(p, tile)     static; runs in the TMA warp after the tile's last load, a few k-blocks ahead of the consumers
//   begin(p, tile)        before the mainloop, or early in it if BEGINS_LATE, to start loads that it then hides
//   take(accumulators)    after it. Every tile height has its own mainloop and accumulators, and a copy of this
//   store(p, tile)        exists once, and does the rest. It takes the subtiles in the order of `subtile_of`.
//                         One that READS_SAVED or borrows a stage also gets the consumer's `StageReader`
//
// A step that works on single elements of any output goes into `ElementStore`. A fast one derives from
// `TmaStoreEpilogue`: `stage` gives it a subtile as rounded rows in shared memory, to read back or to `store_subtile`.
// It needs a value of `Epilogue` here and in `plan.rs`, and a place in `hopper_gemm.cu`.
#pragma once
#include "common/dispatch.cuh"
#include "grouped-gemm/hopper/shared_storage.cuh"
#include "grouped-gemm/hopper/tma_view.cuh"

using OutView = TmaView<OUT_STORAGE>;

// A warpgroup sends a box to the tile's rows from `row` and the output's columns from `col`. It `ADDS` only F32.
template <bool ADDS = false>
DEVICE void store_box(const Params& p, const WorkTile& tile, const OutView& out, Box& box, u32 row, u32 col) {
  constexpr u32 PER_CHUNK = 128 / OUT_TYPE::BITS;
  const u32 thread = threadIdx.x % WARPGROUP, chunk = thread % 8;
  if (row + BOX_ROWS <= tile.rows) {
    if (thread == 0) (ADDS ? tma_add : tma_store)(box, out.map, out.at(tile.row + row, col));
  } else if (col + PER_CHUNK * chunk < tile.problem.n) {
    // A whole box would overwrite the next tile or group.
    const Matrix rows = p.out.matrix<OUT_STORAGE>(tile.problem);
    NO_UNROLL for (u32 line = thread / 8; row + line < tile.rows; line += WARPGROUP / 8) {
      uint4& target = reinterpret_cast<uint4*>(rows.row(tile.row + row + line))[col / PER_CHUNK + chunk];
      const uint4 own = box.chunk(line, chunk), old = ADDS ? target : uint4{};
      const auto sum = [](u32 a, u32 b) { return ADDS ? as_bits(as_float(a) + as_float(b)) : a; };
      target = {sum(own.x, old.x), sum(own.y, old.y), sum(own.z, old.z), sum(own.w, old.w)};
    }
  }
}

// For 16-bit results that overwrite. They are put into boxes, which TMA stores while the next tile is under way.
class TmaStoreEpilogue {
 public:
  DEVICE TmaStoreEpilogue(SharedStorage& shared, u32 consumer) : shared(shared), consumer(consumer) {}

  static DEVICE void prefetch(const Params&, const WorkTile&) {}
  DEVICE void begin(const Params&, const WorkTile&) {}

  template <u32 COUNT> DEVICE void take(const float (&accumulators)[COUNT]) {
    UNROLL for (u32 i = 0; i < BLOCK_M / 4; ++i) {
      pairs[i] = i < COUNT / 2 ? Half::encode({accumulators[2 * i], accumulators[2 * i + 1]}) : 0;
    }
  }

  DEVICE void store(const Params& p, const WorkTile& tile) {
    const OutView out(p.out, p.out_map, tile.problem);
    UNROLL for (u32 index = 0; index < BLOCK_M / BOX_ROWS; ++index) {
      if (index * BOX_ROWS >= tile.rows) break;
      store_subtile(p, tile, out, stage(index, [&] { sync_named<WARPGROUP>(consumer); }), index);
    }
  }

 protected:
  // The chunk of a box that this lane names to `stmatrix` or `ldmatrix`. Each such instruction moves the warp's 16 lines
  // of the M side by a run of 16 on the N side.
  static DEVICE uint4& own_chunk(Box& box, u32 run) {
    const u32 m = warp_line() + lane_id() / 8 % 2 * 8, n = 16 * run + lane_id() / 16 * 8;
    return SWAP_AB ? box.chunk(n + lane_id() % 8, m / 8) : box.chunk(m + lane_id() % 8, n / 8);
  }

  // Puts a subtile into this consumer's next box, and returns which that is. `sync` joins all who read the box.
  template <class Sync> DEVICE u32 stage(u32 index, Sync sync) {
    const u32 slot = staged++ % EPILOGUE_STAGES;
    if (threadIdx.x % WARPGROUP == 0) tma_store_wait<EPILOGUE_STAGES - 1>();
    sync();
    put(index, shared.epilogue[consumer].boxes[slot]);
    fence_async_shared();
    sync();
    return slot;
  }

  DEVICE void put(u32 index, Box& box) const {
    UNROLL for (u32 run = 0; run < BOX_ROWS / 16; ++run) {
      stmatrix<SWAP_AB>(own_chunk(box, run), &pairs[SUBTILE_ACCUMULATORS / 2 * index + 4 * run]);
    }
  }

  DEVICE void store_subtile(const Params& p, const WorkTile& tile, const OutView& out, u32 slot, u32 index) {
    const Subtile subtile = subtile_of(consumer, index, tile.rows);
    store_box(p, tile, out, shared.epilogue[consumer].boxes[slot], subtile.row, column_of(tile, subtile.col));
    if (threadIdx.x % WARPGROUP == 0) tma_store_commit();
  }

  SharedStorage& shared;
  const u32 consumer;
  u32 staged = 0;

 private:
  u32 pairs[BLOCK_M / 4];
};

// A tile's results in F32, whatever its height.
struct Results {
  template <u32 COUNT> DEVICE void take(const float (&accumulators)[COUNT]) {
    // A plain copy would let ptxas share registers between mainloops, and then serialise them all.
    UNROLL for (u32 i = 0; i < BLOCK_M / 2; ++i) values[i] = i < COUNT ? accumulators[i] + 0.0f : 0;
  }

  float values[BLOCK_M / 2];
};

// For everything else.
class DirectStoreEpilogue : public Results {
 public:
  DEVICE DirectStoreEpilogue(SharedStorage& shared, u32 consumer)
      : buffer(shared.epilogue[consumer].direct), consumer(consumer) {}

  static DEVICE void prefetch(const Params&, const WorkTile&) {}
  DEVICE void begin(const Params&, const WorkTile&) {}

  DEVICE void store(const Params& p, const WorkTile& tile) {
    NO_UNROLL for (u32 done = 0; done < round_up(tile.rows, M_STEP); done += ROWS) {
      with_constant<ROWS, BLOCK_M>(done + 1, [&](auto end) { stage<decltype(end)::VALUE - ROWS>(); });
      sync_named<WARPGROUP>(consumer);
      const Subtile subtile = subtile_of(consumer, done / BOX_ROWS, tile.rows);
      const u32 top = subtile.row + done % BOX_ROWS;
      buffer.store(p, tile.problem, tile.row + top, left_of(tile.rows, top, ROWS), tile.col + subtile.col);
      sync_named<WARPGROUP>(consumer);
    }
  }

 private:
  static constexpr u32 ROWS = DirectStoreBuffer::ROWS;

  // The upper or lower half of a subtile, after DONE rows of subtiles.
  template <u32 DONE> DEVICE void stage() {
    if constexpr (SWAP_AB) {
      buffer.put_columns(values + DONE / 2, warp_line());
    } else if (warp_line() / ROWS == DONE % BOX_ROWS / ROWS) {
      buffer.put_rows(values + DONE / BOX_ROWS * SUBTILE_ACCUMULATORS, warp_line() % ROWS);
    }
  }

  DirectStoreBuffer& buffer;
  const u32 consumer;
};
