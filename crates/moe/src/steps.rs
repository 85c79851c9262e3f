//! The forward pass of a layer, and the steps that the backward pass shares with it.

use fusewire_core::Direction::Rowwise;
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::{Direction, Result, Tensor, TensorMut};
use fusewire_grouped_gemm::{GroupedGemm, Operand, Swiglu};

use crate::buffers::Buffers;
use crate::memory::Activation::{self, *};
use crate::quantization::{Rounding, cast_rows};
use crate::{Combine, Experts, Routing, dispatch, dispatch_codes};

/// All that a step of either pass works with.
pub(crate) struct Steps<'s> {
    pub stream: &'s CudaStream,
    pub routing: &'s Routing,
    pub experts: Experts<'s>,
    pub buffers: Buffers<'s>,
    /// How NVFP4 casts activations, `dy` and the product's gradient.
    pub roundings: [Rounding<'s>; 3],
    pub batch_invariant: bool,
    pub sm_budget: usize,
}

impl Steps<'_> {
    pub fn forward(&self, x: Tensor<'_>, y: TensorMut<'_>) -> Result<()> {
        let Self { stream, routing, experts, buffers, .. } = self;
        let units = self.through_up(self.routed(x, X, &[Rowwise])?)?;
        self.grouped(experts.down_forward(units))?.run(stream, buffers.write(Y)?)?;
        Combine::new(buffers.read(Y)?, routing).gated(false).bias(experts.down_bias).run(stream, y)
    }

    /// From the routed `x` to the units. FP8 casts them in the same epilogue where it can, to the same bytes.
    fn through_up<'t>(&'t self, x: Operand<'t>) -> Result<Operand<'t>> {
        let Self { stream, experts, buffers, .. } = self;
        let up = || {
            let swiglu = Swiglu::forward(buffers.write(Product)?).keep_saved(buffers.saves(Product));
            self.grouped(experts.up_forward(x).swiglu(self.activation(swiglu)))
        };
        let codes = || buffers.write_codes(Units, &[Rowwise]);
        if buffers.is_fp8() && up()?.plan(stream, codes()?)?.can_quantize() {
            up()?.run(stream, codes()?)?;
            return buffers.operand(Units, &[Rowwise]);
        }
        up()?.run(stream, buffers.write(Units)?)?;
        self.quantized(buffers.read(Units)?, Units, &[Rowwise])
    }

    /// Gives a product the routing's groups, and the workspace that MXFP8 and NVFP4 need.
    pub fn grouped<'t, 'l>(&'t self, product: GroupedGemm<'t, 'l>) -> Result<GroupedGemm<'t, 'l>> {
        let product = product
            .groups(self.routing.groups())
            .batch_invariant(self.batch_invariant)
            .sm_budget(self.sm_budget);
        match self.buffers.quantization().is_microscaled() {
            true => Ok(product.workspace(self.buffers.wide_bytes()?)),
            false => Ok(product),
        }
    }

    pub fn activation<'t>(&'t self, swiglu: Swiglu<'t>) -> Swiglu<'t> {
        self.experts.activation(swiglu).row_scales(self.routing.row_gates())
    }

    /// The routed rows of `tokens`, as an input of a product. In 16 bits they are copied, or else the product gathers them. FP8
    /// routes them in the cast, to these directions of the codes of `activation`.
    pub fn routed<'t>(
        &'t self,
        tokens: Tensor<'t>,
        activation: Activation,
        directions: &[Direction],
    ) -> Result<Operand<'t>> {
        let Self { stream, routing, buffers, .. } = self;
        if buffers.has(activation) && !directions.is_empty() {
            dispatch(stream, tokens, routing, buffers.write(activation)?)?;
            return buffers.operand(activation, directions);
        }
        if !buffers.quantization().casts_tokens() {
            return Ok(Operand::gather(tokens, routing.row_tokens()));
        }
        if buffers.quantization().is_microscaled() && !directions.is_empty() {
            dispatch(stream, tokens, routing, buffers.write(buffers.wide())?)?;
            return self.quantized(buffers.read(buffers.wide())?, activation, directions);
        }
        if !directions.is_empty() {
            dispatch_codes(stream, tokens, routing, buffers.write_codes(activation, directions)?)?;
        }
        buffers.operand(activation, directions)
    }

    /// `rows` as an input of a product, cast first to these directions of the codes of `activation` if the pass casts.
    pub fn quantized<'t>(
        &'t self,
        rows: Tensor<'t>,
        activation: Activation,
        directions: &[Direction],
    ) -> Result<Operand<'t>> {
        let Self { stream, routing, buffers, .. } = self;
        if !buffers.quantization().casts_tokens() {
            return Ok(rows.into());
        }
        if !directions.is_empty() {
            let [of_activations, of_dy, of_dproduct] = self.roundings;
            let rounding = match activation {
                Dy => of_dy,
                Dproduct => of_dproduct,
                _ => of_activations,
            };
            cast_rows(
                stream,
                rows,
                routing.groups(),
                rounding,
                buffers.write_codes(activation, directions)?,
            )?;
        }
        buffers.operand(activation, directions)
    }
}
