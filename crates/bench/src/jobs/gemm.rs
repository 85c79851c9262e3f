//! Grouped GEMMs with a BF16 output.

use std::ops::Range;

use anyhow::Result;
use fusewire_core::kernel::group_ranges;
use fusewire_grouped_gemm::reference::Product;
use fusewire_grouped_gemm::*;
use fusewire_testkit::{compare, device_normal, download_block};
use fusewire_transpose::{Cast, Dequantize};
use rayon::prelude::*;

use super::shifted::Shifted;
use super::{Input, Job, Stream, judged, normal};
use crate::workloads::Workload;

/// One pass over routed tokens and stacked weights.
pub struct Gemm {
    pass: Pass,
    inputs: [Input; 2],
    /// The inputs in FP8, if that is what is multiplied.
    quantized: Option<[Quantized<DeviceTensor>; 2]>,
    /// Copies of the 16-bit inputs that start some elements past an aligned address, if those are multiplied.
    shifted: Option<[Shifted; 2]>,
    out: DeviceTensor,
    sizes: Vec<usize>,
    groups: Groups,
    config: Option<Config>,
    /// The workspace, if CUTLASS is to multiply.
    #[cfg(feature = "cutlass")]
    cutlass: Option<cudarc::driver::CudaSlice<u8>>,
}

pub(super) fn build(stream: &Stream, workload: &Workload, backend: &str) -> Result<Box<dyn Job>> {
    let (sizes, n, k) = (workload.sizes()?, workload.number("n")?, workload.number("k")?);
    let (rows, weight_rows) = (sizes.iter().sum(), sizes.len() * n);
    let (pass, inputs) = match workload.op.trim_end_matches("_fp8") {
        "fprop" => (Pass::Forward, [normal(stream, rows, k)?, normal(stream, weight_rows, k)?]),
        "dgrad" => (Pass::Dgrad, [normal(stream, rows, n)?, normal(stream, weight_rows, k)?]),
        _ => (Pass::Wgrad, [normal(stream, rows, n)?, normal(stream, rows, k)?]),
    };
    let gemm = Gemm::new(stream, pass, inputs, sizes, workload.op.ends_with("_fp8"))?;
    Ok(Box::new(Gemm {
        shifted: workload.shift()?.map(|shift| Shifted::pair(stream, &gemm.inputs, shift)).transpose()?,
        config: (backend == "fusewire-portable").then_some(Config::PORTABLE),
        #[cfg(feature = "cutlass")]
        cutlass: (backend == "fusewire-cutlass")
            .then(|| cutlass_workspace(stream, sizes.len()))
            .transpose()?,
        ..gemm
    }))
}

/// The parts of its inputs that a pass reads in FP8.
fn directions(pass: Pass) -> [Direction; 2] {
    match pass {
        Pass::Forward => [Direction::Rowwise; 2],
        Pass::Dgrad => [Direction::Rowwise, Direction::Columnwise],
        Pass::Wgrad => [Direction::Columnwise; 2],
    }
}

impl Gemm {
    /// With `fp8`, the inputs are cast to E4M3 first, off the clock: tokens in 1x128 blocks and weights in 128x128.
    pub fn new(stream: &Stream, pass: Pass, inputs: [Input; 2], sizes: &[usize], fp8: bool) -> Result<Self> {
        let (groups, count) = (Groups::from_sizes(stream, sizes)?, sizes.len());
        let [first, second] = [inputs[0].shape(), inputs[1].shape()];
        let out = match pass {
            Pass::Forward => device_normal(stream, first.rows, second.rows / count.max(1))?,
            Pass::Dgrad => device_normal(stream, first.rows, second.cols)?,
            Pass::Wgrad => device_normal(stream, count * first.cols, second.cols)?,
        };
        let quantize = |index: usize| -> Result<Quantized<DeviceTensor>> {
            let (cast, shape) = (
                Cast::new(inputs[index].view()).power_of_two(false),
                Shape { dtype: DType::E4M3, ..inputs[index].shape() },
            );
            let (cast, layout) = match index == 1 && pass != Pass::Wgrad {
                true => (cast, Layout::grouped(shape, Scaling::Block128x128, Grouping::Stacked(count))?),
                false => (
                    cast.groups(&groups),
                    Layout::grouped(shape, Scaling::Block1x128, Grouping::Routed(count))?,
                ),
            };
            let mut out = Quantized::zeros(stream, layout, &[directions(pass)[index]])?;
            cast.run(stream, out.view_mut())?;
            Ok(out)
        };
        let quantized = if fp8 { Some([quantize(0)?, quantize(1)?]) } else { None };
        Ok(Self {
            pass,
            inputs,
            quantized,
            shifted: None,
            out,
            sizes: sizes.to_vec(),
            groups,
            config: None,
            #[cfg(feature = "cutlass")]
            cutlass: None,
        })
    }

    /// The values that an FP8 input stands for.
    fn dequantized(
        &self,
        stream: &Stream,
        x: &Quantized<DeviceTensor>,
        direction: Direction,
    ) -> Result<Input> {
        let mut values = DeviceTensor::zeros(stream, Shape { dtype: DType::F32, ..x.layout().shape() })?;
        let dequantize = Dequantize::new(x.view(), direction);
        let is_routed = matches!(x.layout().grouping(), Grouping::Routed(_));
        if is_routed { dequantize.groups(&self.groups) } else { dequantize }
            .run(stream, values.view_mut())?;
        Ok(values.into())
    }

    /// Checks a rectangle of one group's output.
    fn check_block(
        &self,
        stream: &Stream,
        [r, c]: &[Input; 2],
        group: usize,
        tokens: &Range<usize>,
        rows: Range<usize>,
        cols: Range<usize>,
    ) -> Result<()> {
        let block = |tensor: &DeviceTensor, start: usize, rows: &Range<usize>, cols: &Range<usize>| {
            download_block(stream, tensor, start + rows.start..start + rows.end, cols.clone())
        };
        let depth = 0..r.shape().cols;
        let (first, second, out_start) = match self.pass {
            Pass::Forward => (
                block(r, tokens.start, &rows, &depth)?,
                block(c, group * self.out.shape().cols, &cols, &depth)?,
                tokens.start,
            ),
            Pass::Dgrad => (
                block(r, tokens.start, &rows, &depth)?,
                block(c, group * depth.end, &depth, &cols)?,
                tokens.start,
            ),
            Pass::Wgrad => (block(r, 0, tokens, &rows)?, block(c, 0, tokens, &cols)?, group * r.shape().cols),
        };
        let (product, got) =
            (Product::new(self.pass, &first, &second)?, block(&self.out, out_start, &rows, &cols)?);
        let extra = if self.quantized.is_some() { compare::FP8_SUM_ERROR } else { 0.0 };
        got.values().enumerate().try_for_each(|(index, got)| {
            let (row, col) = (index / cols.len(), index % cols.len());
            let verdict = compare::sum_within_bound(
                got,
                DType::BF16,
                product.get(row, col),
                product.magnitude(row, col),
                product.depth(),
                extra,
            );
            judged(verdict, (group, rows.start + row, cols.start + col))
        })
    }
}

impl Job for Gemm {
    fn launch(&mut self, stream: &Stream) -> fusewire_grouped_gemm::Result<()> {
        let [r, c]: [Operand<'_>; 2] = match (&self.quantized, &self.shifted) {
            (Some(inputs), _) => inputs.each_ref().map(|input| input.view().into()),
            (None, Some(inputs)) => inputs.each_ref().map(|input| input.view().into()),
            (None, None) => self.inputs.each_ref().map(|input| input.view().into()),
        };
        let mut gemm = match self.pass {
            Pass::Forward => GroupedGemm::forward(r, c),
            Pass::Dgrad => GroupedGemm::dgrad(r, c),
            Pass::Wgrad => GroupedGemm::wgrad(r, c),
        };
        if let Some(config) = self.config {
            gemm = gemm.config(config);
        }
        #[cfg(feature = "cutlass")]
        if let Some(workspace) = &mut self.cutlass {
            gemm = gemm.cutlass(workspace);
        }
        gemm.groups(&self.groups).run(stream, self.out.view_mut())
    }

    /// Three blocks of every group: its first corner, its last, and one that wanders.
    fn check(&self, stream: &Stream) -> Result<()> {
        let [first, second] = directions(self.pass);
        let values = match &self.quantized {
            Some([r, c]) => [self.dequantized(stream, r, first)?, self.dequantized(stream, c, second)?],
            None => self.inputs.clone(),
        };
        group_ranges(&self.sizes, MAX_EXTENT)?.par_iter().enumerate().try_for_each(|(group, tokens)| {
            let rows = if self.pass == Pass::Wgrad { self.inputs[0].shape().cols } else { tokens.len() };
            [0, 1 + group * 37 % 99, 100].into_iter().try_for_each(|percent| {
                let piece = |len: usize| {
                    let start = len.saturating_sub(16) * percent / 100;
                    start..len.min(start + 16)
                };
                self.check_block(stream, &values, group, tokens, piece(rows), piece(self.out.shape().cols))
            })
        })
    }
}
