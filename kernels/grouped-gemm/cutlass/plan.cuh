// Turns the routing into the arrays that CUTLASS reads: each group's extents, addresses and strides.
//
// CUTLASS promises nothing for a product with no depth, so such a group is shown to it as having no
// rows, and its zeros are written here. Every warp reads all the groups, to take its share of those.
#pragma once
#include "common/groups.cuh"

// Where the groups' matrices of an input or output are.
struct Matrices {
  Matrix first;        // the whole buffer, or the first of a stack
  u64 slab;            // bytes from one matrix of a stack to the next
  const Matrix* list;  // or null
  u64 routed;          // whether the offsets split the buffer

  DEVICE Matrix of(u32 group, Span span) const {
    if (list) return list[group];
    if (routed) return {first.row(span.start), first.pitch, span.rows, first.cols};
    return {first.data + group * slab, first.pitch, first.rows, first.cols};
  }
};

struct Product {
  Matrices r, c, out;
  Groups groups;  // with no offsets where the tokens are listed
  u32 depth_over_rows;
  u32 accumulate;
};

// Hands out consecutive arrays, each aligned for a TMA descriptor.
struct Arena {
  static constexpr u64 ALIGNMENT = 128;
  u64 end;

  template <class T> T* take(u64 count) {
    const u64 start = (end + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    end = start + count * sizeof(T);
    return reinterpret_cast<T*>(start);
  }
};

// The address and stride of one operand in each group.
template <class Element, class Stride> struct Column {
  Element** addresses;
  Stride* strides;

  Column(Arena& arena, u32 groups) : addresses(arena.take<Element*>(groups)), strides(arena.take<Stride>(groups)) {}

  // Of a stride's two modes, the one along memory is a constant.
  DEVICE void set(u32 group, const Matrix& matrix) const {
    constexpr int ACROSS = cute::is_static_v<cute::tuple_element_t<0, Stride>> ? 1 : 0;
    addresses[group] = reinterpret_cast<Element*>(matrix.data);
    cute::get<ACROSS>(strides[group]) = matrix.pitch / sizeof(Element);
  }
};

template <class Kernel> struct Table {
  using Extents = typename Kernel::ProblemShape::UnderlyingProblemShape;

  Extents* extents;
  Column<const typename Kernel::ElementA, typename Kernel::InternalStrideA> r;
  Column<const typename Kernel::ElementB, typename Kernel::InternalStrideB> c;
  Column<typename Kernel::ElementD, typename Kernel::InternalStrideD> out;

  Table(Arena& arena, u32 groups)
      : extents(arena.take<Extents>(groups)), r(arena, groups), c(arena, groups), out(arena, groups) {}
};

constexpr u32 PLAN_WARPS = 8;

// Zeroes this warp's share of a matrix whose rows are whole chunks of 16 bytes.
template <class Element> DEVICE void clear(const Matrix& matrix) {
  for (u32 row = blockIdx.x * PLAN_WARPS + warp_id(); row < matrix.rows; row += gridDim.x * PLAN_WARPS) {
    uint4* chunks = reinterpret_cast<uint4*>(matrix.row(row));
    for (u32 i = lane_id(); i < matrix.cols / (sizeof(uint4) / sizeof(Element)); i += WARP) chunks[i] = {};
  }
}

template <class Kernel> __global__ void plan(const __grid_constant__ Product p, const Table<Kernel> table) {
  GroupReader reader(p.groups);
  for (u32 first = 0; first < p.groups.count; first += WARP) {
    const u32 group = first + lane_id();
    const Span span = p.groups.offsets ? reader.read(group) : Span{};
    bool wants_zeros = false;
    if (group < p.groups.count) {
      const Matrix r = p.r.of(group, span), out = p.out.of(group, span);
      const u32 depth = p.depth_over_rows ? r.rows : r.cols;
      wants_zeros = depth == 0 && !p.accumulate;
      if (blockIdx.x == 0 && warp_id() == 0) {
        table.extents[group] = {int(depth == 0 ? 0 : out.rows), int(out.cols), int(depth)};
        table.r.set(group, r);
        table.c.set(group, p.c.of(group, span));
        table.out.set(group, out);
      }
    }
    for (u32 lanes = __ballot_sync(ALL_LANES, wants_zeros); lanes != 0; lanes &= lanes - 1) {
      const u32 lane = __ffs(lanes) - 1;
      clear<typename Kernel::ElementD>(
          p.out.of(first + lane, {from_lane(span.start, lane), from_lane(span.rows, lane)}));
    }
  }
}
