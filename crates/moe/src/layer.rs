//! The expert layer: its checks, and the two passes as calls of the family crates.
//!
//! A gate multiplies its expert's units, and not its output. The sum is the same, and the gate's gradient then
//! needs nothing that the SwiGLU's does not, so the experts' outputs are not saved.

use std::sync::Arc;

use fusewire_core::Direction::{Columnwise, Rowwise};
use fusewire_core::cudarc::driver::{CudaSlice, CudaStream};
use fusewire_core::{
    Buffer, BufferMut, Device, Direction, Result, Shape, Shaped, Tensor, TensorMut, View, ViewMut, ensure,
    warm_up,
};
use fusewire_grouped_gemm::{GroupedGemm, Operand, Pass, Plan, Problem, Swiglu};

use crate::bias_grads::BiasGrads;
use crate::buffers::{Buffers, Saved};
use crate::gate_grads::gate_grads;
use crate::memory::Activation::{self, *};
use crate::memory::{Extents, Home, Memory, Sizes};
use crate::{
    Combine, Experts, ExpertsConfig, Gradients, Routing, WeightsMut, checks, dispatch, dispatch_codes, fp8,
};

/// [`Experts`] under a routing. It only borrows, so make one for each step.
///
/// The tokens have the weights' type. Where the weights are [FP8](crate::quantize_weights), the tokens are BF16, and are
/// cast to E4M3 in 1x128 blocks before each product.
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
    frozen: bool,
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
        Ok(Self { routing, experts, config, extents, sizes: Sizes::new(&extents)?, frozen: false })
    }

    /// Says that the experts are not trained. The forward pass then saves nothing for a wgrad, so both buffers can be
    /// shorter, and the backward pass refuses the weights' gradients. Both passes of a step must have the same setting.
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
        let experts @ Experts { gate_proj, up, down, .. } = &self.experts;
        for (name, weights) in [("gate_proj", *gate_proj), ("up", Some(*up)), ("down", Some(*down))] {
            self.check_codes(name, weights, true)?;
        }
        let buffers = self.bind(stream, Saved::Written(saved.into()), workspace.into())?;
        let groups = self.routing.groups();

        all_or_nothing(|| {
            let x = self.routed(stream, x, &buffers, X, &[Rowwise])?;
            let swiglu = self.activation(Swiglu::forward(buffers.write(Product)?));
            experts.up_forward(x).groups(groups).swiglu(swiglu).run(stream, buffers.write(Units)?)?;

            let directions = directions(true, !self.frozen);
            let units = self.quantized(stream, buffers.read(Units)?, &buffers, Units, directions)?;
            experts.down_forward(units).groups(groups).run(stream, buffers.write(Y)?)?;
            Combine::new(buffers.read(Y)?, self.routing)
                .gated(false)
                .bias(experts.down_bias)
                .run(stream, y.view_mut())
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
        let (runs_down_dgrad, runs_up_wgrad) = (gradients.need_down_dgrad(), gradients.need_up_wgrad());
        self.check_tokens([("x", x.shape()), ("dy", dy.shape())])?;
        self.check_gradients(&gradients)?;
        let Gradients {
            mut dx,
            dgates,
            dproduct,
            mut dup,
            mut dgate_proj,
            mut ddown,
            mut dup_bias,
            mut ddown_bias,
            accumulate,
        } = gradients;
        let mut dgates = dgates.map(|dgates| dgates.into_tensor(self.routing)).transpose()?;
        let buffers = self.bind(stream, Saved::Read(saved.into()), workspace.into())?;
        let mut dproduct = dproduct.map_or_else(|| buffers.write(Dproduct), Ok)?;
        let (experts, groups) = (&self.experts, self.routing.groups());
        let wgrad = |product: GroupedGemm<'_, '_>, out: &mut WeightsMut<'_>| {
            out.write(stream, product.groups(groups).accumulate(accumulate))
        };
        let dbias = |pass: BiasGrads<'_>, out: &mut Option<TensorMut<'_>>| {
            pass.run(stream, self.routing, out.as_mut().map(ViewMut::view_mut), accumulate)
        };

        all_or_nothing(|| {
            if runs_down_dgrad || ddown.is_some() {
                let dy =
                    self.routed(stream, dy, &buffers, Dy, directions(runs_down_dgrad, ddown.is_some()))?;
                if let Some(ddown) = &mut ddown {
                    wgrad(experts.wgrad(dy, buffers.operand(Units, &[Columnwise])?), ddown)?;
                }
                if runs_down_dgrad {
                    self.down_dgrad(stream, dy, &buffers, &mut dproduct, dgates.is_some())?;
                }
            }
            dbias(BiasGrads::of_up(dproduct.view()), &mut dup_bias)?;
            dbias(self.down_bias_grads(dy, &buffers, dgates.is_some())?, &mut ddown_bias)?;
            if let Some(dgates) = &mut dgates {
                gate_grads(stream, self.routing, buffers.read(DgateParts)?, dgates.view_mut())?;
            }
            if dx.is_none() && !runs_up_wgrad {
                return Ok(());
            }

            let directions = directions(dx.is_some(), runs_up_wgrad);
            let dproduct = self.quantized(stream, dproduct.view(), &buffers, Dproduct, directions)?;
            if runs_up_wgrad {
                let x = self.x_for_wgrad(stream, x, &buffers)?;
                for (out, is_up) in [(&mut dgate_proj, false), (&mut dup, true)] {
                    out.iter_mut().try_for_each(|out| wgrad(experts.up_wgrad(dproduct, x, is_up), out))?;
                }
            }
            if let Some(dx) = &mut dx {
                experts.up_dgrad(dproduct).groups(groups).run(stream, buffers.write(Dx)?)?;
                Combine::new(buffers.read(Dx)?, self.routing).gated(false).run(stream, dx.view_mut())?;
            }
            Ok(())
        })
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
        gradients.check_parameters(&self.config, self.frozen)
    }

    /// Refuses FP8 weights that lack the codes which a pass reads.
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
        let direction = if is_forward == self.config.transposed { Columnwise } else { Rowwise };
        let pass = if is_forward { "forward" } else { "backward" };
        let is_there = codes.iter().all(|codes| codes.part(direction).is_some());
        ensure!(is_there, Value, argument, "has no {direction:?} codes, which the {pass} pass reads");
        Ok(())
    }

    /// From `dy` through `down` and the SwiGLU.
    fn down_dgrad(
        &self,
        stream: &CudaStream,
        dy: Operand<'_>,
        buffers: &Buffers<'_>,
        dproduct: &mut TensorMut<'_>,
        wants_dgates: bool,
    ) -> Result<()> {
        let mut swiglu = self.activation(Swiglu::backward(buffers.read(Product)?));
        if wants_dgates {
            let [of_units, _] = self.extents.dgate_parts();
            swiglu = swiglu.row_scale_grads(buffers.write_columns(DgateParts, of_units)?);
        }
        let dgrad = self.experts.down_dgrad(dy).groups(self.routing.groups());
        dgrad.swiglu(swiglu).run(stream, dproduct.view_mut())
    }

    /// The one pass over `dy` that the down projection's bias takes, for its own gradient and for its parts of the gates'.
    fn down_bias_grads<'t>(
        &'t self,
        dy: Tensor<'t>,
        buffers: &'t Buffers<'_>,
        wants_dgates: bool,
    ) -> Result<BiasGrads<'t>> {
        let Some(bias) = self.experts.down_bias.filter(|_| wants_dgates) else {
            return Ok(BiasGrads::of_down(dy, None));
        };
        let [_, of_bias] = self.extents.dgate_parts();
        Ok(BiasGrads::of_down(dy, Some((bias, buffers.write_columns(DgateParts, of_bias)?))))
    }

    fn activation<'t>(&'t self, swiglu: Swiglu<'t>) -> Swiglu<'t> {
        self.experts.activation(swiglu).row_scales(self.routing.row_gates())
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
        let Extents { dtype, experts, hidden, width, .. } = self.extents;
        let expected = groups.expected_rows().unwrap_or(rows.len());
        let problem =
            Problem::new(Pass::Forward, dtype, experts, expected.max(1), width, hidden.next_multiple_of(8));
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
