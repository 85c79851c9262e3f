//! A served layer: from ids and gates to the output, on weights as their checkpoints store them.

use std::ops::Range;
use std::sync::LazyLock;

use anyhow::Result;
use fusewire_moe::cudarc::driver::CudaSlice;
use fusewire_moe::reference::Expert;
use fusewire_moe::*;
use fusewire_testkit::{compare, device_normal, device_repeating, normal, random_bytes};
use rayon::prelude::*;

use super::moe::{choices, describe};
use super::{Job, Stream, judged, rows_of, sample};
use crate::workloads::Workload;

/// The values that are drawn for each kind of tensor, and then repeated. It is prime.
const POOL: usize = 1_048_573;

fn pool(dtype: DType, value: impl Fn(f32) -> f32) -> HostTensor {
    let draws = normal(Shape::new(DType::F32, 1, POOL), 0);
    HostTensor::from_fn(Shape::new(dtype, 1, POOL), |_, index| value(draws.get(0, index)))
}

/// All experts' weights of one projection, drawn as the peers draw theirs.
enum Stack {
    Plain(DeviceTensor),
    Stored(StoredWeights<DeviceTensor>),
}

impl Stack {
    fn random(stream: &Stream, op: &str, experts: usize, (rows, cols): (usize, usize)) -> Result<Self> {
        use DType::{BF16, E2M1, E4M3, E8M0, F32};
        static PLAIN: LazyLock<HostTensor> = LazyLock::new(|| pool(BF16, |draw| draw / 50.0));
        static FP8: LazyLock<HostTensor> = LazyLock::new(|| pool(E4M3, |draw| draw * 100.0));
        static FP8_SCALES: LazyLock<HostTensor> =
            LazyLock::new(|| pool(F32, |draw| (1.0 + draw.tanh() / 2.0) / 5e3));
        static BYTES: LazyLock<HostTensor> = LazyLock::new(|| random_bytes(Shape::new(E4M3, 1, POOL), 0));
        static MX_SCALES: LazyLock<HostTensor> =
            LazyLock::new(|| pool(E8M0, |draw| (draw.round().clamp(-1.0, 1.0) - 7.0).exp2()));
        static NV_SCALES: LazyLock<HostTensor> =
            LazyLock::new(|| pool(E4M3, |draw| 64.0 + 32.0 * draw.tanh()));

        let stack = |pool: &HostTensor, dtype, rows: usize, cols| {
            device_repeating(stream, Shape::new(dtype, experts * rows, cols), pool)
        };
        Ok(Self::Stored(match op {
            "serve_fp8" => {
                let scales = stack(&FP8_SCALES, F32, rows.div_ceil(128), cols.div_ceil(128))?;
                StoredWeights::fp8_blocks(stack(&FP8, E4M3, rows, cols)?, scales, experts)?
            }
            "serve_mxfp4" => StoredWeights::mxfp4(
                stack(&BYTES, E2M1, rows, cols)?,
                stack(&MX_SCALES, E8M0, rows, cols.div_ceil(32))?,
            )?,
            "serve_nvfp4" => {
                let scales = stack(&NV_SCALES, E4M3, rows, cols.div_ceil(16))?;
                StoredWeights::nvfp4(
                    stack(&BYTES, E2M1, rows, cols)?,
                    scales,
                    stack(&FP8_SCALES, F32, 1, 1)?,
                )?
            }
            _ => return Ok(Self::Plain(stack(&PLAIN, BF16, rows, cols)?)),
        }))
    }

    fn operand(&self) -> Operand<'_> {
        match self {
            Self::Plain(values) => values.view().into(),
            Self::Stored(stored) => stored.view().into(),
        }
    }

    /// The values of one of `count` experts.
    fn of_expert(&self, stream: &Stream, expert: usize, count: usize) -> Result<HostTensor> {
        let own = |all: &DeviceTensor| rows_of(stream, all, share(all, expert, count));
        let stored = match self {
            Self::Plain(values) => return own(values),
            Self::Stored(stored) => stored,
        };
        let (codes, scales) = (own(stored.codes())?, own(stored.scales())?);
        let one = match (stored.format(), stored.tensor_scales()) {
            (WeightFormat::Mxfp4, _) => StoredWeights::mxfp4(codes, scales),
            (_, Some(tensor_scales)) => StoredWeights::nvfp4(codes, scales, own(tensor_scales)?),
            _ => StoredWeights::fp8_blocks(codes, scales, 1),
        };
        Ok(one?.dequantize())
    }
}

/// The rows of a stack that belong to one of `count` experts.
fn share(stack: &DeviceTensor, expert: usize, count: usize) -> Range<usize> {
    let rows = stack.shape().rows / count;
    expert * rows..(expert + 1) * rows
}

/// The experts, and how they are served.
struct Model {
    count: usize,
    top_k: usize,
    capacity: usize,
    batch_invariant: bool,
    weights: [Stack; 2],
    biases: Option<[DeviceTensor; 2]>,
}

impl Model {
    fn inference(&self) -> fusewire_moe::Result<Inference<'_>> {
        let biases = self.biases.as_ref().map(|biases| biases.each_ref().map(DeviceTensor::view));
        let experts = describe(self.weights.each_ref().map(Stack::operand), biases);
        Ok(Inference::new(experts, self.count, self.top_k, self.capacity)?
            .batch_invariant(self.batch_invariant))
    }

    fn expert(&self, stream: &Stream, index: usize) -> Result<Expert> {
        let [up, down] = self.weights.each_ref().map(|stack| stack.of_expert(stream, index, self.count));
        let biases = self.biases.iter().flatten().map(|bias| rows_of(stream, bias, index..index + 1));
        let biases: Option<[HostTensor; 2]> = biases.collect::<Result<Vec<_>>>()?.try_into().ok();
        Ok(Expert::of(&describe([&up?, &down?], biases.as_ref().map(<[_; 2]>::each_ref)))?)
    }
}

/// One batch of a `serve_` workload.
pub struct Serve {
    model: Model,
    x: DeviceTensor,
    /// If there are any, the router makes the ids and gates of them, on the clock.
    logits: Option<DeviceTensor>,
    ids: CudaSlice<i32>,
    gates: DeviceTensor,
    y: DeviceTensor,
    workspace: CudaSlice<u8>,
    bound: f64,
}

impl Serve {
    /// The capacity is the batch, unless the workload gives one.
    pub fn new(stream: &Stream, workload: &Workload, batch_invariant: bool) -> Result<Self> {
        let (op, sizes, top_k) = (workload.op.as_str(), workload.sizes()?, workload.number("top_k")?);
        let (count, hidden, inner) = (sizes.len(), workload.number("hidden")?, workload.number("inner")?);
        let ids = choices(sizes, top_k)?;
        let tokens = ids.len() / top_k;
        let stack = |shape| Stack::random(stream, op, count, shape);
        let bias = |cols| device_normal(stream, count, cols);
        let model = Model {
            count,
            top_k,
            capacity: workload.number("capacity").unwrap_or(tokens),
            batch_invariant,
            weights: [stack((2 * inner, hidden))?, stack((hidden, inner))?],
            biases: if op.ends_with("fp4") { Some([bias(2 * inner)?, bias(hidden)?]) } else { None },
        };
        Ok(Self {
            x: device_normal(stream, tokens, hidden)?,
            logits: workload
                .number("router")
                .ok()
                .map(|_| device_normal(stream, tokens, count))
                .transpose()?,
            ids: stream.clone_htod(&ids)?,
            gates: DeviceTensor::upload(stream, &normal(Shape::new(DType::F32, tokens, top_k), 1))?,
            y: device_normal(stream, tokens, hidden)?,
            workspace: model.inference()?.workspace(stream)?,
            bound: if op == "serve_fp8" { compare::FP8_LAYER_ERROR } else { compare::LAYER_ERROR },
            model,
        })
    }
}

impl Job for Serve {
    fn launch(&mut self, stream: &Stream) -> fusewire_moe::Result<()> {
        let Self { model, x, logits, ids, gates, y, workspace, .. } = self;
        if let Some(logits) = logits {
            let router = Router::softmax(model.top_k).renormalize(true);
            router.forward(stream, logits.view(), None, &mut *ids, gates.view_mut())?;
        }
        model.inference()?.run(stream, x.view(), &*ids, gates.view(), y.view_mut(), workspace)
    }

    fn check(&self, stream: &Stream) -> Result<()> {
        let (ids, gates, top_k) =
            (stream.clone_dtoh(&self.ids)?, self.gates.download(stream)?, self.model.top_k);
        sample(self.x.shape().rows, 2).into_par_iter().try_for_each(|token| {
            let x: Vec<f64> = rows_of(stream, &self.x, token..token + 1)?.values().map(f64::from).collect();
            let of_choice = |choice: usize| -> Result<Vec<f64>> {
                let expert = self.model.expert(stream, ids[token * top_k + choice] as usize)?;
                Ok(expert.forward(&x, gates.get(token, choice).into())?)
            };
            let parts: Vec<Vec<f64>> = (0..top_k).into_par_iter().map(of_choice).collect::<Result<_>>()?;
            let wanted: Vec<f64> = (0..x.len()).map(|col| parts.iter().map(|part| part[col]).sum()).collect();
            let got = rows_of(stream, &self.y, token..token + 1)?;
            judged(compare::rows_within(&got, &wanted, self.bound).map(drop), ("y", token))
        })
    }

    fn activation_bytes(&self) -> Option<usize> {
        Some(self.workspace.len())
    }
}
