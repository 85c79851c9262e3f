//! `fusewire-hadamard` as released.

use cudarc::driver::CudaStream;
use std::fmt::Debug;
use std::hash::Hash;
use std::panic::RefUnwindSafe;
use std::panic::UnwindSafe;
use fusewire_hadamard::{
    Amax, Buffer, BufferMut, DEFAULT_SIGNS, DType, Dequantize, DeviceTensor, Direction, E2M1x2, E4M3, E5M2,
    E8M0, Element, Error, Fwht, FwhtOptions, Grouping, Groups, HadamardMatrix, HostTensor, LAYOUT_FORMAT,
    Layout, List, MAX_EXTENT, Nvfp4Cast, Part, Quantized, Result, Rht, Rule, Scaling, Shape, Shaped, Tensor,
    TensorMut, View, ViewMut, add_built_kernels, cudarc, half, open_gpu, padded_capacity, reference, warm_up,
};
use fusewire_hadamard::reference::{
    Nvfp4Cast as _, amax as _, dequantize as _, dequantize_as_stored as _, fwht as _, inverse_rht as _, rht as
    _,
};

mod of_amax {
    use super::*;
    fn new<'a>(x: Tensor<'a>) -> Amax<'a> { Amax::new(x) }
    fn groups<'a>(this: Amax<'a>, groups: &'a Groups) -> Amax<'a> { this.groups(groups) }
    fn signs<'a>(this: Amax<'a>, signs: u16) -> Amax<'a> { this.signs(signs) }
    fn run<'a, 'o>(this: Amax<'a>, stream: &CudaStream, before: impl Into<BufferMut<'o, f32>>, after: impl Into<BufferMut<'o, f32>>) -> Result<()> { this.run(stream, before, after) }
    fn traits<'a>(this: Amax<'a>) -> impl Send + Sync + Unpin + Clone + Copy + Debug { this }
}

mod of_fwht {
    use super::*;
    fn new<'a>(x: Tensor<'a>, options: impl Into<FwhtOptions>) -> Fwht<'a> { Fwht::new(x, options) }
    fn in_place<'a>(options: impl Into<FwhtOptions>) -> Fwht<'a> { Fwht::in_place(options) }
    fn signs<'a>(this: Fwht<'a>, signs: impl Into<Buffer<'a, f32>>) -> Fwht<'a> { this.signs(signs) }
    fn run<'a>(this: Fwht<'a>, stream: &CudaStream, out: TensorMut<'_>) -> Result<()> { this.run(stream, out) }
    fn traits<'a>(this: Fwht<'a>) -> impl Send + Sync + Unpin + Clone + Copy + Debug { this }
}

mod of_fwht_options {
    use super::*;
    const fn new(size: usize) -> FwhtOptions { FwhtOptions::new(size) }
    const fn scale(this: FwhtOptions, scale: f32) -> FwhtOptions { this.scale(scale) }
    const fn matrix(this: FwhtOptions, matrix: HadamardMatrix) -> FwhtOptions { this.matrix(matrix) }
    const fn inverse(this: FwhtOptions) -> FwhtOptions { this.inverse() }
    fn from(value: usize) -> FwhtOptions { value.into() }
    fn traits(this: FwhtOptions) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq { this }
}

mod of_hadamard_matrix {
    use super::*;
    fn built_in(order: usize) -> Result<HadamardMatrix> { HadamardMatrix::built_in(order) }
    fn new(entries: &[i8]) -> Result<HadamardMatrix> { HadamardMatrix::new(entries) }
    fn order(this: &HadamardMatrix) -> usize { this.order() }
    fn entries(this: &HadamardMatrix) -> Vec<i8> { this.entries() }
    fn traits(this: HadamardMatrix) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash { this }
}

mod of_nvfp4cast {
    use super::*;
    fn new<'a>(x: Tensor<'a>) -> Nvfp4Cast<'a> { Nvfp4Cast::new(x) }
    fn groups<'a>(this: Nvfp4Cast<'a>, groups: &'a Groups) -> Nvfp4Cast<'a> { this.groups(groups) }
    fn rht<'a>(this: Nvfp4Cast<'a>, signs: u16) -> Nvfp4Cast<'a> { this.rht(signs) }
    fn square_blocks<'a>(this: Nvfp4Cast<'a>) -> Nvfp4Cast<'a> { this.square_blocks() }
    fn stochastic<'a>(this: Nvfp4Cast<'a>, state: impl Into<Buffer<'a, u64>>) -> Nvfp4Cast<'a> { this.stochastic(state) }
    fn given_amax<'a>(this: Nvfp4Cast<'a>, direction: Direction, amax: impl Into<Buffer<'a, f32>>) -> Nvfp4Cast<'a> { this.given_amax(direction, amax) }
    fn skip_if<'a>(this: Nvfp4Cast<'a>, noop: impl Into<Buffer<'a, f32>>) -> Nvfp4Cast<'a> { this.skip_if(noop) }
    fn run<'a>(this: Nvfp4Cast<'a>, stream: &CudaStream, out: Quantized<TensorMut<'_>>) -> Result<()> { this.run(stream, out) }
    fn traits<'a>(this: Nvfp4Cast<'a>) -> impl Send + Sync + Unpin + Clone + Copy + Debug { this }
}

mod of_rht {
    use super::*;
    fn new<'a>(x: Tensor<'a>, direction: Direction) -> Rht<'a> { Rht::new(x, direction) }
    fn inverse<'a>(y: Tensor<'a>, direction: Direction) -> Rht<'a> { Rht::inverse(y, direction) }
    fn signs<'a>(this: Rht<'a>, signs: u16) -> Rht<'a> { this.signs(signs) }
    fn output_shape<'a>(x: Shape, direction: Direction) -> Shape { Rht::output_shape(x, direction) }
    fn run<'a>(this: Rht<'a>, stream: &CudaStream, out: TensorMut<'_>) -> Result<()> { this.run(stream, out) }
    fn traits<'a>(this: Rht<'a>) -> impl Send + Sync + Unpin + Clone + Copy + Debug { this }
}

mod functions {
    use super::*;
    const _: u16 = DEFAULT_SIGNS;
}

mod of_reference_nvfp4cast {
    use super::*;
    fn new<'a>(x: &'a HostTensor) -> reference::Nvfp4Cast<'a> { reference::Nvfp4Cast::new(x) }
    fn groups<'a>(this: reference::Nvfp4Cast<'a>, sizes: &'a [usize]) -> reference::Nvfp4Cast<'a> { this.groups(sizes) }
    fn rht<'a>(this: reference::Nvfp4Cast<'a>, signs: u16) -> reference::Nvfp4Cast<'a> { this.rht(signs) }
    fn square_blocks<'a>(this: reference::Nvfp4Cast<'a>) -> reference::Nvfp4Cast<'a> { this.square_blocks() }
    fn stochastic<'a>(this: reference::Nvfp4Cast<'a>, state: [u64; 2]) -> reference::Nvfp4Cast<'a> { this.stochastic(state) }
    fn given_amax<'a>(this: reference::Nvfp4Cast<'a>, direction: Direction, amax: &'a [f32]) -> reference::Nvfp4Cast<'a> { this.given_amax(direction, amax) }
    fn run<'a>(this: reference::Nvfp4Cast<'a>, out: &mut Quantized<HostTensor>) -> Result<()> { this.run(out) }
    fn traits<'a>(this: reference::Nvfp4Cast<'a>) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug { this }
}

mod reference_functions {
    use super::*;
    fn amax(x: &HostTensor, sizes: &[usize], signs: u16) -> Result<Vec<[f32; 2]>> { reference::amax(x, sizes, signs) }
    fn fwht(x: &HostTensor, options: impl Into<FwhtOptions>, signs: Option<&[f32]>) -> Result<HostTensor> { reference::fwht(x, options, signs) }
    fn inverse_rht(y: &HostTensor, direction: Direction, signs: u16, out: Shape) -> Result<HostTensor> { reference::inverse_rht(y, direction, signs, out) }
    fn rht(x: &HostTensor, direction: Direction, signs: u16) -> Result<HostTensor> { reference::rht(x, direction, signs) }
}
