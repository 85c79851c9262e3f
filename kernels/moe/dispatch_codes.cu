// Casts each token to FP8 in 1x128 blocks, once, and copies its codes and scales to the rows of its choices. Half a warp
// has one block of one token.
//
// Constants: ALIGNED (every eight columns of the tokens and of the codes can be moved as one word).
#include "common/line_io.cuh"
#include "common/scales.cuh"
#include "common/scaling.cuh"
#include "moe/choice_rows.cuh"

struct Params {
  Matrix tokens;
  Side out;
  Matrix row_scales;  // if it is there, it takes the scales in place of `out`
  ChoiceRows rows;
  ScaleRule rule;

  DEVICE float& scale_of(u32 row, u32 block) const {
    if (row_scales.data) return reinterpret_cast<float*>(row_scales.row(row))[block];
    return out.scales.at<Scaling::Block1x128>(ROWS, row, block);
  }
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr Scaling BLOCKS = Scaling::Block1x128;
constexpr u32 TEAM = Scheme<BLOCKS>::LENGTH / 8;

extern "C" __global__ __launch_bounds__(THREADS) void dispatch_codes(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const u64 worker = u64(blockIdx.x) * THREADS + threadIdx.x, team = worker / TEAM;
  const u32 token = team / p.out.scales.blocks, block = team - u64(token) * p.out.scales.blocks;
  const u32 member = threadIdx.x % TEAM, col = (block * TEAM + member) * 8;
  const bool is_token = token < p.tokens.rows;
  const u32 count = is_token ? left_of(p.tokens.cols, col, 8) : 0;
  const auto row_of = [&](u32 choice) { return is_token ? p.rows.fetch(token, choice) : NONE; };

  const Line<BF16> line = load_line<BF16, ALIGNED>(p.tokens.row(token), col, count);
  u32 own_row = row_of(member);
  const float scale = p.rule.scale<E4M3>(team_amax<TEAM>(line), BF16::LARGEST);
  const Line<E4M3> codes = make_line<E4M3>([&](u32 j) { return line[j] * scale; });

  // Each member fetches the row of one choice and stores its scale. All then store their codes in each of those rows.
  for (u32 first = 0; first < p.rows.top_k; first += TEAM, own_row = row_of(first + member)) {
    own_row = p.rows.checked(own_row);
    if (own_row != NONE) p.scale_of(own_row, block) = __frcp_rn(scale);
    for (u32 owner = 0; owner < min(TEAM, p.rows.top_k - first); ++owner) {
      const u32 row = __shfl_sync(ALL_LANES, own_row, owner, TEAM);
      store_line<E4M3, ALIGNED>(p.out.data.row(row), col, codes, row == NONE ? 0 : count);
    }
  }
  p.out.scales.zero_padding<BLOCKS>(ROWS, worker, u64(gridDim.x) * THREADS);
}
