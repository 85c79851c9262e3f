// Casts rows to MXFP4. A thread has eight elements, and a quad one block of 32.
//
// Constants: INPUT; ALIGNED (rows of the input and of the codes are whole, aligned lines).
#include "common/line_io.cuh"
#include "common/scaling.cuh"

struct Params {
  Matrix x, codes, scales;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

extern "C" __global__ __launch_bounds__(THREADS) void mxfp4_cast(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const u64 quad = (u64(blockIdx.x) * THREADS + threadIdx.x) / 4, row = quad / p.scales.cols;
  const u32 block = quad % p.scales.cols, col = 32 * block + threadIdx.x % 4 * 8;
  const u32 count = row < p.x.rows ? left_of(p.x.cols, col, 8) : 0;
  const Line<INPUT> x = load_line<INPUT, ALIGNED>(p.x.row(row), col, count);

  // As bits, NaN is above every other magnitude.
  u32 amax = 0;
  UNROLL for (u32 j = 0; j < 8; ++j) amax = max(amax, as_bits(x[j]) & 0x7FFFFFFF);
  UNROLL for (u32 bit = 1; bit < 4; bit *= 2) amax = max(amax, from_partner(amax, bit));
  if (count == 0) return;

  const BlockScale<u8> scale = mxfp8_scale<E2M1>(as_float(amax));
  const u32 codes = make_line<E2M1>([&](u32 j) { return j < count ? x[j] * scale.multiplier : 0; }).words[0];
  u8* const first = p.codes.row(row) + col / 2;
  if constexpr (ALIGNED) {
    store(first, codes);
  } else {
    NO_UNROLL for (u32 i = 0; 2 * i < count; ++i) first[i] = codes >> 8 * i;
  }
  if (threadIdx.x % 4 == 0) p.scales.row(row)[block] = scale.stored;
}
