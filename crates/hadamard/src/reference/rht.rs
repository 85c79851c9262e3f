//! The 16-point random Hadamard transform.

use fusewire_core::{Direction, HostTensor, Result, Shape, Shaped};

use crate::{Rht, rht};

/// Entry `[i, j]` of the 16 x 16 matrix that a row of inputs is multiplied by.
fn rht_matrix(signs: u16, i: usize, j: usize) -> f64 {
    if (u32::from(signs >> i & 1) + (i & j).count_ones()).is_multiple_of(2) { 0.25 } else { -0.25 }
}

/// [`Rht::new`] on the CPU, with FP64 sums.
pub fn rht(x: &HostTensor, direction: Direction, signs: u16) -> Result<HostTensor> {
    let (shape, out) = (x.shape(), Rht::output_shape(x.shape(), direction));
    rht::check(shape, out, direction, false)?;
    let input = |line: usize, place: usize| {
        let (row, col) = if direction == Direction::Rowwise { (line, place) } else { (place, line) };
        if row < shape.rows && col < shape.cols { f64::from(x.get(row, col)) } else { 0.0 }
    };
    Ok(HostTensor::from_fn(out, |line, place| {
        let (first, j) = (place / 16 * 16, place % 16);
        (0..16).fold(0.0, |sum, i| sum + input(line, first + i) * rht_matrix(signs, i, j)) as f32
    }))
}

/// [`Rht::inverse`] on the CPU, with FP64 sums. `out` is the shape of the original.
pub fn inverse_rht(y: &HostTensor, direction: Direction, signs: u16, out: Shape) -> Result<HostTensor> {
    rht::check(y.shape(), out, direction, true)?;
    Ok(HostTensor::from_fn(out, |row, col| {
        let (line, place) = if direction == Direction::Rowwise { (row, col) } else { (col, row) };
        let (first, i) = (place / 16 * 16, place % 16);
        (0..16).fold(0.0, |sum, j| sum + f64::from(y.get(line, first + j)) * rht_matrix(signs, i, j)) as f32
    }))
}
