// Every pass is one product for each group, D[M, N] = A[M, K] B[N, K]^T:
//
//             A        B        K
//   forward   x        w        the weights' columns
//   dgrad     dy       w^T      the weights' rows
//   wgrad     dy^T     x^T      the group's tokens
//
// A line of an operand is one of its M or N vectors. An operand is K-major if they lie along memory, and
// MN-major if across it. Weights that are stored TRANSPOSED have the other order in each pass that reads them.
#pragma once
#include "common/groups.cuh"
#include "common/hopper.cuh"
#include "common/scales.cuh"
#include "common/stored.cuh"

enum class Pass { Forward, Dgrad, Wgrad };

// How the groups' matrices are kept.
enum class Storage {
  Packed,    // as row ranges of one buffer
  Padded,    // as ranges along K of one buffer, which start at multiples of 128
  Stacked,   // all of one shape, a fixed distance apart
  Listed,    // each on its own
  Gathered,  // as if Packed, but each row has an index into the buffer
};

// The format of a narrow B that is expanded to the 16 bits of A on its way to the tensor cores: see `expansion.cuh`.
enum class Expansion { None, Fp8, Mxfp8, Mxfp4, Nvfp4, Mxfp8Columnwise, Nvfp4Columnwise };
constexpr bool EXPANDS = EXPANSION != Expansion::None;

struct NotStored;

// What is known of an operand at compile time. LINES is whether each line may have scales of its own. S is the type of
// its scales if they are laid out as in a checkpoint.
template <class T, Storage KEPT, bool STORED_K_MAJOR, bool LINES, class S = NotStored> struct OperandTraits {
  using Type = T;
  using StoredScale = S;
  static constexpr bool STORED = !is_same<S, NotStored>;
  static constexpr Storage STORAGE = KEPT;
  static constexpr bool GATHERED = KEPT == Storage::Gathered, LISTED = KEPT == Storage::Listed;
  // Tensor cores take 8-bit types only K-major, so the cast writes them that way for every pass.
  static constexpr bool SCALED = T::BITS == 8 && !EXPANDS, LINE_SCALES = SCALED && LINES;
  static constexpr bool K_MAJOR = STORED_K_MAJOR || SCALED;
};

// Columnwise NVFP4 is stored transposed, and so is an A that was expanded from it.
constexpr bool CAST_TRANSPOSED = EXPANSION == Expansion::Nvfp4Columnwise;

using A = OperandTraits<A_TYPE, A_STORAGE, PASS != Pass::Wgrad || CAST_TRANSPOSED, true>;
using B =
    OperandTraits<B_TYPE, B_STORAGE, (PASS == Pass::Forward) != TRANSPOSED || CAST_TRANSPOSED, B_LINE_SCALES, B_SCALES>;

// Whether each 128 of K is summed apart, then scaled and added in F32.
constexpr bool PROMOTES = A::SCALED || B::SCALED;

// The extents of one group's product.
struct Problem {
  u32 group;
  u32 m, n, k;
  u32 start, padded_start;  // of its tokens, in Packed and in Padded storage
};

// An input or output of all groups, as the host describes it.
struct Operand {
  Side side;              // the whole buffer; where Stacked, the first matrix and all the scales
  u64 slab;               // bytes from one Stacked matrix to the next
  const u8* list;         // the Listed matrices, each followed by its scales if it has any; or the indices
  const TensorMap* maps;  // the descriptors of the Listed matrices
  u32 list_stride, maps_stride;
  Scaling scaling;
  Axis axis;            // the direction in which it was quantized
  StoredScales stored;  // in place of the side's, for a checkpoint's Stacked weights

  // Every kind of record starts with its matrix.
  template <class Record = Side> DEVICE const Record& listed(u32 group) const {
    return *reinterpret_cast<const Record*>(list + u64(group) * list_stride);
  }

  // Where a Gathered row lies in the buffer. An index outside it is a fault, and stands for zeros.
  DEVICE u32 index(u32 row) const { return reinterpret_cast<const u32*>(list)[row]; }
  DEVICE u32 checked(const Groups& groups, u32 index) const {
    if (index >= side.data.rows) groups.raise_fault();
    return index < side.data.rows ? index : NONE;
  }

  // A group's matrix. Only its address and pitch are meant; the problem has its extents. Padded storage needs its `Traits`.
  template <Storage STORAGE, class Traits = A> DEVICE Matrix matrix(const Problem& problem) const {
    if constexpr (STORAGE == Storage::Listed) return listed(problem.group).data;
    if constexpr (STORAGE == Storage::Gathered) return side.data;
    Matrix matrix = side.data;
    const u64 padded_start = problem.padded_start;
    const u64 padding = Traits::K_MAJOR ? padded_start * Traits::Type::BITS / 8 : padded_start * matrix.pitch;
    matrix.data += STORAGE == Storage::Packed   ? problem.start * matrix.pitch
                   : STORAGE == Storage::Padded ? padding
                                                : problem.group * slab;
    return matrix;
  }
};
