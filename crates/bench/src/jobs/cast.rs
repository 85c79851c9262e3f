//! Fused casts to E4M3, in both directions.

use anyhow::Result;
use fusewire_testkit::{compare, device_normal_of, download_block};
use fusewire_transpose::cudarc::driver::CudaSlice;
use fusewire_transpose::*;
use rayon::prelude::*;

use super::{Band, Input, Job, Stream, bands, detached, detached_mut, judged, normal, rows_of, sample};
use crate::workloads::Workload;

/// The given scale of per-tensor casts.
const SCALE: f32 = 1.0;

/// What a cast does besides converting.
#[derive(Clone, Default)]
pub struct Options {
    /// The routing, if there is one.
    pub sizes: Option<Vec<usize>>,
    /// The function whose gradient is cast, and `dy`.
    pub backward: Option<(Nonlinearity, Input)>,
    /// Whether it sums a bias gradient.
    pub dbias: bool,
    /// Whether a per-tensor scale comes from the tensor itself.
    pub current: bool,
}

/// A cast of one buffer.
pub struct FusedCast {
    x: Input,
    options: Options,
    groups: Option<Groups>,
    out: Quantized<DeviceTensor>,
    scale: CudaSlice<f32>,
    amax: CudaSlice<f32>,
    dbias: DeviceTensor,
    workspace: CudaSlice<f32>,
}

pub(super) fn build(stream: &Stream, workload: &Workload) -> Result<Box<dyn Job>> {
    let (op, cols) = (workload.op.as_str(), workload.number("cols")?);
    let sizes = workload.is_routed().then(|| workload.sizes().map(<[usize]>::to_vec)).transpose()?;
    let rows = sizes.as_ref().map_or_else(|| workload.number("rows"), |sizes| Ok(sizes.iter().sum()))?;
    let (nonlinearity, x_cols, scaling) = match op {
        "dbias_dgelu" => (Some(Nonlinearity::Plain(Activation::Gelu)), cols, Scaling::PerTensor),
        "dswiglu" => (Some(Nonlinearity::Gated(Activation::Silu)), 2 * cols, Scaling::PerTensor),
        "block_1x128" | "pad_then_block_1x128" => (None, cols, Scaling::Block1x128),
        "block_128x128" => (None, cols, Scaling::Block128x128),
        _ => (None, cols, Scaling::PerTensor),
    };
    let dtype = workload.dtype()?;
    let input = |cols: usize| device_normal_of(stream, Shape::new(dtype, rows, cols), 1.0).map(Input::new);
    let backward = nonlinearity.map(|f| input(cols).map(|dy| (f, dy))).transpose()?;
    let options =
        Options { sizes, backward, dbias: op.starts_with("dbias"), current: op == "current_scaling" };
    Ok(Box::new(FusedCast::new(stream, input(x_cols)?, scaling, options)?))
}

impl FusedCast {
    /// A cast of `x`.
    pub fn new(stream: &Stream, x: Input, scaling: Scaling, options: Options) -> Result<Self> {
        let grouping = options.sizes.as_ref().map_or(Grouping::Whole, |sizes| Grouping::Routed(sizes.len()));
        let layout = Layout::grouped(Shape { dtype: DType::E4M3, ..x.shape() }, scaling, grouping)?;
        Ok(Self {
            groups: options.sizes.as_ref().map(|sizes| Groups::from_sizes(stream, sizes)).transpose()?,
            out: Quantized::zeros(stream, layout, Direction::BOTH)?,
            scale: stream.clone_htod(&vec![SCALE; layout.group_count()])?,
            amax: stream.alloc_zeros(layout.group_count())?,
            dbias: DeviceTensor::zeros(stream, Shape { rows: layout.group_count(), ..x.shape() })?,
            workspace: dbias_workspace(stream, &layout)?,
            x,
            options,
        })
    }

    fn values(
        &self,
        stream: &Stream,
        rows: std::ops::Range<usize>,
        cols: std::ops::Range<usize>,
    ) -> Result<HostTensor> {
        let x = download_block(stream, &self.x, rows.clone(), cols.clone())?;
        let Some((f, dy)) = &self.options.backward else { return Ok(x) };
        Ok(reference::backward(
            *f,
            &x,
            &download_block(stream, dy, rows, cols.start..cols.end.min(dy.shape().cols))?,
        )?)
    }

    /// Holds the amaxes against every value, and the bias gradient against the last columns. Returns the amaxes.
    fn check_reductions(&self, stream: &Stream, sizes: &[usize]) -> Result<Vec<f32>> {
        let (Shape { rows, cols, .. }, amax) = (self.x.shape(), stream.clone_dtoh(&self.amax)?);
        if self.out.layout().scaling() == Scaling::PerTensor {
            let of_band = |band: &Band| {
                Ok((
                    band.group,
                    reference::amax(&self.values(stream, band.rows.clone(), 0..cols)?, &[band.rows.len()])?
                        [0],
                ))
            };
            let mut wanted = vec![0.0f32; sizes.len()];
            for (group, amax) in
                bands(sizes).par_iter().map(of_band).collect::<Result<Vec<(usize, f32)>>>()?
            {
                wanted[group] = wanted[group].max(amax);
            }
            amax.iter()
                .zip(wanted)
                .try_for_each(|(&got, wanted)| judged(compare::close_scalar(got, wanted), "amax"))?;
        }
        if self.options.dbias {
            let last = cols.saturating_sub(160)..cols;
            let got = download_block(stream, &self.dbias, 0..sizes.len(), last.clone())?;
            judged(compare::column_sums(&got, &self.values(stream, 0..rows, last)?, sizes, 1e-6), "dbias")?;
        }
        Ok(amax)
    }
}

impl Job for FusedCast {
    fn launch(&mut self, stream: &Stream) -> fusewire_transpose::Result<()> {
        let mut cast = match self.out.layout().scaling() {
            Scaling::PerTensor if self.options.current => {
                Cast::new(self.x.view()).current_scaling(&mut self.amax)
            }
            Scaling::PerTensor => Cast::new(self.x.view()).scale(&self.scale).merge_amax(&mut self.amax),
            _ => Cast::new(self.x.view()).power_of_two(true),
        };
        if let Some((f, dy)) = &self.options.backward {
            cast = cast.backward(*f, dy.view());
        }
        if let Some(groups) = &self.groups {
            cast = cast.groups(groups);
        }
        if self.options.dbias {
            cast = cast.dbias(self.dbias.view_mut(), &mut self.workspace);
        }
        cast.run(stream, self.out.view_mut())
    }

    fn check(&self, stream: &Stream) -> Result<()> {
        let sizes = self.options.sizes.clone().unwrap_or_else(|| vec![self.x.shape().rows]);
        let (amax, bands) = (self.check_reductions(stream, &sizes)?, bands(&sizes));
        sample(bands.len(), 8).into_par_iter().try_for_each(|index| {
            let band = &bands[index];
            let values = self.values(stream, band.rows.clone(), 0..self.x.shape().cols)?;
            let quantize = reference::Quantize::new(&values, DType::BF16);
            let quantize = if self.options.current {
                quantize.scale_from_amax(&amax[band.group..])
            } else {
                quantize.scale(&[SCALE])
            };
            check_band(stream, &self.out, band, quantize, self.options.backward.is_some())
        })
    }
}

/// Holds a band of `out` against the reference's cast of that band alone.
fn check_band(
    stream: &Stream,
    out: &Quantized<DeviceTensor>,
    band: &Band,
    quantize: reference::Quantize<'_>,
    smooth: bool,
) -> Result<()> {
    let (layout, rows) = (out.layout(), band.rows.len());
    let mut wanted = Quantized::from_fn(
        Layout::new(Shape { rows, ..layout.shape() }, layout.scaling())?,
        Direction::BOTH,
        |shape| Ok(HostTensor::zeros(shape)),
    )?;
    quantize.run(&mut wanted)?;
    for &direction in Direction::BOTH {
        let (got, wanted) = (out.required("out", direction)?, wanted.required("out", direction)?);
        let (tile, rowwise) = (band.padded_start / 128, direction == Direction::Rowwise);
        let at = |tensor: &DeviceTensor, (row, col): (usize, usize), like: Shape| {
            download_block(stream, tensor, row..row + like.rows, col..col + like.cols)
        };
        let data = at(
            &got.data,
            if rowwise { (band.rows.start, 0) } else { (0, band.padded_start) },
            wanted.data.shape(),
        )?;
        judged(
            if smooth {
                compare::close(&data, &wanted.data, 0.001)
            } else {
                compare::same(&data, &wanted.data)
            },
            (direction, band),
        )?;

        let (Some(got), Some(wanted)) = (&got.scale_inv, &wanted.scale_inv) else { continue };
        let (origin, used_cols) = match (layout.scaling(), rowwise) {
            (Scaling::PerTensor, _) => ((0, band.group), 1),
            (Scaling::Block1x128, true) => ((0, band.rows.start), rows),
            (Scaling::Block128x128, false) => ((0, tile), 1),
            _ => ((tile, 0), wanted.shape().cols),
        };
        let wanted = fusewire_testkit::block_of(wanted, 0..wanted.shape().rows, 0..used_cols);
        judged(compare::same(&at(got, origin, wanted.shape())?, &wanted), ("scales", direction, band))?;
    }
    Ok(())
}

/// A cast of separate tensors, with a scale and an amax each.
struct ListCast {
    x: List<Tensor<'static>>,
    out: List<Quantized<TensorMut<'static>>>,
    scale: CudaSlice<f32>,
    amax: CudaSlice<f32>,
    tensors: Vec<(Input, Quantized<DeviceTensor>)>,
}

pub(super) fn build_list(stream: &Stream, workload: &Workload) -> Result<Box<dyn Job>> {
    let (sizes, cols) = (workload.padded_sizes()?, workload.number("cols")?);
    let pair = |&rows: &usize| {
        let layout = Layout::new(Shape::new(DType::E4M3, rows, cols), Scaling::PerTensor)?;
        Ok((normal(stream, rows, cols)?, Quantized::zeros(stream, layout, Direction::BOTH)?))
    };
    let tensors: Vec<(Input, Quantized<DeviceTensor>)> = sizes.iter().map(pair).collect::<Result<_>>()?;
    // SAFETY: the job owns the tensors for as long as the lists, and stays on this stream.
    let views = tensors
        .iter()
        .map(|(x, out)| unsafe { Ok((detached(stream, x)?, out.try_map(|t| detached_mut(stream, t))?)) });
    let (x, out): (Vec<Tensor<'_>>, Vec<Quantized<TensorMut<'_>>>) = views.collect::<Result<_>>()?;
    let (scale, amax) = (stream.clone_htod(&vec![SCALE; sizes.len()])?, stream.alloc_zeros(sizes.len())?);
    Ok(Box::new(ListCast { x: List::new(stream, x)?, out: List::new(stream, out)?, scale, amax, tensors }))
}

impl Job for ListCast {
    fn launch(&mut self, stream: &Stream) -> fusewire_transpose::Result<()> {
        Cast::list(&self.x).scale(&self.scale).merge_amax(&mut self.amax).run(stream, &mut self.out)
    }

    fn check(&self, stream: &Stream) -> Result<()> {
        let amax = stream.clone_dtoh(&self.amax)?;
        sample(self.tensors.len(), 16).into_par_iter().try_for_each(|index| {
            let (x, out) = &self.tensors[index];
            let rows = x.shape().rows;
            judged(
                compare::close_scalar(amax[index], reference::amax(&x.download(stream)?, &[rows])?[0]),
                ("amax", index),
            )?;
            let Some(band) = bands(&[rows]).pop() else { return Ok(()) };
            let values = rows_of(stream, x, band.rows.clone())?;
            check_band(
                stream,
                out,
                &band,
                reference::Quantize::new(&values, DType::BF16).scale(&[SCALE]),
                false,
            )
        })
    }
}
