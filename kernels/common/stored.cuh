// Quantized weights as checkpoints store them. Their scales are dense and row-major. A matrix is a run of lines that
// was quantized on its own: an expert, the gate or the up half of one, or a whole stack.
#pragma once
#include "common/formats.cuh"
#include "common/memory.cuh"

enum class WeightFormat : u32 { Fp8Tensor, Fp8Row, Fp8Block, Mxfp4, Nvfp4 };

// The scales of one group's weights, of type S. A block is 128 of a line in FP8, 32 in MXFP4 and 16 in NVFP4.
template <class S> struct StoredScaleView {
  const Bits<S>* first;
  const float* tensor_scales;
  u32 line_shift, line_stride, block_stride;
  u32 split;  // where the group's second matrix starts, if it has one

  // The scales of one line. The second matrix starts a new row of them, wherever the first one ends.
  DEVICE const Bits<S>* row(u32 line) const {
    const u32 index =
        line < split ? line >> line_shift : ((split - 1) >> line_shift) + 1 + ((line - split) >> line_shift);
    return first + index * line_stride;
  }

  DEVICE float at(u32 line, u32 block) const { return S::decode(load<Bits<S>>(row(line) + block * block_stride), 0); }

  // What NVFP4 multiplies all scales of a line by.
  DEVICE float tensor_scale(u32 line) const { return tensor_scales ? load<float>(tensor_scales + (line >= split)) : 1; }
};

struct StoredScales {
  const void* data;
  const float* tensor_scales;  // NVFP4's, one for each matrix
  u32 line_stride;             // elements from one row of scales to the next
  u32 matrix_lines;
  u32 group_matrices;  // 1 or 2, or 0 where one matrix spans all groups
  WeightFormat format;

  // Every group has `lines`. A listed tensor is group 0 of its own scales.
  template <class S> DEVICE StoredScaleView<S> of_group(u32 group, u32 lines) const {
    const u32 line_shift = format == WeightFormat::Fp8Tensor ? 31 : format == WeightFormat::Fp8Block ? 7 : 0;
    const u32 group_rows = line_shift == 0 ? lines : group_matrices * (((matrix_lines - 1) >> line_shift) + 1);
    const bool spans_line = format == WeightFormat::Fp8Tensor || format == WeightFormat::Fp8Row;
    return {static_cast<const Bits<S>*>(data) + group * group_rows * line_stride,
            tensor_scales ? tensor_scales + group * group_matrices : nullptr,
            line_shift,
            line_stride,
            spans_line ? 0u : 1u,
            matrix_lines};
  }
};

struct StoredWeights {
  Matrix codes;
  StoredScales scales;
};
