// SwiGLU as a pass of its own, after a product whose epilogue could not take it. Backward, that product
// lies at the left of the output and is replaced.
//
// Constants: TYPE; ACTIVATION, GATE_UP; BACKWARD; ALIGNED (every eight units start at 16 bytes).
#include "common/groups.cuh"
#include "common/line_io.cuh"
#include "grouped-gemm/swiglu.cuh"

struct Params {
  Swiglu swiglu;
  Groups groups;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

using Units = SwigluUnits<TYPE, ACTIVATION, GATE_UP>;

// The eight units of a row from `unit` on, or as many as there are. The whole warp calls this.
DEVICE void take_units(const Swiglu& s, u32 row, u32 unit, float scale) {
  const u32 units = Units::in_a_row(s), count = left_of(units, unit, 8);
  Units::Inputs inputs;
  UNROLL for (u32 i = 0; i < Units::LINES; ++i) {
    inputs.lines[i] =
        load_line<TYPE, ALIGNED>(s.saved.row(row), Units::column(units, unit, i), Units::length(count, i));
  }
  u8* out = s.out.row(row);
  if constexpr (BACKWARD) {
    const Units::Grads grads = Units::backward(load_line<TYPE, ALIGNED>(out, unit, count), inputs, scale, s.clamp);
    if (GATE_UP == GateUp::Interleaved) __syncwarp();
    UNROLL for (u32 i = 0; i < Units::LINES; ++i) {
      store_line<TYPE, ALIGNED>(out, Units::column(units, unit, i), grads.product.lines[i], Units::length(count, i));
    }
    if (s.units_again.data) store_line<TYPE, ALIGNED>(s.units_again.row(row), unit, grads.units, count);
    store_scale_grad(s, row, unit, grads.scale, count > 0 && lane_id() % SWIGLU_LANES == 0);
  } else {
    store_line<TYPE, ALIGNED>(out, unit, Units::forward(inputs, scale, s.clamp), count);
  }
}

// A warp takes a row at a time, from the right. Interleaved gradients then land only where the product has been read.
extern "C" __global__ __launch_bounds__(THREADS) void swiglu(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const Span all = covered_rows<THREADS>(p.groups);
  for (u32 i = blockIdx.x * (THREADS / WARP) + warp_id(); i < all.rows; i += gridDim.x * (THREADS / WARP)) {
    const float scale = p.swiglu.scale(all.start + i);
    for (u32 end = round_up(Units::in_a_row(p.swiglu), 8 * WARP); end > 0; end -= 8 * WARP) {
      take_units(p.swiglu, all.start + i, end - 8 * WARP + 8 * lane_id(), scale);
    }
  }
}
