//! The expert layer: its options, its buffers and its checks.
//!
//! A gate multiplies its expert's units, and not its output. The sum is the same, and the gate's gradient then
//! needs nothing that the SwiGLU's does not, so the experts' outputs are not saved.

use std::sync::Arc;

use fusewire_core::Direction::{Columnwise, Rowwise};
use fusewire_core::cudarc::driver::{CudaSlice, CudaStream};
use fusewire_core::{Buffer, BufferMut, Result, Shape, Shaped, Tensor, TensorMut, ViewMut, ensure, warm_up};
use fusewire_grouped_gemm::{GroupedGemm, Operand};

use crate::backward::Backward;
use crate::buffers::{Buffers, Saved};
use crate::memory::Activation::Dproduct;
use crate::memory::{Extents, Home, Purpose, Sizes};
use crate::quantization::Rounding;
use crate::steps::Steps;
use crate::{Experts, ExpertsConfig, Gradients, Recipe, Routing, checks};

/// [`Experts`] under a routing. It only borrows, so make one for each step.
///
/// The tokens have the weights' type. Under quantized weights they are BF16, and the weights' [`Quantization`](crate::Quantization) says what
/// they are cast to before each product. FP8 follows a [`Recipe`].
///
/// The passes use two buffers of bytes, which start at multiples of 16. `saved` carries activations from the forward
/// pass to the backward pass. The workspace carries nothing, so the layers of a model can share one.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a> {
    routing: &'a Routing,
    experts: Experts<'a>,
    config: ExpertsConfig,
    extents: Extents,
    sizes: Sizes,
    purpose: Purpose,
    /// For NVFP4, with the states of both gradients.
    rounding: Rounding<'a>,
    batch_invariant: bool,
    sm_budget: usize,
}

impl<'a> Layer<'a> {
    /// [`with_experts`](Self::with_experts), for the plain SwiGLU of [`Experts::new`].
    pub fn new(
        routing: &'a Routing,
        up: impl Into<Operand<'a>>,
        down: impl Into<Operand<'a>>,
    ) -> Result<Self> {
        Self::with_experts(routing, Experts::new(up, down))
    }

    /// Checks the experts' weights and biases against each other and the routing.
    pub fn with_experts(routing: &'a Routing, experts: Experts<'a>) -> Result<Self> {
        let config = experts.config(routing.groups().count())?;
        let extents = Extents::new(&config, routing.choice_rows().len());
        Ok(Self {
            routing,
            experts,
            config,
            extents,
            sizes: Sizes::new(&extents)?,
            purpose: Purpose::Training,
            rounding: Rounding::DEFAULT,
            batch_invariant: false,
            sm_budget: usize::MAX,
        })
    }

    /// Says that the experts are not trained. The workspace can then be shorter, and the backward pass refuses the weights'
    /// gradients. Both passes of a step must have the same setting.
    #[must_use]
    pub fn frozen(self, on: bool) -> Self {
        Self { purpose: Purpose::of_training(on), ..self }
    }

    /// Gives every product this [`sm_budget`](fusewire_grouped_gemm::GroupedGemm::sm_budget), so that a pass can run beside
    /// communication. The layer's other kernels take whichever SMs are free.
    #[must_use]
    pub fn sm_budget(self, sms: usize) -> Self {
        Self { sm_budget: sms, ..self }
    }

    /// Says that no backward pass follows. Nothing is saved, and the workspace is the forward pass's alone.
    pub(crate) fn for_inference(self, batch_invariant: bool) -> Self {
        Self { purpose: Purpose::Inference, batch_invariant, ..self }
    }

    /// Chooses how an FP8 layer scales the inputs of its wgrads. Only the backward pass reads it, and the buffers'
    /// lengths do not depend on it.
    #[must_use]
    pub fn recipe(self, recipe: Recipe) -> Self {
        Self { extents: Extents { recipe, ..self.extents }, ..self }
    }

    /// Has an NVFP4 layer round its gradients stochastically, so that they are unbiased. `state` has four elements: a seed
    /// and an offset for `dy`, and another pair for the gradient of the first product. Give every layer and every step
    /// pairs of its own.
    #[must_use]
    pub fn stochastic(self, state: impl Into<Buffer<'a, u64>>) -> Self {
        Self { rounding: Rounding { state: Some(state.into()), ..self.rounding }, ..self }
    }

    /// The signs of the random Hadamard transform that an NVFP4 layer passes both inputs of wgrad through, or `None` for no
    /// transform. The default is Transformer Engine's signs.
    #[must_use]
    pub fn rht(self, signs: Option<u16>) -> Self {
        Self { rounding: Rounding { signs, ..self.rounding }, ..self }
    }

    /// The bytes of `saved`.
    pub fn saved_len(&self) -> usize {
        self.sizes.len(self.purpose, Home::Saved)
    }

    /// The bytes of the workspace.
    pub fn workspace_len(&self) -> usize {
        self.sizes.len(self.purpose, Home::Workspace)
    }

    /// Allocates [`saved_len`](Self::saved_len) bytes.
    pub fn saved(&self, stream: &Arc<CudaStream>) -> Result<CudaSlice<u8>> {
        Ok(stream.alloc_zeros(self.saved_len())?)
    }

    /// Allocates [`workspace_len`](Self::workspace_len) bytes.
    pub fn workspace(&self, stream: &Arc<CudaStream>) -> Result<CudaSlice<u8>> {
        Ok(stream.alloc_zeros(self.workspace_len())?)
    }

    /// Enqueues the forward pass. `x` and `y` are `[tokens, hidden]`.
    pub fn forward<'b>(
        &self,
        stream: &'b CudaStream,
        x: Tensor<'_>,
        mut y: TensorMut<'_>,
        saved: impl Into<BufferMut<'b, u8>>,
        workspace: impl Into<BufferMut<'b, u8>>,
    ) -> Result<()> {
        self.check_tokens([("x", x.shape()), ("y", y.shape())])?;
        let Experts { gate_proj, up, down, .. } = &self.experts;
        for (name, weights) in [("gate_proj", *gate_proj), ("up", Some(*up)), ("down", Some(*down))] {
            self.check_codes(name, weights, true)?;
        }
        let steps = self.bind(stream, Saved::Written(saved.into()), workspace.into())?;
        all_or_nothing(|| steps.forward(x, y.view_mut()))
    }

    /// Enqueues the backward pass. The routing, the weights, `x` and `saved` are as the forward pass left them, and
    /// `dy` is like `x`.
    pub fn backward<'b>(
        &self,
        stream: &'b CudaStream,
        x: Tensor<'_>,
        dy: Tensor<'_>,
        mut gradients: Gradients<'_>,
        saved: impl Into<Buffer<'b, u8>>,
        workspace: impl Into<BufferMut<'b, u8>>,
    ) -> Result<()> {
        self.check_tokens([("x", x.shape()), ("dy", dy.shape())])?;
        self.check_gradients(&gradients)?;
        let steps = self.bind(stream, Saved::Read(saved.into()), workspace.into())?;
        let mut pass = Backward::new(steps, x, dy, &mut gradients)?;
        all_or_nothing(|| pass.run())
    }

    /// The product that makes `dup` of [`Gradients::dproduct`]. It is in 16 bits, for an FP8 layer too. Where the gate
    /// projection is a tensor of its own, each expert's matrix has both gradients, the gate's features first.
    pub fn up_wgrad<'t>(&self, x: Tensor<'t>, dproduct: Tensor<'t>) -> GroupedGemm<'t, 'static>
    where
        'a: 't,
    {
        self.experts
            .wgrad(dproduct.into(), Operand::gather(x, self.routing.row_tokens()))
            .groups(self.routing.groups())
    }

    fn bind<'s>(
        &'s self,
        stream: &'s CudaStream,
        saved: Saved<'s>,
        workspace: BufferMut<'s, u8>,
    ) -> Result<Steps<'s>> {
        let mut buffers = Buffers::bind(stream, self.extents, &self.sizes, self.purpose, saved, workspace)?;
        let states = self.rounding.state.map(|both| buffers.split_states(both)).transpose()?;
        let [of_dy, of_dproduct] = [0, 1].map(|index| states.map(|states| states[index]));
        let roundings = [None, of_dy, of_dproduct].map(|state| Rounding { state, ..self.rounding });
        let Self { routing, experts, batch_invariant, sm_budget, .. } = *self;
        Ok(Steps { stream, routing, experts, buffers, roundings, batch_invariant, sm_budget })
    }

    fn check_tokens(&self, tensors: impl IntoIterator<Item = (&'static str, Shape)>) -> Result<()> {
        let wanted = Shape::new(self.extents.dtype, self.routing.tokens(), self.extents.hidden);
        checks::layer_tokens(tensors, wanted)
    }

    fn check_gradients(&self, gradients: &Gradients<'_>) -> Result<()> {
        let Gradients { dx, dproduct, .. } = gradients;
        if let Some(dx) = dx {
            self.check_tokens([("dx", dx.shape())])?;
            self.check_codes("gate_proj", self.experts.gate_proj, false)?;
            self.check_codes("up", Some(self.experts.up), false)?;
        }
        if gradients.need_down_dgrad() {
            self.check_codes("down", Some(self.experts.down), false)?;
        }
        if let Some(dproduct) = dproduct {
            let times = if self.config.nonlinearity.is_gated() { "twice " } else { "" };
            let meaning = format_args!("the routing's choices by {times}the weights' inner size");
            checks::shape("dproduct", dproduct.shape(), self.extents.shape(Dproduct), meaning)?;
        }
        gradients.check_parameters(&self.config, self.purpose != Purpose::Training)
    }

    /// Refuses quantized weights that lack the codes which a pass reads.
    fn check_codes(
        &self,
        argument: &'static str,
        weights: Option<Operand<'_>>,
        is_forward: bool,
    ) -> Result<()> {
        let codes = match &weights {
            Some(Operand::Quantized(stack)) => std::slice::from_ref(stack),
            Some(Operand::QuantizedList(list)) => list.items(),
            _ => &[],
        };
        let casts_tokens = self.extents.quantizations[usize::from(!is_forward)].casts_tokens();
        let direction =
            if casts_tokens && is_forward == self.config.transposed { Columnwise } else { Rowwise };
        let pass = if is_forward { "forward" } else { "backward" };
        let is_there = codes.iter().all(|codes| codes.part(direction).is_some());
        ensure!(is_there, Value, argument, "has no {direction:?} codes, which the {pass} pass reads");
        Ok(())
    }
}

/// Goes through `calls` once with no launches, so that a refusal or a failed compile leaves every output alone.
fn all_or_nothing(mut calls: impl FnMut() -> Result<()>) -> Result<()> {
    warm_up(&mut calls).and_then(|()| calls())
}
