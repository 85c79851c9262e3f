// The shape of a tile, and which part of it each consumer and each thread has.
#pragma once
#include "common/wgmma.cuh"
#include "grouped-gemm/problem.cuh"

// A k-block is as deep as a box of A. But where B is expanded, the consumers of low tiles are short of issue slots. Their
// k-blocks have several boxes, up to the depth of a stage of codes, so that barriers are rare.
constexpr u32 BOX_K = BOX_BYTES * 8 / A::Type::BITS, CODE_K = B::K_MAJOR && B::Type::BITS == 4 ? 256 : 128;
constexpr u32 K_BOXES = !EXPANDS || PASS == Pass::Wgrad || BLOCK_M > 128 ? 1 : BLOCK_M > 64 ? 2 : CODE_K / BOX_K;
constexpr u32 BLOCK_N = 128, BLOCK_K = K_BOXES * BOX_K;
constexpr u32 CONSUMERS = BLOCK_N / BOX_ROWS;  // warpgroups
constexpr u32 CONSUMER_WARPS = CONSUMERS * WARPGROUP / WARP;
static_assert(THREADS == (CONSUMERS + 1 + REALIGNS) * WARPGROUP && BLOCK_M % BOX_ROWS == 0);

// wgmma's M is fixed at 64 where its N steps by 16. So A and B are swapped, which puts ragged rows on the N side.
// But a thread's accumulators lie in two lines of the M side and in a quarter of all lines of the N side, and
// fetching a scale for each of those would hold the highest FP8 tiles back.
constexpr bool SWAP_AB = !PROMOTES || BLOCK_M < 256;

// Tiles are multiples of this high. Only token counts are ragged enough to be worth a mainloop for every 16 rows.
constexpr u32 M_STEP = SWAP_AB && PASS != Pass::Wgrad ? 16 : BOX_ROWS;

enum class Epilogue { DirectStore, TmaStore, Swiglu, SwigluCodes };

// Whether the epilogue computes gated units, of which a tile then has 64.
constexpr bool GATES_UNITS = (EPILOGUE == Epilogue::Swiglu || EPILOGUE == Epilogue::SwigluCodes) &&
                             PASS == Pass::Forward && GATE_UP != GateUp::None;
// Whether the tile's halves come from those of the output, which are gate and up.
constexpr bool PAIRS_HALVES = GATES_UNITS && GATE_UP == GateUp::Halves;
// In FP8 each of those halves has a scale of its own.
constexpr bool HALF_SCALES = PAIRS_HALVES && PROMOTES;

// Whether the epilogue differentiates an activation, from what the forward pass saved: see `load_saved.cuh`.
constexpr bool READS_SAVED = (EPILOGUE == Epilogue::Swiglu || EPILOGUE == Epilogue::SwigluCodes) && PASS == Pass::Dgrad;

// Tiles start at multiples of this in their group. Columnwise codes need whole blocks of 128 rows.
constexpr u32 ROW_STEP = EPILOGUE == Epilogue::SwigluCodes && PASS == Pass::Dgrad ? 128 : M_STEP;

// For every 64 rows of a tile, a consumer has the accumulators of one subtile of 64 x 64, at this place in the tile.
struct Subtile {
  u32 row, col;
};
constexpr u32 SUBTILE_ACCUMULATORS = BOX_ROWS * BOX_ROWS / WARPGROUP;  // in one thread

// Swapped, each consumer has half the columns. Otherwise they take turns at whole rows, so that wgmma can be 128
// wide, and share only an odd last 64 rows by columns.
DEVICE Subtile subtile_of(u32 consumer, u32 index, u32 rows) {
  if (!SWAP_AB && (index | 1) * BOX_ROWS < rows) return {(index / 2 * 2 + consumer) * BOX_ROWS, index % 2 * BOX_ROWS};
  return {index * BOX_ROWS, consumer * BOX_ROWS};
}

// The first of this warp's 16 lines on the M side of a subtile.
DEVICE u32 warp_line() { return threadIdx.x % WARPGROUP / WARP * 16; }

// The output column at a place in the tile.
DEVICE u32 column_of(const WorkTile& tile, u32 col) {
  return PAIRS_HALVES ? tile.col / 2 + col / BOX_ROWS * (tile.problem.n / 2) : tile.col + col;
}

// Where the kernel SPLITS_K, each block of a cluster has one slice of it: see `split_k.cuh`. CLUSTER is then 1, since it
// counts the blocks that share their loads.
DEVICE u32 slices() { return SPLITS_K ? cluster_size() : 1; }
DEVICE u32 slice() { return SPLITS_K ? cluster_rank() : 0; }
DEVICE u32 k_blocks_before(const WorkTile& tile, u32 slice) {
  return ceil_div(tile.problem.k, BLOCK_K) * slice / slices();
}

DEVICE u32 k_blocks_of(const WorkTile& tile) {
  return k_blocks_before(tile, slice() + 1) - k_blocks_before(tile, slice());
}

// The k-block that a tile takes as its `i`-th. It starts at `first_k_block`, and wraps around.
DEVICE u32 k_block_at(const WorkTile& tile, u32 i) {
  if (EXPANDS) return i;
  if (SPLITS_K) return k_blocks_before(tile, slice()) + i;
  i += tile.first_k_block;
  return i < k_blocks_of(tile) ? i : i - k_blocks_of(tile);
}

// A ragged K must be filled with zeros in both operands, since a neighbour's NaN would survive a zero in one.
// TMA cannot end a box at a group's last row, but it gives zeros for negative coordinates. So where K runs over
// the rows of a buffer, the first k-block starts this far before the group.
DEVICE u32 leading_zeros(const WorkTile& tile) {
  return A::K_MAJOR || A::STORAGE == Storage::Padded ? 0 : -tile.problem.k % BLOCK_K;
}

// Where along K the tile's `i`-th k-block starts.
DEVICE u32 k_at(const WorkTile& tile, u32 i) { return k_block_at(tile, i) * BLOCK_K - leading_zeros(tile); }
