//! Random experts of any form, on the host and on the GPU, and batches for them.

use std::sync::Arc;

use fusewire_moe::cudarc::driver::CudaStream;
use fusewire_moe::*;
use fusewire_testkit::compare::{FP8_LAYER_ERROR, LAYER_ERROR};
use fusewire_testkit::{Guarded, GuardedStored, Placement, normal, quantize_stored};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

pub type Stream = Arc<CudaStream>;

/// How the weights are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// In the tokens' type.
    Plain,
    /// As `quantize_weights` writes them.
    Cast,
    /// As a checkpoint has them, with scales of this type.
    Stored(WeightFormat, DType),
}

/// One tensor of weights on the GPU.
#[expect(clippy::large_enum_variant, reason = "a test has a few of these")]
enum Weights {
    Plain(Guarded),
    Cast(Quantized<DeviceTensor>),
    Stored(GuardedStored),
}

/// A tensor of weights, and the values that it stands for.
struct Stack(Weights, HostTensor);

impl Stack {
    /// Its products with normal tokens are about normal too.
    fn random(
        stream: &Stream,
        storage: Storage,
        shape: Shape,
        matrices: usize,
        depth: usize,
        seed: u64,
    ) -> Self {
        let deviation = (depth as f32).sqrt().recip();
        let mut values = scaled(&normal(shape, seed), shape.dtype, deviation);
        match storage {
            Storage::Plain => Self(Weights::Plain(Guarded::new(stream, &values, Placement::Strided)), values),
            Storage::Cast => {
                let layout = weights_layout(shape, matrices).unwrap();
                let mut codes = Quantized::zeros(stream, layout, &[Direction::Rowwise]).unwrap();
                quantize_weights(
                    stream,
                    DeviceTensor::upload(stream, &values).unwrap().view(),
                    codes.view_mut(),
                )
                .unwrap();
                Self(Weights::Cast(codes), values)
            }
            Storage::Stored(format, scales) => {
                // Outliers make scales differ. In MXFP4 theirs are too large for the faster expansion.
                let outlier = if format == WeightFormat::Mxfp4 { 20.0 } else { 1.0 };
                (0..shape.rows).step_by(211).for_each(|row| values.set(row, row % shape.cols, outlier));
                let host = quantize_stored(&values, format, matrices, scales);
                Self(Weights::Stored(GuardedStored::new(stream, &host, Placement::Dense)), host.dequantize())
            }
        }
    }

    fn operand(&self) -> Operand<'_> {
        match &self.0 {
            Weights::Plain(values) => values.view().into(),
            Weights::Cast(codes) => codes.view().into(),
            Weights::Stored(stored) => stored.view().into(),
        }
    }
}

fn scaled(values: &HostTensor, dtype: DType, factor: f32) -> HostTensor {
    HostTensor::from_fn(Shape { dtype, ..values.shape() }, |row, col| factor * values.get(row, col))
}

/// Experts on the GPU, with their values on the host.
pub struct Model {
    pub config: ExpertsConfig,
    pub top_k: usize,
    pub storage: Storage,
    up: Stack,
    gate_proj: Option<Stack>,
    down: Stack,
    up_bias: Option<(Guarded, HostTensor)>,
    down_bias: Option<(Guarded, HostTensor)>,
}

impl Model {
    pub fn new(stream: &Stream, config: ExpertsConfig, top_k: usize, storage: Storage) -> Self {
        let ExpertsConfig { count, hidden, inner, dtype, .. } = config;
        let has_halves = config.nonlinearity.is_gated() && config.gate_up == GateUp::Halves;
        let halves_apart = has_halves && matches!(storage, Storage::Stored(..));
        let up = |seed| {
            Stack::random(stream, storage, config.up_shape(), count << u8::from(halves_apart), hidden, seed)
        };
        let bias = |cols: usize| {
            let values = normal(Shape::new(dtype, count, cols), cols as u64);
            (Guarded::new(stream, &values, Placement::Strided), values)
        };
        Self {
            config,
            top_k,
            storage,
            up: up(1),
            gate_proj: (config.gate_up == GateUp::Separate).then(|| up(2)),
            down: Stack::random(stream, storage, config.down_shape(), count, inner, 3),
            up_bias: config.up_bias.then(|| bias(config.width())),
            down_bias: config.down_bias.then(|| bias(hidden)),
        }
    }

    pub fn inference(&self, capacity: usize) -> Inference<'_> {
        let experts = self.describe(Stack::operand, |(bias, _)| bias.view());
        Inference::new(experts, self.config.count, self.top_k, capacity).unwrap()
    }

    /// The output in FP64.
    pub fn exact(&self, batch: &Batch) -> Vec<f64> {
        let routing = reference::Routing::from_router(&batch.ids, &batch.gates, self.config.count).unwrap();
        let experts = self.describe(|stack| &stack.1, |(_, bias)| bias);
        let x = scaled(&batch.x, self.up.1.shape().dtype, 1.0);
        reference::forward(&routing, &experts, &x).unwrap()
    }

    /// The most that a row may differ from that.
    pub fn bound(&self) -> f64 {
        match self.storage {
            Storage::Plain | Storage::Stored(WeightFormat::Mxfp4 | WeightFormat::Nvfp4, _) => LAYER_ERROR,
            _ => FP8_LAYER_ERROR,
        }
    }

    /// Tokens with skewed choices, some of which are of no expert here. The first expert gets every other token.
    pub fn batch(&self, tokens: usize, seed: u64) -> Batch {
        let (count, mut rng) = (self.config.count as i64, SmallRng::seed_from_u64(seed));
        let id = |pair: usize| match rng.random_range(0..24) {
            _ if pair.is_multiple_of(2 * self.top_k) => 0,
            0 => -1,
            1 => count,
            2 => 1 << 32,
            _ => rng.random_range(0..count),
        };
        Batch {
            x: normal(Shape::new(self.config.dtype, tokens, self.config.hidden), seed),
            ids: (0..tokens * self.top_k).map(id).collect(),
            gates: normal(Shape::new(DType::BF16, tokens, self.top_k), seed + 1),
        }
    }

    fn describe<'a, W, B>(
        &'a self,
        weights: impl Fn(&'a Stack) -> W,
        bias: impl Fn(&'a (Guarded, HostTensor)) -> B,
    ) -> ExpertsBase<W, B> {
        let mut experts = ExpertsBase::new(weights(&self.up), weights(&self.down))
            .nonlinearity(self.config.nonlinearity)
            .interleaved(self.config.gate_up == GateUp::Interleaved)
            .transposed(self.config.transposed);
        if let Some(gate_proj) = &self.gate_proj {
            experts = experts.gate_proj(weights(gate_proj));
        }
        if let Some(up_bias) = &self.up_bias {
            experts = experts.up_bias(bias(up_bias));
        }
        if let Some(down_bias) = &self.down_bias {
            experts = experts.down_bias(bias(down_bias));
        }
        experts
    }
}

/// Tokens, and what a router gave them.
pub struct Batch {
    pub x: HostTensor,
    pub ids: Vec<i64>,
    pub gates: HostTensor,
}

impl Batch {
    pub fn part(&self, tokens: std::ops::Range<usize>) -> Self {
        let top_k = self.gates.shape().cols;
        let ids = self.ids[tokens.start * top_k..tokens.end * top_k].to_vec();
        Self { x: self.x.rows(tokens.clone()), ids, gates: self.gates.rows(tokens) }
    }

    /// Serves it from a poisoned workspace into a poisoned output.
    pub fn serve(&self, stream: &Stream, inference: &Inference<'_>, placement: Placement) -> HostTensor {
        let [x, gates] = [&self.x, &self.gates].map(|host| Guarded::new(stream, host, placement));
        let ids = if self.ids.is_empty() { stream.null() } else { stream.clone_htod(&self.ids) }.unwrap();
        let mut y = Guarded::poisoned(stream, self.x.shape(), placement);
        let mut workspace = Guarded::bytes(stream, inference.workspace_len());
        inference
            .run(stream, x.view(), &ids, gates.view(), y.view_mut(), &mut workspace.bytes_mut())
            .unwrap();
        workspace.download();
        y.download()
    }
}
