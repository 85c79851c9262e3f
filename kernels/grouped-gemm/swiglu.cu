// SwiGLU as a pass of its own, after a product whose epilogue could not take it. Backward, that product
// lies in the left half of the output and is replaced.
//
// Constants: TYPE; BACKWARD; ALIGNED (every eight units start at 16 bytes).
#include "common/groups.cuh"
#include "common/line_io.cuh"
#include "grouped-gemm/swiglu.cuh"

struct Params {
  Swiglu swiglu;
  Groups groups;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

// The rows that belong to any group.
DEVICE Span span_of_all(const Groups& groups) {
  GroupReader reader(groups);
  reader.read(lane_id());
  const u32 start = reader.span(0).start;
  for (u32 first = WARP; first <= groups.count; first += WARP) reader.read(first + lane_id());
  return {start, reader.span(groups.count).start - start};
}

// A warp takes a row at a time.
extern "C" __global__ __launch_bounds__(THREADS) void swiglu(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const Swiglu& s = p.swiglu;
  const Span all = span_of_all(p.groups);
  for (u32 i = blockIdx.x * (THREADS / WARP) + warp_id(); i < all.rows; i += gridDim.x * (THREADS / WARP)) {
    const u32 row = all.start + i;
    const float scale = s.scale(row);
    for (u32 first = 0; first < s.units(); first += 8 * WARP) {
      const u32 unit = first + 8 * lane_id(), count = left_of(s.units(), unit, 8);
      const auto read = [&](const Matrix& from, u32 col) {
        return load_line<TYPE, ALIGNED>(from.row(row), col, count);
      };
      const auto write = [&](u32 col, const Line<TYPE>& line) {
        store_line<TYPE, ALIGNED>(s.out.row(row), col, line, count);
      };
      const Line<TYPE> a = read(s.saved, unit), b = read(s.saved, s.units() + unit);
      if constexpr (BACKWARD) {
        const SwigluGrads<TYPE> grads = swiglu_backward(read(s.out, unit), a, b, scale);
        write(unit, grads.a);
        write(s.units() + unit, grads.b);
        if (count) store_scale_grad(s, row, unit, grads.scale);
      } else {
        write(unit, swiglu_forward(a, b, scale));
      }
    }
  }
}
