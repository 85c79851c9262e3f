// The parameters of both kernels, and the problem that each group poses.
#pragma once
#include "common/tiling.cuh"
#include "grouped-gemm/operand.cuh"
#include "grouped-gemm/swiglu.cuh"

struct Params {
  TensorMap a_map, b_map, out_map;  // for the Hopper kernel, unless Listed
  TensorMap second_b_map;           // where the weights are a pair
  const TensorMap* second_b_maps;   // likewise, if they are Listed
  Operand a, b, out;
  Operand saved;                  // what enters the GELU
  Matrix bias;                    // a row for each group
  Swiglu swiglu;                  // `out` is then where the product goes, if anywhere
  SwigluCodes codes;              // its outputs, if they are FP8
  Groups groups;                  // where the tokens are Listed, only their count
  u32 out_features, in_features;  // the weights' rows and columns, where the tokens are not Listed
  u32 raster_swizzle;             // rows of tiles that are walked together
  u32 rotates_k;                  // whether a tile may start anywhere along K, which changes how its sums round
  u32 most_tiles;                 // of 128 x 128, whatever the routing
  u32 takes_turns;                // whether the Hopper kernel's clusters take tiles in turn, whatever they cost
};
static_assert(sizeof(Params) == PARAMS_BYTES);

// What 16-bit results are rounded to.
using Half = Either<is_same<OUT_TYPE, F16>, F16, BF16>;

// A group's problem where the tokens are Listed. Groups past the last have no output.
DEVICE Problem listed_problem(const Params& p, u32 group) {
  if (group >= p.groups.count) return {group};
  const Matrix &a = p.a.listed(group).data, out = p.out.matrix<OUT_STORAGE>({group});
  return {group, out.rows, out.cols, A::K_MAJOR ? a.cols : a.rows};
}

// The same where they are a span of one buffer, but for its `padded_start`.
DEVICE Problem routed_problem(const Params& p, u32 group, Span tokens) {
  if (PASS == Pass::Forward) return {group, tokens.rows, p.out_features, p.in_features, tokens.start};
  if (PASS == Pass::Dgrad) return {group, tokens.rows, p.in_features, p.out_features, tokens.start};
  // A Hadamard transform spreads a group's last tokens over their whole block.
  const u32 depth = CAST_TRANSPOSED ? round_up(tokens.rows, 16) : tokens.rows;
  return {group, group < p.groups.count ? p.out_features : 0, p.in_features, depth, tokens.start};
}

// Adding nothing changes nothing, not even the sign of a zero.
DEVICE bool has_effect(const Problem& problem) { return !(ACCUMULATE && PASS == Pass::Wgrad && problem.k == 0); }

// Reads the problems in order, one in each lane of a warp.
class ProblemReader {
 public:
  DEVICE explicit ProblemReader(const Params& p) : p(p), groups(p.groups) {}

  // Each lane passes the next group. Those past the last have no output.
  DEVICE Problem read(u32 group) {
    if constexpr (A::LISTED) {
      own = listed_problem(p, group);
    } else {
      const Span tokens = groups.read(group);
      own = routed_problem(p, group, tokens);
      if constexpr (PROMOTES || A::STORAGE == Storage::Padded) own.padded_start = padded_start_of(tokens);
    }
    if (!has_effect(own)) own.m = 0;
    return own;
  }

  // One of the 32 problems that were read last.
  DEVICE Problem problem(u32 group) const {
    const auto take = [&](u32 value) { return from_lane(value, group % WARP); };
    return {group, take(own.m), take(own.n), take(own.k), take(own.start), take(own.padded_start)};
  }

 private:
  DEVICE u32 padded_start_of(Span tokens) {
    const u32 padded = round_up(tokens.rows, 128), end = padded_end + warp_scan(padded, Plus{});
    padded_end = from_lane(end, WARP - 1);
    return end - padded;
  }

  const Params& p;
  GroupReader groups;
  Problem own;
  u32 padded_end = 0;
};

// A tile of one group's output.
struct WorkTile {
  Problem problem;
  u32 row, rows, col;
  u32 first_k_block;  // where along K the Hopper kernel starts
};

// A group's `rank`-th tile. Blocks that run together take a `band` of tile rows column by column, so that they share both
// operands in L2.
DEVICE TileIndex tile_in_bands(u32 rank, u32 row_tiles, u32 col_tiles, u32 band) {
  const u32 top = rank / col_tiles / band * band, height = min(band, row_tiles - top), within = rank - top * col_tiles;
  return {top + within % height, within / height};
}
