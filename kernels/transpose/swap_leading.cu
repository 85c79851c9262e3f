// Turns [outer, inner, C] into [inner, outer, C]. Rows stay whole, so this is a copy that fills the
// output in order and fetches each row from its old place.
//
// Constants: WORD_BYTES, WORDS.
#include "common/chunk.cuh"

struct Params {
  Matrix source, target;
  u32 outer, inner;
  u32 row_words;
  u32 unused;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

extern "C" __global__ __launch_bounds__(THREADS) void swap_leading(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const Chunk chunk(blockIdx.x, p.row_words);
  u32 from[WORDS], to[WORDS];
  UNROLL for (u32 k = 0; k < WORDS; ++k) {
    const u32 row = chunk.row[k];
    to[k] = row < p.target.rows ? row : NONE;
    from[k] = row < p.target.rows ? row % p.outer * p.inner + row / p.outer : NONE;
  }
  chunk.move(p.source, from, p.target, to);
}
