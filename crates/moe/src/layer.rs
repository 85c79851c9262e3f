//! The expert layer: its checks, and the two passes as calls of the family crates.
//!
//! A gate multiplies its expert's units, and not its output. The sum is the same, and the gate's gradient then
//! needs nothing that the SwiGLU's does not, so the experts' outputs are not saved.

use std::sync::Arc;

use fusewire_core::Direction::{Columnwise, Rowwise};
use fusewire_core::cudarc::driver::{CudaSlice, CudaStream};
use fusewire_core::{
    Buffer, BufferMut, DType, Device, Direction, Error, Result, Rule, Shape, Shaped, Tensor, TensorMut, View,
    ViewMut, ensure, warm_up,
};
use fusewire_grouped_gemm::{GroupedGemm, Operand, Pass, Plan, Problem, Swiglu};

use crate::buffers::{Buffers, Saved};
use crate::gate_grads::gate_grads;
use crate::memory::Activation::{self, *};
use crate::memory::{Extents, Home, Memory, Sizes};
use crate::{Combine, Experts, ExpertsConfig, Gradients, Routing, checks, dispatch, dispatch_codes, fp8};

/// SwiGLU experts under a routing. It only borrows, so make one for each step.
///
/// `up` is `[experts * 2 * inner, hidden]`, with each expert's `a` rows above its `b` rows, and `down` is
/// `[experts * hidden, inner]`. Both are BF16 or both F16, and the tokens are of that type. Or both are
/// [FP8](crate::quantize_weights); the tokens are then BF16, and are cast to E4M3 in 1x128 blocks before each product.
///
/// The passes use two buffers of bytes, which start at multiples of 16. `saved` carries activations from the forward
/// pass to the backward pass. The workspace carries nothing, so the layers of a model can share one.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a> {
    routing: &'a Routing,
    up: Operand<'a>,
    down: Operand<'a>,
    extents: Extents,
    sizes: Sizes,
    frozen: bool,
}

impl<'a> Layer<'a> {
    /// Checks the weights against each other and the routing.
    pub fn new(
        routing: &'a Routing,
        up: impl Into<Operand<'a>>,
        down: impl Into<Operand<'a>>,
    ) -> Result<Self> {
        Self::with_experts(routing, Experts::new(up, down))
    }

    /// Checks the experts' weights and biases against each other and the routing.
    pub fn with_experts(routing: &'a Routing, experts: Experts<'a>) -> Result<Self> {
        let (config, Experts { up, down, .. }) = (experts.config(routing.groups().count())?, experts);
        let plain = ExpertsConfig::new(config.count, config.hidden, config.inner, config.dtype);
        let is_plain = config == ExpertsConfig { quantization: config.quantization, ..plain };
        ensure!(is_plain, Value, "experts", "are {config:?}, but a layer takes only plain SwiGLU");
        let extents = Extents::new(&config, routing.choice_rows().len());
        Ok(Self { routing, up, down, extents, sizes: Sizes::new(&extents)?, frozen: false })
    }

    /// Says that the experts are not trained. The forward pass then saves nothing for a wgrad, so both buffers can be
    /// shorter, and the backward pass refuses `dup` and `ddown`. Both passes of a step must have the same setting.
    #[must_use]
    pub fn frozen(self, on: bool) -> Self {
        Self { frozen: on, ..self }
    }

    /// The bytes of `saved`.
    pub fn saved_len(&self) -> usize {
        self.memory().len(Home::Saved)
    }

    /// The bytes of the workspace.
    pub fn workspace_len(&self) -> usize {
        self.memory().len(Home::Workspace)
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
        check_direction("up", &self.up, Rowwise)?;
        check_direction("down", &self.down, Rowwise)?;
        let buffers = self.bind(stream, Saved::Written(saved.into()), workspace.into())?;
        let (groups, gates) = (self.routing.groups(), self.routing.row_gates());

        all_or_nothing(|| {
            let x = self.routed(stream, x, &buffers, X, &[Rowwise])?;
            let swiglu = Swiglu::forward(buffers.write(Product)?).row_scales(gates);
            GroupedGemm::forward(x, self.up)
                .groups(groups)
                .swiglu(swiglu)
                .run(stream, buffers.write(Units)?)?;

            let directions = directions(true, !self.frozen);
            let units = self.quantized(stream, buffers.read(Units)?, &buffers, Units, directions)?;
            GroupedGemm::forward(units, self.down).groups(groups).run(stream, buffers.write(Y)?)?;
            Combine::new(buffers.read(Y)?, self.routing).gated(false).run(stream, y.view_mut())
        })
    }

    /// Enqueues the backward pass. The routing, the weights, `x` and `saved` are as the forward pass left them, and
    /// `dy` is like `x`.
    pub fn backward<'b>(
        &self,
        stream: &'b CudaStream,
        x: Tensor<'_>,
        dy: Tensor<'_>,
        gradients: Gradients<'_>,
        saved: impl Into<Buffer<'b, u8>>,
        workspace: impl Into<BufferMut<'b, u8>>,
    ) -> Result<()> {
        let runs_down_dgrad = gradients.need_down_dgrad();
        self.check_tokens([("x", x.shape()), ("dy", dy.shape())])?;
        self.check_gradients(&gradients)?;
        let Gradients { mut dx, dgates, dproduct, mut dup, mut ddown, accumulate } = gradients;
        let mut dgates = dgates.map(|dgates| dgates.into_tensor(self.routing)).transpose()?;
        let buffers = self.bind(stream, Saved::Read(saved.into()), workspace.into())?;
        let mut dproduct = dproduct.map_or_else(|| buffers.write(Dproduct), Ok)?;
        let groups = self.routing.groups();
        let wgrad = |dy: Operand<'_>, x: Operand<'_>, out: &mut TensorMut<'_>| {
            GroupedGemm::wgrad(dy, x).groups(groups).accumulate(accumulate).run(stream, out.view_mut())
        };
        if !runs_down_dgrad && ddown.is_none() {
            return Ok(());
        }

        all_or_nothing(|| {
            let dy = self.routed(stream, dy, &buffers, Dy, directions(runs_down_dgrad, ddown.is_some()))?;
            if let Some(ddown) = &mut ddown {
                wgrad(dy, buffers.operand(Units, &[Columnwise])?, ddown)?;
            }
            if runs_down_dgrad {
                self.down_dgrad(stream, dy, &buffers, &mut dproduct, dgates.as_mut())?;
            }
            if dx.is_none() && dup.is_none() {
                return Ok(());
            }

            let directions = directions(dx.is_some(), dup.is_some());
            let dproduct = self.quantized(stream, dproduct.view(), &buffers, Dproduct, directions)?;
            if let Some(dup) = &mut dup {
                wgrad(dproduct, self.x_for_wgrad(stream, x, &buffers)?, dup)?;
            }
            if let Some(dx) = &mut dx {
                GroupedGemm::dgrad(dproduct, self.up).groups(groups).run(stream, buffers.write(Dx)?)?;
                Combine::new(buffers.read(Dx)?, self.routing).gated(false).run(stream, dx.view_mut())?;
            }
            Ok(())
        })
    }

    /// The product that makes `dup` of [`Gradients::dproduct`]. It is in 16 bits, for an FP8 layer too.
    pub fn up_wgrad<'t>(&self, x: Tensor<'t>, dproduct: Tensor<'t>) -> GroupedGemm<'t, 'static>
    where
        'a: 't,
    {
        GroupedGemm::wgrad(dproduct, Operand::gather(x, self.routing.row_tokens()))
            .groups(self.routing.groups())
    }

    fn memory(&self) -> Memory {
        self.sizes.place(self.frozen)
    }

    fn bind<'b>(
        &self,
        stream: &'b CudaStream,
        saved: Saved<'b>,
        workspace: BufferMut<'b, u8>,
    ) -> Result<Buffers<'b>> {
        Buffers::bind(stream, self.extents, self.memory(), saved, workspace)
    }

    fn check_tokens(&self, tensors: impl IntoIterator<Item = (&'static str, Shape)>) -> Result<()> {
        let wanted = Shape::new(self.extents.dtype, self.routing.tokens(), self.extents.hidden);
        checks::layer_tokens(tensors, wanted)
    }

    fn check_gradients(&self, gradients: &Gradients<'_>) -> Result<()> {
        let Gradients { dx, dproduct, dup, ddown, .. } = gradients;
        if let Some(dx) = dx {
            self.check_tokens([("dx", dx.shape())])?;
            check_direction("up", &self.up, Columnwise)?;
        }
        if gradients.need_down_dgrad() {
            check_direction("down", &self.down, Columnwise)?;
        }
        if let Some(dproduct) = dproduct {
            let meaning = "the routing's choices by twice the weights' inner size";
            checks::shape("dproduct", dproduct.shape(), self.extents.shape(Dproduct), meaning)?;
        }
        for (name, gradient, stack, weights) in
            [("dup", dup, "up", &self.up), ("ddown", ddown, "down", &self.down)]
        {
            let Some(got) = gradient.as_ref().map(Shaped::shape) else { continue };
            ensure!(!self.frozen, Value, name, "is asked for, but the layer is frozen");
            let dtype = if got.dtype == DType::F32 { DType::F32 } else { self.extents.dtype };
            let meaning = format_args!("like {stack}, in the tokens' type or F32");
            checks::shape(name, got, Shape { dtype, ..stack_shape(stack, weights)? }, meaning)?;
        }
        Ok(())
    }

    /// From `dy` through `down` and the SwiGLU.
    fn down_dgrad(
        &self,
        stream: &CudaStream,
        dy: Operand<'_>,
        buffers: &Buffers<'_>,
        dproduct: &mut TensorMut<'_>,
        dgates: Option<&mut TensorMut<'_>>,
    ) -> Result<()> {
        let mut swiglu = Swiglu::backward(buffers.read(Product)?).row_scales(self.routing.row_gates());
        if dgates.is_some() {
            swiglu = swiglu.row_scale_grads(buffers.write(DgateParts)?);
        }
        let dgrad = GroupedGemm::dgrad(dy, self.down).groups(self.routing.groups());
        dgrad.swiglu(swiglu).run(stream, dproduct.view_mut())?;
        dgates
            .map_or(Ok(()), |out| gate_grads(stream, self.routing, buffers.read(DgateParts)?, out.view_mut()))
    }

    /// The routed rows of `x`, as the second input of a wgrad, which gathers them itself if they have 16 bits.
    fn x_for_wgrad<'t>(
        &'t self,
        stream: &CudaStream,
        x: Tensor<'t>,
        buffers: &'t Buffers<'_>,
    ) -> Result<Operand<'t>> {
        if self.extents.fp8 {
            return self.routed(stream, x, buffers, X, &[Columnwise]);
        }
        Ok(Operand::gather(x, self.routing.row_tokens()))
    }

    /// The routed rows of `tokens`, as the first input of a product. FP8 routes them in the cast. In 16 bits the
    /// product gathers, unless the blocks of the first product would share those loads: that saves more than a copy to
    /// `activation` costs.
    fn routed<'t>(
        &'t self,
        stream: &CudaStream,
        tokens: Tensor<'t>,
        buffers: &'t Buffers<'_>,
        activation: Activation,
        directions: &[Direction],
    ) -> Result<Operand<'t>> {
        let (groups, rows) = (self.routing.groups(), self.routing.row_tokens());
        if self.extents.fp8 {
            dispatch_codes(stream, tokens, self.routing, buffers.write_codes(activation, directions)?)?;
            return buffers.operand(activation, directions);
        }
        let Extents { dtype, experts, hidden, inner, .. } = self.extents;
        let expected = groups.expected_rows().unwrap_or(rows.len());
        let problem = Problem::new(
            Pass::Forward,
            dtype,
            experts,
            expected.max(1),
            2 * inner,
            hidden.next_multiple_of(8),
        );
        // Only the choice of tiles matters here, which an odd width leaves alone.
        let plan = Plan::of(&problem, &Device::of(stream.context())?);
        if plan.config().is_none_or(|config| config.cluster == 1) {
            return Ok(Operand::gather(tokens, rows));
        }
        dispatch(stream, tokens, self.routing, buffers.write(activation)?)?;
        buffers.operand(activation, directions)
    }

    /// `rows` as an input of a product, cast first to the codes of `activation` if the layer is FP8.
    fn quantized<'t>(
        &self,
        stream: &CudaStream,
        rows: Tensor<'t>,
        buffers: &'t Buffers<'_>,
        activation: Activation,
        directions: &[Direction],
    ) -> Result<Operand<'t>> {
        if !self.extents.fp8 {
            return Ok(rows.into());
        }
        fp8::cast(rows)
            .groups(self.routing.groups())
            .run(stream, buffers.write_codes(activation, directions)?)?;
        buffers.operand(activation, directions)
    }
}

/// The forward product and dgrad read rowwise codes, and wgrad reads columnwise codes.
fn directions(rowwise: bool, columnwise: bool) -> &'static [Direction] {
    match (rowwise, columnwise) {
        (true, true) => Direction::BOTH,
        (true, false) => &[Rowwise],
        (false, true) => &[Columnwise],
        (false, false) => &[],
    }
}

/// Goes through `calls` once with no launches, so that a refusal or a failed compile leaves every output alone.
fn all_or_nothing(mut calls: impl FnMut() -> Result<()>) -> Result<()> {
    warm_up(&mut calls).and_then(|()| calls())
}

fn stack_shape(argument: &'static str, weights: &Operand<'_>) -> Result<Shape> {
    match weights {
        Operand::Tensor(stack) => Ok(stack.shape()),
        Operand::Quantized(stack) => Ok(stack.layout().shape()),
        _ => Err(Error::invalid(argument, Rule::Value, "must be one stack of all experts' weights".into())),
    }
}

/// Refuses FP8 weights that lack the codes which a pass reads.
fn check_direction(argument: &'static str, weights: &Operand<'_>, direction: Direction) -> Result<()> {
    let Operand::Quantized(codes) = weights else { return Ok(()) };
    let pass = if direction == Rowwise { "forward" } else { "backward" };
    let is_there = codes.part(direction).is_some();
    ensure!(is_there, Value, argument, "has no {direction:?} codes, which the {pass} pass reads");
    Ok(())
}
