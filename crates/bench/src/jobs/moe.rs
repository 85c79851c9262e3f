//! A whole expert layer: the routing, the forward pass and the backward pass.

use std::mem::replace;
use std::ops::Range;

use anyhow::{Result, ensure};
use fusewire_moe::cudarc::driver::CudaSlice;
use fusewire_moe::reference::{Expert, Wanted};
use fusewire_moe::*;
use fusewire_testkit::{allocated_bytes, compare, device_normal, device_normal_of, download_block};
use rand::rngs::SmallRng;
use rand::{SeedableRng, seq::SliceRandom};
use rayon::prelude::*;

use super::{Job, Stream, judged, rows_of, sample};
use crate::workloads::Workload;

/// One training step of a layer.
pub struct Step {
    ids: CudaSlice<i32>,
    gates: CudaSlice<f32>,
    routing: Routing,
    config: ExpertsConfig,
    parameters: Parameters<DeviceTensor>,
    /// The weights' codes, if those are what is multiplied.
    quantized: Option<[Quantized<DeviceTensor>; 2]>,
    /// Whether every step casts them again.
    casts_weights: bool,
    recipe: Recipe,
    /// Of NVFP4's stochastic rounding.
    state: CudaSlice<u64>,
    x: DeviceTensor,
    dy: DeviceTensor,
    y: DeviceTensor,
    dx: DeviceTensor,
    dgates: CudaSlice<f32>,
    dparameters: Parameters<DeviceTensor>,
    saved: CudaSlice<u8>,
    workspace: CudaSlice<u8>,
}

/// Choices that give the experts `sizes` rows, made as the peers make them: dealt to the tokens in turn, which are
/// then shuffled.
pub(super) fn choices(sizes: &[usize], top_k: usize) -> Result<Vec<i32>> {
    let dealt: Vec<i32> = (0..).zip(sizes).flat_map(|(id, &size)| std::iter::repeat_n(id, size)).collect();
    ensure!(
        top_k > 0 && dealt.len().is_multiple_of(top_k),
        "\"top_k\" does not divide the {} rows",
        dealt.len()
    );
    let tokens = dealt.len() / top_k;
    let mut order: Vec<usize> = (0..tokens).collect();
    order.shuffle(&mut SmallRng::seed_from_u64(0));
    Ok((0..dealt.len()).map(|pair| dealt[pair % top_k * tokens + order[pair / top_k]]).collect())
}

/// SwiGLU experts, or with their biases those of gpt-oss.
pub(super) fn describe<W, B>([up, down]: [W; 2], biases: Option<[B; 2]>) -> ExpertsBase<W, B> {
    let plain = ExpertsBase::new(up, down);
    let Some([up_bias, down_bias]) = biases else { return plain };
    let clamped = plain.nonlinearity(Nonlinearity::ClampedSwiglu(Clamp::new(7.0)));
    clamped.interleaved(true).up_bias(up_bias).down_bias(down_bias)
}

/// In training, gpt-oss's weights are `[in, out]`.
fn describe_trained<W, B>(weights: [W; 2], biases: Option<[B; 2]>) -> ExpertsBase<W, B> {
    let is_gpt_oss = biases.is_some();
    describe(weights, biases).transposed(is_gpt_oss)
}

/// The experts' weights and biases, or their gradients.
struct Parameters<T> {
    /// `up` and `down`.
    weights: [T; 2],
    biases: Option<[T; 2]>,
}

impl Parameters<DeviceTensor> {
    fn random(stream: &Stream, config: &ExpertsConfig) -> Result<Self> {
        let random = |shape: Shape| device_normal_of(stream, shape, 0.02);
        let bias = |cols: usize| device_normal_of(stream, Shape::new(DType::BF16, config.count, cols), 0.5);
        let biases = if config.up_bias { Some([bias(config.width())?, bias(config.hidden)?]) } else { None };
        Ok(Self { weights: [random(config.up_shape())?, random(config.down_shape())?], biases })
    }

    fn layer<'a>(
        &'a self,
        routing: &'a Routing,
        quantized: &'a Option<[Quantized<DeviceTensor>; 2]>,
    ) -> fusewire_moe::Result<Layer<'a>> {
        let weights: [Operand<'_>; 2] = match quantized {
            Some(codes) => codes.each_ref().map(|codes| codes.view().into()),
            None => self.weights.each_ref().map(|stack| stack.view().into()),
        };
        let biases = self.biases.as_ref().map(|biases| biases.each_ref().map(View::view));
        Layer::with_experts(routing, describe_trained(weights, biases))
    }

    /// Some units of one expert. They make an expert of their own.
    fn units_of(
        &self,
        stream: &Stream,
        config: &ExpertsConfig,
        expert: usize,
        units: Range<usize>,
    ) -> Result<Parameters<HostTensor>> {
        let (ExpertsConfig { hidden, inner, .. }, [up, down]) = (*config, &self.weights);
        let (of_hidden, units_from) =
            (expert * hidden..(expert + 1) * hidden, |first: usize| first + units.start..first + units.end);
        if let Some([up_bias, down_bias]) = &self.biases {
            let (own, pairs) = (expert..expert + 1, 2 * units.start..2 * units.end);
            let weights = [
                download_block(stream, up, of_hidden, pairs.clone())?,
                rows_of(stream, down, units_from(expert * inner))?,
            ];
            let biases =
                [download_block(stream, up_bias, own.clone(), pairs)?, rows_of(stream, down_bias, own)?];
            return Ok(Parameters { weights, biases: Some(biases) });
        }
        let half = |half: usize| rows_of(stream, up, units_from((2 * expert + half) * inner));
        let both = [half(0)?.bytes(), half(1)?.bytes()].concat();
        let up = HostTensor::from_bytes(Shape::new(DType::BF16, 2 * units.len(), hidden), both)?;
        Ok(Parameters {
            weights: [up, download_block(stream, down, of_hidden, units.clone())?],
            biases: None,
        })
    }
}

impl Parameters<HostTensor> {
    fn experts(&self) -> reference::Experts<'_> {
        describe_trained(self.weights.each_ref(), self.biases.as_ref().map(<[_; 2]>::each_ref))
    }
}

/// Asks for the biases' gradients too, if there are any.
fn with_biases<'a>(gradients: Gradients<'a>, dbiases: &'a mut Option<[DeviceTensor; 2]>) -> Gradients<'a> {
    let Some([dup_bias, ddown_bias]) = dbiases else { return gradients };
    gradients.dup_bias(dup_bias.view_mut()).ddown_bias(ddown_bias.view_mut())
}

impl Step {
    /// The layer of a `moe_layer` workload. `moe_layer_fp8` takes the faster recipe, and `moe_layer_fp8_blockwise` the
    /// default. Only `moe_layer_fp8_cast` and `moe_layer_nvfp4_cast` have the weights' cast on the clock.
    pub fn new(stream: &Stream, workload: &Workload) -> Result<Self> {
        let (sizes, top_k) = (workload.sizes()?, workload.number("top_k")?);
        let (experts, hidden, inner) = (sizes.len(), workload.number("hidden")?, workload.number("inner")?);
        let tokens = sizes.iter().sum::<usize>().checked_div(top_k).unwrap_or(0);
        let (routing, ids) = (Routing::new(stream, tokens, top_k, experts)?, choices(sizes, top_k)?);
        let gates: Vec<f32> =
            fusewire_testkit::normal(Shape::new(DType::BF16, tokens, top_k), 1).values().collect();

        let mut config = ExpertsConfig::new(experts, hidden, inner, DType::BF16);
        [config.transposed, config.up_bias, config.down_bias] = [workload.is_gpt_oss()?; 3];
        let parameters = Parameters::random(stream, &config)?;
        let [up, down] = &parameters.weights;
        config.quantization = match &workload.op {
            op if op.contains("_fp8") => Quantization::Fp8,
            op if op.contains("_nvfp4") => Quantization::Nvfp4,
            _ => Quantization::None,
        };
        let quantize = |stack: &DeviceTensor| -> Result<Quantized<DeviceTensor>> {
            let mut out = Quantized::zeros(
                stream,
                config.quantization.weights_layout(stack.shape(), experts)?,
                Direction::BOTH,
            )?;
            quantize_weights(stream, stack.view(), out.view_mut())?;
            Ok(out)
        };
        let is_plain = config.quantization == Quantization::None;
        let quantized = if is_plain { None } else { Some([quantize(up)?, quantize(down)?]) };
        let layer = parameters.layer(&routing, &quantized)?;
        let of_tokens = || device_normal(stream, tokens, hidden);
        Ok(Self {
            ids: stream.clone_htod(&ids)?,
            gates: stream.clone_htod(&gates)?,
            x: of_tokens()?,
            dy: of_tokens()?,
            y: of_tokens()?,
            dx: of_tokens()?,
            dgates: stream.alloc_zeros(ids.len())?,
            dparameters: Parameters::random(stream, &config)?,
            saved: layer.saved(stream)?,
            workspace: layer.workspace(stream)?,
            state: stream.clone_htod(&[1, 0, 2, 0])?,
            routing,
            config,
            parameters,
            quantized,
            casts_weights: workload.op.ends_with("_cast"),
            recipe: if workload.op.ends_with("_blockwise") { Recipe::Blockwise } else { Recipe::TiledWgrad },
        })
    }

    /// Takes the step once with the gradient of `up` deferred: it is allocated only after the activations are
    /// freed. Returns the most that the process held meanwhile.
    pub fn launch_leanly(&mut self, stream: &Stream) -> Result<usize> {
        let Parameters { weights: [dup, ddown], biases: dbiases } = &mut self.dparameters;
        let nothing = || DeviceTensor::zeros(stream, Shape::new(DType::BF16, 0, 0));
        let dup_shape = replace(dup, nothing()?).shape();
        let (mut saved, mut workspace) =
            (replace(&mut self.saved, stream.null()?), replace(&mut self.workspace, stream.null()?));

        self.routing.update(stream, &self.ids, &self.gates)?;
        let layer = self.parameters.layer(&self.routing, &self.quantized)?.recipe(self.recipe);
        layer.forward(stream, self.x.view(), self.y.view_mut(), &mut saved, &mut workspace)?;
        let mut dproduct =
            DeviceTensor::zeros(stream, Shape::new(DType::BF16, self.ids.len(), self.config.width()))?;
        let gradients = Gradients::deferring_up(
            self.dx.view_mut(),
            &mut self.dgates,
            dproduct.view_mut(),
            ddown.view_mut(),
        );
        layer.backward(
            stream,
            self.x.view(),
            self.dy.view(),
            with_biases(gradients, dbiases),
            &saved,
            &mut workspace,
        )?;
        let first_peak = allocated_bytes(stream)?;

        drop((saved, workspace));
        *dup = DeviceTensor::zeros(stream, dup_shape)?;
        layer.up_wgrad(self.x.view(), dproduct.view()).run(stream, dup.view_mut())?;
        Ok(first_peak.max(allocated_bytes(stream)?))
    }

    /// Checks `y`, `dx` and `dgates` for a few tokens.
    fn check_tokens(&self, stream: &Stream, ids: &[i32], gates: &[f32], bound: f64) -> Result<()> {
        let (top_k, ExpertsConfig { hidden, inner, .. }) = (self.routing.top_k(), self.config);
        let values = |tensor: &DeviceTensor, token: usize| -> Result<Vec<f64>> {
            Ok(rows_of(stream, tensor, token..token + 1)?.values().map(f64::from).collect())
        };
        let dgates = stream.clone_dtoh(&self.dgates)?;
        for token in sample(self.routing.tokens(), 2) {
            let (x, dy) = (values(&self.x, token)?, values(&self.dy, token)?);
            let choice = |pair: usize| -> Result<[Vec<f64>; 2]> {
                let own = self.parameters.units_of(stream, &self.config, ids[pair] as usize, 0..inner)?;
                let expert = Expert::of(&own.experts())?;
                let (y, gradients) =
                    (expert.forward(&x, 1.0)?, expert.backward(&x, gates[pair].into(), &dy)?);
                // The gate's gradient is y · dy, whose terms cancel: its error goes with their size.
                let size = y.iter().zip(&dy).map(|(y, dy)| (y * dy).powi(2)).sum::<f64>().sqrt();
                let error = (f64::from(dgates[pair]) - gradients.dgate).abs();
                ensure!(
                    error <= 3.0 * bound * size,
                    "dgates[{pair}] is {}, wanted {}",
                    dgates[pair],
                    gradients.dgate
                );
                Ok([y.iter().map(|y| y * f64::from(gates[pair])).collect(), gradients.dx])
            };
            let choices: Vec<[Vec<f64>; 2]> =
                (token * top_k..(token + 1) * top_k).into_par_iter().map(choice).collect::<Result<_>>()?;
            for (index, (name, got)) in [("y", &self.y), ("dx", &self.dx)].into_iter().enumerate() {
                let wanted: Vec<f64> =
                    (0..hidden).map(|col| choices.iter().map(|choice| choice[index][col]).sum()).collect();
                judged(
                    compare::rows_within(&rows_of(stream, got, token..token + 1)?, &wanted, bound).map(drop),
                    (name, token),
                )?;
            }
        }
        Ok(())
    }

    /// Checks the weights' gradients for the last units of a few experts.
    fn check_weights(&self, stream: &Stream, ids: &[i32], gates: &[f32], bound: f64) -> Result<()> {
        let (x, dy, inner) = (self.x.download(stream)?, self.dy.download(stream)?, self.config.inner);
        sample(self.routing.groups().count(), 4).into_par_iter().try_for_each(|expert| {
            let units = inner.saturating_sub(16)..inner;
            let own: Vec<i32> = ids.iter().map(|&id| if id as usize == expert { 0 } else { -1 }).collect();
            let routing = reference::Routing::new(&own, gates, self.routing.top_k(), 1)?;
            let own = self.parameters.units_of(stream, &self.config, expert, units.clone())?;
            let wanted = reference::Step::with_experts(&routing, &own.experts(), &x, &dy, Wanted::ALL)?;
            let Parameters { weights, biases } =
                self.dparameters.units_of(stream, &self.config, expert, units)?;
            let wanted = [
                ("dup", wanted.dup),
                ("ddown", wanted.ddown),
                ("dup_bias", wanted.dup_bias),
                ("ddown_bias", wanted.ddown_bias),
            ];
            weights.iter().chain(biases.iter().flatten()).zip(wanted).try_for_each(|(got, (name, wanted))| {
                judged(compare::rows_within(got, &wanted, bound).map(drop), (name, expert))
            })
        })
    }
}

impl Job for Step {
    fn launch(&mut self, stream: &Stream) -> fusewire_moe::Result<()> {
        if self.casts_weights {
            for (stack, codes) in self.parameters.weights.iter().zip(self.quantized.iter_mut().flatten()) {
                quantize_weights(stream, stack.view(), codes.view_mut())?;
            }
        }
        self.routing.update(stream, &self.ids, &self.gates)?;
        let layer = self
            .parameters
            .layer(&self.routing, &self.quantized)?
            .recipe(self.recipe)
            .stochastic(&self.state);
        let Parameters { weights: [dup, ddown], biases: dbiases } = &mut self.dparameters;
        layer.forward(stream, self.x.view(), self.y.view_mut(), &mut self.saved, &mut self.workspace)?;
        let gradients =
            Gradients::new(self.dx.view_mut(), &mut self.dgates, dup.view_mut(), ddown.view_mut());
        let gradients = with_biases(gradients, dbiases);
        layer.backward(stream, self.x.view(), self.dy.view(), gradients, &self.saved, &mut self.workspace)
    }

    fn check(&self, stream: &Stream) -> Result<()> {
        let (ids, gates) = (stream.clone_dtoh(&self.ids)?, stream.clone_dtoh(&self.gates)?);
        let bound = match self.config.quantization {
            Quantization::None => compare::LAYER_ERROR,
            Quantization::Nvfp4 => compare::NVFP4_LAYER_ERROR,
            _ => compare::FP8_LAYER_ERROR,
        };
        self.check_tokens(stream, &ids, &gates, bound)?;
        self.check_weights(stream, &ids, &gates, bound)
    }

    fn activation_bytes(&self) -> Option<usize> {
        Some(self.saved.len() + self.workspace.len())
    }
}
