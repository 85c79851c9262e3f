//! Grouped GEMMs on four-bit weights, and with both inputs in NVFP4 or MXFP8. The casts are off the clock.

use anyhow::{Result, ensure};
use fusewire_core::cudarc::driver::CudaSlice;
use fusewire_grouped_gemm::*;
use fusewire_hadamard::{Mxfp4Cast, Nvfp4Cast};
use fusewire_testkit::device_normal;
use fusewire_transpose::{Cast, Dequantize};

use super::gemm::Gemm;
use super::{Input, Job, Stream, normal};
use crate::workloads::{Format, Workload};

/// One input of a product, as the kernel reads it.
#[expect(clippy::large_enum_variant, reason = "a job has two")]
enum Held {
    Plain(Input),
    Cast(Quantized<DeviceTensor>, Direction),
    Stored(StoredWeights<DeviceTensor>),
}

impl Held {
    /// Casts `x` to one direction of `scaling`. It is a stack of weights, unless it `is_routed`.
    fn cast(
        stream: &Stream,
        x: &Input,
        scaling: Scaling,
        direction: Direction,
        groups: &Groups,
        is_routed: bool,
    ) -> Result<Self> {
        let dtype = if scaling.is_nvfp4() { DType::E2M1 } else { DType::E4M3 };
        let grouping = if is_routed { Grouping::Routed } else { Grouping::Stacked };
        let layout = Layout::grouped(Shape { dtype, ..x.shape() }, scaling, grouping(groups.count()))?;
        let (mut out, routing) =
            (Quantized::zeros(stream, layout, &[direction])?, is_routed.then_some(groups));
        match scaling.is_nvfp4() {
            true => routing
                .into_iter()
                .fold(Nvfp4Cast::new(x.view()), Nvfp4Cast::groups)
                .run(stream, out.view_mut()),
            false => routing.into_iter().fold(Cast::new(x.view()), Cast::groups).run(stream, out.view_mut()),
        }?;
        Ok(Self::Cast(out, direction))
    }

    fn operand(&self) -> Operand<'_> {
        match self {
            Self::Plain(values) => values.view().into(),
            Self::Cast(codes, _) => codes.view().into(),
            Self::Stored(weights) => weights.view().into(),
        }
    }

    /// The values that it stands for.
    fn values(&self, stream: &Stream, groups: &Groups) -> Result<Input> {
        let zeros = |shape: Shape| DeviceTensor::zeros(stream, Shape { dtype: DType::F32, ..shape });
        match self {
            Self::Plain(values) => Ok(values.clone()),
            Self::Cast(codes, direction) => {
                let mut values = zeros(codes.layout().shape())?;
                let routing = matches!(codes.layout().grouping(), Grouping::Routed(_)).then_some(groups);
                let dequantize =
                    routing.into_iter().fold(Dequantize::new(codes.view(), *direction), Dequantize::groups);
                dequantize.run(stream, values.view_mut())?;
                Ok(values.into())
            }
            Self::Stored(weights) => {
                let mut values = zeros(weights.shape())?;
                weights.view().dequantize_into(stream, values.view_mut())?;
                Ok(values.into())
            }
        }
    }
}

struct NarrowGemm {
    pass: Pass,
    inputs: [Held; 2],
    out: DeviceTensor,
    sizes: Vec<usize>,
    groups: Groups,
    workspace: CudaSlice<u8>,
}

pub(super) fn build(stream: &Stream, workload: &Workload, format: Format) -> Result<Box<dyn Job>> {
    use Direction::{Columnwise, Rowwise};

    let (sizes, n, k) = (workload.sizes()?, workload.number("n")?, workload.number("k")?);
    let (rows, groups) = (sizes.iter().sum(), Groups::from_sizes(stream, sizes)?);
    let (x, weights, y) = ((rows, k), (sizes.len() * n, k), (rows, n));
    let (pass, [a, b, out], directions) = match workload.op.as_str() {
        "fprop" => (Pass::Forward, [x, weights, y], [Rowwise; 2]),
        "dgrad" => (Pass::Dgrad, [y, weights, x], [Rowwise, Columnwise]),
        _ => (Pass::Wgrad, [y, x, weights], [Columnwise; 2]),
    };
    let (a, b, is_wgrad) = (normal(stream, a.0, a.1)?, normal(stream, b.0, b.1)?, pass == Pass::Wgrad);
    ensure!(!is_wgrad || format.bits()[0] < 16, "wgrad reads no weights, so it has no {format:?}");

    let cast = |x: &Input, scaling, direction, is_routed| {
        Held::cast(stream, x, scaling, direction, &groups, is_routed)
    };
    let both = |scaling| {
        anyhow::Ok([cast(&a, scaling, directions[0], true)?, cast(&b, scaling, directions[1], is_wgrad)?])
    };
    let inputs = match format {
        Format::Mxfp4Weights => {
            [Held::Plain(a.clone()), Held::Stored(Mxfp4Cast::new(b.view()).into_weights(stream)?)]
        }
        Format::Nvfp4Weights => [Held::Plain(a.clone()), cast(&b, Scaling::Nvfp4, Rowwise, false)?],
        Format::Nvfp4 => both(Scaling::Nvfp4)?,
        Format::Mxfp8 => both(Scaling::Mxfp8)?,
    };
    let len = if let Held::Cast(codes, direction) = &inputs[0] {
        expansion_workspace_len(codes.layout(), *direction)
    } else {
        0
    };
    let (out, workspace) = (device_normal(stream, out.0, out.1)?, stream.alloc_zeros(len)?);
    Ok(Box::new(NarrowGemm { pass, inputs, out, sizes: sizes.to_vec(), groups, workspace }))
}

impl Job for NarrowGemm {
    fn launch(&mut self, stream: &Stream) -> fusewire_grouped_gemm::Result<()> {
        let [a, b] = self.inputs.each_ref().map(Held::operand);
        let gemm = match self.pass {
            Pass::Forward => GroupedGemm::forward(a, b),
            Pass::Dgrad => GroupedGemm::dgrad(a, b),
            Pass::Wgrad => GroupedGemm::wgrad(a, b),
        };
        gemm.groups(&self.groups).workspace(&mut self.workspace).run(stream, self.out.view_mut())
    }

    /// The output must pass for that of a 16-bit product of the dequantized inputs.
    fn check(&self, stream: &Stream) -> Result<()> {
        let [a, b] = self.inputs.each_ref().map(|input| input.values(stream, &self.groups));
        let mut plain = Gemm::new(stream, self.pass, [a?, b?], &self.sizes, false)?;
        stream.memcpy_dtod(self.out.bytes(), &mut plain.out.bytes_mut())?;
        plain.check(stream)
    }
}
