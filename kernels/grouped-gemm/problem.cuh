// The parameters of both kernels, and the problem that each group poses.
#pragma once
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
  u32 unused[2];
};
static_assert(sizeof(Params) == PARAMS_BYTES);

// Reads the problems in order, one in each lane of a warp.
class ProblemReader {
 public:
  DEVICE explicit ProblemReader(const Params& p) : p(p), groups(p.groups) {}

  // Each lane passes the next group. Those past the last have no output.
  DEVICE Problem read(u32 group) {
    own = {group};
    if constexpr (A::LISTED) {
      if (group < p.groups.count) {
        const Matrix &a = p.a.listed(group).data, out = p.out.matrix<OUT_STORAGE>(own);
        own = {group, out.rows, out.cols, A::K_MAJOR ? a.cols : a.rows};
      }
    } else {
      const Span tokens = groups.read(group);
      const u32 out_features = group < p.groups.count ? p.out_features : 0;
      if (PASS == Pass::Forward) own = {group, tokens.rows, p.out_features, p.in_features, tokens.start};
      if (PASS == Pass::Dgrad) own = {group, tokens.rows, p.in_features, p.out_features, tokens.start};
      if (PASS == Pass::Wgrad) own = {group, out_features, p.in_features, tokens.rows, tokens.start};
      if constexpr (PROMOTES || A::STORAGE == Storage::Padded) own.padded_start = padded_start_of(tokens);
    }
    // Adding nothing changes nothing, not even the sign of a zero.
    if (ACCUMULATE && PASS == Pass::Wgrad && own.k == 0) own.m = 0;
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
