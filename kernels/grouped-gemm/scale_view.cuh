// Where the scales of one group's operand are. `scales_of` gives a view whose `at(line, k_block)` is a scale as F32,
// whether a cast wrote it or a checkpoint holds it. A k-block is 128 of K.
#pragma once
#include "grouped-gemm/operand.cuh"

// The F32 scales that a cast wrote, whatever their scheme.
struct ScaleView {
  const float* first;
  u32 line_shift, line_stride, k_block_stride;

  DEVICE bool is_per_line() const { return line_shift == 0 && line_stride == 1; }

  // A stride above 1 goes with one scale for 128 x 128 codes, so this cannot overflow.
  DEVICE u32 offset_of(u32 line) const { return (line >> line_shift) * line_stride; }

  DEVICE float at(u32 line, u32 k_block) const {
    return first ? first[offset_of(line) + u64(k_block) * k_block_stride] : 1;
  }
};

template <Storage STORAGE> DEVICE ScaleView cast_scales(const Operand& operand, const Problem& problem, u32 lines) {
  const Scales& all = STORAGE == Storage::Listed ? operand.listed(problem.group).scales : operand.side.scales;
  const float* first = static_cast<const float*>(all.data);
  if (operand.scaling == Scaling::PerTensor)
    return {first && STORAGE != Storage::Listed ? first + problem.group : first, 0, 0, 0};

  const bool tiled = operand.scaling == Scaling::Block128x128;
  u32 line = 0, k_block = 0;
  if (STORAGE == Storage::Packed) line = tiled ? problem.padded_start / 128 : problem.start;
  if (STORAGE == Storage::Padded) k_block = problem.padded_start / 128;
  if (STORAGE == Storage::Stacked && operand.axis == ROWS)
    line = problem.group * (tiled ? ceil_div(lines, 128) : lines);
  if (STORAGE == Storage::Stacked && operand.axis == COLUMNS) k_block = problem.group * ceil_div(problem.k, 128);
  const u32 line_stride = tiled ? all.padded_blocks : 1, k_block_stride = tiled ? 1 : all.padded_lines;
  return {first + u64(line) * line_stride + u64(k_block) * k_block_stride, tiled ? 7u : 0u, line_stride,
          k_block_stride};
}

// `lines` is how many of them the group's operand has.
template <class Traits> DEVICE auto scales_of(const Operand& operand, const Problem& problem, u32 lines) {
  using S = typename Traits::StoredScale;
  if constexpr (!Traits::STORED) {
    return cast_scales<Traits::STORAGE>(operand, problem, lines);
  } else if constexpr (Traits::LISTED) {
    return operand.listed<StoredWeights>(problem.group).scales.template of_group<S>(0, lines);
  } else {
    return operand.stored.template of_group<S>(problem.group, lines);
  }
}
