// How the scales of a quantized tensor are stored.
#pragma once
#include "common/formats.cuh"

enum class Scaling { PerTensor, Block1x128, Block128x128, Mxfp8, Mxfp8Swizzled, Nvfp4, Nvfp4Swizzled };

template <Scaling S> struct Scheme {
  static constexpr bool MXFP8 = S == Scaling::Mxfp8 || S == Scaling::Mxfp8Swizzled;
  static constexpr bool NVFP4 = S == Scaling::Nvfp4 || S == Scaling::Nvfp4Swizzled;
  // The elements of a line that share a scale.
  static constexpr u32 LENGTH = NVFP4 ? 16 : MXFP8 ? 32 : 128;
  // Whether a row's scales are its own, whatever its group.
  static constexpr bool SCALES_ROWS_ALONE = MXFP8 || S == Scaling::Block1x128;
  static constexpr bool COLUMNWISE_IS_TRANSPOSED = !MXFP8;
  using Stored = Either<MXFP8 || NVFP4, u8, float>;

  // What a code is multiplied by. Only NVFP4 has an amax.
  static DEVICE float value(Stored stored, float amax) {
    if (NVFP4) return E4M3::decode(stored, 0) * amax * (1 / (E4M3::LARGEST * E2M1::LARGEST));
    return MXFP8 ? E8M0::value(stored) : stored;
  }
};

// One scale for each block of each line. Per-tensor scales are one line with a block for each group,
// and 128x128 scales count a row of tiles as a line.
struct Scales {
  void* data;
  u32 lines, blocks, padded_lines, padded_blocks;

  template <Scaling S> DEVICE typename Scheme<S>::Stored& at(Axis axis, u32 line, u32 block) const {
    u64 index = u64(line) * padded_blocks + block;
    if (S == Scaling::Block1x128 || (S == Scaling::Mxfp8 && axis == COLUMNS)) index = u64(block) * padded_lines + line;
    if (S == Scaling::Mxfp8Swizzled || S == Scaling::Nvfp4Swizzled) {
      index = 512 * (u64(line / 128) * (padded_blocks / 4) + block / 4) + 16 * (line % 32) + 4 * (line % 128 / 32) +
              block % 4;
    }
    return static_cast<typename Scheme<S>::Stored*>(data)[index];
  }

  // Zeroes the padding, as worker `worker` of `workers`.
  template <Scaling S> DEVICE void zero_padding(Axis axis, u64 worker, u64 workers) const {
    if (lines < padded_lines) {
      NO_UNROLL for (u64 i = worker; i < u64(padded_blocks) * 128; i += workers) {
        if (lines + i % 128 < padded_lines) at<S>(axis, lines + i % 128, i / 128) = 0;
      }
    }
    NO_UNROLL for (u32 block = blocks; block < padded_blocks; ++block) {
      NO_UNROLL for (u64 line = worker; line < lines; line += workers) at<S>(axis, line, block) = 0;
    }
  }
};

// One direction of a quantized tensor.
struct Side {
  Matrix data;
  Scales scales;
  float* amax;  // NVFP4's, for each group
};

struct Quantized {
  Side sides[2];  // by Axis
};
