//! The Walsh-Hadamard transform.

use fusewire_core::{HostTensor, Result, Shaped, ensure};

use crate::FwhtOptions;

/// [`Fwht`](crate::Fwht) on the CPU, with FP64 sums.
pub fn fwht(x: &HostTensor, options: impl Into<FwhtOptions>, signs: Option<&[f32]>) -> Result<HostTensor> {
    let (options, shape) = (options.into(), x.shape());
    let (factors, scale) = options.resolve(shape)?;
    let len = signs.map_or(shape.cols, <[f32]>::len);
    ensure!(len >= shape.cols, Shape, "signs", "has {len} elements, but needs {}", shape.cols);
    let sign =
        |col: usize, applies: bool| signs.filter(|_| applies).map_or(1.0, |signs| f64::from(signs[col]));
    let (size, stride) = (factors.size(), 1 << factors.bits);

    let mut out = HostTensor::zeros(shape);
    for (row, first) in
        (0..shape.rows).flat_map(|row| (0..shape.cols).step_by(size).map(move |first| (row, first)))
    {
        let mut run: Vec<f64> = (first..first + size)
            .map(|col| f64::from(x.get(row, col)) * sign(col, !options.inverse))
            .collect();
        run.chunks_mut(stride).for_each(sylvester);
        for index in 0..size {
            let entry = |j: usize| {
                if options.inverse {
                    factors.matrix.entry(j, index / stride)
                } else {
                    factors.matrix.entry(index / stride, j)
                }
            };
            let sum: f64 =
                (0..size / stride).map(|j| f64::from(entry(j)) * run[j * stride + index % stride]).sum();
            out.set(
                row,
                first + index,
                (sum * f64::from(scale) * sign(first + index, options.inverse)) as f32,
            );
        }
    }
    Ok(out)
}

/// Multiplies by the matrix `[[H, H], [H, -H]]`, where `H` is the same matrix of half the size.
fn sylvester(values: &mut [f64]) {
    if values.len() > 1 {
        let (low, high) = values.split_at_mut(values.len() / 2);
        sylvester(low);
        sylvester(high);
        low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
    }
}
