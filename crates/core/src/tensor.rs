//! Checked descriptors of matrices in device memory.

use bytemuck::Pod;
use cudarc::driver::{DevicePtr, DevicePtrMut};

use crate::buffer::{Exclusive, Memory, Shared};
use crate::{Buffer, BufferMut, DType, Element, Result, Shape, Shaped, ensure};

/// A row-major matrix that an operation reads. It borrows its buffer and is known to fit inside it.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a> {
    pub(crate) memory: Shared<'a>,
    pub(crate) shape: Shape,
    /// Bytes from one row to the next.
    pub(crate) pitch: usize,
}

/// A row-major matrix that an operation writes. It borrows its buffer and is known to fit inside it.
#[derive(Debug)]
pub struct TensorMut<'a> {
    pub(crate) memory: Exclusive<'a>,
    pub(crate) shape: Shape,
    pub(crate) pitch: usize,
}

/// The stride of rows with no gap between them. Rows start at whole bytes.
fn dense_stride(shape: Shape) -> usize {
    if shape.dtype == DType::E2M1 { shape.cols.saturating_add(shape.cols % 2) } else { shape.cols }
}

/// Checks that rows `stride` elements apart fit in `available` bytes, and returns their pitch.
fn checked_pitch(shape: Shape, stride: usize, available: usize) -> Result<usize> {
    shape.within_limits("tensor")?;
    ensure!(stride >= shape.cols, Shape, "stride", "is {stride}, but rows of {shape} would overlap");
    let stride_bits = stride as u128 * shape.dtype.bits() as u128;
    ensure!(
        stride_bits.is_multiple_of(8),
        Shape,
        "stride",
        "is {stride}, but rows of {shape} start at whole bytes"
    );
    let needed = match (shape.rows, shape.cols) {
        (0, _) | (_, 0) => 0,
        (rows, _) => (rows as u128 - 1) * (stride_bits / 8) + shape.row_bytes() as u128,
    };
    ensure!(
        needed <= available as u128,
        Shape,
        "buffer",
        "has {available} bytes, but {shape} with a stride of {stride} needs {needed}"
    );
    // The stride of a lone row or an empty matrix is never used, and may be anything.
    Ok(if shape.rows > 1 && needed > 0 { shape.dtype.bytes(stride) } else { shape.row_bytes() })
}

impl<'a> Tensor<'a> {
    /// The first `rows` x `cols` elements of a cudarc slice or view.
    pub fn new<T: Element>(
        buffer: &'a (impl DevicePtr<T> + Send + Sync),
        rows: usize,
        cols: usize,
    ) -> Result<Self> {
        Self::strided(buffer, rows, cols, dense_stride(Shape::new(T::DTYPE, rows, cols)))
    }

    /// Like [`new`](Self::new), with rows that start `stride` elements apart.
    pub fn strided<T: Element>(
        buffer: &'a (impl DevicePtr<T> + Send + Sync),
        rows: usize,
        cols: usize,
        stride: usize,
    ) -> Result<Self> {
        Self::from_buffer(Buffer::<T>::from(buffer), Shape::new(T::DTYPE, rows, cols), stride)
    }

    /// Reads a buffer of any element type, such as plain bytes, as `shape`. `stride` counts elements of
    /// `shape.dtype`.
    pub fn from_buffer<T: Pod>(buffer: Buffer<'a, T>, shape: Shape, stride: usize) -> Result<Self> {
        let pitch = checked_pitch(shape, stride, buffer.len.saturating_mul(size_of::<T>()))?;
        Ok(Self { memory: buffer.memory, shape, pitch })
    }

    /// Describes memory that cudarc does not own.
    ///
    /// # Safety
    /// As for [`Buffer::from_raw`], for every row of `shape`.
    pub unsafe fn from_raw(address: u64, shape: Shape, stride: usize) -> Result<Self> {
        Ok(Self { memory: Memory::Raw(address), shape, pitch: checked_pitch(shape, stride, usize::MAX / 8)? })
    }
}

impl<'a> TensorMut<'a> {
    /// The first `rows` x `cols` elements of a cudarc slice or view.
    pub fn new<T: Element>(
        buffer: &'a mut (impl DevicePtr<T> + DevicePtrMut<T> + Send + Sync),
        rows: usize,
        cols: usize,
    ) -> Result<Self> {
        Self::strided(buffer, rows, cols, dense_stride(Shape::new(T::DTYPE, rows, cols)))
    }

    /// Like [`new`](Self::new), with rows that start `stride` elements apart. The gaps are never written.
    pub fn strided<T: Element>(
        buffer: &'a mut (impl DevicePtr<T> + DevicePtrMut<T> + Send + Sync),
        rows: usize,
        cols: usize,
        stride: usize,
    ) -> Result<Self> {
        Self::from_buffer(BufferMut::<T>::from(buffer), Shape::new(T::DTYPE, rows, cols), stride)
    }

    /// Writes a buffer of any element type, such as plain bytes, as `shape`. `stride` counts elements of
    /// `shape.dtype`.
    pub fn from_buffer<T: Pod>(buffer: BufferMut<'a, T>, shape: Shape, stride: usize) -> Result<Self> {
        let pitch = checked_pitch(shape, stride, buffer.len.saturating_mul(size_of::<T>()))?;
        Ok(Self { memory: buffer.memory, shape, pitch })
    }

    /// Describes memory that cudarc does not own.
    ///
    /// # Safety
    /// As for [`BufferMut::from_raw`], for every row of `shape`.
    pub unsafe fn from_raw(address: u64, shape: Shape, stride: usize) -> Result<Self> {
        Ok(Self { memory: Memory::Raw(address), shape, pitch: checked_pitch(shape, stride, usize::MAX / 8)? })
    }
}

/// A tensor in device memory that can be lent as an input.
pub trait View: Shaped {
    /// Lends it as an input.
    fn view(&self) -> Tensor<'_>;
}

/// A tensor in device memory that can be lent as an output.
pub trait ViewMut: View {
    /// Lends it as an output.
    fn view_mut(&mut self) -> TensorMut<'_>;
}

impl Shaped for Tensor<'_> {
    fn shape(&self) -> Shape {
        self.shape
    }
}

impl Shaped for TensorMut<'_> {
    fn shape(&self) -> Shape {
        self.shape
    }
}

impl View for Tensor<'_> {
    fn view(&self) -> Tensor<'_> {
        *self
    }
}

impl View for TensorMut<'_> {
    fn view(&self) -> Tensor<'_> {
        Tensor { memory: self.memory.shared(), shape: self.shape, pitch: self.pitch }
    }
}

impl ViewMut for TensorMut<'_> {
    fn view_mut(&mut self) -> TensorMut<'_> {
        TensorMut { memory: self.memory.reborrow(), shape: self.shape, pitch: self.pitch }
    }
}
