//! The plain FP8 transpose.

use anyhow::Result;
use fusewire_testkit::{compare, download_block};
use fusewire_transpose::*;

use super::{Job, Stream, bands, judged, normal, rows_of, sample};
use crate::workloads::Workload;

struct Transposition {
    x: DeviceTensor,
    out: DeviceTensor,
}

pub(super) fn build(stream: &Stream, workload: &Workload) -> Result<Box<dyn Job>> {
    let shape = Shape::new(DType::E4M3, workload.number("rows")?, workload.number("cols")?);
    let mut x = DeviceTensor::zeros(stream, shape)?;
    let codes = Quantized::new(Layout::new(shape, Scaling::PerTensor)?)
        .with(Direction::Rowwise, Part::new(x.view_mut()))?;
    Cast::new(normal(stream, shape.rows, shape.cols)?.view()).run(stream, codes)?;
    Ok(Box::new(Transposition { x, out: DeviceTensor::zeros(stream, shape.transposed())? }))
}

impl Job for Transposition {
    fn launch(&mut self, stream: &Stream) -> fusewire_transpose::Result<()> {
        Transpose::new(self.x.view()).run(stream, self.out.view_mut())
    }

    fn check(&self, stream: &Stream) -> Result<()> {
        let (shape, bands) = (self.x.shape(), bands(&[self.x.shape().rows]));
        sample(bands.len(), 8).into_iter().try_for_each(|index| {
            let rows = &bands[index].rows;
            let wanted = reference::transpose(&rows_of(stream, &self.x, rows.clone())?)?;
            judged(
                compare::identical(&download_block(stream, &self.out, 0..shape.cols, rows.clone())?, &wanted),
                rows,
            )
        })
    }
}
