//! The products on the CPU, in FP64. They need no CUDA, and are the specification of the kernels.
//!
//! A grouped GEMM is [`Product`] for each group on its own. FP8 operands stand for the values that [`dequantize`]
//! gives in F32.

pub use fusewire_core::reference::{dequantize, gather};
use fusewire_core::{Activation, DType, HostTensor, Result, Shape, Shaped, ensure};

use crate::{Pass, Swiglu};

/// One group's product, before it is rounded.
#[derive(Clone, Debug)]
pub struct Product {
    rows: usize,
    cols: usize,
    depth: usize,
    /// The operands that give the result its rows and columns, each with its depth along memory.
    r: Vec<f32>,
    c: Vec<f32>,
    bias: Vec<f32>,
}

impl Product {
    /// The product of two matrices, in the order that the [`GroupedGemm`](crate::GroupedGemm) constructor of the
    /// pass takes them.
    pub fn new(pass: Pass, first: &HostTensor, second: &HostTensor) -> Result<Self> {
        let (r_shape, r) = lines(first, pass == Pass::Wgrad);
        let (c_shape, c) = lines(second, pass != Pass::Forward);
        let (a, b) = (first.shape(), second.shape());
        ensure!(
            r_shape.cols == c_shape.cols,
            Shape,
            "second",
            "is {b}, which {pass:?} cannot multiply with {a}"
        );
        Ok(Self {
            rows: r_shape.rows,
            cols: c_shape.rows,
            depth: r_shape.cols,
            r,
            c,
            bias: vec![0.0; c_shape.rows],
        })
    }

    /// Adds `bias` to every row.
    pub fn bias(self, bias: &[f32]) -> Result<Self> {
        ensure!(
            bias.len() == self.cols,
            Shape,
            "bias",
            "has {} elements, but needs {}",
            bias.len(),
            self.cols
        );
        Ok(Self { bias: bias.to_vec(), ..self })
    }

    /// One element.
    pub fn get(&self, row: usize, col: usize) -> f64 {
        self.terms(row, col).fold(0.0, |sum, term| sum + term) + f64::from(self.bias[col])
    }

    /// The sum of the magnitudes of one element's terms, to which its rounding error is proportional.
    pub fn magnitude(&self, row: usize, col: usize) -> f64 {
        self.terms(row, col).map(f64::abs).sum::<f64>() + f64::from(self.bias[col].abs())
    }

    /// The number of terms in an element.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// Every element, rounded to `dtype`.
    pub fn rounded(&self, dtype: DType) -> HostTensor {
        HostTensor::from_fn(Shape::new(dtype, self.rows, self.cols), |row, col| self.get(row, col) as f32)
    }

    /// The GELU of every element, rounded to `dtype`.
    pub fn gelu(&self, dtype: DType) -> HostTensor {
        let gelu = |row, col| Activation::Gelu.evaluate(self.get(row, col) as f32).0;
        HostTensor::from_fn(Shape::new(dtype, self.rows, self.cols), gelu)
    }

    /// Adds every element to `out`, with one rounding.
    pub fn accumulate(&self, out: &mut HostTensor) -> Result<()> {
        out.shape().must_be("out", Shape::new(out.shape().dtype, self.rows, self.cols))?;
        *out = HostTensor::from_fn(out.shape(), |row, col| {
            (f64::from(out.get(row, col)) + self.get(row, col)) as f32
        });
        Ok(())
    }

    fn terms(&self, row: usize, col: usize) -> impl Iterator<Item = f64> {
        let (r, c) = (&self.r[row * self.depth..][..self.depth], &self.c[col * self.depth..][..self.depth]);
        r.iter().zip(c).map(|(&r, &c)| f64::from(r) * f64::from(c))
    }
}

/// [`Swiglu::forward`]: the units that come of a rounded product.
pub fn swiglu(saved: &HostTensor, row_scales: Option<&[f32]>) -> Result<HostTensor> {
    let units = units_of(saved, row_scales)?;
    Ok(HostTensor::from_fn(units, |row, col| {
        let (silu, _) = Activation::Silu.evaluate(saved.get(row, col));
        silu * saved.get(row, units.cols + col) * row_scales.map_or(1.0, |scales| scales[row])
    }))
}

/// [`Swiglu::backward`]: given the units' gradient, that of `saved` and the parts of the row scales'.
pub fn swiglu_backward(
    saved: &HostTensor,
    dunits: &HostTensor,
    row_scales: Option<&[f32]>,
) -> Result<(HostTensor, HostTensor)> {
    let units @ Shape { rows, cols, .. } = units_of(saved, row_scales)?;
    dunits.shape().must_be("dunits", units)?;
    let (silu, b) =
        (|row, col| Activation::Silu.evaluate(saved.get(row, col)), |row, col| saved.get(row, cols + col));
    let dsaved = HostTensor::from_fn(saved.shape(), |row, col| {
        let ((value, slope), scale) = (silu(row, col % cols), row_scales.map_or(1.0, |scales| scales[row]));
        dunits.get(row, col % cols) * scale * if col < cols { slope * b(row, col) } else { value }
    });
    let parts =
        HostTensor::from_fn(Shape::new(DType::F32, rows, cols.div_ceil(Swiglu::BLOCK)), |row, part| {
            let block = (part * Swiglu::BLOCK..cols).take(Swiglu::BLOCK);
            block
                .map(|col| f64::from(dunits.get(row, col) * b(row, col)) * f64::from(silu(row, col).0))
                .sum::<f64>() as f32
        });
    Ok((dsaved, parts))
}

fn units_of(saved: &HostTensor, row_scales: Option<&[f32]>) -> Result<Shape> {
    let units = crate::swiglu::units_of(saved.shape())?;
    let len = row_scales.map_or(units.rows, <[f32]>::len);
    ensure!(len >= units.rows, Shape, "row_scales", "has {len} elements, but needs {}", units.rows);
    Ok(units)
}

/// The values of a matrix or of its transpose, row after row.
fn lines(matrix: &HostTensor, transposed: bool) -> (Shape, Vec<f32>) {
    let Shape { rows, cols, .. } = matrix.shape();
    if !transposed {
        return (matrix.shape(), matrix.values().collect());
    }
    (
        matrix.shape().transposed(),
        (0..cols).flat_map(|col| (0..rows).map(move |row| matrix.get(row, col))).collect(),
    )
}
