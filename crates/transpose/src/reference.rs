//! The operations on the CPU. They need no CUDA, and are the specification of the kernels.
//!
//! A fused [`Cast`](crate::Cast) is these steps in a row: [`gather`], then [`forward`] or [`backward`], then
//! [`amax`], [`dbias`] and [`Quantize`]. An interleaved input first passes through [`deinterleave`], and its gradient
//! afterwards through [`interleave`]. [`scale_rows`] applies to the result of `forward`, and to the `dy` of `backward`.

use fusewire_core::kernel::group_ranges;
use fusewire_core::reference as rules;
pub use fusewire_core::reference::{
    dequantize, dequantize_as_stored, gather, swizzle_scales, unswizzle_scales,
};
use fusewire_core::{DType, Direction, HostTensor, Quantized, Result, Scaling, Shape, Shaped, ensure};

use crate::{DelayedScaling, Nonlinearity, gating, scale, swap, transpose};

/// [`Transpose`](crate::Transpose) on the CPU.
pub fn transpose(x: &HostTensor) -> Result<HostTensor> {
    let mut out = HostTensor::zeros(x.shape().transposed());
    transpose::check(x.shape(), out.shape())?;
    for row in 0..x.shape().rows {
        for col in 0..x.shape().cols {
            out.set_code(col, row, x.code(row, col));
        }
    }
    Ok(out)
}

/// [`swap_leading`](crate::swap_leading) on the CPU.
pub fn swap_leading(x: &HostTensor, outer: usize) -> Result<HostTensor> {
    let inner = swap::check(x.shape(), outer, x.shape())?;
    let rows: Vec<i32> = (0..x.shape().rows).map(|row| (row % outer * inner + row / outer) as i32).collect();
    Ok(gather(x, &rows))
}

/// A gated unit is `f(a) * g(b)`. Returns `f` and `g`, each as its value and its slope. A plain activation has no
/// `b`, and a `g` of 1.
fn factors(nonlinearity: Nonlinearity, x: &HostTensor, row: usize, unit: usize) -> [(f32, f32); 2] {
    let b = if nonlinearity.is_gated() { x.get(row, x.shape().cols / 2 + unit) } else { 1.0 };
    nonlinearity.factors(x.get(row, unit).into(), b.into()).map(|(value, slope)| (value as f32, slope as f32))
}

/// `nonlinearity(x)`, in F32.
pub fn forward(nonlinearity: impl Into<Nonlinearity>, x: &HostTensor) -> Result<HostTensor> {
    let nonlinearity = nonlinearity.into();
    let shape = Shape { dtype: DType::F32, ..nonlinearity.output_shape(x.shape())? };
    Ok(HostTensor::from_fn(shape, |row, col| {
        let [(f, _), (g, _)] = factors(nonlinearity, x, row, col);
        f * g
    }))
}

/// The gradient of `x` in F32, given the gradient `dy` of `nonlinearity(x)`.
pub fn backward(
    nonlinearity: impl Into<Nonlinearity>,
    x: &HostTensor,
    dy: &HostTensor,
) -> Result<HostTensor> {
    let (nonlinearity, units) = (nonlinearity.into(), dy.shape().cols);
    // Scaled rows of `dy` are F32.
    let dtype = if dy.shape().dtype == DType::F32 { DType::F32 } else { x.shape().dtype };
    dy.shape().must_be("dy", Shape { dtype, ..nonlinearity.output_shape(x.shape())? })?;
    Ok(HostTensor::from_fn(Shape { dtype: DType::F32, ..x.shape() }, |row, col| {
        let ([(f, df), (g, dg)], dy) = (factors(nonlinearity, x, row, col % units), dy.get(row, col % units));
        if col < units { df * dy * g } else { dy * f * dg }
    }))
}

/// Turns two halves into `run` columns of each in turn.
pub fn interleave(x: &HostTensor, run: usize) -> Result<HostTensor> {
    gating::check_run(x.shape(), run)?;
    let half = x.shape().cols / 2;
    Ok(pick_cols(x, |col| col / run % 2 * half + col / run / 2 * run + col % run))
}

/// Undoes [`interleave`].
pub fn deinterleave(x: &HostTensor, run: usize) -> Result<HostTensor> {
    gating::check_run(x.shape(), run)?;
    let half = x.shape().cols / 2;
    Ok(pick_cols(x, |col| (col % half / run * 2 + col / half) * run + col % run))
}

fn pick_cols(x: &HostTensor, source: impl Fn(usize) -> usize) -> HostTensor {
    HostTensor::from_fn(x.shape(), |row, col| x.get(row, source(col)))
}

/// Row `m` of `x` times `scales[m]`, in F32.
pub fn scale_rows(x: &HostTensor, scales: &[f32]) -> Result<HostTensor> {
    let (rows, len) = (x.shape().rows, scales.len());
    ensure!(len >= rows, Shape, "row_scales", "has {len} elements, but needs {rows}");
    Ok(HostTensor::from_fn(Shape { dtype: DType::F32, ..x.shape() }, |row, col| {
        x.get(row, col) * scales[row]
    }))
}

/// The gradient of each row's scale, added in FP64: what the rows of
/// [`Cast::row_scale_grads`](crate::Cast::row_scale_grads) add up to.
pub fn row_scale_grads(nonlinearity: Nonlinearity, x: &HostTensor, dy: &HostTensor) -> Result<Vec<f32>> {
    dy.shape().must_be("dy", nonlinearity.output_shape(x.shape())?)?;
    let (units, Shape { rows, cols, .. }) = (forward(nonlinearity, x)?, dy.shape());
    let term = |row, col| f64::from(dy.get(row, col)) * f64::from(units.get(row, col));
    Ok((0..rows).map(|row| (0..cols).map(|col| term(row, col)).sum::<f64>() as f32).collect())
}

/// The largest magnitude in each group of `sizes` rows, skipping NaN.
pub fn amax(values: &HostTensor, sizes: &[usize]) -> Result<Vec<f32>> {
    let groups = group_ranges(sizes, values.shape().rows)?;
    Ok(groups.into_iter().map(|rows| rules::amax(values.rows(rows).values())).collect())
}

/// The column sums of each group of `sizes` rows, added in FP64 and rounded to `dtype`.
pub fn dbias(values: &HostTensor, sizes: &[usize], dtype: DType) -> Result<HostTensor> {
    let groups = group_ranges(sizes, values.shape().rows)?;
    Ok(HostTensor::from_fn(Shape::new(dtype, groups.len(), values.shape().cols), |group, col| {
        groups[group].clone().fold(0.0, |sum, row| sum + f64::from(values.get(row, col))) as f32
    }))
}

/// The scaling and rounding of a [`Cast`](crate::Cast), with the options of the same names.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Quantize<'a> {
    values: &'a HostTensor,
    input: DType,
    sizes: Option<&'a [usize]>,
    scale: Option<&'a [f32]>,
    scale_is_amax: bool,
    epsilon: f32,
    power_of_two: Option<bool>,
    propagate_infinity: bool,
}

impl<'a> Quantize<'a> {
    /// Quantizes `values`, which were computed from a tensor of type `input`.
    pub fn new(values: &'a HostTensor, input: DType) -> Self {
        Self {
            values,
            input,
            sizes: None,
            scale: None,
            scale_is_amax: false,
            epsilon: 0.0,
            power_of_two: None,
            propagate_infinity: false,
        }
    }

    /// The rows of each group of a routed output.
    pub fn groups(self, sizes: &'a [usize]) -> Self {
        Self { sizes: Some(sizes), ..self }
    }

    /// See [`Cast::scale`](crate::Cast::scale).
    pub fn scale(self, scale: &'a [f32]) -> Self {
        Self { scale: Some(scale), scale_is_amax: false, ..self }
    }

    /// See [`Cast::scale_from_amax`](crate::Cast::scale_from_amax). Current scaling is this with [`amax`].
    pub fn scale_from_amax(self, amax: &'a [f32]) -> Self {
        Self { scale: Some(amax), scale_is_amax: true, ..self }
    }

    /// See [`Cast::epsilon`](crate::Cast::epsilon).
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// See [`Cast::power_of_two`](crate::Cast::power_of_two).
    pub fn power_of_two(self, on: bool) -> Self {
        Self { power_of_two: Some(on), ..self }
    }

    /// See [`Cast::propagate_infinity`](crate::Cast::propagate_infinity).
    pub fn propagate_infinity(self, on: bool) -> Self {
        Self { propagate_infinity: on, ..self }
    }

    /// Writes what the cast writes, and leaves the rest of `out` as it is.
    pub fn run(self, out: &mut Quantized<HostTensor>) -> Result<()> {
        let layout = out.layout();
        let (dtype, scaling, groups) = (layout.shape().dtype, layout.scaling(), layout.group_count());
        layout.shape().must_be("out", Shape { dtype, ..self.values.shape() })?;
        let scales = self.scale.map_or(groups, <[f32]>::len);
        ensure!(scales >= groups, Shape, "scale", "has {scales} elements, but needs {groups}");
        let rule = scale::rule(scaling, self.epsilon, self.power_of_two)?
            .propagate_infinity(self.propagate_infinity);
        let is_scaled = dtype.bits() == 8 || out.part(Direction::Columnwise).is_some();
        let value = |row: usize, col: usize| match self.values.get(row, col) {
            value if scaling.is_mxfp8() => self.input.round(value),
            value => value,
        };

        for &direction in Direction::BOTH {
            let Some(part) = out.part_mut(direction) else { continue };
            for block in layout.blocks(direction, self.sizes)? {
                let padded = |(row, col)| if block.real_rows.contains(&row) { value(row, col) } else { 0.0 };
                let values = block.elements().map(padded);
                let with_inverse = |scale: f32| (DType::F32.encode(1.0 / scale), scale);
                let (stored, scale) = match (scaling, self.scale.filter(|_| is_scaled)) {
                    (Scaling::PerTensor, None) => with_inverse(1.0),
                    (Scaling::PerTensor, Some(amax)) if self.scale_is_amax => {
                        with_inverse(rule.scale(amax[block.group], dtype, f32::MAX))
                    }
                    (Scaling::PerTensor, Some(scale)) => with_inverse(scale[block.group]),
                    _ if scaling.is_mxfp8() => rules::mxfp8_scale(rules::amax_or_nan(values), dtype),
                    _ => with_inverse(rule.scale(rules::amax(values), dtype, self.input.largest())),
                };
                if let Some(scale_inv) = part.scale_inv.as_mut().filter(|_| is_scaled) {
                    scale_inv.set_code(block.scale.0, block.scale.1, stored);
                }
                for (row, col) in block.elements() {
                    let (at_row, at_col) = block.place(row, col);
                    part.data.set(at_row, at_col, padded((row, col)) * scale);
                }
            }
            if let Some(scale_inv) = part.scale_inv.as_mut().filter(|_| groups > 0) {
                layout.scale_padding(direction).for_each(|(row, col)| scale_inv.set_code(row, col, 0));
            }
        }
        Ok(())
    }
}

/// [`DelayedScaling`] on the CPU. With `reduced`, it is [`run_reduced`](DelayedScaling::run_reduced).
pub fn update_scales(
    recipe: DelayedScaling,
    reduced: Option<&[f32]>,
    history: &mut HostTensor,
    scale: &mut [f32],
) -> Result<()> {
    let (top, Shape { rows, cols, .. }) = (recipe.top(history.shape())?, history.shape());
    for (argument, len) in [("scale", scale.len()), ("reduced", reduced.map_or(cols, <[f32]>::len))] {
        ensure!(len >= cols, Shape, argument, "has {len} elements, but needs {cols}");
    }
    for tensor in 0..cols {
        let mut column: Vec<f32> = (0..rows).map(|row| history.get(row, tensor)).collect();
        match reduced {
            Some(reduced) if reduced[tensor] != 0.0 => column[0] = reduced[tensor],
            Some(_) if column[0] == 0.0 => continue,
            _ => {}
        }
        let amax = if recipe.most_recent { column[0] } else { column.iter().copied().fold(0.0, f32::max) };
        if amax > 0.0 && amax.is_finite() {
            scale[tensor] = (top / amax).min(f32::MAX);
        }
        column.rotate_left(1);
        column[0] = 0.0;
        column.iter().enumerate().for_each(|(row, &amax)| history.set(row, tensor, amax));
    }
    Ok(())
}
