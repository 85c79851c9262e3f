//! Hadamard transforms and NVFP4.

use anyhow::Result;
use fusewire_hadamard::cudarc::driver::CudaSlice;
use fusewire_hadamard::*;
use fusewire_testkit::{block_of, compare, download_block, poisoned_quantized};
use rayon::prelude::*;

use super::{Band, Input, Job, Stream, bands, judged, normal, rows_of, sample};
use crate::workloads::Workload;

pub(super) fn build(stream: &Stream, workload: &Workload) -> Result<Box<dyn Job>> {
    let sizes = workload.is_routed().then(|| workload.sizes()).transpose()?;
    let rows = sizes.map_or_else(|| workload.number("rows"), |sizes| Ok(sizes.iter().sum()))?;
    let x = normal(stream, rows, workload.number("cols")?)?;
    Ok(match workload.op.as_str() {
        "rht16_columns" => Box::new(ColumnRht::new(stream, x)?),
        "rht16_amax" => Box::new(Amaxes::new(stream, x, sizes)?),
        "nvfp4_rht" => Box::new(RotatedNvfp4::new(stream, x, sizes)?),
        _ => Box::new(RowTransform::new(stream, x)?),
    })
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
            let wanted = reference::rht(
                &rows_of(stream, &self.x, rows.clone())?,
                Direction::Columnwise,
                DEFAULT_SIGNS,
            )?;
            let got = download_block(
                stream,
                &self.out,
                0..wanted.shape().rows,
                rows.start..rows.start + wanted.shape().cols,
            )?;
            judged(compare::close(&got, &wanted, 1e-5), rows)
        })
    }
}

/// The amaxes before and after that transform.
struct Amaxes {
    x: Input,
    sizes: Vec<usize>,
    groups: Option<Groups>,
    amax: [CudaSlice<f32>; 2],
}

impl Amaxes {
    fn new(stream: &Stream, x: Input, sizes: Option<&[usize]>) -> Result<Self> {
        let groups = sizes.map(|sizes| Groups::from_sizes(stream, sizes)).transpose()?;
        let sizes = sizes.map_or_else(|| vec![x.shape().rows], <[usize]>::to_vec);
        Ok(Self {
            x,
            groups,
            amax: [stream.alloc_zeros(sizes.len())?, stream.alloc_zeros(sizes.len())?],
            sizes,
        })
    }
}

impl Job for Amaxes {
    fn launch(&mut self, stream: &Stream) -> fusewire_hadamard::Result<()> {
        let (amax, [before, after]) = (Amax::new(self.x.view()), &mut self.amax);
        self.groups.as_ref().map_or(amax, |groups| amax.groups(groups)).run(stream, before, after)
    }

    fn check(&self, stream: &Stream) -> Result<()> {
        let of_band = |band: &Band| {
            Ok((
                band.group,
                reference::amax(
                    &rows_of(stream, &self.x, band.rows.clone())?,
                    &[band.rows.len()],
                    DEFAULT_SIGNS,
                )?[0],
            ))
        };
        let found: Vec<(usize, [f32; 2])> =
            bands(&self.sizes).par_iter().map(of_band).collect::<Result<_>>()?;
        for (side, got) in self.amax.iter().enumerate() {
            let mut wanted = vec![0.0f32; self.sizes.len()];
            found.iter().for_each(|&(group, amax)| wanted[group] = wanted[group].max(amax[side]));
            anyhow::ensure!(
                stream.clone_dtoh(got)? == wanted,
                "the {:?} amaxes differ",
                Direction::BOTH[side]
            );
        }
        Ok(())
    }
}

/// The row cast and the column RHT cast, with the amaxes given.
pub struct RotatedNvfp4 {
    source: Amaxes,
    out: Quantized<DeviceTensor>,
}

impl RotatedNvfp4 {
    /// The cast of `x`, or of its groups of `sizes`. The amaxes are taken here, off the clock.
    pub fn new(stream: &Stream, x: Input, sizes: Option<&[usize]>) -> Result<Self> {
        let grouping = sizes.map_or(Grouping::Whole, |sizes| Grouping::Routed(sizes.len()));
        let layout = Layout::grouped(Shape { dtype: DType::E2M1, ..x.shape() }, Scaling::Nvfp4, grouping)?;
        let mut source = Amaxes::new(stream, x, sizes)?;
        source.launch(stream)?;
        Ok(Self { source, out: Quantized::zeros(stream, layout, Direction::BOTH)? })
    }
}

impl Job for RotatedNvfp4 {
    fn launch(&mut self, stream: &Stream) -> fusewire_hadamard::Result<()> {
        let Amaxes { x, groups, amax: [before, after], .. } = &self.source;
        let cast = Nvfp4Cast::new(x.view())
            .rht(DEFAULT_SIGNS)
            .given_amax(Direction::Rowwise, before)
            .given_amax(Direction::Columnwise, after);
        groups.as_ref().map_or(cast, |groups| cast.groups(groups)).run(stream, self.out.view_mut())
    }

    fn check(&self, stream: &Stream) -> Result<()> {
        let (bands, [before, after]) = (bands(&self.source.sizes), &self.source.amax);
        let (before, after) = (stream.clone_dtoh(before)?, stream.clone_dtoh(after)?);
        sample(bands.len(), 8).into_par_iter().try_for_each(|index| {
            let band = &bands[index];
            let x = rows_of(stream, &self.source.x, band.rows.clone())?;
            let mut wanted = poisoned_quantized(
                Layout::new(Shape { dtype: DType::E2M1, ..x.shape() }, Scaling::Nvfp4)?,
                Direction::BOTH,
            );
            let cast = reference::Nvfp4Cast::new(&x)
                .rht(DEFAULT_SIGNS)
                .given_amax(Direction::Rowwise, &before[band.group..]);
            cast.given_amax(Direction::Columnwise, &after[band.group..]).run(&mut wanted)?;
            for (direction, line, place) in
                [(Direction::Rowwise, band.rows.start, 0), (Direction::Columnwise, 0, band.padded_start)]
            {
                let (got, wanted) =
                    (self.out.required("out", direction)?, wanted.required("out", direction)?);
                let Shape { rows, cols, .. } = wanted.data.shape();
                judged(
                    compare::close(
                        &download_block(stream, &got.data, line..line + rows, place..place + cols)?,
                        &wanted.data,
                        1e-5,
                    ),
                    (direction, band),
                )?;
                let (Some(got), Some(wanted), blocks) =
                    (&got.scale_inv, &wanted.scale_inv, cols.div_ceil(16))
                else {
                    continue;
                };
                let got = download_block(stream, got, line..line + rows, place / 16..place / 16 + blocks)?;
                judged(
                    compare::same(&got, &block_of(wanted, 0..rows, 0..blocks)),
                    ("scales", direction, band),
                )?;
            }
            Ok(())
        })
    }
}

/// The Walsh-Hadamard transform of whole rows.
pub struct RowTransform {
    x: Input,
    out: DeviceTensor,
    options: FwhtOptions,
}

impl RowTransform {
    /// The transform of `x` that keeps norms.
    pub fn new(stream: &Stream, x: Input) -> Result<Self> {
        let options = FwhtOptions::new(x.shape().cols).scale((x.shape().cols as f32).sqrt().recip());
        Ok(Self { out: DeviceTensor::zeros(stream, x.shape())?, x, options })
    }
}

impl Job for RowTransform {
    fn launch(&mut self, stream: &Stream) -> fusewire_hadamard::Result<()> {
        Fwht::new(self.x.view(), self.options).run(stream, self.out.view_mut())
    }

    fn check(&self, stream: &Stream) -> Result<()> {
        sample(self.x.shape().rows, 64).into_par_iter().try_for_each(|row| {
            let wanted = reference::fwht(&rows_of(stream, &self.x, row..row + 1)?, self.options, None)?;
            judged(compare::close(&rows_of(stream, &self.out, row..row + 1)?, &wanted, 0.02), row)
        })
    }
}
