//! Element-by-element comparisons, with the tolerances of `docs/numerics.md`.

use std::fmt::{Debug, Display};

use fusewire_core::reference::amax;
use fusewire_core::{DType, Direction, Error, HostTensor, Quantized, Rule, Shape, Shaped};

/// The first difference that was found.
pub type Verdict = Result<(), String>;

/// Turns a [`Verdict`] into an assertion.
pub trait Judge {
    /// Panics on a difference, naming the case.
    #[track_caller]
    fn in_case(self, case: impl Display);
}

impl Judge for Verdict {
    fn in_case(self, case: impl Display) {
        if let Err(difference) = self {
            panic!("{case}: {difference}");
        }
    }
}

/// Requires `accept(row, col)` of every element whose bits differ, unless both are NaN. Returns how many those are.
pub fn differences(
    got: &HostTensor,
    wanted: &HostTensor,
    accept: impl Fn(usize, usize) -> bool,
) -> Result<usize, String> {
    let shape = got.shape();
    if shape != wanted.shape() {
        return Err(format!("got {shape}, wanted {}", wanted.shape()));
    }
    let mut count = 0;
    for row in (0..shape.rows).filter(|&row| got.row_bytes(row..row + 1) != wanted.row_bytes(row..row + 1)) {
        for col in (0..shape.cols).filter(|&col| got.code(row, col) != wanted.code(row, col)) {
            let (ours, theirs) = (got.get(row, col), wanted.get(row, col));
            if !(ours.is_nan() && theirs.is_nan() || accept(row, col)) {
                return Err(format!(
                    "[{row}, {col}] of {shape} is {ours:e} ({:#x}), wanted {theirs:e}",
                    got.code(row, col)
                ));
            }
            count += usize::from(ours != theirs && !ours.is_nan());
        }
    }
    Ok(count)
}

/// The same bytes.
pub fn identical(got: &HostTensor, wanted: &HostTensor) -> Verdict {
    same(got, wanted)?;
    if got == wanted { Ok(()) } else { Err(format!("the NaN codes of {} differ", got.shape())) }
}

/// The same bits, except that any NaN stands for any other.
pub fn same(got: &HostTensor, wanted: &HostTensor) -> Verdict {
    differences(got, wanted, |_, _| false).map(drop)
}

/// [`same`] for every buffer.
pub fn same_quantized(got: &Quantized<HostTensor>, wanted: &Quantized<HostTensor>) -> Verdict {
    for &direction in Direction::BOTH {
        let Some(wanted) = wanted.part(direction) else { continue };
        let got = got.part(direction).ok_or("a direction is missing")?;
        let buffers = [
            ("amax", got.amax.as_ref().zip(wanted.amax.as_ref())),
            ("scale", got.scale_inv.as_ref().zip(wanted.scale_inv.as_ref())),
            ("data", Some((&got.data, &wanted.data))),
        ];
        for (name, pair) in buffers {
            pair.map_or(Ok(()), |(got, wanted)| same(got, wanted))
                .map_err(|difference| format!("{direction:?} {name} {difference}"))?;
        }
    }
    Ok(())
}

/// The distance from `value` to the next larger magnitude of `dtype`.
pub fn step(dtype: DType, value: f32) -> f32 {
    let code = dtype.encode(value.abs()).min(dtype.encode(dtype.largest()) - 1);
    dtype.decode(code + 1) - dtype.decode(code)
}

/// Each value is within one step of the wanted one, or within 2^-20 of the amax. At most `share` of them differ.
pub fn close(got: &HostTensor, wanted: &HostTensor, share: f64) -> Verdict {
    let (shape, floor) = (wanted.shape(), amax(wanted.values()) / (1 << 20) as f32);
    let near = |row, col| {
        (got.get(row, col) - wanted.get(row, col)).abs() <= step(shape.dtype, wanted.get(row, col)).max(floor)
    };
    match differences(got, wanted, near)? {
        count if count as f64 <= (share * (shape.rows * shape.cols) as f64).ceil() => Ok(()),
        count => Err(format!("{count} values of {shape} differ")),
    }
}

/// Within 1e-5, relative.
pub fn close_scalar(got: f32, wanted: f32) -> Verdict {
    if got == wanted || (got - wanted).abs() <= 1e-5 * wanted.abs() {
        Ok(())
    } else {
        Err(format!("got {got}, wanted {wanted}"))
    }
}

/// A value of `dtype` that is an F32 sum of `terms` terms, whose exact sum is `exact` and whose magnitudes add up to
/// `magnitude`. Each addition may lose a last place, since tensor cores truncate. `extra` is a further error,
/// relative to the magnitude.
pub fn sum_within_bound(
    got: f32,
    dtype: DType,
    exact: f64,
    magnitude: f64,
    terms: usize,
    extra: f64,
) -> Verdict {
    let summing = ((terms + 1) as f64 * f64::from(f32::EPSILON) + extra) * magnitude;
    let bound = summing + f64::from(step(dtype, (exact.abs() + summing) as f32)) / 2.0;
    let right = (f64::from(got) - exact).abs() <= bound || got.is_nan() && exact.is_nan();
    if right { Ok(()) } else { Err(format!("is {got}, wanted {exact} within {bound:e}")) }
}

/// What Hopper's FP8 instructions may lose within 128 terms of normal data, where they keep about 14 bits.
pub const FP8_SUM_ERROR: f64 = 1.0 / 512.0;

/// What a row of an expert layer's results loses on the tests' data, as [`rows_within`] measures it: in 16 bits, and in
/// FP8. It finds a wrong tile, but is no bound: among many experts with few tokens, some row strays further.
pub const LAYER_ERROR: f64 = 1.0 / 64.0;
/// See [`LAYER_ERROR`].
pub const FP8_LAYER_ERROR: f64 = 3.0 / 16.0;
/// See [`LAYER_ERROR`].
pub const NVFP4_LAYER_ERROR: f64 = 9.0 / 16.0;

/// In every row, the norm of the error is within `bound` of the norm of the wanted row, or of a typical row if that
/// is more. A row of zeros is exact. Returns the worst ratio.
pub fn rows_within(got: &HostTensor, wanted: &[f64], bound: f64) -> Result<f64, String> {
    let Shape { rows, cols, .. } = got.shape();
    assert_eq!(rows * cols, wanted.len());
    let squares: Vec<f64> =
        wanted.chunks(cols.max(1)).map(|row| row.iter().map(|value| value * value).sum()).collect();
    let typical =
        squares.iter().sum::<f64>() / squares.iter().filter(|&&square| square > 0.0).count().max(1) as f64;
    squares.iter().enumerate().try_fold(0.0, |worst: f64, (row, &square)| {
        let error: f64 =
            (0..cols).map(|col| (f64::from(got.get(row, col)) - wanted[row * cols + col]).powi(2)).sum();
        let ratio = if error == 0.0 {
            0.0
        } else {
            (error / if square > 0.0 { square.max(typical) } else { 0.0 }).sqrt()
        };
        if ratio <= bound {
            Ok(worst.max(ratio))
        } else {
            Err(format!("row {row} of {} is off by {ratio}, above {bound}", got.shape()))
        }
    })
}

/// Row `g` of `got` holds the column sums of group `g` of `values`, which may themselves be off by `extra`.
pub fn column_sums(got: &HostTensor, values: &HostTensor, sizes: &[usize], extra: f64) -> Verdict {
    let mut start = 0;
    for (group, &rows) in sizes.iter().enumerate() {
        for col in 0..got.shape().cols {
            let column = (start..start + rows).map(|row| f64::from(values.get(row, col)));
            let (exact, magnitude) =
                column.fold((0.0, 0.0), |(sum, size), value| (sum + value, size + value.abs()));
            sum_within_bound(got.get(group, col), got.shape().dtype, exact, magnitude, rows, extra)
                .map_err(|difference| format!("dbias [{group}, {col}] {difference}"))?;
        }
        start += rows;
    }
    Ok(())
}

/// Asserts that `result` blames `argument` for breaking `rule`.
#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T, Error>, argument: &str, rule: Rule) {
    match result {
        Err(Error::Invalid { argument: blamed, rule: broken, .. })
            if (blamed, broken) == (argument, rule) => {}
        other => panic!("wanted a {rule:?} error about {argument}, got {other:?}"),
    }
}
