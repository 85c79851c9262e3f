//! Hadamard transforms.

use anyhow::Result;
use fusewire_hadamard::*;
use fusewire_testkit::{compare, download_block};
use rayon::prelude::*;

use super::{Input, Job, Stream, bands, judged, normal, rows_of, sample};
use crate::workloads::Workload;

pub(super) fn build(stream: &Stream, workload: &Workload) -> Result<Box<dyn Job>> {
    Ok(Box::new(ColumnRht::new(stream, normal(stream, workload.number("rows")?, workload.number("cols")?)?)?))
}

/// The 16-point transform along columns.
pub struct ColumnRht {
    x: Input,
    out: DeviceTensor,
}

impl ColumnRht {
    /// The transform of `x`.
    pub fn new(stream: &Stream, x: Input) -> Result<Self> {
        Ok(Self { out: DeviceTensor::zeros(stream, Rht::output_shape(x.shape(), Direction::Columnwise))?, x })
    }
}

impl Job for ColumnRht {
    fn launch(&mut self, stream: &Stream) -> fusewire_hadamard::Result<()> {
        Rht::new(self.x.view(), Direction::Columnwise).run(stream, self.out.view_mut())
    }

    fn check(&self, stream: &Stream) -> Result<()> {
        let bands = bands(&[self.x.shape().rows]);
        sample(bands.len(), 8).into_par_iter().try_for_each(|index| {
            let rows = &bands[index].rows;
            let wanted = reference::rht(&rows_of(stream, &self.x, rows.clone())?, Direction::Columnwise, DEFAULT_SIGNS)?;
            let got = download_block(stream, &self.out, 0..wanted.shape().rows, rows.start..rows.start + wanted.shape().cols)?;
            judged(compare::close(&got, &wanted, 1e-5), rows)
        })
    }
}
