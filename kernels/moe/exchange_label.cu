// Writes the label of each packet: its token's gates, and its ids among the experts of the rank that it goes to. A thread
// has one choice of one label. The last threads blank the labels of the spare packets that a capacity leaves.
#include "moe/choice_rows.cuh"
#include "moe/router_output.cuh"

struct Params {
  RouterOutput router;
  ChoiceRows rows;
  const u32* counts;
  Matrix labels;  // F32 gates, then as many ids
  u32 experts_per_rank, capacity;
  u32 follows_tokens, unused;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

DEVICE void write(const Params& p, u32 row, u32 choice, float gate, u32 id) {
  u32* label = reinterpret_cast<u32*>(p.labels.row(row));
  label[choice] = as_bits(gate), label[p.rows.top_k + choice] = id;
}

// `pair` stands for the packet, and so names the rank.
DEVICE void label(const Params& p, u32 pair, u32 choice) {
  const u32 token = pair / p.rows.top_k, row = p.rows.checked(p.rows.fetch(token, pair % p.rows.top_k));
  const uint2 of_packet = p.router.id(pair), own = p.router.id(token * p.rows.top_k + choice);
  const float gate = p.router.gates.at(token, choice);
  const u32 id = p.router.expert_of(own) - of_packet.x / p.experts_per_rank * p.experts_per_rank;
  if (row != NONE) id < p.experts_per_rank ? write(p, row, choice, gate, id) : write(p, row, choice, 0, NONE);
}

DEVICE void label_or_blank(const Params& p) {
  const u64 worker = u64(blockIdx.x) * THREADS + threadIdx.x, index = worker / p.rows.top_k;
  const u32 choice = worker - index * p.rows.top_k, row = index - p.router.pairs();
  if (index < p.router.pairs()) return label(p, index, choice);
  const bool is_spare = p.capacity && row < p.labels.rows && row % p.capacity >= p.counts[row / p.capacity];
  if (is_spare) write(p, row, choice, 0, NONE);
}

// The kernel that packs the tokens releases this one only when it has waited itself, and writes other bytes. So this one
// runs beside its last blocks, and waits at the end for the sake of the next.
extern "C" __global__ __launch_bounds__(THREADS) void exchange_label(const __grid_constant__ Params p) {
  if (!p.follows_tokens) await_earlier_kernels();
  label_or_blank(p);
  if (p.follows_tokens && blockIdx.x == 0) await_earlier_kernels();
}
