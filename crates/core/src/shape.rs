//! The element type and extents of a tensor, wherever it lives.

use std::fmt;

use crate::{DType, Result, ensure};

/// The most rows, columns or groups of anything. Addresses are 64-bit, so the product may be far larger.
pub const MAX_EXTENT: usize = i32::MAX as usize;

/// The element type and extents of a row-major matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// The format of the elements.
    pub dtype: DType,
    /// The number of rows.
    pub rows: usize,
    /// The number of elements in a row.
    pub cols: usize,
}

impl Shape {
    /// `rows` x `cols` elements of `dtype`.
    pub const fn new(dtype: DType, rows: usize, cols: usize) -> Self {
        Self { dtype, rows, cols }
    }

    /// The bytes of one row.
    pub const fn row_bytes(self) -> usize {
        self.dtype.bytes(self.cols)
    }

    /// The same elements with rows and columns exchanged.
    pub const fn transposed(self) -> Self {
        Self::new(self.dtype, self.cols, self.rows)
    }

    /// Refuses extents past [`MAX_EXTENT`].
    #[doc(hidden)]
    pub fn within_limits(self, argument: &'static str) -> Result<Self> {
        ensure!(
            self.rows <= MAX_EXTENT && self.cols <= MAX_EXTENT,
            Limit,
            argument,
            "is {self}, but rows and columns are limited to {MAX_EXTENT} each"
        );
        Ok(self)
    }

    /// Refuses any shape but `wanted`.
    #[doc(hidden)]
    pub fn must_be(self, argument: &'static str, wanted: Self) -> Result<()> {
        ensure!(self.dtype == wanted.dtype, DType, argument, "is {self}, but must be {wanted}");
        ensure!(self == wanted, Shape, argument, "is {self}, but must be {wanted}");
        Ok(())
    }

    /// Refuses any element type but `wanted`.
    #[doc(hidden)]
    pub fn must_hold(self, argument: &'static str, wanted: &[DType]) -> Result<()> {
        ensure!(wanted.contains(&self.dtype), DType, argument, "is {self}, but must be one of {wanted:?}");
        Ok(())
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{}, {}]", self.dtype, self.rows, self.cols)
    }
}

/// Kernels trust the shapes that tensors report, so only this crate's types may report one.
pub trait Sealed {}

impl Sealed for crate::Tensor<'_> {}
impl Sealed for crate::TensorMut<'_> {}
impl Sealed for crate::DeviceTensor {}
impl Sealed for crate::HostTensor {}
impl Sealed for crate::Quantized<crate::Tensor<'_>> {}
impl Sealed for crate::Quantized<crate::TensorMut<'_>> {}
impl Sealed for crate::StoredWeights<crate::Tensor<'_>> {}

/// A tensor of any kind: borrowed or owned, on the device or on the host.
pub trait Shaped: Sealed {
    /// Its element type and extents.
    fn shape(&self) -> Shape;
}
