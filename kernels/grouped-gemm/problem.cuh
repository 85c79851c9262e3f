// Every pass is one product for each group:
//
//   out[r, c] = sum over d of  R[r, d] * C[c, d]
//
//             R        C        depth
//   forward   x        w        K
//   dgrad     dy       w^T      N
//   wgrad     dy^T     x^T      the group's rows
//
// An operand lies either with its depth along memory, or with its lines along memory.
#pragma once
#include "common/groups.cuh"
#include "common/hopper.cuh"
#include "common/scales.cuh"
#include "grouped-gemm/swiglu.cuh"

enum class Pass { Forward, Dgrad, Wgrad };

// How the groups' matrices are kept.
enum class Storage {
  Packed,    // as row ranges of one buffer
  Padded,    // as column ranges of one buffer, which start at multiples of 128
  Stacked,   // all of one shape, a fixed distance apart
  Listed,    // each on its own
  Gathered,  // as if Packed, but each row has an index into the buffer
};

// The extents of one group's product.
struct Problem {
  u32 group;
  u32 rows, cols, depth;
  u32 start, padded_start;  // of its tokens, in Packed and in Padded storage
};

// The F32 scales of one group's operand, whatever their scheme.
struct ScaleView {
  const float* first;
  u32 line_shift, line_stride, step_stride;

  // A stride above 1 goes with one scale for 128 x 128 codes, so this cannot overflow.
  DEVICE u32 offset_of(u32 line) const { return (line >> line_shift) * line_stride; }
  DEVICE float at(u32 line, u32 step) const { return first ? first[offset_of(line) + u64(step) * step_stride] : 1; }
};

struct Operand {
  Side side;              // the whole buffer; where Stacked, the first matrix and all the scales
  u64 slab;               // bytes from one Stacked matrix to the next
  const u8* list;         // the Listed matrices, each followed by its scales if it has any; or the indices
  const TensorMap* maps;  // the descriptors of the Listed matrices
  u32 list_stride, maps_stride;
  Scaling scaling;
  Axis axis;  // the direction in which it was quantized

  DEVICE const Side& listed(u32 group) const { return *reinterpret_cast<const Side*>(list + u64(group) * list_stride); }

  // Where a Gathered row lies in the buffer. An index outside it is a fault, and stands for zeros.
  DEVICE u32 index(u32 row) const { return reinterpret_cast<const u32*>(list)[row]; }
  DEVICE u32 checked(const Groups& groups, u32 index) const {
    if (index >= side.data.rows) groups.raise_fault();
    return index < side.data.rows ? index : NONE;
  }

  // A group's matrix. Only its address and pitch are meant; the problem has its extents.
  template <Storage STORAGE> DEVICE Matrix matrix(const Problem& problem) const {
    if constexpr (STORAGE == Storage::Listed) return listed(problem.group).data;
    if constexpr (STORAGE == Storage::Gathered) return side.data;
    Matrix matrix = side.data;
    matrix.data += STORAGE == Storage::Packed   ? problem.start * matrix.pitch
                   : STORAGE == Storage::Padded ? problem.padded_start
                                                : problem.group * slab;
    return matrix;
  }

  // `lines` is how many of them the group's operand has.
  template <Storage STORAGE> DEVICE ScaleView scales(const Problem& problem, u32 lines) const {
    const Scales& all = STORAGE == Storage::Listed ? listed(problem.group).scales : side.scales;
    const float* first = static_cast<const float*>(all.data);
    if (scaling == Scaling::PerTensor)
      return {first && STORAGE != Storage::Listed ? first + problem.group : first, 0, 0, 0};

    const bool tiled = scaling == Scaling::Block128x128;
    u32 line = 0, step = 0;
    if (STORAGE == Storage::Packed) line = tiled ? problem.padded_start / 128 : problem.start;
    if (STORAGE == Storage::Padded) step = problem.padded_start / 128;
    if (STORAGE == Storage::Stacked && axis == ROWS) line = problem.group * (tiled ? ceil_div(lines, 128) : lines);
    if (STORAGE == Storage::Stacked && axis == COLUMNS) step = problem.group * ceil_div(problem.depth, 128);
    const u32 line_stride = tiled ? all.padded_blocks : 1, step_stride = tiled ? 1 : all.padded_lines;
    return {first + u64(line) * line_stride + u64(step) * step_stride, tiled ? 7u : 0u, line_stride, step_stride};
  }
};

struct Params {
  TensorMap r_map, c_map, out_map;  // for the Hopper kernel, unless Listed
  Operand r, c, out;
  Operand saved;  // what enters the GELU
  Matrix bias;    // a row for each group
  Swiglu swiglu;  // `out` is then where the product goes, if anywhere
  Groups groups;  // where the tokens are Listed, only their count
  u32 n, k;       // where they are not
  u32 band;       // rows of tiles that are walked together
  u32 unused[29];
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr bool FP8 = R_INPUT::BITS == 8;
// Tensor cores take FP8 only with its depth along memory, so the cast writes it that way.
constexpr bool R_DEPTH_MAJOR = FP8 || PASS != Pass::Wgrad, C_DEPTH_MAJOR = FP8 || PASS == Pass::Forward;

constexpr bool R_GATHERED = R_STORAGE == Storage::Gathered, C_GATHERED = C_STORAGE == Storage::Gathered;

// Reads the problems in order, one in each lane of a warp.
class ProblemReader {
 public:
  DEVICE explicit ProblemReader(const Params& p) : p(p), groups(p.groups) {}

  // Each lane passes the next group. Those past the last have no output.
  DEVICE Problem read(u32 group) {
    own = {group};
    if constexpr (R_STORAGE == Storage::Listed) {
      if (group < p.groups.count) {
        const Matrix &r = p.r.listed(group).data, out = p.out.matrix<OUT_STORAGE>(own);
        own = {group, out.rows, out.cols, R_DEPTH_MAJOR ? r.cols : r.rows};
      }
    } else {
      const Span span = groups.read(group);
      if (PASS == Pass::Forward) own = {group, span.rows, p.n, p.k, span.start};
      if (PASS == Pass::Dgrad) own = {group, span.rows, p.k, p.n, span.start};
      if (PASS == Pass::Wgrad) own = {group, group < p.groups.count ? p.n : 0, p.k, span.rows, span.start};
      if constexpr (FP8) {
        const u32 padded = round_up(span.rows, 128), end = padded_end + warp_scan(padded, Plus{});
        own.padded_start = end - padded;
        padded_end = from_lane(end, WARP - 1);
      }
    }
    // Adding nothing changes nothing, not even the sign of a zero.
    if (ACCUMULATE && PASS == Pass::Wgrad && own.depth == 0) own.rows = 0;
    return own;
  }

  // One of the 32 problems that were read last.
  DEVICE Problem problem(u32 group) const {
    const auto take = [&](u32 value) { return from_lane(value, group % WARP); };
    return {group, take(own.rows), take(own.cols), take(own.depth), take(own.start), take(own.padded_start)};
  }

 private:
  const Params& p;
  GroupReader groups;
  Problem own;
  u32 padded_end = 0;
};

// A piece of one group's output.
struct OutputTile {
  Problem problem;
  u32 row, rows, col;
  u32 first_step;  // where along the depth the Hopper kernel starts
};
