//! `fusewire-moe` as released.

use cudarc::driver::CudaSlice;
use cudarc::driver::CudaStream;
use std::fmt::Debug;
use std::panic::RefUnwindSafe;
use std::panic::UnwindSafe;
use std::sync::Arc;
use fusewire_moe::{
    Buffer, BufferMut, Combine, DType, DeviceTensor, Direction, E2M1x2, E4M3, E5M2, E8M0, Element, Error,
    Gradients, GroupedGemm, Grouping, Groups, HostTensor, LAYOUT_FORMAT, Layer, Layout, List, MAX_EXTENT,
    Operand, Part, Quantized, Result, Routing, Rule, Scaling, Shape, Shaped, Tensor, TensorMut, View, ViewMut,
    add_built_kernels, cudarc, dispatch, half, open_gpu, padded_capacity, quantize_weights, reference,
    warm_up, weights_layout,
};
use fusewire_moe::reference::{ChoiceGradients as _, Expert as _, Routing as _, Step as _};

mod of_combine {
    use super::*;
    fn new<'a>(y: Tensor<'a>, routing: &'a Routing) -> Combine<'a> { Combine::new(y, routing) }
    fn gated<'a>(this: Combine<'a>, on: bool) -> Combine<'a> { this.gated(on) }
    fn run<'a>(this: Combine<'a>, stream: &CudaStream, out: TensorMut<'_>) -> Result<()> { this.run(stream, out) }
    fn traits<'a>(this: Combine<'a>) -> impl Send + Sync + Unpin + Clone + Copy + Debug { this }
}

mod of_gradients {
    use super::*;
    fn new<'a>(dx: TensorMut<'a>, dgates: impl Into<BufferMut<'a, f32>>, dup: TensorMut<'a>, ddown: TensorMut<'a>) -> Gradients<'a> { Gradients::new(dx, dgates, dup, ddown) }
    fn deferring_up<'a>(dx: TensorMut<'a>, dgates: impl Into<BufferMut<'a, f32>>, dproduct: TensorMut<'a>, ddown: TensorMut<'a>) -> Gradients<'a> { Gradients::deferring_up(dx, dgates, dproduct, ddown) }
    fn accumulate<'a>(this: Gradients<'a>, on: bool) -> Gradients<'a> { this.accumulate(on) }
    fn traits<'a>(this: Gradients<'a>) -> impl Send + Sync + Unpin + Debug { this }
}

mod of_layer {
    use super::*;
    fn new<'a>(routing: &'a Routing, up: impl Into<Operand<'a>>, down: impl Into<Operand<'a>>) -> Result<Layer<'a>> { Layer::new(routing, up, down) }
    fn saved_len<'a>(this: &Layer<'a>) -> usize { this.saved_len() }
    fn workspace_len<'a>(this: &Layer<'a>) -> usize { this.workspace_len() }
    fn saved<'a>(this: &Layer<'a>, stream: &Arc<CudaStream>) -> Result<CudaSlice<u8>> { this.saved(stream) }
    fn workspace<'a>(this: &Layer<'a>, stream: &Arc<CudaStream>) -> Result<CudaSlice<u8>> { this.workspace(stream) }
    fn forward<'a, 'b>(this: &Layer<'a>, stream: &'b CudaStream, x: Tensor<'_>, y: TensorMut<'_>, saved: impl Into<BufferMut<'b, u8>>, workspace: impl Into<BufferMut<'b, u8>>) -> Result<()> { this.forward(stream, x, y, saved, workspace) }
    fn backward<'a, 'b>(this: &Layer<'a>, stream: &'b CudaStream, x: Tensor<'_>, dy: Tensor<'_>, gradients: Gradients<'_>, saved: impl Into<Buffer<'b, u8>>, workspace: impl Into<BufferMut<'b, u8>>) -> Result<()> { this.backward(stream, x, dy, gradients, saved, workspace) }
    fn up_wgrad<'a, 't>(this: &Layer<'a>, x: Tensor<'t>, dproduct: Tensor<'t>) -> GroupedGemm<'t, 'static> where 'a: 't { this.up_wgrad(x, dproduct) }
    fn traits<'a>(this: Layer<'a>) -> impl Send + Sync + Unpin + Clone + Copy + Debug { this }
}

mod of_routing {
    use super::*;
    const _: usize = Routing::MAX_EXPERTS;
    fn new(stream: &Arc<CudaStream>, tokens: usize, top_k: usize, experts: usize) -> Result<Routing> { Routing::new(stream, tokens, top_k, experts) }
    fn expecting_rows(this: Routing, rows: usize) -> Routing { this.expecting_rows(rows) }
    fn update<'a>(this: &'a mut Routing, stream: &'a CudaStream, ids: impl Into<Buffer<'a, i32>>, gates: impl Into<Buffer<'a, f32>>) -> Result<()> { this.update(stream, ids, gates) }
    fn tokens(this: &Routing) -> usize { this.tokens() }
    fn top_k(this: &Routing) -> usize { this.top_k() }
    fn groups<'s>(this: &'s Routing) -> &'s Groups { this.groups() }
    fn choice_rows<'s>(this: &'s Routing) -> &'s CudaSlice<i32> { this.choice_rows() }
    fn row_tokens<'s>(this: &'s Routing) -> &'s CudaSlice<i32> { this.row_tokens() }
    fn row_gates<'s>(this: &'s Routing) -> &'s CudaSlice<f32> { this.row_gates() }
    fn take_fault(this: &mut Routing, stream: &Arc<CudaStream>) -> Result<bool> { this.take_fault(stream) }
    fn traits(this: Routing) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Debug { this }
}

mod functions {
    use super::*;
    fn dispatch(stream: &CudaStream, x: Tensor<'_>, routing: &Routing, out: TensorMut<'_>) -> Result<()> { super::dispatch(stream, x, routing, out) }
    fn quantize_weights(stream: &CudaStream, weights: Tensor<'_>, out: Quantized<TensorMut<'_>>) -> Result<()> { super::quantize_weights(stream, weights, out) }
    fn weights_layout(shape: Shape, experts: usize) -> Result<Layout> { super::weights_layout(shape, experts) }
}

mod of_reference_choice_gradients {
    use super::*;
    fn fields(reference::ChoiceGradients { dx, dgate, dproduct, units, .. }: reference::ChoiceGradients) { let _: (Vec<f64>, f64, Vec<f64>, Vec<f64>) = (dx, dgate, dproduct, units); }
    fn traits(this: reference::ChoiceGradients) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq { this }
}

mod of_reference_expert {
    use super::*;
    fn new(up: &HostTensor, down: &HostTensor) -> Result<reference::Expert> { reference::Expert::new(up, down) }
    fn forward(this: &reference::Expert, x: &[f64], gate: f64) -> Result<Vec<f64>> { this.forward(x, gate) }
    fn backward(this: &reference::Expert, x: &[f64], gate: f64, dy: &[f64]) -> Result<reference::ChoiceGradients> { this.backward(x, gate, dy) }
    fn traits(this: reference::Expert) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug { this }
}

mod of_reference_routing {
    use super::*;
    fn fields(reference::Routing { top_k, sizes, choice_rows, row_tokens, row_gates, fault, .. }: reference::Routing) { let _: (usize, Vec<usize>, Vec<i32>, Vec<i32>, Vec<f32>, bool) = (top_k, sizes, choice_rows, row_tokens, row_gates, fault); }
    fn new(ids: &[i32], gates: &[f32], top_k: usize, experts: usize) -> Result<reference::Routing> { reference::Routing::new(ids, gates, top_k, experts) }
    fn dispatch(this: &reference::Routing, x: &HostTensor, out: &mut HostTensor) -> Result<()> { this.dispatch(x, out) }
    fn combine(this: &reference::Routing, y: &HostTensor, gated: bool) -> Result<HostTensor> { this.combine(y, gated) }
    fn traits(this: reference::Routing) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq { this }
}

mod of_reference_step {
    use super::*;
    fn fields(reference::Step { y, dx, dgates, dup, ddown, .. }: reference::Step) { let _: (Vec<f64>, Vec<f64>, Vec<f64>, Vec<f64>, Vec<f64>) = (y, dx, dgates, dup, ddown); }
    fn new(routing: &reference::Routing, up: &HostTensor, down: &HostTensor, x: &HostTensor, dy: &HostTensor) -> Result<reference::Step> { reference::Step::new(routing, up, down, x, dy) }
    fn traits(this: reference::Step) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq { this }
}
