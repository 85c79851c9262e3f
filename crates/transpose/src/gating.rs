//! The options of a gated unit: the order of its inputs, and a scale for each row.

use bytemuck::{Pod, Zeroable};
use fusewire_core::kernel::{Call, Matrix, TILE};
use fusewire_core::{Buffer, DType, Result, Shape, Shaped, TensorMut, ensure, mirror};

use crate::Nonlinearity;

#[derive(Debug, Default)]
pub(crate) struct Gating<'a> {
    pub run: Option<usize>,
    pub row_scales: Option<Buffer<'a, f32>>,
    pub row_scale_grads: Option<TensorMut<'a>>,
}

/// `Gating` in `params.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GatingRecord {
    run: u32,
    unused: u32,
    row_scales: u64,
    row_scale_grads: Matrix,
}

mirror!(GatingRecord { run, unused, row_scales, row_scale_grads });

impl<'a> Gating<'a> {
    /// The name of an option that is set, if any is.
    pub fn first_option(&self) -> Option<&'static str> {
        let options = [
            self.run.map(|_| "interleaved"),
            self.row_scales.map(|_| "row_scales"),
            self.row_scale_grads.as_ref().map(|_| "row_scale_grads"),
        ];
        options.into_iter().flatten().next()
    }

    /// Whether a line of eight columns is all `a`, all `b`, or the two in turn.
    pub fn has_regular_lines(&self) -> bool {
        self.run.is_none_or(|run| run == 1 || run.is_multiple_of(8))
    }

    pub fn check(
        &self,
        nonlinearity: Option<Nonlinearity>,
        backward: bool,
        x: Shape,
        rows: usize,
    ) -> Result<()> {
        let Some(option) = self.first_option() else { return Ok(()) };
        let is_gated = !matches!(nonlinearity, None | Some(Nonlinearity::Plain(_)));
        ensure!(is_gated, Value, option, "is set, but needs a gated nonlinearity");
        self.run.map_or(Ok(()), |run| check_run(x, run))?;
        let Some(parts) = &self.row_scale_grads else { return Ok(()) };
        ensure!(backward, Value, "row_scale_grads", "is set, but only a backward cast has them");
        parts.shape().must_be("row_scale_grads", Shape::new(DType::F32, rows, x.cols.div_ceil(TILE)))
    }

    /// Binds it for an output of `rows`.
    pub fn bind(self, call: &mut Call<'a>, x: Shape, rows: usize) -> Result<GatingRecord> {
        Ok(GatingRecord {
            run: self.run.unwrap_or(x.cols / 2) as u32,
            unused: 0,
            row_scales: self
                .row_scales
                .map_or(Ok(0), |scales| call.read_buffer("row_scales", scales, rows))?,
            row_scale_grads: self
                .row_scale_grads
                .map_or(Ok(Matrix::default()), |parts| call.write("row_scale_grads", parts))?,
        })
    }
}

pub(crate) fn check_run(x: Shape, run: usize) -> Result<()> {
    ensure!(
        run > 0 && x.cols.is_multiple_of(2) && (x.cols / 2).is_multiple_of(run),
        Value,
        "interleaved",
        "is {run}, but must be positive and divide half the columns of x, which is {x}"
    );
    Ok(())
}
