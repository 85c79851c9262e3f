// Maxima and sums over the rows, the columns or the whole of a tile.
#pragma once
#include "common/patch.cuh"
#include "common/tiling.cuh"

enum class Nan { Skip, Keep };

// The larger of a running maximum and |value|.
template <Nan NAN_RULE> struct MaxMagnitude {
  DEVICE float operator()(float amax, float value) const {
    if constexpr (NAN_RULE == Nan::Skip) return fmaxf(amax, fabsf(value));
    return as_float(max(as_bits(amax), as_bits(value) & 0x7FFFFFFF));
  }
};

// From sm_86 on, one instruction takes the larger magnitudes of two packed pairs. Their signs are junk.
template <class T> constexpr bool HAS_PACKED_MAX = __CUDA_ARCH__ >= 860 && T::BITS == 16;

template <class T, Nan NAN_RULE> DEVICE u32 packed_max(u32 a, u32 b) {
  constexpr bool BRAIN = is_same<T, BF16>, KEEP = NAN_RULE == Nan::Keep;
  if constexpr (BRAIN && KEEP) asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if constexpr (BRAIN && !KEEP) asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if constexpr (!BRAIN && KEEP) asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if constexpr (!BRAIN && !KEEP) asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// One number for each line of a patch.
using PerLine = Line<F32>;

// The largest magnitude in each line of this thread's patch.
template <Axis AXIS, Nan NAN_RULE, class T> DEVICE PerLine line_maxima(const Patch<T>& patch) {
  constexpr MaxMagnitude<NAN_RULE> larger;
  PerLine maxima;
  UNROLL for (u32 i = 0; i < PATCH; ++i) {
    float amax = 0;
    if constexpr (!HAS_PACKED_MAX<T>) {
      UNROLL for (u32 j = 0; j < PATCH; ++j) amax = larger(amax, patch.template along<AXIS>(i, j));
    } else if constexpr (AXIS == ROWS) {
      u32 pair = patch.lines[i].words[0];
      UNROLL for (u32 w = 1; w < Line<T>::WORDS; ++w) pair = packed_max<T, NAN_RULE>(pair, patch.lines[i].words[w]);
      amax = larger(larger(amax, T::decode(pair, 0)), T::decode(pair, 1));
    } else {
      u32 pair = patch.lines[0].words[i / 2];
      UNROLL for (u32 j = 1; j < PATCH; ++j) pair = packed_max<T, NAN_RULE>(pair, patch.lines[j].words[i / 2]);
      amax = larger(amax, T::decode(pair, i % 2));
    }
    maxima.words[i] = as_bits(amax);
  }
  return maxima;
}

// The largest magnitude in this thread's patch, skipping NaN.
template <class T> DEVICE float patch_amax(const Patch<T>& patch) {
  const PerLine maxima = line_maxima<COLUMNS, Nan::Skip>(patch);
  float amax = maxima[0];
  UNROLL for (u32 i = 1; i < PATCH; ++i) amax = fmaxf(amax, maxima[i]);
  return amax;
}

// The largest of every thread's `amax`, for every thread. Magnitudes order like their bits. Each
// use in a kernel has its own USE, and so its own shared memory.
template <int USE = 0> DEVICE float block_amax(float amax) {
  __shared__ u32 of_warp[THREADS / WARP];
  const u32 own = warp_max(as_bits(amax));
  if (lane_id() == 0) of_warp[warp_id()] = own;
  __syncthreads();
  return as_float(warp_max(of_warp[lane_id() % (THREADS / WARP)]));
}

// Merges every thread's `amax` into global memory, with one atomic.
template <int USE = 0> DEVICE void merge_amax(float* target, float amax) {
  amax = block_amax<USE>(amax);
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<i32*>(target), i32(as_bits(amax)));
}

// What each of the 16 patches along a line found, for all 128 lines. It lives in shared memory.
class LinePartials {
 public:
  template <Axis AXIS> DEVICE void put(const PerLine& own) {
    reinterpret_cast<PerLine&>(values[patch_along<AXIS>()][patch_across<AXIS>() * PATCH]) = own;
  }

  // Combines, in order, the patches under LENGTH elements of `line`: its `block`-th such run.
  template <u32 LENGTH, class Combine> DEVICE float fold(u32 line, u32 block, Combine combine) const {
    float total = values[block * (LENGTH / PATCH)][line];
    UNROLL for (u32 p = 1; p < LENGTH / PATCH; ++p) total = combine(total, values[block * (LENGTH / PATCH) + p][line]);
    return total;
  }

 private:
  alignas(16) float values[PATCHES][TILE + 4];  // the 4 spreads a row's patches over the banks
};
