//! A whole expert layer: the routing, the forward pass and the backward pass.

use std::mem::replace;
use std::ops::Range;

use anyhow::{Result, ensure};
use fusewire_moe::cudarc::driver::CudaSlice;
use fusewire_moe::reference::Expert;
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
    /// `up` and `down`.
    weights: [DeviceTensor; 2],
    /// The same in FP8, if that is what is multiplied.
    quantized: Option<[Quantized<DeviceTensor>; 2]>,
    /// Whether every step casts them again.
    casts_weights: bool,
    x: DeviceTensor,
    dy: DeviceTensor,
    y: DeviceTensor,
    dx: DeviceTensor,
    dgates: CudaSlice<f32>,
    dweights: [DeviceTensor; 2],
    saved: CudaSlice<u8>,
    workspace: CudaSlice<u8>,
}

/// Choices that give the experts `sizes` rows, made as the peers make them: dealt to the tokens in turn, which are
/// then shuffled.
fn choices(sizes: &[usize], top_k: usize) -> Result<Vec<i32>> {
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

fn layer<'a>(
    routing: &'a Routing,
    [up, down]: &'a [DeviceTensor; 2],
    quantized: &'a Option<[Quantized<DeviceTensor>; 2]>,
) -> fusewire_moe::Result<Layer<'a>> {
    match quantized {
        Some([up, down]) => Layer::new(routing, up.view(), down.view()),
        None => Layer::new(routing, up.view(), down.view()),
    }
}

impl Step {
    /// The layer of a `moe_layer` or `moe_layer_fp8` workload. Only `moe_layer_fp8_cast` has the weights' cast on the clock.
    pub fn new(stream: &Stream, workload: &Workload) -> Result<Self> {
        let (sizes, top_k) = (workload.sizes()?, workload.number("top_k")?);
        let (experts, hidden, inner) = (sizes.len(), workload.number("hidden")?, workload.number("inner")?);
        let tokens = sizes.iter().sum::<usize>().checked_div(top_k).unwrap_or(0);
        let (routing, ids) = (Routing::new(stream, tokens, top_k, experts)?, choices(sizes, top_k)?);
        let gates: Vec<f32> =
            fusewire_testkit::normal(Shape::new(DType::BF16, tokens, top_k), 1).values().collect();

        let stack =
            |rows: usize, cols| device_normal_of(stream, Shape::new(DType::BF16, experts * rows, cols), 0.02);
        let weights = [stack(2 * inner, hidden)?, stack(hidden, inner)?];
        let quantize = |stack: &DeviceTensor| -> Result<Quantized<DeviceTensor>> {
            let mut out = Quantized::zeros(stream, weights_layout(stack.shape(), experts)?, Direction::BOTH)?;
            quantize_weights(stream, stack.view(), out.view_mut())?;
            Ok(out)
        };
        let fp8 = workload.op.contains("_fp8");
        let quantized = if fp8 { Some([quantize(&weights[0])?, quantize(&weights[1])?]) } else { None };
        let layer = layer(&routing, &weights, &quantized)?;
        let of_tokens = || device_normal(stream, tokens, hidden);
        Ok(Self {
            ids: stream.clone_htod(&ids)?,
            gates: stream.clone_htod(&gates)?,
            x: of_tokens()?,
            dy: of_tokens()?,
            y: of_tokens()?,
            dx: of_tokens()?,
            dgates: stream.alloc_zeros(ids.len())?,
            dweights: [
                device_normal(stream, experts * 2 * inner, hidden)?,
                device_normal(stream, experts * hidden, inner)?,
            ],
            saved: layer.saved(stream)?,
            workspace: layer.workspace(stream)?,
            routing,
            weights,
            quantized,
            casts_weights: workload.op.ends_with("_cast"),
        })
    }

    /// Takes the step once with the gradient of `up` deferred: it is allocated only after the activations are
    /// freed. Returns the most that the process held meanwhile.
    pub fn launch_leanly(&mut self, stream: &Stream) -> Result<usize> {
        let [dup, ddown] = &mut self.dweights;
        let nothing = || DeviceTensor::zeros(stream, Shape::new(DType::BF16, 0, 0));
        let dup_shape = replace(dup, nothing()?).shape();
        let (mut saved, mut workspace) =
            (replace(&mut self.saved, stream.null()?), replace(&mut self.workspace, stream.null()?));

        self.routing.update(stream, &self.ids, &self.gates)?;
        let layer = layer(&self.routing, &self.weights, &self.quantized)?;
        layer.forward(stream, self.x.view(), self.y.view_mut(), &mut saved, &mut workspace)?;
        let mut dproduct =
            DeviceTensor::zeros(stream, Shape::new(DType::BF16, self.ids.len(), 2 * ddown.shape().cols))?;
        let gradients = Gradients::deferring_up(
            self.dx.view_mut(),
            &mut self.dgates,
            dproduct.view_mut(),
            ddown.view_mut(),
        );
        layer.backward(stream, self.x.view(), self.dy.view(), gradients, &saved, &mut workspace)?;
        let first_peak = allocated_bytes(stream)?;

        drop((saved, workspace));
        *dup = DeviceTensor::zeros(stream, dup_shape)?;
        layer.up_wgrad(self.x.view(), dproduct.view()).run(stream, dup.view_mut())?;
        Ok(first_peak.max(allocated_bytes(stream)?))
    }

    /// Some units of one expert, in weights or their gradients. They make an expert of their own.
    fn units_of(
        &self,
        stream: &Stream,
        [up, down]: &[DeviceTensor; 2],
        expert: usize,
        units: Range<usize>,
    ) -> Result<[HostTensor; 2]> {
        let (hidden, inner) = (up.shape().cols, down.shape().cols);
        let half = |half: usize| {
            let first = (2 * expert + half) * inner;
            rows_of(stream, up, first + units.start..first + units.end)
        };
        let both = [half(0)?.bytes(), half(1)?.bytes()].concat();
        let up = HostTensor::from_bytes(Shape::new(DType::BF16, 2 * units.len(), hidden), both)?;
        Ok([up, download_block(stream, down, expert * hidden..(expert + 1) * hidden, units)?])
    }

    /// Checks `y`, `dx` and `dgates` for a few tokens.
    fn check_tokens(&self, stream: &Stream, ids: &[i32], gates: &[f32], bound: f64) -> Result<()> {
        let (top_k, [hidden, inner]) =
            (self.routing.top_k(), self.weights.each_ref().map(|stack| stack.shape().cols));
        let values = |tensor: &DeviceTensor, token: usize| -> Result<Vec<f64>> {
            Ok(rows_of(stream, tensor, token..token + 1)?.values().map(f64::from).collect())
        };
        let dgates = stream.clone_dtoh(&self.dgates)?;
        for token in sample(self.routing.tokens(), 2) {
            let (x, dy) = (values(&self.x, token)?, values(&self.dy, token)?);
            let choice = |pair: usize| -> Result<[Vec<f64>; 2]> {
                let [up, down] = self.units_of(stream, &self.weights, ids[pair] as usize, 0..inner)?;
                let expert = Expert::new(&up, &down)?;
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
        let (x, dy, inner) =
            (self.x.download(stream)?, self.dy.download(stream)?, self.weights[1].shape().cols);
        sample(self.routing.groups().count(), 4).into_par_iter().try_for_each(|expert| {
            let units = inner.saturating_sub(16)..inner;
            let own: Vec<i32> = ids.iter().map(|&id| if id as usize == expert { 0 } else { -1 }).collect();
            let routing = reference::Routing::new(&own, gates, self.routing.top_k(), 1)?;
            let [up, down] = self.units_of(stream, &self.weights, expert, units.clone())?;
            let wanted = reference::Step::new(&routing, &up, &down, &x, &dy)?;
            let [dup, ddown] = self.units_of(stream, &self.dweights, expert, units)?;
            judged(compare::rows_within(&dup, &wanted.dup, bound).map(drop), ("dup", expert))?;
            judged(compare::rows_within(&ddown, &wanted.ddown, bound).map(drop), ("ddown", expert))
        })
    }
}

impl Job for Step {
    fn launch(&mut self, stream: &Stream) -> fusewire_moe::Result<()> {
        if self.casts_weights {
            for (stack, codes) in self.weights.iter().zip(self.quantized.iter_mut().flatten()) {
                quantize_weights(stream, stack.view(), codes.view_mut())?;
            }
        }
        self.routing.update(stream, &self.ids, &self.gates)?;
        let (layer, [dup, ddown]) =
            (layer(&self.routing, &self.weights, &self.quantized)?, &mut self.dweights);
        layer.forward(stream, self.x.view(), self.y.view_mut(), &mut self.saved, &mut self.workspace)?;
        let gradients =
            Gradients::new(self.dx.view_mut(), &mut self.dgates, dup.view_mut(), ddown.view_mut());
        layer.backward(stream, self.x.view(), self.dy.view(), gradients, &self.saved, &mut self.workspace)
    }

    fn check(&self, stream: &Stream) -> Result<()> {
        let (ids, gates) = (stream.clone_dtoh(&self.ids)?, stream.clone_dtoh(&self.gates)?);
        let bound = if self.quantized.is_some() { compare::FP8_LAYER_ERROR } else { compare::LAYER_ERROR };
        self.check_tokens(stream, &ids, &gates, bound)?;
        self.check_weights(stream, &ids, &gates, bound)
    }

    fn activation_bytes(&self) -> Option<usize> {
        Some(self.saved.len() + self.workspace.len())
    }
}
