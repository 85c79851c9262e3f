// A group's matrix as TMA addresses it.
#pragma once
#include "grouped-gemm/operand.cuh"

template <Storage STORAGE, bool K_MAJOR = true> class TmaView {
  static_assert(STORAGE != Storage::Listed || TensorMap::CAN_ACQUIRE, "lists need CUDA 12.3 or later in this kernel");

 public:
  // `whole` describes all groups, unless they are Listed.
  DEVICE TmaView(const Operand& operand, const TensorMap& whole, const Problem& problem)
      : map(STORAGE == Storage::Listed ? operand.maps[u64(problem.group) * operand.maps_stride] : whole) {
    if constexpr (STORAGE == Storage::Listed) map.acquire();
    if (STORAGE == Storage::Stacked) origin.slab = problem.group;
    if (STORAGE == Storage::Padded) (K_MAJOR ? origin.col : origin.row) = problem.padded_start;
    if (STORAGE == Storage::Packed && K_MAJOR) origin.row = problem.start;
    // For `leading_zeros`, the slabs of this descriptor are one row apart, so that a group starts at row 0.
    if (STORAGE == Storage::Packed && !K_MAJOR) origin.slab = problem.start;
  }

  // An output counts as K-major, with its rows for lines and its columns for K.
  DEVICE Coord at(u32 line, u32 k) const { return origin.moved(K_MAJOR ? k : line, K_MAJOR ? line : k); }

  const TensorMap& map;

 private:
  Coord origin{};
};
