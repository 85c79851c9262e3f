// Hopper's asynchronous machinery: barriers in shared memory, the tensor memory accelerator (TMA),
// clusters, and register budgets.
#pragma once
#include "common/base.cuh"

constexpr u32 WARPGROUP = 128;

// True in one lane of a converged warp. Unlike a test of the lane number, this lets the compiler keep
// what follows in uniform registers.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

DEVICE u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

DEVICE u32 cluster_size() {
  u32 size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// A named barrier, among COUNT threads. The hardware's first one belongs to __syncthreads.
template <u32 COUNT> DEVICE void sync_named(u32 id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id + 1), "n"(COUNT) : "memory");
}

template <u32 COUNT> DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <u32 COUNT> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// The address of the same place in the shared memory of block `rank` of the cluster.
DEVICE u32 twin_address(const void* own, u32 rank) {
  u32 twin;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(twin) : "r"(shared_address(own)), "r"(rank));
  return twin;
}

// An mbarrier. A phase ends when all its arrivals and all the bytes it expects have come.
class Barrier {
 public:
  DEVICE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  // Shows initialised barriers to TMA and to the cluster, ahead of a sync.
  static DEVICE void publish() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

  DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Arrives once this thread's asynchronous copies have landed.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Arrives at a barrier in any block of the cluster, by its `twin_address`.
  static DEVICE void arrive_at(u32 twin) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(twin) : "memory");
  }

  // Arrives at this barrier's twin in another block of the cluster.
  DEVICE void arrive_in(u32 rank) { arrive_at(twin_address(this, rank)); }

  // Whether the phase with this parity has ended. The answer takes a while, which other work can fill.
  DEVICE bool has_ended(u32 parity) {
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(address()), "r"(parity)
                 : "memory");
    return done;
  }

  // Waits for the end of the phase with this parity.
  DEVICE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  DEVICE u32 address() const { return shared_address(&state); }

 private:
  u64 state;
};

// Where a warp is in a pipeline: the buffer, and the parity of its use.
template <u32 DEPTH> struct PipelineState {
  u32 index = 0, phase = 0;

  DEVICE void advance() {
    if (++index == DEPTH) index = 0, phase ^= 1;
  }
};

// The barriers of DEPTH buffers that go round between producers and consumers.
template <u32 DEPTH> struct Pipeline {
  using State = PipelineState<DEPTH>;
  Barrier full[DEPTH], empty[DEPTH];

  DEVICE void init(u32 producers, u32 consumers) {
    for (u32 index = 0; index < DEPTH; ++index) full[index].init(producers), empty[index].init(consumers);
  }

  // The first time round this waits for the phase before the first, which counts as over.
  DEVICE void producer_acquire(State state) { empty[state.index].wait(state.phase ^ 1); }
  DEVICE void consumer_wait(State state) { full[state.index].wait(state.phase); }
};

// Hands a buffer on for a whole warp, once all its lanes are done with it.
DEVICE void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  if (lane_id() == 0) barrier.arrive();
}

constexpr u32 BOX_ROWS = 64, BOX_BYTES = 128;

// What one TMA copy moves. Its 16-byte chunks are swizzled, so that a column of them spans all banks.
struct alignas(1024) Box {
  uint4 chunks[BOX_ROWS][BOX_BYTES / 16];

  DEVICE uint4& chunk(u32 row, u32 index) { return chunks[row][index ^ row % 8]; }
};

// The first element of a box. TMA reads these as signed, and gives zeros outside the tensor.
struct Coord {
  u32 col, row, slab;

  DEVICE Coord moved(u32 cols, u32 rows) const { return {col + cols, row + rows, slab}; }
};

// The TMA descriptor of a stack of matrices.
struct alignas(128) TensorMap {
  u64 opaque[16];

  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // One in global memory needs this fence, since TMA may remember an earlier descriptor at its address.
  static constexpr bool CAN_ACQUIRE = __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1203;
  DEVICE void acquire() const {
    asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(this) : "memory");
  }
};

// How soon L2 should give up what a copy brings in, as createpolicy encodes it for a fraction of 1.
enum class CacheHint : u64 { EvictNormal = 0x1000000000000000, EvictFirst = 0x12F0000000000000 };

// Starts loading a box. With MULTICAST > 1 it lands in every block of the cluster, and counts towards each
// block's own `barrier`.
template <u32 MULTICAST> DEVICE void tma_load(Box& box, const TensorMap& map, Coord at, Barrier& barrier,
                                              CacheHint hint = CacheHint::EvictNormal) {
  if constexpr (MULTICAST == 1) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(&box)),
        "l"(&map), "r"(at.col), "r"(at.row), "r"(at.slab), "r"(barrier.address()), "l"(u64(hint))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(shared_address(&box)),
        "l"(&map), "r"(at.col), "r"(at.row), "r"(at.slab), "r"(barrier.address()), "h"(u16((1 << MULTICAST) - 1)),
        "l"(u64(hint))
        : "memory");
  }
}

// Starts bringing that box to L2.
DEVICE void tma_prefetch(const TensorMap& map, Coord at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(at.col), "r"(at.row),
               "r"(at.slab));
}

// Starts copying `count` boxes to the same place in block `rank`, where they count towards the twin of `barrier`.
DEVICE void copy_to_twin(const Box* first, u32 count, u32 rank, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   twin_address(first, rank)),
               "r"(shared_address(first)), "r"(count * u32(sizeof(Box))), "r"(twin_address(&barrier, rank))
               : "memory");
}

// Starts storing a word in the same way.
DEVICE void store_to_twin(const u32& place, u32 word, u32 rank, Barrier& barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   twin_address(&place, rank)),
               "r"(word), "r"(twin_address(&barrier, rank))
               : "memory");
}

DEVICE void store_to_twin(const float4& place, float4 four, u32 rank, Barrier& barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   twin_address(&place, rank)),
               "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w), "r"(twin_address(&barrier, rank))
               : "memory");
}

// Shows this thread's ordinary writes to shared memory to TMA and wgmma, ahead of a sync.
DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void tma_store(const Box& box, const TensorMap& map, Coord at) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
               "r"(at.col), "r"(at.row), "r"(at.slab), "r"(shared_address(&box))
               : "memory");
}

// A store that adds F32 elements to what is there, in L2. Subnormal values count as zeros.
DEVICE void tma_add(const Box& box, const TensorMap& map, Coord at) {
  asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
               "r"(at.col), "r"(at.row), "r"(at.slab), "r"(shared_address(&box))
               : "memory");
}

DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the last PENDING of this thread's commits have read their sources.
template <u32 PENDING> DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Stores four 8x8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool TRANSPOSE> DEVICE void stmatrix(uint4& row, const u32* fragments) {
#define STMATRIX(modifier)                                                                \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" modifier                                   \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(&row)),         \
               "r"(fragments[0]), "r"(fragments[1]), "r"(fragments[2]), "r"(fragments[3]) \
               : "memory")
  if constexpr (TRANSPOSE)
    STMATRIX(".trans");
  else
    STMATRIX("");
}
