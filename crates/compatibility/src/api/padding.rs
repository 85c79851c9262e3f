//! `fusewire-padding` as released.

use cudarc::driver::CudaStream;
use fusewire_padding::{
    Buffer, BufferMut, DType, DeviceTensor, E2M1x2, E4M3, E5M2, E8M0, Element, Error, Groups, HostTensor,
    List, MAX_EXTENT, Result, Rule, Shape, Shaped, Tensor, TensorMut, View, ViewMut, add_built_kernels,
    cudarc, half, open_gpu, pad, pad_groups, pad_list, padded_capacity, reference, unpad, unpad_groups,
    unpad_list, warm_up,
};
use fusewire_padding::reference::{pad as _, pad_groups as _, unpad as _, unpad_groups as _};

mod functions {
    use super::*;
    fn pad(stream: &CudaStream, x: Tensor<'_>, out: TensorMut<'_>) -> Result<()> { super::pad(stream, x, out) }
    fn pad_groups(stream: &CudaStream, x: Tensor<'_>, groups: &Groups, multiple: usize, out: TensorMut<'_>, padded: &mut Groups) -> Result<()> { super::pad_groups(stream, x, groups, multiple, out, padded) }
    fn pad_list(stream: &CudaStream, x: &List<Tensor<'_>>, out: &mut List<TensorMut<'_>>) -> Result<()> { super::pad_list(stream, x, out) }
    fn unpad(stream: &CudaStream, x: Tensor<'_>, out: TensorMut<'_>) -> Result<()> { super::unpad(stream, x, out) }
    fn unpad_groups(stream: &CudaStream, x: Tensor<'_>, groups: &Groups, multiple: usize, out: TensorMut<'_>) -> Result<()> { super::unpad_groups(stream, x, groups, multiple, out) }
    fn unpad_list(stream: &CudaStream, x: &List<Tensor<'_>>, out: &mut List<TensorMut<'_>>) -> Result<()> { super::unpad_list(stream, x, out) }
}

mod reference_functions {
    use super::*;
    fn pad(x: &HostTensor, out: &mut HostTensor) -> Result<()> { reference::pad(x, out) }
    fn pad_groups(x: &HostTensor, sizes: &[usize], multiple: usize, out: &mut HostTensor) -> Result<Vec<usize>> { reference::pad_groups(x, sizes, multiple, out) }
    fn unpad(x: &HostTensor, out: &mut HostTensor) -> Result<()> { reference::unpad(x, out) }
    fn unpad_groups(x: &HostTensor, sizes: &[usize], multiple: usize, out: &mut HostTensor) -> Result<()> { reference::unpad_groups(x, sizes, multiple, out) }
}
