//! The products on the CPU, in FP64. They need no CUDA, and are the specification of the kernels.
//!
//! A grouped GEMM is [`Product`] for each group on its own. FP8 operands stand for the values that [`dequantize`]
//! gives in F32.

pub use fusewire_core::reference::{dequantize, gather};
use fusewire_core::{Activation, DType, HostTensor, Nonlinearity, Result, Shape, Shaped, ensure};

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
    Units::new(Nonlinearity::SWIGLU).forward(saved, row_scales)
}

/// [`Swiglu::backward`]: given the units' gradient, that of `saved` and the parts of the row scales'.
pub fn swiglu_backward(
    saved: &HostTensor,
    dunits: &HostTensor,
    row_scales: Option<&[f32]>,
) -> Result<(HostTensor, HostTensor)> {
    Units::new(Nonlinearity::SWIGLU).backward(saved, dunits, row_scales)
}

/// [`swiglu`] and [`swiglu_backward`] with the other options of a [`Swiglu`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Units {
    nonlinearity: Nonlinearity,
    interleaved: bool,
}

impl Units {
    /// As [`Swiglu::nonlinearity`].
    pub fn new(nonlinearity: impl Into<Nonlinearity>) -> Self {
        Self { nonlinearity: nonlinearity.into(), interleaved: false }
    }

    /// As [`Swiglu::interleaved`].
    pub fn interleaved(self, on: bool) -> Self {
        Self { interleaved: on, ..self }
    }

    /// As [`swiglu`].
    pub fn forward(self, saved: &HostTensor, row_scales: Option<&[f32]>) -> Result<HostTensor> {
        Ok(HostTensor::from_fn(self.shape(saved, row_scales)?, |row, unit| {
            let [(f, _), (g, _)] = self.factors(saved, row, unit);
            f * g * row_scales.map_or(1.0, |scales| scales[row])
        }))
    }

    /// As [`swiglu_backward`].
    pub fn backward(
        self,
        saved: &HostTensor,
        dunits: &HostTensor,
        row_scales: Option<&[f32]>,
    ) -> Result<(HostTensor, HostTensor)> {
        let units @ Shape { rows, cols, .. } = self.shape(saved, row_scales)?;
        dunits.shape().must_be("dunits", units)?;
        let dsaved = HostTensor::from_fn(saved.shape(), |row, col| {
            let (unit, input) = if self.interleaved { (col / 2, col % 2) } else { (col % cols, col / cols) };
            let ([(f, df), (g, dg)], scale) =
                (self.factors(saved, row, unit), row_scales.map_or(1.0, |scales| scales[row]));
            dunits.get(row, unit) * scale * if input == 0 { df * g } else { f * dg }
        });
        let term = |row: usize, unit: usize| {
            let [(f, _), (g, _)] = self.factors(saved, row, unit);
            f64::from(dunits.get(row, unit) * g) * f64::from(f)
        };
        let parts =
            HostTensor::from_fn(Shape::new(DType::F32, rows, cols.div_ceil(Swiglu::BLOCK)), |row, part| {
                (part * Swiglu::BLOCK..cols).take(Swiglu::BLOCK).map(|unit| term(row, unit)).sum::<f64>()
                    as f32
            });
        Ok((dsaved, parts))
    }

    /// A unit is `f(a) * g(b)`. Returns `f` and `g`, each as its value and its slope.
    fn factors(self, saved: &HostTensor, row: usize, unit: usize) -> [(f32, f32); 2] {
        let (a, b) =
            if self.interleaved { (2 * unit, 2 * unit + 1) } else { (unit, saved.shape().cols / 2 + unit) };
        let b = if self.nonlinearity.is_gated() { saved.get(row, b) } else { 1.0 };
        let factors = self.nonlinearity.factors(saved.get(row, a).into(), b.into());
        factors.map(|(value, slope)| (value as f32, slope as f32))
    }

    fn shape(self, saved: &HostTensor, row_scales: Option<&[f32]>) -> Result<Shape> {
        let units = crate::swiglu::units_of(saved.shape(), self.nonlinearity, self.interleaved)?;
        let len = row_scales.map_or(units.rows, <[f32]>::len);
        ensure!(len >= units.rows, Shape, "row_scales", "has {len} elements, but needs {}", units.rows);
        Ok(units)
    }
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
