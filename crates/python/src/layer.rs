//! The passes of `fusewire-moe`'s layer. On the GPU, the routing and `saved` go from the forward pass to the backward
//! pass as tensors of bytes. The reference saves nothing.

use std::sync::Arc;

use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::{DType, ensure};
use fusewire_moe::reference::{self, Step, Wanted};
use fusewire_moe::{ExpertsConfig, Gradients, Inference, Layer, Quantization, Routing};
use pyo3::prelude::*;

use crate::activation::{Between, PyActivation};
use crate::argument::{Argument, optional};
use crate::error::{Result, named};
use crate::experts::{PyExperts, Weights};
use crate::operation::{Operation, Place};
use crate::routing::{Choices, with_id_type};
use crate::torch::Object;

const QUANTIZATIONS: &[(&str, Quantization)] = &[
    ("none", Quantization::None),
    ("weights_only", Quantization::WeightsOnly),
    ("fp8", Quantization::Fp8),
    ("nvfp4", Quantization::Nvfp4),
];

/// The bytes of the routing and of `saved` on a GPU. They come from shapes alone, which is all that a compiler has.
#[pyfunction]
pub fn saved_lens(
    tokens: usize,
    top_k: usize,
    sizes: [usize; 3],
    activation: PyActivation,
    quantization: &str,
    frozen: bool,
) -> Result<(usize, usize)> {
    let [count, hidden, inner] = sizes;
    let mut config = ExpertsConfig::new(count, hidden, inner, DType::BF16);
    config.nonlinearity = Between::new(&activation)?.nonlinearity;
    config.quantization = named("quantization", quantization, QUANTIZATIONS)?;
    Ok((Routing::raw_len(tokens, top_k, count)?, config.saved_len(tokens * top_k, frozen)?))
}

/// `x`, its ids and its gates.
type PyTokens<'py> = (Object<'py>, Object<'py>, Object<'py>);

/// Whether the weights are frozen, and the SM budget.
type Training = (bool, usize);

/// What every pass reads.
pub struct Inputs {
    pub x: Argument,
    pub choices: Choices,
    pub weights: Weights,
}

impl Inputs {
    pub fn new(
        operation: &Operation<'_, '_>,
        (x, ids, gates): &PyTokens<'_>,
        experts: &PyExperts<'_>,
    ) -> Result<Self> {
        let (x, choices) = (operation.input("x", x)?, Choices::new(operation, ids, gates)?);
        Ok(Self { x, choices, weights: Weights::new(operation, experts)? })
    }

    pub fn forward_on_cpu(&self, y: &mut Argument) -> fusewire_core::Result<()> {
        let (routing, x) = (self.choices.sorted_on_cpu(self.weights.count)?, self.x.read()?);
        y.write_rounded(&self.weights.on_cpu(|experts| reference::forward(&routing, experts, &x))?)
    }

    fn workspace(&self, operation: &Operation<'_, '_>, (frozen, _): Training) -> Result<Argument> {
        if !operation.is_on_gpu() {
            return operation.scratch::<u8>(0);
        }
        let config = self.weights.on_gpu()?.config(self.weights.count)?;
        operation.scratch::<u8>(config.workspace_len(self.choices.ids.len(), frozen)?)
    }

    fn layer<'a>(
        &'a self,
        routing: &'a Routing,
        (frozen, sm_budget): Training,
    ) -> fusewire_core::Result<Layer<'a>> {
        Ok(Layer::with_experts(routing, self.weights.on_gpu()?)?.frozen(frozen).sm_budget(sm_budget))
    }

    /// The routing must not outlive `bytes`.
    fn routing(&self, stream: &Arc<CudaStream>, bytes: &Argument) -> fusewire_core::Result<Routing> {
        let (tokens, top_k, count) = (self.choices.tokens(), self.choices.top_k(), self.weights.count);
        let address = bytes.address_of::<u8>(Routing::raw_len(tokens, top_k, count)?)?;
        ensure!(
            address.is_multiple_of(4),
            Memory,
            "routing",
            "starts at {address:#x}, but needs a multiple of 4"
        );
        // SAFETY: the bytes are that many, and every caller drops the routing when it has launched.
        unsafe { Routing::from_raw(stream, address, tokens, top_k, count) }
    }
}

#[pyfunction]
pub fn experts_forward(
    tokens: PyTokens<'_>,
    experts: PyExperts<'_>,
    training: Training,
    y: Object<'_>,
    routing: Object<'_>,
    saved: Object<'_>,
) -> Result<()> {
    let operation = Operation::on("x", &tokens.0)?;
    let (inputs, routing) =
        (Inputs::new(&operation, &tokens, &experts)?, operation.output("routing", &routing)?);
    let (mut y, mut saved) = (operation.output("y", &y)?, operation.output("saved", &saved)?);
    let mut workspace = inputs.workspace(&operation, training)?;
    operation.run(|place| match place {
        Place::Gpu(stream) => {
            let mut routing = inputs.routing(stream, &routing)?;
            inputs.choices.sort(stream, &mut routing)?;
            let layer = inputs.layer(&routing, training)?;
            layer.forward(
                stream,
                inputs.x.tensor()?,
                y.tensor_mut()?,
                saved.buffer_mut()?,
                workspace.buffer_mut()?,
            )
        }
        Place::Cpu => inputs.forward_on_cpu(&mut y),
    })
}

/// The forward pass alone.
#[pyfunction]
pub fn experts_inference(
    tokens: PyTokens<'_>,
    experts: PyExperts<'_>,
    sm_budget: usize,
    y: Object<'_>,
) -> Result<()> {
    let operation = Operation::on("x", &tokens.0)?;
    let (inputs, mut y) = (Inputs::new(&operation, &tokens, &experts)?, operation.output("y", &y)?);
    if !operation.is_on_gpu() {
        return operation.run(|_| inputs.forward_on_cpu(&mut y));
    }
    let Inputs { x, choices: choices @ Choices { ids, gates }, weights } = &inputs;
    let inference =
        Inference::new(weights.on_gpu()?, weights.count, choices.top_k(), x.rows())?.sm_budget(sm_budget);
    let mut workspace = operation.scratch::<u8>(inference.workspace_len())?;
    operation.run(|place| {
        let Place::Gpu(stream) = place else { unreachable!("the reference has run") };
        let (x, gates, y, workspace) =
            (x.tensor()?, gates.tensor()?, y.tensor_mut()?, workspace.buffer_mut()?);
        with_id_type!(ids, Id => inference.run(stream, x, ids.buffer::<Id>()?, gates, y, workspace))
    })
}

const GRADIENTS: [&str; 7] = ["dx", "dgates", "dup", "ddown", "dup_bias", "ddown_bias", "dproduct"];

/// `gradients` are those of [`GRADIENTS`] that are wanted. `seed` has NVFP4 round them stochastically.
#[pyfunction]
pub fn experts_backward(
    tokens: PyTokens<'_>,
    experts: PyExperts<'_>,
    training: Training,
    dy: Object<'_>,
    saved: [Object<'_>; 2],
    seed: Option<Object<'_>>,
    gradients: [Option<Object<'_>>; GRADIENTS.len()],
) -> Result<()> {
    let operation = Operation::on("x", &tokens.0)?;
    let (inputs, dy) = (Inputs::new(&operation, &tokens, &experts)?, operation.input("dy", &dy)?);
    let (routing, saved) =
        (operation.dense_input("routing", &saved[0])?, operation.dense_input("saved", &saved[1])?);
    let seed = operation.optional_input("seed", &seed)?;
    let outputs =
        GRADIENTS.into_iter().zip(&gradients).map(|(name, tensor)| operation.optional_output(name, tensor));
    let (mut outputs, mut workspace) =
        (outputs.collect::<Result<Vec<_>>>()?, inputs.workspace(&operation, training)?);
    operation.run(|place| match place {
        Place::Gpu(stream) => {
            let routing = inputs.routing(stream, &routing)?;
            let layer = inputs.layer(&routing, training)?;
            let layer = optional(&seed, Argument::buffer::<u64>)?.into_iter().fold(layer, Layer::stochastic);
            let (x, dy, gradients) = (inputs.x.tensor()?, dy.tensor()?, gradients_on_gpu(&mut outputs)?);
            layer.backward(stream, x, dy, gradients, saved.buffer()?, workspace.buffer_mut()?)
        }
        Place::Cpu => gradients_on_cpu(&inputs, &dy, &mut outputs),
    })
}

fn gradients_on_gpu(outputs: &mut [Option<Argument>]) -> fusewire_core::Result<Gradients<'_>> {
    let ask_for: [fn(_, _) -> _; GRADIENTS.len()] = [
        Gradients::dx,
        Gradients::dgates,
        Gradients::dup,
        Gradients::ddown,
        Gradients::dup_bias,
        Gradients::ddown_bias,
        Gradients::dproduct,
    ];
    outputs.iter_mut().zip(ask_for).try_fold(Gradients::none(), |gradients, (output, ask_for)| match output {
        Some(output) => Ok(ask_for(gradients, output.tensor_mut()?)),
        None => Ok(gradients),
    })
}

fn gradients_on_cpu(
    inputs: &Inputs,
    dy: &Argument,
    outputs: &mut [Option<Argument>],
) -> fusewire_core::Result<()> {
    let (mut wanted, is_asked) = (Wanted::NONE, |index: usize| outputs[index].is_some());
    (wanted.dx, wanted.dgates) = (is_asked(0), is_asked(1));
    (wanted.weights, wanted.biases) = (is_asked(2) || is_asked(3), is_asked(4) || is_asked(5));
    let (routing, x, dy) =
        (inputs.choices.sorted_on_cpu(inputs.weights.count)?, inputs.x.read()?, dy.read()?);
    let step = inputs.weights.on_cpu(|experts| Step::with_experts(&routing, experts, &x, &dy, wanted))?;
    let values = [step.dx, step.dgates, step.dup, step.ddown, step.dup_bias, step.ddown_bias];
    outputs.iter_mut().zip(values).try_for_each(|(output, values)| match output {
        Some(output) => output.write_rounded(&values),
        None => Ok(()),
    })
}

/// Finishes a backward pass on the GPU that gave `dproduct` in place of `dup`.
#[pyfunction]
pub fn experts_up_wgrad(
    tokens: PyTokens<'_>,
    experts: PyExperts<'_>,
    training: Training,
    dproduct: Object<'_>,
    routing: Object<'_>,
    dup: Object<'_>,
) -> Result<()> {
    let operation = Operation::on("x", &tokens.0)?;
    let (inputs, dproduct) =
        (Inputs::new(&operation, &tokens, &experts)?, operation.input("dproduct", &dproduct)?);
    let (routing, mut dup) = (operation.dense_input("routing", &routing)?, operation.output("dup", &dup)?);
    operation.run(|place| {
        let Place::Gpu(stream) = place else { unreachable!("the reference gives dup itself") };
        let routing = inputs.routing(stream, &routing)?;
        let layer = inputs.layer(&routing, training)?;
        layer.up_wgrad(inputs.x.tensor()?, dproduct.tensor()?).run(stream, dup.tensor_mut()?)
    })
}
