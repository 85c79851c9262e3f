//! `fusewire-grouped-gemm` as released.

use cudarc::driver::CudaSlice;
use cudarc::driver::CudaStream;
use std::fmt::Debug;
use std::fmt::Display;
use std::hash::Hash;
use std::panic::RefUnwindSafe;
use std::panic::UnwindSafe;
use std::sync::Arc;
use fusewire_grouped_gemm::{
    Backend, Buffer, BufferMut, Config, DType, Device, DeviceTensor, Direction, E2M1x2, E4M3, E5M2, E8M0,
    Element, Error, GroupedGemm, Grouping, Groups, HostTensor, LAYOUT_FORMAT, Layout, List, MAX_EXTENT,
    Operand, Output, Part, Pass, Problem, Quantized, Result, Rule, Scaling, Shape, Shaped, Swiglu, Tensor,
    TensorMut, View, ViewMut, add_built_kernels, cudarc, half, open_gpu, padded_capacity, reference, warm_up,
};
#[cfg(feature = "cutlass")]
use fusewire_grouped_gemm::{cutlass_workspace, cutlass_workspace_len};
use fusewire_grouped_gemm::reference::{
    Product as _, dequantize as _, gather as _, swiglu as _, swiglu_backward as _,
};

mod of_backend {
    use super::*;
    fn variants(this: Backend) { match this {
        Backend::Hopper | Backend::Portable => {}
        _ => {}
    } }
    fn traits(this: Backend) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash { this }
}

mod of_config {
    use super::*;
    fn fields(Config { backend, tile_rows, cluster, stages, band, .. }: Config) { let _: (Backend, usize, usize, usize, usize) = (backend, tile_rows, cluster, stages, band); }
    const _: Config = Config::PORTABLE;
    fn choose(problem: &Problem, device: &Device) -> Config { Config::choose(problem, device) }
    fn check(this: &Config, dtype: DType, device: &Device) -> Result<()> { this.check(dtype, device) }
    fn traits(this: Config) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash + Display { this }
}

mod of_grouped_gemm {
    use super::*;
    fn forward<'a, 'list>(x: impl Into<Operand<'a>>, weights: impl Into<Operand<'a>>) -> GroupedGemm<'a, 'list> { GroupedGemm::forward(x, weights) }
    fn dgrad<'a, 'list>(dy: impl Into<Operand<'a>>, weights: impl Into<Operand<'a>>) -> GroupedGemm<'a, 'list> { GroupedGemm::dgrad(dy, weights) }
    fn wgrad<'a, 'list>(dy: impl Into<Operand<'a>>, x: impl Into<Operand<'a>>) -> GroupedGemm<'a, 'list> { GroupedGemm::wgrad(dy, x) }
    fn groups<'a, 'list>(this: GroupedGemm<'a, 'list>, groups: &'a Groups) -> GroupedGemm<'a, 'list> { this.groups(groups) }
    fn accumulate<'a, 'list>(this: GroupedGemm<'a, 'list>, on: bool) -> GroupedGemm<'a, 'list> { this.accumulate(on) }
    fn bias<'a, 'list>(this: GroupedGemm<'a, 'list>, bias: Tensor<'a>) -> GroupedGemm<'a, 'list> { this.bias(bias) }
    fn gelu<'a, 'list>(this: GroupedGemm<'a, 'list>, saved: impl Into<Output<'a, 'list>>) -> GroupedGemm<'a, 'list> { this.gelu(saved) }
    fn swiglu<'a, 'list>(this: GroupedGemm<'a, 'list>, swiglu: Swiglu<'a>) -> GroupedGemm<'a, 'list> { this.swiglu(swiglu) }
    fn dbias<'a, 'list>(this: GroupedGemm<'a, 'list>, dbias: TensorMut<'a>) -> GroupedGemm<'a, 'list> { this.dbias(dbias) }
    fn config<'a, 'list>(this: GroupedGemm<'a, 'list>, config: Config) -> GroupedGemm<'a, 'list> { this.config(config) }
    #[cfg(feature = "cutlass")] fn cutlass<'a, 'list>(this: GroupedGemm<'a, 'list>, workspace: impl Into<BufferMut<'a, u8>>) -> GroupedGemm<'a, 'list> { this.cutlass(workspace) }
    fn run<'a, 'list, 'o, 'l: 'o>(this: GroupedGemm<'a, 'list>, stream: &CudaStream, out: impl Into<Output<'o, 'l>>) -> Result<()> { this.run(stream, out) }
    fn traits<'a, 'list>(this: GroupedGemm<'a, 'list>) -> impl Send + Sync + Unpin + Debug { this }
}

mod of_operand {
    use super::*;
    fn variants<'a>(this: Operand<'a>) { match this {
        Operand::Tensor(field0) => { let _: Tensor<'a> = field0; }
        Operand::Gathered(field0, field1) => { let _: (Tensor<'a>, Buffer<'a, i32>) = (field0, field1); }
        Operand::Quantized(field0) => { let _: Quantized<Tensor<'a>> = field0; }
        Operand::List(field0) => { let _: &'a List<Tensor<'a>> = field0; }
        Operand::QuantizedList(field0) => { let _: &'a List<Quantized<Tensor<'a>>> = field0; }
        _ => {}
    } }
    fn gather<'a>(source: Tensor<'a>, rows: impl Into<Buffer<'a, i32>>) -> Operand<'a> { Operand::gather(source, rows) }
    fn from<'a>(value: Tensor<'a>) -> Operand<'a> { value.into() }
    fn from_2<'a>(value: Quantized<Tensor<'a>>) -> Operand<'a> { value.into() }
    fn from_3<'a>(value: &'a List<Tensor<'a>>) -> Operand<'a> { value.into() }
    fn from_4<'a>(value: &'a List<Quantized<Tensor<'a>>>) -> Operand<'a> { value.into() }
    fn traits<'a>(this: Operand<'a>) -> impl Send + Sync + Unpin + Clone + Copy + Debug { this }
}

mod of_output {
    use super::*;
    fn variants<'a, 'list>(this: Output<'a, 'list>) { match this {
        Output::Tensor(field0) => { let _: TensorMut<'a> = field0; }
        Output::List(field0) => { let _: &'a mut List<TensorMut<'list>> = field0; }
        _ => {}
    } }
    fn from<'x, 'a>(value: TensorMut<'a>) -> Output<'a, 'x> { value.into() }
    fn from_2<'a, 'list>(value: &'a mut List<TensorMut<'list>>) -> Output<'a, 'list> { value.into() }
    fn traits<'a, 'list>(this: Output<'a, 'list>) -> impl Send + Sync + Unpin + Debug { this }
}

mod of_pass {
    use super::*;
    fn variants(this: Pass) { match this {
        Pass::Forward | Pass::Dgrad | Pass::Wgrad => {}
    } }
    fn traits(this: Pass) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash { this }
}

mod of_problem {
    use super::*;
    fn fields(Problem { pass, dtype, groups, rows, n, k, gathered, .. }: Problem) { let _: (Pass, DType, usize, usize, usize, usize, bool) = (pass, dtype, groups, rows, n, k, gathered); }
    const fn new(pass: Pass, dtype: DType, groups: usize, rows: usize, n: usize, k: usize) -> Problem { Problem::new(pass, dtype, groups, rows, n, k) }
    const fn gathered(this: Problem, gathered: bool) -> Problem { this.gathered(gathered) }
    fn traits(this: Problem) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq { this }
}

mod of_swiglu {
    use super::*;
    const _: usize = Swiglu::BLOCK;
    fn forward<'a>(saved: TensorMut<'a>) -> Swiglu<'a> { Swiglu::forward(saved) }
    fn backward<'a>(saved: Tensor<'a>) -> Swiglu<'a> { Swiglu::backward(saved) }
    fn row_scales<'a>(this: Swiglu<'a>, scales: impl Into<Buffer<'a, f32>>) -> Swiglu<'a> { this.row_scales(scales) }
    fn row_scale_grads<'a>(this: Swiglu<'a>, parts: TensorMut<'a>) -> Swiglu<'a> { this.row_scale_grads(parts) }
    fn traits<'a>(this: Swiglu<'a>) -> impl Send + Sync + Unpin + Debug { this }
}

mod functions {
    use super::*;
    #[cfg(feature = "cutlass")] fn cutlass_workspace(stream: &Arc<CudaStream>, groups: usize) -> Result<CudaSlice<u8>> { super::cutlass_workspace(stream, groups) }
    #[cfg(feature = "cutlass")] fn cutlass_workspace_len(device: &Device, groups: usize) -> Result<usize> { super::cutlass_workspace_len(device, groups) }
}

mod of_reference_product {
    use super::*;
    fn new(pass: Pass, first: &HostTensor, second: &HostTensor) -> Result<reference::Product> { reference::Product::new(pass, first, second) }
    fn bias(this: reference::Product, bias: &[f32]) -> Result<reference::Product> { this.bias(bias) }
    fn get(this: &reference::Product, row: usize, col: usize) -> f64 { this.get(row, col) }
    fn magnitude(this: &reference::Product, row: usize, col: usize) -> f64 { this.magnitude(row, col) }
    fn depth(this: &reference::Product) -> usize { this.depth() }
    fn rounded(this: &reference::Product, dtype: DType) -> HostTensor { this.rounded(dtype) }
    fn gelu(this: &reference::Product, dtype: DType) -> HostTensor { this.gelu(dtype) }
    fn accumulate(this: &reference::Product, out: &mut HostTensor) -> Result<()> { this.accumulate(out) }
    fn traits(this: reference::Product) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug { this }
}

mod reference_functions {
    use super::*;
    fn swiglu(saved: &HostTensor, row_scales: Option<&[f32]>) -> Result<HostTensor> { reference::swiglu(saved, row_scales) }
    fn swiglu_backward(saved: &HostTensor, dunits: &HostTensor, row_scales: Option<&[f32]>) -> Result<(HostTensor, HostTensor)> { reference::swiglu_backward(saved, dunits, row_scales) }
}
