//! `fusewire-core` as released.

use bytemuck::Pod;
use bytemuck::Zeroable;
use cudarc::driver::CudaContext;
use cudarc::driver::CudaSlice;
use cudarc::driver::CudaStream;
use cudarc::driver::CudaViewMut;
use cudarc::driver::DevicePtr;
use cudarc::driver::DevicePtrMut;
use cudarc::driver::DeviceRepr;
use cudarc::driver::DriverError;
use cudarc::driver::ValidAsZeroBits;
use cudarc::driver::sys::cudaError_enum;
use std::fmt::Debug;
use std::fmt::Display;
use std::hash::Hash;
use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::panic::UnwindSafe;
use std::sync::Arc;
use fusewire_core::{
    Activation, Buffer, BufferMut, DType, Dequantize, Device, DeviceTensor, Direction, E2M1x2, E4M3, E5M2,
    E8M0, Element, Error, Grouping, Groups, HostTensor, LAYOUT_FORMAT, Layout, List, MAX_EXTENT, Part,
    Quantized, Result, Rule, Scaling, Shape, Shaped, Tensor, TensorMut, View, ViewMut, add_built_kernels,
    cudarc, driver_version, half, open_gpu, padded_capacity, types, warm_up,
};
use fusewire_core::types::{
    Buffer as _, BufferMut as _, DType as _, DeviceTensor as _, E2M1x2 as _, E4M3 as _, E5M2 as _, E8M0 as _,
    Element as _, Error as _, Groups as _, HostTensor as _, List as _, MAX_EXTENT as _, Result as _, Rule as
    _, Shape as _, Shaped as _, Tensor as _, TensorMut as _, View as _, ViewMut as _, add_built_kernels as _,
    cudarc as _, half as _, open_gpu as _, padded_capacity as _, warm_up as _,
};

mod of_activation {
    use super::*;
    fn variants(this: Activation) { match this {
        Activation::Gelu | Activation::Silu | Activation::QuickGelu | Activation::Relu | Activation::SquaredRelu => {}
        _ => {}
    } }
    const _: &[Activation] = Activation::ALL;
    fn evaluate(this: Activation, x: f32) -> (f32, f32) { this.evaluate(x) }
    fn traits(this: Activation) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash { this }
}

mod of_buffer {
    use super::*;
    unsafe fn from_raw<'x, T>(address: u64, len: usize) -> Buffer<'x, T> { unsafe { Buffer::from_raw(address, len) } }
    fn len<'x, T>(this: &Buffer<'x, T>) -> usize { this.len() }
    fn is_empty<'x, T>(this: &Buffer<'x, T>) -> bool { this.is_empty() }
    fn from<'a, T, B: DevicePtr<T> + Send + Sync>(value: &'a B) -> Buffer<'a, T> { value.into() }
    fn traits<'a, T>(this: Buffer<'a, T>) -> impl Send + Sync where T: Sync { this }
    fn traits_2<'a, T>(this: Buffer<'a, T>) -> impl Unpin { this }
    fn traits_3<'a, T: Clone>(this: Buffer<'a, T>) -> impl Clone { this }
    fn traits_4<'a, T: Copy>(this: Buffer<'a, T>) -> impl Copy { this }
    fn traits_5<'a, T: Debug>(this: Buffer<'a, T>) -> impl Debug { this }
}

mod of_buffer_mut {
    use super::*;
    unsafe fn from_raw<'x, T>(address: u64, len: usize) -> BufferMut<'x, T> { unsafe { BufferMut::from_raw(address, len) } }
    fn len<'x, T>(this: &BufferMut<'x, T>) -> usize { this.len() }
    fn is_empty<'x, T>(this: &BufferMut<'x, T>) -> bool { this.is_empty() }
    fn view<'s, 'x, T>(this: &'s BufferMut<'x, T>) -> Buffer<'s, T> { this.view() }
    fn view_mut<'s, 'x, T>(this: &'s mut BufferMut<'x, T>) -> BufferMut<'s, T> { this.view_mut() }
    fn from<'a, T, B: DevicePtr<T> + DevicePtrMut<T> + Send + Sync>(value: &'a mut B) -> BufferMut<'a, T> { value.into() }
    fn traits<'a, T>(this: BufferMut<'a, T>) -> impl Send where T: Send { this }
    fn traits_2<'a, T>(this: BufferMut<'a, T>) -> impl Sync where T: Sync { this }
    fn traits_3<'a, T>(this: BufferMut<'a, T>) -> impl Unpin { this }
    fn traits_4<'a, T: Debug>(this: BufferMut<'a, T>) -> impl Debug { this }
}

mod of_dtype {
    use super::*;
    fn variants(this: DType) { match this {
        DType::F32 | DType::F16 | DType::BF16 | DType::E4M3 | DType::E5M2 | DType::E2M1 | DType::E8M0 => {}
        _ => {}
    } }
    const _: &[DType] = DType::WIDE;
    const _: &[DType] = DType::FP8;
    const fn bits(this: DType) -> usize { this.bits() }
    const fn bytes(this: DType, count: usize) -> usize { this.bytes(count) }
    fn largest(this: DType) -> f32 { this.largest() }
    fn encode(this: DType, value: f32) -> u32 { this.encode(value) }
    fn decode(this: DType, code: u32) -> f32 { this.decode(code) }
    fn round(this: DType, value: f32) -> f32 { this.round(value) }
    fn traits(this: DType) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash + Display { this }
}

mod of_dequantize {
    use super::*;
    fn new<'a>(x: Quantized<Tensor<'a>>, direction: Direction) -> Dequantize<'a> { Dequantize::new(x, direction) }
    fn groups<'a>(this: Dequantize<'a>, groups: &'a Groups) -> Dequantize<'a> { this.groups(groups) }
    fn as_stored<'a>(this: Dequantize<'a>) -> Dequantize<'a> { this.as_stored() }
    fn run<'a>(this: Dequantize<'a>, stream: &CudaStream, out: TensorMut<'_>) -> Result<()> { this.run(stream, out) }
    fn traits<'a>(this: Dequantize<'a>) -> impl Send + Sync + Unpin + Clone + Copy + Debug { this }
}

mod of_device_tensor {
    use super::*;
    fn zeros(stream: &Arc<CudaStream>, shape: Shape) -> Result<DeviceTensor> { DeviceTensor::zeros(stream, shape) }
    fn upload(stream: &Arc<CudaStream>, host: &HostTensor) -> Result<DeviceTensor> { DeviceTensor::upload(stream, host) }
    fn download(this: &DeviceTensor, stream: &Arc<CudaStream>) -> Result<HostTensor> { this.download(stream) }
    fn bytes<'s>(this: &'s DeviceTensor) -> &'s CudaSlice<u8> { this.bytes() }
    fn bytes_mut<'s>(this: &'s mut DeviceTensor) -> CudaViewMut<'s, u8> { this.bytes_mut() }
    fn traits(this: DeviceTensor) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Debug + Shaped + View + ViewMut { this }
}

mod of_direction {
    use super::*;
    fn variants(this: Direction) { match this {
        Direction::Rowwise | Direction::Columnwise => {}
    } }
    const _: &[Direction] = Direction::BOTH;
    fn traits(this: Direction) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash { this }
}

mod of_e2m1x2 {
    use super::*;
    fn fields(E2M1x2(field0): E2M1x2) { let _: u8 = field0; }
    fn traits(this: E2M1x2) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default + PartialEq + Eq + Hash + Pod + Zeroable + DeviceRepr + ValidAsZeroBits + Element { this }
}

mod of_e4m3 {
    use super::*;
    fn fields(E4M3(field0): E4M3) { let _: u8 = field0; }
    fn traits(this: E4M3) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default + PartialEq + Eq + Hash + Pod + Zeroable + DeviceRepr + ValidAsZeroBits + Element { this }
}

mod of_e5m2 {
    use super::*;
    fn fields(E5M2(field0): E5M2) { let _: u8 = field0; }
    fn traits(this: E5M2) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default + PartialEq + Eq + Hash + Pod + Zeroable + DeviceRepr + ValidAsZeroBits + Element { this }
}

mod of_e8m0 {
    use super::*;
    fn fields(E8M0(field0): E8M0) { let _: u8 = field0; }
    fn traits(this: E8M0) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default + PartialEq + Eq + Hash + Pod + Zeroable + DeviceRepr + ValidAsZeroBits + Element { this }
}

mod of_element {
    use super::*;
    fn supertraits<T: Element>(this: T) -> impl Pod + DeviceRepr + ValidAsZeroBits + Send + Sync { this }
    const fn dtype<T: Element>() -> DType { T::DTYPE }
    fn implementable() {
        #[derive(Clone, Copy, Pod, Zeroable)] #[repr(transparent)] struct Own(f32);
        unsafe impl DeviceRepr for Own {}
        unsafe impl ValidAsZeroBits for Own {}
        impl Element for Own { const DTYPE: DType = DType::F32; }
    }
    fn traits(this: f32) -> impl Element { this }
}

mod of_error {
    use super::*;
    fn variants(this: Error) { match this {
        Error::Invalid { argument, rule, problem, .. } => { let _: (&'static str, Rule, String) = (argument, rule, problem); }
        Error::NoDriver(field0) => { let _: String = field0; }
        Error::NoGpu(field0) => { let _: usize = field0; }
        Error::NoCompiler(field0) => { let _: String = field0; }
        Error::Unsupported(field0) => { let _: String = field0; }
        Error::Compile { kernel, log, .. } => { let _: (String, String) = (kernel, log); }
        Error::Driver(field0) => { let _: cudaError_enum = field0; }
        _ => {}
    } }
    fn from(value: DriverError) -> Error { value.into() }
    fn traits(this: Error) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + std::error::Error + Display { this }
}

mod of_grouping {
    use super::*;
    fn variants(this: Grouping) { match this {
        Grouping::Whole => {}
        Grouping::Stacked(field0) => { let _: usize = field0; }
        Grouping::Routed(field0) => { let _: usize = field0; }
        _ => {}
    } }
    fn traits(this: Grouping) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash { this }
}

mod of_groups {
    use super::*;
    fn from_sizes(stream: &Arc<CudaStream>, sizes: &[usize]) -> Result<Groups> { Groups::from_sizes(stream, sizes) }
    fn from_offsets(offsets: CudaSlice<i32>) -> Result<Groups> { Groups::from_offsets(offsets) }
    unsafe fn from_raw(stream: &Arc<CudaStream>, address: u64, len: usize) -> Result<Groups> { unsafe { Groups::from_raw(stream, address, len) } }
    fn expecting_rows(this: Groups, rows: usize) -> Groups { this.expecting_rows(rows) }
    fn expected_rows(this: &Groups) -> Option<usize> { this.expected_rows() }
    fn count(this: &Groups) -> usize { this.count() }
    fn offsets<'s>(this: &'s Groups) -> &'s CudaSlice<i32> { this.offsets() }
    fn offsets_mut<'s>(this: &'s mut Groups) -> CudaViewMut<'s, i32> { this.offsets_mut() }
    fn set_sizes(this: &mut Groups, stream: &Arc<CudaStream>, sizes: &[usize]) -> Result<()> { this.set_sizes(stream, sizes) }
    fn take_fault(this: &mut Groups, stream: &Arc<CudaStream>) -> Result<bool> { this.take_fault(stream) }
    fn traits(this: Groups) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Debug { this }
}

mod of_host_tensor {
    use super::*;
    fn zeros(shape: Shape) -> HostTensor { HostTensor::zeros(shape) }
    fn from_fn(shape: Shape, value: impl FnMut(usize, usize) -> f32) -> HostTensor { HostTensor::from_fn(shape, value) }
    fn from_slice<T: Element>(elements: &[T], rows: usize, cols: usize) -> Result<HostTensor> { HostTensor::from_slice::<T>(elements, rows, cols) }
    fn from_bytes(shape: Shape, bytes: Vec<u8>) -> Result<HostTensor> { HostTensor::from_bytes(shape, bytes) }
    fn bytes<'s>(this: &'s HostTensor) -> &'s [u8] { this.bytes() }
    fn row_bytes<'s>(this: &'s HostTensor, rows: Range<usize>) -> &'s [u8] { this.row_bytes(rows) }
    fn row_bytes_mut<'s>(this: &'s mut HostTensor, rows: Range<usize>) -> &'s mut [u8] { this.row_bytes_mut(rows) }
    fn rows(this: &HostTensor, rows: Range<usize>) -> HostTensor { this.rows(rows) }
    fn get(this: &HostTensor, row: usize, col: usize) -> f32 { this.get(row, col) }
    fn set(this: &mut HostTensor, row: usize, col: usize, value: f32) { this.set(row, col, value) }
    fn values(this: &HostTensor) -> impl Iterator<Item = f32> { this.values() }
    fn code(this: &HostTensor, row: usize, col: usize) -> u32 { this.code(row, col) }
    fn set_code(this: &mut HostTensor, row: usize, col: usize, code: u32) { this.set_code(row, col, code) }
    fn traits(this: HostTensor) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq + Eq + Shaped { this }
}

mod of_layout {
    use super::*;
    fn new(shape: Shape, scaling: Scaling) -> Result<Layout> { Layout::new(shape, scaling) }
    fn grouped(shape: Shape, scaling: Scaling, grouping: Grouping) -> Result<Layout> { Layout::grouped(shape, scaling, grouping) }
    fn shape(this: &Layout) -> Shape { this.shape() }
    fn scaling(this: &Layout) -> Scaling { this.scaling() }
    fn grouping(this: &Layout) -> Grouping { this.grouping() }
    fn group_count(this: &Layout) -> usize { this.group_count() }
    fn padded_rows(this: &Layout) -> usize { this.padded_rows() }
    fn data_shape(this: &Layout, direction: Direction) -> Shape { this.data_shape(direction) }
    fn scale_shape(this: &Layout, direction: Direction) -> Shape { this.scale_shape(direction) }
    fn amax_shape(this: &Layout) -> Option<Shape> { this.amax_shape() }
    fn traits(this: Layout) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash { this }
}

mod of_list {
    use super::*;
    fn new<'x>(stream: &Arc<CudaStream>, items: impl IntoIterator<Item = Tensor<'x>>) -> Result<List<Tensor<'x>>> { List::new(stream, items) }
    fn new_2<'x>(stream: &Arc<CudaStream>, items: impl IntoIterator<Item = TensorMut<'x>>) -> Result<List<TensorMut<'x>>> { List::new(stream, items) }
    fn new_3<'x>(stream: &Arc<CudaStream>, items: impl IntoIterator<Item = Quantized<Tensor<'x>>>) -> Result<List<Quantized<Tensor<'x>>>> { List::new(stream, items) }
    fn new_4<'x>(stream: &Arc<CudaStream>, items: impl IntoIterator<Item = Quantized<TensorMut<'x>>>) -> Result<List<Quantized<TensorMut<'x>>>> { List::new(stream, items) }
    fn items<'s, 'x>(this: &'s List<Tensor<'x>>) -> &'s [Tensor<'x>] { this.items() }
    fn items_2<'s, 'x>(this: &'s List<TensorMut<'x>>) -> &'s [TensorMut<'x>] { this.items() }
    fn items_3<'s, 'x>(this: &'s List<Quantized<Tensor<'x>>>) -> &'s [Quantized<Tensor<'x>>] { this.items() }
    fn items_4<'s, 'x>(this: &'s List<Quantized<TensorMut<'x>>>) -> &'s [Quantized<TensorMut<'x>>] { this.items() }
    fn into_items<'x>(this: List<Tensor<'x>>) -> Vec<Tensor<'x>> { this.into_items() }
    fn into_items_2<'x>(this: List<TensorMut<'x>>) -> Vec<TensorMut<'x>> { this.into_items() }
    fn into_items_3<'x>(this: List<Quantized<Tensor<'x>>>) -> Vec<Quantized<Tensor<'x>>> { this.into_items() }
    fn into_items_4<'x>(this: List<Quantized<TensorMut<'x>>>) -> Vec<Quantized<TensorMut<'x>>> { this.into_items() }
    fn traits<T>(this: List<T>) -> impl Send where T: Send { this }
    fn traits_2<T>(this: List<T>) -> impl Sync where T: Sync { this }
    fn traits_3<T>(this: List<T>) -> impl Unpin where T: Unpin { this }
    fn traits_4<T>(this: List<T>) -> impl UnwindSafe where T: UnwindSafe { this }
    fn traits_5<T>(this: List<T>) -> impl RefUnwindSafe where T: RefUnwindSafe { this }
    fn traits_6<T: Debug>(this: List<T>) -> impl Debug { this }
}

mod of_part {
    use super::*;
    fn fields<T>(Part { data, scale_inv, amax, .. }: Part<T>) { let _: (T, Option<T>, Option<T>) = (data, scale_inv, amax); }
    fn new<T>(data: T) -> Part<T> { Part::new(data) }
    fn with_scale_inv<T>(this: Part<T>, scale_inv: T) -> Part<T> { this.with_scale_inv(scale_inv) }
    fn with_amax<T>(this: Part<T>, amax: T) -> Part<T> { this.with_amax(amax) }
    fn traits<T>(this: Part<T>) -> impl Send where T: Send { this }
    fn traits_2<T>(this: Part<T>) -> impl Sync where T: Sync { this }
    fn traits_3<T>(this: Part<T>) -> impl Unpin where T: Unpin { this }
    fn traits_4<T>(this: Part<T>) -> impl UnwindSafe where T: UnwindSafe { this }
    fn traits_5<T>(this: Part<T>) -> impl RefUnwindSafe where T: RefUnwindSafe { this }
    fn traits_6<T: Clone>(this: Part<T>) -> impl Clone { this }
    fn traits_7<T: Copy>(this: Part<T>) -> impl Copy { this }
    fn traits_8<T: Debug>(this: Part<T>) -> impl Debug { this }
    fn traits_9<T: PartialEq>(this: Part<T>) -> impl PartialEq { this }
    fn traits_10<T: Eq>(this: Part<T>) -> impl Eq { this }
}

mod of_quantized {
    use super::*;
    fn new<T: Shaped>(layout: Layout) -> Quantized<T> { Quantized::new(layout) }
    fn with<T: Shaped>(this: Quantized<T>, direction: Direction, part: Part<T>) -> Result<Quantized<T>> { this.with(direction, part) }
    fn from_fn<T: Shaped>(layout: Layout, directions: &[Direction], make: impl FnMut(Shape) -> Result<T>) -> Result<Quantized<T>> { Quantized::from_fn(layout, directions, make) }
    fn layout<T: Shaped>(this: &Quantized<T>) -> Layout { this.layout() }
    fn part<'s, T: Shaped>(this: &'s Quantized<T>, direction: Direction) -> Option<&'s Part<T>> { this.part(direction) }
    fn try_map<'a, T: Shaped, U: Shaped>(this: &'a Quantized<T>, convert: impl FnMut(&'a T) -> Result<U>) -> Result<Quantized<U>> { this.try_map::<U>(convert) }
    fn view<'a, T: View>(this: &'a Quantized<T>) -> Quantized<Tensor<'a>> { this.view() }
    fn view_mut<'a, T: ViewMut>(this: &'a mut Quantized<T>) -> Quantized<TensorMut<'a>> { this.view_mut() }
    fn zeros(stream: &Arc<CudaStream>, layout: Layout, directions: &[Direction]) -> Result<Quantized<DeviceTensor>> { Quantized::zeros(stream, layout, directions) }
    fn download(this: &Quantized<DeviceTensor>, stream: &Arc<CudaStream>) -> Result<Quantized<HostTensor>> { this.download(stream) }
    fn traits<T>(this: Quantized<T>) -> impl Send where T: Send { this }
    fn traits_2<T>(this: Quantized<T>) -> impl Sync where T: Sync { this }
    fn traits_3<T>(this: Quantized<T>) -> impl Unpin where T: Unpin { this }
    fn traits_4<T>(this: Quantized<T>) -> impl UnwindSafe where T: UnwindSafe { this }
    fn traits_5<T>(this: Quantized<T>) -> impl RefUnwindSafe where T: RefUnwindSafe { this }
    fn traits_6<T: Clone>(this: Quantized<T>) -> impl Clone { this }
    fn traits_7<T: Copy>(this: Quantized<T>) -> impl Copy { this }
    fn traits_8<T: Debug>(this: Quantized<T>) -> impl Debug { this }
    fn traits_9<T: PartialEq>(this: Quantized<T>) -> impl PartialEq { this }
    fn traits_10<T: Eq>(this: Quantized<T>) -> impl Eq { this }
}

mod of_rule {
    use super::*;
    fn variants(this: Rule) { match this {
        Rule::DType | Rule::Shape | Rule::Limit | Rule::Memory | Rule::Value => {}
        _ => {}
    } }
    fn traits(this: Rule) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq { this }
}

mod of_scaling {
    use super::*;
    fn variants(this: Scaling) { match this {
        Scaling::PerTensor | Scaling::Block1x128 | Scaling::Block128x128 | Scaling::Mxfp8 | Scaling::Mxfp8Swizzled | Scaling::Nvfp4 | Scaling::Nvfp4Swizzled => {}
        _ => {}
    } }
    const _: &[Scaling] = Scaling::FP8;
    const _: &[Scaling] = Scaling::NVFP4;
    const fn is_nvfp4(this: Scaling) -> bool { this.is_nvfp4() }
    const fn is_mxfp8(this: Scaling) -> bool { this.is_mxfp8() }
    fn traits(this: Scaling) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash { this }
}

mod of_shape {
    use super::*;
    fn fields(Shape { dtype, rows, cols }: Shape) { let _: (DType, usize, usize) = (dtype, rows, cols); }
    const fn new(dtype: DType, rows: usize, cols: usize) -> Shape { Shape::new(dtype, rows, cols) }
    const fn row_bytes(this: Shape) -> usize { this.row_bytes() }
    const fn transposed(this: Shape) -> Shape { this.transposed() }
    fn traits(this: Shape) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash + Display { this }
}

mod of_shaped {
    use super::*;
    fn shape<T: Shaped>(this: &T) -> Shape { this.shape() }
}

mod of_tensor {
    use super::*;
    fn new<'a, T: Element>(buffer: &'a (impl DevicePtr<T> + Send + Sync), rows: usize, cols: usize) -> Result<Tensor<'a>> { Tensor::new::<T>(buffer, rows, cols) }
    fn strided<'a, T: Element>(buffer: &'a (impl DevicePtr<T> + Send + Sync), rows: usize, cols: usize, stride: usize) -> Result<Tensor<'a>> { Tensor::strided::<T>(buffer, rows, cols, stride) }
    fn from_buffer<'a, T: Pod>(buffer: Buffer<'a, T>, shape: Shape, stride: usize) -> Result<Tensor<'a>> { Tensor::from_buffer::<T>(buffer, shape, stride) }
    unsafe fn from_raw<'a>(address: u64, shape: Shape, stride: usize) -> Result<Tensor<'a>> { unsafe { Tensor::from_raw(address, shape, stride) } }
    fn traits<'a>(this: Tensor<'a>) -> impl Send + Sync + Unpin + Clone + Copy + Debug { this }
    fn traits_2<'x>(this: Tensor<'x>) -> impl Shaped + View { this }
}

mod of_tensor_mut {
    use super::*;
    fn new<'a, T: Element>(buffer: &'a mut (impl DevicePtr<T> + DevicePtrMut<T> + Send + Sync), rows: usize, cols: usize) -> Result<TensorMut<'a>> { TensorMut::new::<T>(buffer, rows, cols) }
    fn strided<'a, T: Element>(buffer: &'a mut (impl DevicePtr<T> + DevicePtrMut<T> + Send + Sync), rows: usize, cols: usize, stride: usize) -> Result<TensorMut<'a>> { TensorMut::strided::<T>(buffer, rows, cols, stride) }
    fn from_buffer<'a, T: Pod>(buffer: BufferMut<'a, T>, shape: Shape, stride: usize) -> Result<TensorMut<'a>> { TensorMut::from_buffer::<T>(buffer, shape, stride) }
    unsafe fn from_raw<'a>(address: u64, shape: Shape, stride: usize) -> Result<TensorMut<'a>> { unsafe { TensorMut::from_raw(address, shape, stride) } }
    fn traits<'a>(this: TensorMut<'a>) -> impl Send + Sync + Unpin + Debug { this }
    fn traits_2<'x>(this: TensorMut<'x>) -> impl Shaped + View + ViewMut { this }
}

mod of_view {
    use super::*;
    fn supertraits<T: View>(this: T) -> impl Shaped { this }
    fn view<'s, T: View>(this: &'s T) -> Tensor<'s> { this.view() }
}

mod of_view_mut {
    use super::*;
    fn supertraits<T: ViewMut>(this: T) -> impl View { this }
    fn view_mut<'s, T: ViewMut>(this: &'s mut T) -> TensorMut<'s> { this.view_mut() }
}

mod functions {
    use super::*;
    const _: u32 = LAYOUT_FORMAT;
    const _: usize = MAX_EXTENT;
    fn result<T, E>(a: Result<T>, b: Result<T, E>) -> (std::result::Result<T, Error>, std::result::Result<T, E>) { (a, b) }
    fn driver_version() -> Result<i32> { super::driver_version() }
    fn open_gpu(ordinal: usize) -> Result<Arc<CudaContext>> { super::open_gpu(ordinal) }
    fn padded_capacity(rows: usize, groups: usize, multiple: usize) -> Result<usize> { super::padded_capacity(rows, groups, multiple) }
}

mod of_other_crates_types {
    use super::*;
    fn traits(this: half::f16) -> impl Element { this }
    fn traits_2(this: half::bf16) -> impl Element { this }
}
