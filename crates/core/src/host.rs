//! Matrices in host memory, which the CPU references read and write.

use std::ops::Range;

use crate::{DType, Element, Result, Shape, Shaped, ensure};

/// A dense row-major matrix of any [`DType`] in host memory. Like a slice, it panics on an index that is out
/// of range.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostTensor {
    shape: Shape,
    bytes: Vec<u8>,
}

impl HostTensor {
    /// A matrix of zero bytes.
    pub fn zeros(shape: Shape) -> Self {
        Self { shape, bytes: vec![0; shape.rows * shape.row_bytes()] }
    }

    /// A matrix of `value(row, col)`, rounded to `shape.dtype`.
    pub fn from_fn(shape: Shape, mut value: impl FnMut(usize, usize) -> f32) -> Self {
        let mut tensor = Self::zeros(shape);
        for row in 0..shape.rows {
            for col in 0..shape.cols {
                tensor.set(row, col, value(row, col));
            }
        }
        tensor
    }

    /// A copy of `elements`, which are exactly `rows` x `cols`.
    pub fn from_slice<T: Element>(elements: &[T], rows: usize, cols: usize) -> Result<Self> {
        Self::from_bytes(Shape::new(T::DTYPE, rows, cols), bytemuck::cast_slice(elements).to_vec())
    }

    /// Takes over the little-endian bytes of exactly `shape`.
    pub fn from_bytes(shape: Shape, bytes: Vec<u8>) -> Result<Self> {
        let needed = shape.within_limits("tensor")?.rows * shape.row_bytes();
        ensure!(
            bytes.len() == needed,
            Shape,
            "buffer",
            "has {} bytes, but {shape} has {needed}",
            bytes.len()
        );
        Ok(Self { shape, bytes })
    }

    /// All its bytes, row after row.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The bytes of some rows.
    pub fn row_bytes(&self, rows: Range<usize>) -> &[u8] {
        &self.bytes[rows.start * self.shape.row_bytes()..rows.end * self.shape.row_bytes()]
    }

    /// The bytes of some rows, to change them.
    pub fn row_bytes_mut(&mut self, rows: Range<usize>) -> &mut [u8] {
        &mut self.bytes[rows.start * self.shape.row_bytes()..rows.end * self.shape.row_bytes()]
    }

    /// A copy of some rows.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        Self { shape: Shape { rows: rows.len(), ..self.shape }, bytes: self.row_bytes(rows).to_vec() }
    }

    /// The value of one element.
    #[inline]
    pub fn get(&self, row: usize, col: usize) -> f32 {
        self.shape.dtype.decode(self.code(row, col))
    }

    /// Rounds `value` into one element.
    #[inline]
    pub fn set(&mut self, row: usize, col: usize, value: f32) {
        self.set_code(row, col, self.shape.dtype.encode(value));
    }

    /// Every value, row after row.
    pub fn values(&self) -> impl Iterator<Item = f32> {
        (0..self.shape.rows).flat_map(move |row| (0..self.shape.cols).map(move |col| self.get(row, col)))
    }

    /// The bits of one element.
    #[inline]
    pub fn code(&self, row: usize, col: usize) -> u32 {
        let at = &self.bytes[self.offset(row, col)..];
        match self.shape.dtype {
            DType::F32 => u32::from_le_bytes([at[0], at[1], at[2], at[3]]),
            DType::F16 | DType::BF16 => u16::from_le_bytes([at[0], at[1]]).into(),
            DType::E2M1 => u32::from(at[0]) >> (col % 2 * 4) & 0xF,
            _ => at[0].into(),
        }
    }

    /// Replaces the bits of one element.
    #[inline]
    pub fn set_code(&mut self, row: usize, col: usize, code: u32) {
        let offset = self.offset(row, col);
        let at = &mut self.bytes[offset..];
        match self.shape.dtype {
            DType::F32 => at[..4].copy_from_slice(&code.to_le_bytes()),
            DType::F16 | DType::BF16 => at[..2].copy_from_slice(&(code as u16).to_le_bytes()),
            DType::E2M1 => at[0] = at[0] & (0xF0 >> (col % 2 * 4)) | (code as u8 & 0xF) << (col % 2 * 4),
            _ => at[0] = code as u8,
        }
    }

    #[inline]
    fn offset(&self, row: usize, col: usize) -> usize {
        assert!(row < self.shape.rows && col < self.shape.cols, "[{row}, {col}] is outside {}", self.shape);
        row * self.shape.row_bytes() + col * self.shape.dtype.bits() / 8
    }
}

/// Row `m` of the result is row `rows[m]` of `x`, or zeros if there is no such row.
pub fn gather(x: &HostTensor, rows: &[i32]) -> HostTensor {
    let mut out = HostTensor::zeros(Shape { rows: rows.len(), ..x.shape() });
    for (to, &from) in rows.iter().enumerate() {
        if let Some(from) = usize::try_from(from).ok().filter(|&from| from < x.shape().rows) {
            out.row_bytes_mut(to..to + 1).copy_from_slice(x.row_bytes(from..from + 1));
        }
    }
    out
}

impl Shaped for HostTensor {
    fn shape(&self) -> Shape {
        self.shape
    }
}
