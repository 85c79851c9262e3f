//! The little linear algebra that the reference needs.

use std::ops::Range;

use fusewire_core::{HostTensor, Shaped};

/// The rows of the left factor that meet each row of the right one while it is in the cache.
const ROWS_AT_A_TIME: usize = 16;

/// A dense row-major matrix in FP64.
#[derive(Clone, Debug)]
pub(super) struct Matrix {
    pub rows: usize,
    pub cols: usize,
    pub values: Vec<f64>,
}

impl Matrix {
    pub fn zeros(rows: usize, cols: usize) -> Self {
        Self { rows, cols, values: vec![0.0; rows * cols] }
    }

    pub fn of_row(row: &[f64]) -> Self {
        Self { rows: 1, cols: row.len(), values: row.to_vec() }
    }

    /// Some rows of `tensor`.
    pub fn gather(tensor: &HostTensor, rows: impl ExactSizeIterator<Item = usize>) -> Self {
        let (mut matrix, cols) = (Self::zeros(rows.len(), tensor.shape().cols), 0..tensor.shape().cols);
        for (to, from) in rows.enumerate() {
            cols.clone()
                .zip(matrix.row_mut(to))
                .for_each(|(col, value)| *value = tensor.get(from, col).into());
        }
        matrix
    }

    pub fn row(&self, row: usize) -> &[f64] {
        &self.values[row * self.cols..][..self.cols]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f64] {
        &mut self.values[row * self.cols..][..self.cols]
    }

    pub fn rows(&self, rows: Range<usize>) -> Self {
        let values = self.values[rows.start * self.cols..rows.end * self.cols].to_vec();
        Self { rows: rows.len(), cols: self.cols, values }
    }

    pub fn above(mut self, other: Self) -> Self {
        self.values.extend(other.values);
        Self { rows: self.rows + other.rows, ..self }
    }

    pub fn transposed(&self) -> Self {
        let mut out = Self::zeros(self.cols, self.rows);
        for block in self.row_blocks() {
            for col in 0..self.cols {
                block.clone().for_each(|row| out.row_mut(col)[row] = self.row(row)[col]);
            }
        }
        out
    }

    /// `self other`.
    pub fn times(&self, other: &Self) -> Self {
        let mut out = Self::zeros(self.rows, other.cols);
        for block in self.row_blocks() {
            for k in 0..self.cols {
                block.clone().for_each(|row| add_scaled(out.row_mut(row), self.row(row)[k], other.row(k)));
            }
        }
        out
    }

    /// `self otherᵀ`.
    pub fn times_transposed(&self, other: &Self) -> Self {
        let mut out = Self::zeros(self.rows, other.rows);
        for block in self.row_blocks() {
            for col in 0..other.rows {
                block.clone().for_each(|row| out.row_mut(row)[col] = dot(self.row(row), other.row(col)));
            }
        }
        out
    }

    fn row_blocks(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.rows).step_by(ROWS_AT_A_TIME).map(|first| first..self.rows.min(first + ROWS_AT_A_TIME))
    }
}

/// Several sums run side by side, which lets the compiler use vectors.
pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    const LANES: usize = 8;
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        (0..LANES).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    a_rest.iter().zip(b_rest).fold(sums.iter().sum(), |sum, (a, b)| sum + a * b)
}

/// Adds `factor * row` to the start of `sums`.
pub(super) fn add_scaled(sums: &mut [f64], factor: f64, row: &[f64]) {
    sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += factor * value);
}
