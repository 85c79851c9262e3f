//! Grouped GEMMs that overwrite a BF16 output, or add to one in BF16 or F32.

use std::ops::Range;

use anyhow::Result;
use fusewire_core::kernel::group_ranges;
use fusewire_grouped_gemm::reference::Product;
use fusewire_grouped_gemm::*;
use fusewire_testkit::{compare, device_normal, device_normal_of, download_block};
use fusewire_transpose::{Cast, Dequantize};
use rayon::prelude::*;

use super::shifted::Shifted;
use super::{Input, Job, Stream, judged, normal};
use crate::workloads::Workload;

/// One pass over routed tokens and stacked weights.
pub struct Gemm {
    operation: Operation,
    pub(super) out: DeviceTensor,
    /// The workspace, if CUTLASS is to multiply.
    #[cfg(feature = "cutlass")]
    cutlass: Option<cudarc::driver::CudaSlice<u8>>,
}

/// All but the output.
struct Operation {
    pass: Pass,
    inputs: [Input; 2],
    /// The inputs in FP8, if that is what is multiplied.
    quantized: Option<[Quantized<DeviceTensor>; 2]>,
    /// Copies of the 16-bit inputs that start some elements past an aligned address, if those are multiplied.
    shifted: Option<[Shifted; 2]>,
    sizes: Vec<usize>,
    groups: Groups,
    config: Option<Config>,
    accumulate: bool,
    sm_budget: Option<usize>,
}

pub(super) fn build(stream: &Stream, workload: &Workload, backend: &str) -> Result<Box<dyn Job>> {
    let (sizes, n, k) = (workload.sizes()?, workload.number("n")?, workload.number("k")?);
    let (rows, weight_rows) = (sizes.iter().sum(), sizes.len() * n);
    let (pass, inputs) = match workload.op.trim_end_matches("_fp8") {
        "fprop" => (Pass::Forward, [normal(stream, rows, k)?, normal(stream, weight_rows, k)?]),
        "dgrad" => (Pass::Dgrad, [normal(stream, rows, n)?, normal(stream, weight_rows, k)?]),
        _ => (Pass::Wgrad, [normal(stream, rows, n)?, normal(stream, rows, k)?]),
    };
    let mut gemm = Gemm::new(stream, pass, inputs, sizes, workload.op.ends_with("_fp8"))?;
    let shifted = |shift| Shifted::pair(stream, &gemm.operation.inputs, shift);
    gemm.operation.shifted = workload.shift()?.map(shifted).transpose()?;
    gemm.operation.config = (backend == "fusewire-portable").then_some(Config::PORTABLE);
    gemm.operation.sm_budget = workload.optional_number("sm_budget")?;
    if let Some(dtype) = workload.accumulates_in()? {
        gemm.out = device_normal_of(stream, Shape { dtype, ..gemm.out.shape() }, 1.0)?;
        gemm.operation.accumulate = true;
    }
    #[cfg(feature = "cutlass")]
    if backend == "fusewire-cutlass" {
        gemm.cutlass = Some(cutlass_workspace(stream, sizes.len())?);
    }
    Ok(Box::new(gemm))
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
        let sizes = sizes.to_vec();
        Ok(Self {
            operation: Operation {
                pass,
                inputs,
                quantized,
                shifted: None,
                sizes,
                groups,
                config: None,
                accumulate: false,
                sm_budget: None,
            },
            out,
            #[cfg(feature = "cutlass")]
            cutlass: None,
        })
    }
}

impl Operation {
    fn gemm(&self) -> GroupedGemm<'_, 'static> {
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
        gemm.groups(&self.groups).accumulate(self.accumulate).sm_budget(self.sm_budget.unwrap_or(usize::MAX))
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

    /// Three blocks of every group: its first corner, its last, and one that wanders. `outputs` are from before and after.
    fn check(&self, stream: &Stream, outputs: [&DeviceTensor; 2]) -> Result<()> {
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
                let ranges = [tokens.clone(), piece(rows), piece(outputs[1].shape().cols)];
                self.check_block(stream, &values, outputs, group, ranges)
            })
        })
    }

    /// Checks a rectangle of one group's output.
    fn check_block(
        &self,
        stream: &Stream,
        [r, c]: &[Input; 2],
        [before, out]: [&DeviceTensor; 2],
        group: usize,
        [tokens, rows, cols]: [Range<usize>; 3],
    ) -> Result<()> {
        let block = |tensor: &DeviceTensor, start: usize, rows: &Range<usize>, cols: &Range<usize>| {
            download_block(stream, tensor, start + rows.start..start + rows.end, cols.clone())
        };
        let depth = 0..r.shape().cols;
        let (first, second, out_start) = match self.pass {
            Pass::Forward => (
                block(r, tokens.start, &rows, &depth)?,
                block(c, group * out.shape().cols, &cols, &depth)?,
                tokens.start,
            ),
            Pass::Dgrad => (
                block(r, tokens.start, &rows, &depth)?,
                block(c, group * depth.end, &depth, &cols)?,
                tokens.start,
            ),
            Pass::Wgrad => {
                (block(r, 0, &tokens, &rows)?, block(c, 0, &tokens, &cols)?, group * r.shape().cols)
            }
        };
        let (product, got) =
            (Product::new(self.pass, &first, &second)?, block(out, out_start, &rows, &cols)?);
        let before = self.accumulate.then(|| block(before, out_start, &rows, &cols)).transpose()?;
        let extra = if self.quantized.is_some() { compare::FP8_SUM_ERROR } else { 0.0 };
        got.values().enumerate().try_for_each(|(index, got)| {
            let (row, col) = (index / cols.len(), index % cols.len());
            let old = before.as_ref().map_or(0.0, |before| f64::from(before.get(row, col)));
            let verdict = compare::sum_within_bound(
                got,
                out.shape().dtype,
                old + product.get(row, col),
                old.abs() + product.magnitude(row, col),
                product.depth(),
                extra,
            );
            judged(verdict, (group, rows.start + row, cols.start + col))
        })
    }
}

impl Job for Gemm {
    fn launch(&mut self, stream: &Stream) -> fusewire_grouped_gemm::Result<()> {
        let gemm = self.operation.gemm();
        #[cfg(feature = "cutlass")]
        if let Some(workspace) = &mut self.cutlass {
            return gemm.cutlass(workspace).run(stream, self.out.view_mut());
        }
        gemm.run(stream, self.out.view_mut())
    }

    /// A sum depends on how often the graph was replayed, so that is checked by adding once more, to a copy.
    fn check(&self, stream: &Stream) -> Result<()> {
        if !self.operation.accumulate {
            return self.operation.check(stream, [&self.out; 2]);
        }
        let mut sum = DeviceTensor::zeros(stream, self.out.shape())?;
        stream.memcpy_dtod(self.out.bytes(), &mut sum.bytes_mut())?;
        self.operation.gemm().run(stream, sum.view_mut())?;
        self.operation.check(stream, [&self.out, &sum])
    }
}
