//! The expert layer: its checks, and the two passes as calls of the family crates.
//!
//! A gate multiplies its expert's units, and not its output. The sum is the same, and the gate's gradient then
//! needs nothing that the SwiGLU's does not, so the experts' outputs are not saved.

use std::sync::Arc;

use fusewire_core::cudarc::driver::{CudaSlice, CudaStream};
use fusewire_core::kernel::Call;
use fusewire_core::{
    Buffer, BufferMut, DType, Device, Error, Result, Rule, Shape, Shaped, Tensor, TensorMut, View, ViewMut,
    ensure, warm_up,
};
use fusewire_grouped_gemm::{Config, GroupedGemm, Operand, Pass, Problem, Swiglu};

use crate::gate_grads::gate_grads;
use crate::gradients::Up;
use crate::memory::{Backward, Codes, Extents, Forward, Memory, Saved};
use crate::{Combine, Gradients, Routing, dispatch, fp8};

/// SwiGLU experts under a routing. It only borrows, so make one for each step.
///
/// `up` is `[experts * 2 * inner, hidden]`, with each expert's `a` rows above its `b` rows, and `down` is
/// `[experts * hidden, inner]`. Both are BF16 or both F16, and the tokens are of that type. Or both are
/// [FP8](crate::quantize_weights); the tokens are then BF16, and are cast to E4M3 in 1x128 blocks before each product.
///
/// The passes use two buffers of bytes, which start at multiples of 16. `saved` carries activations from the forward pass to the backward pass. The
/// workspace carries nothing, so the layers of a model can share one.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a> {
    routing: &'a Routing,
    up: Operand<'a>,
    down: Operand<'a>,
    extents: Extents,
    memory: Memory,
}

impl<'a> Layer<'a> {
    /// Checks the weights against each other and the routing.
    pub fn new(
        routing: &'a Routing,
        up: impl Into<Operand<'a>>,
        down: impl Into<Operand<'a>>,
    ) -> Result<Self> {
        let (up, down, experts) = (up.into(), down.into(), routing.groups().count());
        let (up_shape, down_shape) = (stack_shape("up", &up)?, stack_shape("down", &down)?);
        let (hidden, inner) = check_stacks(up_shape, down_shape, experts)?;
        for (name, stack, shape) in [("up", &up, up_shape), ("down", &down, down_shape)] {
            match stack {
                Operand::Quantized(codes) => fp8::check_weights(name, codes.layout(), experts)?,
                _ => shape.must_hold(name, &[DType::BF16, DType::F16])?,
            }
        }
        let fp8 = matches!(up, Operand::Quantized(_));
        let dtype = if fp8 { DType::BF16 } else { up_shape.dtype };
        let extents = Extents { rows: routing.choice_rows().len(), experts, hidden, inner, dtype, fp8 };
        Ok(Self { routing, up, down, extents, memory: Memory::new(&extents)? })
    }

    /// The bytes of `saved`.
    pub fn saved_len(&self) -> usize {
        self.memory.saved_len
    }

    /// The bytes of the workspace.
    pub fn workspace_len(&self) -> usize {
        self.memory.workspace_len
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
        let mut call = Call::new(stream)?;
        let Forward { mut x_codes, mut product, mut units, mut unit_codes, mut y_rows } =
            self.memory.forward(&mut call, saved.into(), workspace.into())?;
        let (groups, gates) = (self.routing.groups(), self.routing.row_gates());

        all_or_nothing(|| {
            let x = self.routed(stream, x, &mut x_codes, &mut y_rows)?;
            let swiglu = Swiglu::forward(product.view_mut()).row_scales(gates);
            GroupedGemm::forward(x, self.up).groups(groups).swiglu(swiglu).run(stream, units.view_mut())?;

            let units = self.quantized(stream, units.view(), &mut unit_codes)?;
            GroupedGemm::forward(units, self.down).groups(groups).run(stream, y_rows.view_mut())?;
            Combine::new(y_rows.view(), self.routing).gated(false).run(stream, y.view_mut())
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
        let Gradients { mut dx, mut dgates, up, mut ddown, accumulate } = gradients;
        self.check_tokens([("x", x.shape()), ("dy", dy.shape()), ("dx", dx.shape())])?;
        self.check_gradient("ddown", ddown.shape(), &self.down)?;
        let mut call = Call::new(stream)?;
        let (Saved { x_codes, product, units }, written) =
            self.memory.backward(&mut call, saved.into(), workspace.into())?;
        let Backward { mut dy_codes, dproduct, mut dproduct_codes, mut dgate_parts, mut dx_rows } = written;
        let (mut dproduct, mut dup) = match up {
            Up::Weights(dup) => {
                self.check_gradient("dup", dup.shape(), &self.up).map(|()| (dproduct, Some(dup)))?
            }
            Up::Product(given) => {
                given.shape().must_be("dproduct", dproduct.shape()).map(|()| (given, None))?
            }
        };
        let (groups, gates) = (self.routing.groups(), self.routing.row_gates());
        let wgrad = |dy: Operand<'_>, x: Operand<'_>, out: TensorMut<'_>| {
            GroupedGemm::wgrad(dy, x).groups(groups).accumulate(accumulate).run(stream, out)
        };

        all_or_nothing(|| {
            let dy = self.routed(stream, dy, &mut dy_codes, &mut dx_rows)?;
            let swiglu = Swiglu::backward(product).row_scales(gates).row_scale_grads(dgate_parts.view_mut());
            GroupedGemm::dgrad(dy, self.down)
                .groups(groups)
                .swiglu(swiglu)
                .run(stream, dproduct.view_mut())?;
            gate_grads(stream, self.routing, dgate_parts.view(), dgates.view_mut())?;
            wgrad(dy, units, ddown.view_mut())?;

            let dproduct = self.quantized(stream, dproduct.view(), &mut dproduct_codes)?;
            GroupedGemm::dgrad(dproduct, self.up).groups(groups).run(stream, dx_rows.view_mut())?;
            Combine::new(dx_rows.view(), self.routing).gated(false).run(stream, dx.view_mut())?;
            let x = x_codes.unwrap_or_else(|| Operand::gather(x, self.routing.row_tokens()));
            dup.as_mut().map_or(Ok(()), |dup| wgrad(dproduct, x, dup.view_mut()))
        })
    }

    /// The product that [`Gradients::deferring_up`] left, to be run into `dup`. It is in 16 bits, for an FP8 layer too.
    pub fn up_wgrad<'t>(&self, x: Tensor<'t>, dproduct: Tensor<'t>) -> GroupedGemm<'t, 'static>
    where
        'a: 't,
    {
        GroupedGemm::wgrad(dproduct, Operand::gather(x, self.routing.row_tokens()))
            .groups(self.routing.groups())
    }

    fn check_gradient(&self, name: &'static str, gradient: Shape, weights: &Operand<'_>) -> Result<()> {
        gradient.must_hold(name, &[self.extents.dtype, DType::F32])?;
        gradient.must_be(name, Shape { dtype: gradient.dtype, ..stack_shape(name, weights)? })
    }

    fn check_tokens<const N: usize>(&self, tensors: [(&'static str, Shape); N]) -> Result<()> {
        let wanted = Shape::new(self.extents.dtype, self.routing.tokens(), self.extents.hidden);
        tensors.into_iter().try_for_each(|(name, shape)| shape.must_be(name, wanted))
    }

    /// The routed rows of `tokens`, as the first input of a product. FP8 gathers them in the cast. In 16 bits the
    /// product does, unless its blocks would share those loads: that saves more than a copy to `spare` costs.
    fn routed<'t>(
        &'t self,
        stream: &CudaStream,
        tokens: Tensor<'t>,
        codes: &'t mut Codes<'_>,
        spare: &'t mut TensorMut<'_>,
    ) -> Result<Operand<'t>> {
        let (groups, rows) = (self.routing.groups(), self.routing.row_tokens());
        if let Some(codes) = codes {
            let cast = fp8::cast(tokens).groups(groups).gather(rows);
            return cast.run(stream, codes.view_mut()).map(|()| codes.view().into());
        }
        let Extents { dtype, experts, hidden, inner, .. } = self.extents;
        let expected = groups.expected_rows().unwrap_or(rows.len());
        let problem = Problem::new(Pass::Forward, dtype, experts, expected, 2 * inner, hidden);
        if Config::choose(&problem, &Device::of(stream.context())?).cluster == 1 {
            return Ok(Operand::gather(tokens, rows));
        }
        dispatch(stream, tokens, self.routing, spare.view_mut())?;
        Ok(spare.view().into())
    }

    /// `rows` as an input of a product, cast first if the layer is FP8.
    fn quantized<'t>(
        &self,
        stream: &CudaStream,
        rows: Tensor<'t>,
        codes: &'t mut Codes<'_>,
    ) -> Result<Operand<'t>> {
        let Some(codes) = codes else { return Ok(rows.into()) };
        fp8::cast(rows).groups(self.routing.groups()).run(stream, codes.view_mut())?;
        Ok(codes.view().into())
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

/// Returns `hidden` and `inner`.
pub(crate) fn check_stacks(up: Shape, down: Shape, experts: usize) -> Result<(usize, usize)> {
    let (hidden, inner) = (up.cols, down.cols);
    ensure!(down.dtype == up.dtype, DType, "down", "is {down}, but up is {up}: they have one type");
    for (name, stack, each) in [("up", up, 2 * inner), ("down", down, hidden)] {
        ensure!(
            stack.rows == experts * each,
            Shape,
            name,
            "is {stack}, but {experts} experts of hidden {hidden} and inner {inner} need {} rows",
            experts * each
        );
    }
    Ok((hidden, inner))
}
