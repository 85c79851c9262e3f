//! `fusewire-transpose` as released.

use cudarc::driver::CudaSlice;
use cudarc::driver::CudaStream;
use std::fmt::Debug;
use std::panic::RefUnwindSafe;
use std::panic::UnwindSafe;
use std::sync::Arc;
use fusewire_transpose::{
    Activation, Buffer, BufferMut, Cast, Clamp, DType, DelayedScaling, Dequantize, DeviceTensor, Direction,
    E2M1x2, E4M3, E5M2, E8M0, Element, Error, Grouping, Groups, HostTensor, LAYOUT_FORMAT, Layout, List,
    MAX_EXTENT, Nonlinearity, Part, Quantized, Result, Rule, Scaling, Shape, Shaped, Tensor, TensorMut,
    Transpose, View, ViewMut, add_built_kernels, cudarc, dbias_workspace, dbias_workspace_len, half, open_gpu,
    padded_capacity, reference, swap_leading, warm_up,
};
use fusewire_transpose::reference::{
    Quantize as _, amax as _, backward as _, dbias as _, dequantize as _, dequantize_as_stored as _, forward
    as _, gather as _, swap_leading as _, transpose as _, update_scales as _,
};

mod of_cast {
    use super::*;
    fn scale<'a, X>(this: Cast<'a, X>, scale: impl Into<Buffer<'a, f32>>) -> Cast<'a, X> { this.scale(scale) }
    fn scale_from_amax<'a, X>(this: Cast<'a, X>, amax: impl Into<Buffer<'a, f32>>) -> Cast<'a, X> { this.scale_from_amax(amax) }
    fn current_scaling<'a, X>(this: Cast<'a, X>, amax: impl Into<BufferMut<'a, f32>>) -> Cast<'a, X> { this.current_scaling(amax) }
    fn merge_amax<'a, X>(this: Cast<'a, X>, amax: impl Into<BufferMut<'a, f32>>) -> Cast<'a, X> { this.merge_amax(amax) }
    fn amax<'a, X>(this: Cast<'a, X>, amax: impl Into<BufferMut<'a, f32>>) -> Cast<'a, X> { this.amax(amax) }
    fn epsilon<'a, X>(this: Cast<'a, X>, epsilon: f32) -> Cast<'a, X> { this.epsilon(epsilon) }
    fn power_of_two<'a, X>(this: Cast<'a, X>, on: bool) -> Cast<'a, X> { this.power_of_two(on) }
    fn skip_if<'a, X>(this: Cast<'a, X>, noop: impl Into<Buffer<'a, f32>>) -> Cast<'a, X> { this.skip_if(noop) }
    fn new<'a>(x: Tensor<'a>) -> Cast<'a> { Cast::new(x) }
    fn forward<'a>(this: Cast<'a>, nonlinearity: impl Into<Nonlinearity>) -> Cast<'a> { this.forward(nonlinearity) }
    fn backward<'a>(this: Cast<'a>, nonlinearity: impl Into<Nonlinearity>, dy: Tensor<'a>) -> Cast<'a> { this.backward(nonlinearity, dy) }
    fn groups<'a>(this: Cast<'a>, groups: &'a Groups) -> Cast<'a> { this.groups(groups) }
    fn gather<'a>(this: Cast<'a>, rows: impl Into<Buffer<'a, i32>>) -> Cast<'a> { this.gather(rows) }
    fn dbias<'a>(this: Cast<'a>, dbias: TensorMut<'a>, workspace: impl Into<BufferMut<'a, f32>>) -> Cast<'a> { this.dbias(dbias, workspace) }
    fn run<'a>(this: Cast<'a>, stream: &CudaStream, out: Quantized<TensorMut<'_>>) -> Result<()> { this.run(stream, out) }
    fn list<'a>(x: &'a List<Tensor<'a>>) -> Cast<'a, &'a List<Tensor<'a>>> { Cast::list(x) }
    fn run_2<'a>(this: Cast<'a, &'a List<Tensor<'a>>>, stream: &CudaStream, out: &mut List<Quantized<TensorMut<'_>>>) -> Result<()> { this.run(stream, out) }
    fn traits<'a, X>(this: Cast<'a, X>) -> impl Send where X: Send { this }
    fn traits_2<'a, X>(this: Cast<'a, X>) -> impl Sync where X: Sync { this }
    fn traits_3<'a, X>(this: Cast<'a, X>) -> impl Unpin where X: Unpin { this }
    fn traits_4<'a, X: Debug>(this: Cast<'a, X>) -> impl Debug { this }
}

mod of_clamp {
    use super::*;
    const fn new(limit: f32) -> Clamp { Clamp::new(limit) }
    const fn alpha(this: Clamp, alpha: f32) -> Clamp { this.alpha(alpha) }
    const fn offset(this: Clamp, offset: f32) -> Clamp { this.offset(offset) }
    fn traits(this: Clamp) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq { this }
}

mod of_delayed_scaling {
    use super::*;
    const fn new(dtype: DType) -> DelayedScaling { DelayedScaling::new(dtype) }
    const fn margin(this: DelayedScaling, margin: f32) -> DelayedScaling { this.margin(margin) }
    const fn most_recent(this: DelayedScaling) -> DelayedScaling { this.most_recent() }
    fn run<'a>(this: DelayedScaling, stream: &'a CudaStream, history: TensorMut<'a>, scale: impl Into<BufferMut<'a, f32>>) -> Result<()> { this.run(stream, history, scale) }
    fn run_reduced<'a>(this: DelayedScaling, stream: &'a CudaStream, reduced: impl Into<Buffer<'a, f32>>, history: TensorMut<'a>, scale: impl Into<BufferMut<'a, f32>>) -> Result<()> { this.run_reduced(stream, reduced, history, scale) }
    fn traits(this: DelayedScaling) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug { this }
}

mod of_nonlinearity {
    use super::*;
    fn variants(this: Nonlinearity) { match this {
        Nonlinearity::Plain(field0) => { let _: Activation = field0; }
        Nonlinearity::Gated(field0) => { let _: Activation = field0; }
        Nonlinearity::ClampedSwiglu(field0) => { let _: Clamp = field0; }
        _ => {}
    } }
    fn output_shape(this: Nonlinearity, x: Shape) -> Result<Shape> { this.output_shape(x) }
    fn from(value: Activation) -> Nonlinearity { value.into() }
    fn traits(this: Nonlinearity) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq { this }
}

mod of_transpose {
    use super::*;
    fn new<'a>(x: Tensor<'a>) -> Transpose<'a> { Transpose::new(x) }
    fn dbias<'a>(this: Transpose<'a>, dbias: TensorMut<'a>, workspace: impl Into<BufferMut<'a, f32>>) -> Transpose<'a> { this.dbias(dbias, workspace) }
    fn scale_inv<'a>(this: Transpose<'a>, scale_inv: impl Into<Buffer<'a, f32>>) -> Transpose<'a> { this.scale_inv(scale_inv) }
    fn skip_if<'a>(this: Transpose<'a>, noop: impl Into<Buffer<'a, f32>>) -> Transpose<'a> { this.skip_if(noop) }
    fn run<'a>(this: Transpose<'a>, stream: &CudaStream, out: TensorMut<'_>) -> Result<()> { this.run(stream, out) }
    fn traits<'a>(this: Transpose<'a>) -> impl Send + Sync + Unpin + Debug { this }
}

mod functions {
    use super::*;
    fn dbias_workspace(stream: &Arc<CudaStream>, layout: &Layout) -> Result<CudaSlice<f32>> { super::dbias_workspace(stream, layout) }
    fn dbias_workspace_len(layout: &Layout) -> usize { super::dbias_workspace_len(layout) }
    fn swap_leading(stream: &CudaStream, x: Tensor<'_>, outer: usize, out: TensorMut<'_>) -> Result<()> { super::swap_leading(stream, x, outer, out) }
}

mod of_reference_quantize {
    use super::*;
    fn new<'a>(values: &'a HostTensor, input: DType) -> reference::Quantize<'a> { reference::Quantize::new(values, input) }
    fn groups<'a>(this: reference::Quantize<'a>, sizes: &'a [usize]) -> reference::Quantize<'a> { this.groups(sizes) }
    fn scale<'a>(this: reference::Quantize<'a>, scale: &'a [f32]) -> reference::Quantize<'a> { this.scale(scale) }
    fn scale_from_amax<'a>(this: reference::Quantize<'a>, amax: &'a [f32]) -> reference::Quantize<'a> { this.scale_from_amax(amax) }
    fn epsilon<'a>(this: reference::Quantize<'a>, epsilon: f32) -> reference::Quantize<'a> { this.epsilon(epsilon) }
    fn power_of_two<'a>(this: reference::Quantize<'a>, on: bool) -> reference::Quantize<'a> { this.power_of_two(on) }
    fn run<'a>(this: reference::Quantize<'a>, out: &mut Quantized<HostTensor>) -> Result<()> { this.run(out) }
    fn traits<'a>(this: reference::Quantize<'a>) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug { this }
}

mod reference_functions {
    use super::*;
    fn amax(values: &HostTensor, sizes: &[usize]) -> Result<Vec<f32>> { reference::amax(values, sizes) }
    fn backward(nonlinearity: impl Into<Nonlinearity>, x: &HostTensor, dy: &HostTensor) -> Result<HostTensor> { reference::backward(nonlinearity, x, dy) }
    fn dbias(values: &HostTensor, sizes: &[usize], dtype: DType) -> Result<HostTensor> { reference::dbias(values, sizes, dtype) }
    fn forward(nonlinearity: impl Into<Nonlinearity>, x: &HostTensor) -> Result<HostTensor> { reference::forward(nonlinearity, x) }
    fn swap_leading(x: &HostTensor, outer: usize) -> Result<HostTensor> { reference::swap_leading(x, outer) }
    fn transpose(x: &HostTensor) -> Result<HostTensor> { reference::transpose(x) }
    fn update_scales(recipe: DelayedScaling, reduced: Option<&[f32]>, history: &mut HostTensor, scale: &mut [f32]) -> Result<()> { reference::update_scales(recipe, reduced, history, scale) }
    fn gather(x: &HostTensor, rows: &[i32]) -> HostTensor { reference::gather(x, rows) }
    fn dequantize(x: &Quantized<HostTensor>, direction: Direction, sizes: Option<&[usize]>, dtype: DType) -> Result<HostTensor> { reference::dequantize(x, direction, sizes, dtype) }
    fn dequantize_as_stored(x: &Quantized<HostTensor>, direction: Direction, sizes: Option<&[usize]>, dtype: DType) -> Result<HostTensor> { reference::dequantize_as_stored(x, direction, sizes, dtype) }
}
