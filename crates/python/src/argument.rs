//! A PyTorch tensor as an argument of the crates: a descriptor on the GPU, or a copy for a CPU reference.

use std::{fmt, slice};

use bytemuck::Pod;
use fusewire_core::{
    Buffer, BufferMut, DType, Error, HostTensor, Result, Rule, Shape, Shaped, Tensor, TensorMut, ensure,
};
use pyo3::intern;
use pyo3::prelude::*;

use crate::error;
use crate::torch::{self, Device, Element, Object};

/// A tensor as a matrix: its last dimension gives the columns, and all the others the rows. It keeps the tensor alive,
/// and can be used without the GIL.
pub struct Argument {
    name: &'static str,
    element: Element,
    device: Device,
    address: u64,
    /// The product of all dimensions but the last two.
    matrices: usize,
    rows: usize,
    cols: usize,
    /// Elements from one row to the next.
    stride: usize,
    /// What its bytes are read as, if that was [said](Self::holding).
    holds: Option<Shape>,
    _tensor: Py<PyAny>,
}

/// The types of flat buffers.
pub trait Scalar: Pod {
    const ELEMENT: Element;
}

impl Scalar for u8 {
    const ELEMENT: Element = Element::U8;
}

impl Scalar for i32 {
    const ELEMENT: Element = Element::I32;
}

impl Scalar for i64 {
    const ELEMENT: Element = Element::I64;
}

/// For seeds, whose sign means nothing.
impl Scalar for u64 {
    const ELEMENT: Element = Element::I64;
}

impl Scalar for f32 {
    const ELEMENT: Element = Element::Float(DType::F32);
}

impl Argument {
    /// Describes `tensor`, unless its strides are not those of a matrix.
    pub fn new(name: &'static str, tensor: &Object<'_>) -> error::Result<Option<Self>> {
        let (py, dimensions) = (tensor.py(), torch::dimensions(tensor)?);
        let Some([rows, cols, stride]) = as_matrix(&dimensions) else { return Ok(None) };
        let argument = Self {
            name,
            element: Element::of(name, &tensor.getattr(intern!(py, "dtype"))?)?,
            device: Device::of(name, tensor)?,
            address: tensor.call_method0(intern!(py, "data_ptr"))?.extract()?,
            matrices: dimensions.iter().skip(2).fold(1, |count, &(size, _)| size.saturating_mul(count)),
            rows,
            cols,
            stride,
            holds: None,
            _tensor: tensor.clone().unbind(),
        };
        argument.check_memory()?;
        Ok(Some(argument))
    }

    /// Sharded and offloaded parameters can have a shape and no storage.
    fn check_memory(&self) -> Result<()> {
        ensure!(self.address != 0 || self.len() == 0, Memory, self.name, "is {self}, but has no storage");
        Ok(())
    }

    /// Reads it as `shape`, whose element type it has, or whose bytes it holds.
    pub fn holding(self, shape: Shape) -> Result<Self> {
        let has_type = [Element::U8, Element::holding(shape.dtype)].contains(&self.element);
        ensure!(has_type, DType, self.name, "is {self}, but must hold {shape}");
        let has_extents = self.rows == shape.rows && self.row_bytes() == shape.row_bytes();
        ensure!(has_extents, Shape, self.name, "is {self}, but must hold {shape}");
        let has_whole_rows = self.pitch().is_multiple_of(shape.dtype.bytes(1));
        ensure!(has_whole_rows, Memory, self.name, "has rows that start within an element of {shape}");
        Ok(Self { holds: Some(shape), ..self })
    }

    pub fn element(&self) -> Element {
        self.element
    }

    pub fn device(&self) -> Device {
        self.device
    }

    pub fn matrices(&self) -> usize {
        self.matrices
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn len(&self) -> usize {
        self.rows * self.cols
    }

    pub fn is_dense(&self) -> bool {
        self.stride == self.cols
    }

    pub fn shape(&self) -> Result<Shape> {
        match (self.holds, self.element) {
            (Some(shape), _) => Ok(shape),
            (None, Element::Float(dtype)) => Shape::new(dtype, self.rows, self.cols).within_limits(self.name),
            _ => {
                Err(Error::invalid(self.name, Rule::DType, format!("is {self}, but must be floating-point")))
            }
        }
    }

    fn row_bytes(&self) -> usize {
        self.cols * self.element.bytes()
    }

    fn pitch(&self) -> usize {
        self.stride * self.element.bytes()
    }

    fn must_be_flat<T: Scalar>(&self) -> Result<()> {
        ensure!(self.element == T::ELEMENT, DType, self.name, "is {self}, but must be {}", T::ELEMENT);
        ensure!(self.is_dense(), Shape, self.name, "must be contiguous");
        Ok(())
    }
}

/// For the kernels. PyTorch frees memory in the order of the current stream, so what is alive during a launch on that
/// stream lasts as long as the kernel does. Outputs are new tensors, which overlap no other argument.
impl Argument {
    pub fn tensor(&self) -> Result<Tensor<'_>> {
        let (address, shape, stride) = self.matrix()?;
        // SAFETY: the tensor has these rows; see above for their life.
        unsafe { Tensor::from_raw(address, shape, stride) }
    }

    pub fn tensor_mut(&mut self) -> Result<TensorMut<'_>> {
        let (address, shape, stride) = self.matrix()?;
        // SAFETY: likewise.
        unsafe { TensorMut::from_raw(address, shape, stride) }
    }

    pub fn buffer<T: Scalar>(&self) -> Result<Buffer<'_, T>> {
        // SAFETY: the tensor has these elements; see above for their life.
        Ok(unsafe { Buffer::from_raw(self.address_of::<T>(self.len())?, self.len()) })
    }

    pub fn buffer_mut<T: Scalar>(&mut self) -> Result<BufferMut<'_, T>> {
        // SAFETY: likewise.
        Ok(unsafe { BufferMut::from_raw(self.address_of::<T>(self.len())?, self.len()) })
    }

    /// The address of exactly `len` elements with no gaps.
    pub fn address_of<T: Scalar>(&self, len: usize) -> Result<u64> {
        self.must_be_flat::<T>()?;
        ensure!(self.len() == len, Shape, self.name, "is {self}, but must have {len} elements");
        Ok(self.gpu_address())
    }

    fn matrix(&self) -> Result<(u64, Shape, usize)> {
        let shape = self.shape()?;
        Ok((self.gpu_address(), shape, 8 * self.pitch() / shape.dtype.bits()))
    }

    fn gpu_address(&self) -> u64 {
        assert_ne!(self.device, Device::Cpu, "{} is no kernel's argument", self.name);
        self.address
    }
}

/// For the CPU references.
impl Argument {
    pub fn read(&self) -> Result<HostTensor> {
        HostTensor::from_bytes(self.shape()?, self.bytes())
    }

    pub fn to_vec<T: Scalar>(&self) -> Result<Vec<T>> {
        self.must_be_flat::<T>()?;
        Ok(self.bytes().chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect())
    }

    pub fn write(&mut self, values: &HostTensor) -> Result<()> {
        self.shape()?.must_be(self.name, values.shape())?;
        self.write_bytes(values.bytes())
    }

    /// Rounds `values`, which come row after row.
    pub fn write_rounded(&mut self, values: &[f64]) -> Result<()> {
        let (shape, len) = (self.shape()?, values.len());
        ensure!(self.len() == len, Shape, self.name, "is {self}, but must have {len} elements");
        self.write(&HostTensor::from_fn(shape, |row, col| values[row * shape.cols + col] as f32))
    }

    pub fn write_slice<T: Scalar>(&mut self, values: &[T]) -> Result<()> {
        self.must_be_flat::<T>()?;
        self.write_bytes(bytemuck::cast_slice(values))
    }

    fn bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.rows * self.row_bytes());
        for row in self.host_rows() {
            // SAFETY: the row lies in the tensor's storage, which is kept alive.
            bytes.extend_from_slice(unsafe { slice::from_raw_parts(row, self.row_bytes()) });
        }
        bytes
    }

    fn write_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        let (len, row_bytes) = (bytes.len(), self.row_bytes());
        ensure!(self.rows * row_bytes == len, Shape, self.name, "is {self}, but must have {len} bytes");
        for (row, values) in self.host_rows().zip(bytes.chunks(row_bytes.max(1))) {
            // SAFETY: the row lies in the tensor's storage, which is kept alive and which nobody else has yet.
            unsafe { row.copy_from_nonoverlapping(values.as_ptr(), row_bytes) };
        }
        Ok(())
    }

    /// The start of each row that has any bytes.
    fn host_rows(&self) -> impl Iterator<Item = *mut u8> {
        assert_eq!(self.device, Device::Cpu, "{} is no reference's argument", self.name);
        let rows = if self.cols == 0 { 0 } else { self.rows };
        (0..rows).map(|row| (self.address as usize + row * self.pitch()) as *mut u8)
    }
}

impl fmt::Display for Argument {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{}, {}]", self.element, self.rows, self.cols)
    }
}

/// The rows, columns and row stride of a tensor whose rows have no gaps, are evenly spaced and do not overlap.
/// `dimensions` come last first.
fn as_matrix(dimensions: &[(usize, usize)]) -> Option<[usize; 3]> {
    let Some((&(cols, step), leading)) = dimensions.split_first() else { return Some([1, 1, 1]) };
    let rows = leading.iter().try_fold(1, |rows: usize, &(size, _)| rows.checked_mul(size))?;
    if rows == 0 || cols == 0 {
        return Some([rows, cols, cols]);
    }
    // The stride of a dimension of 1 means nothing.
    let mut leading = leading.iter().filter(|&&(size, _)| size > 1).peekable();
    let stride = leading.peek().map_or(cols, |&&(_, stride)| stride);
    let follow = |expected, &(size, stride): &(usize, usize)| (stride == expected).then_some(size * stride);
    let is_matrix = (cols == 1 || step == 1) && stride >= cols && leading.try_fold(stride, follow).is_some();
    is_matrix.then_some([rows, cols, stride])
}

/// An optional argument in the form that `convert` gives.
pub fn optional<'a, T>(
    argument: &'a Option<Argument>,
    convert: impl FnOnce(&'a Argument) -> Result<T>,
) -> Result<Option<T>> {
    argument.as_ref().map(convert).transpose()
}
