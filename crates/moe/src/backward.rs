//! The backward pass of a layer, step by step, in the order of [`memory`](crate::memory)'s table.

use fusewire_core::Direction::{Columnwise, Rowwise};
use fusewire_core::{Direction, Result, Tensor, TensorMut, View, ViewMut};
use fusewire_grouped_gemm::{GroupedGemm, Operand, Swiglu};

use crate::bias_grads::BiasGrads;
use crate::gate_grads::gate_grads;
use crate::memory::Activation::*;
use crate::steps::Steps;
use crate::{Combine, Gradients, WeightsMut};

/// A pass whose arguments have been checked.
pub(crate) struct Backward<'s, 'g> {
    steps: Steps<'s>,
    x: Tensor<'s>,
    dy: Tensor<'s>,
    out: &'s mut Gradients<'g>,
    dgates: Option<TensorMut<'g>>,
    needs: Needs,
}

/// What the gradients that are asked for need of `down`'s dgrad and its epilogue.
#[derive(Clone, Copy)]
struct Needs {
    dgrad: bool,
    /// The product's gradient, for `up`'s dgrad and wgrad.
    dproduct: &'static [Direction],
    units: bool,
    dgates: bool,
}

impl<'s, 'g> Backward<'s, 'g> {
    pub fn new(steps: Steps<'s>, x: Tensor<'s>, dy: Tensor<'s>, out: &'s mut Gradients<'g>) -> Result<Self> {
        let needs = Needs {
            dgrad: out.need_down_dgrad(),
            dproduct: directions(out.dx.is_some(), out.need_up_wgrad()),
            units: out.ddown.is_some(),
            dgates: out.dgates.is_some(),
        };
        let dgates = out.dgates.take().map(|dgates| dgates.into_tensor(steps.routing)).transpose()?;
        let mut pass = Self { steps, x, dy, out, dgates, needs };
        if !pass.can_fuse_casts()? {
            pass.steps.buffers.separate_casts();
        }
        Ok(pass)
    }

    pub fn run(&mut self) -> Result<()> {
        let Self { steps, x, dy, out, dgates, needs } = self;
        let (Steps { stream, routing, experts, buffers, .. }, accumulate) = (&*steps, out.accumulate);
        let wgrad = |product: GroupedGemm<'_, '_>, out: &mut WeightsMut<'_>| {
            out.write(stream, steps.grouped(product)?.accumulate(accumulate))
        };
        let dbias = |pass: BiasGrads<'_>, out: &mut Option<TensorMut<'_>>| {
            pass.run(stream, routing, out.as_mut().map(ViewMut::view_mut), accumulate)
        };

        let routed_dy = steps.routed(*dy, Dy, directions(needs.dgrad, needs.units))?;
        let dproduct = through_down(steps, *needs, routed_dy, &mut out.dproduct)?;
        if let Some(dproduct) = dproduct {
            dbias(BiasGrads::of_up(dproduct), &mut out.dup_bias)?;
        }
        dbias(down_bias_grads(steps, *dy, needs.dgates)?, &mut out.ddown_bias)?;
        if let Some(dgates) = dgates {
            gate_grads(stream, routing, buffers.read(DgateParts)?, dgates.view_mut())?;
        }
        if let Some(ddown) = &mut out.ddown {
            let units = match buffers.fuses_casts() {
                true => buffers.operand(UnitsAgain, &[Columnwise])?,
                false => steps.quantized(buffers.read(UnitsAgain)?, UnitsAgain, &[Columnwise])?,
            };
            wgrad(experts.wgrad(routed_dy, units), ddown)?;
        }

        let dproduct = match dproduct {
            Some(rows) => steps.quantized(rows, Dproduct, needs.dproduct)?,
            None => buffers.operand(Dproduct, needs.dproduct)?,
        };
        if needs.dproduct.contains(&Columnwise) {
            let x = steps.routed(*x, XAgain, &[Columnwise])?;
            for (out, is_up) in [(&mut out.dgate_proj, false), (&mut out.dup, true)] {
                out.iter_mut().try_for_each(|out| wgrad(experts.up_wgrad(dproduct, x, is_up), out))?;
            }
        }
        if let Some(dx) = &mut out.dx {
            steps.grouped(experts.up_dgrad(dproduct))?.run(stream, buffers.write(Dx)?)?;
            Combine::new(buffers.read(Dx)?, routing).gated(false).run(stream, dx.view_mut())?;
        }
        Ok(())
    }

    /// Whether the epilogue of `down`'s dgrad can write the codes, and nothing else wants their values in 16 bits.
    fn can_fuse_casts(&self) -> Result<bool> {
        let (Self { steps, needs, out, .. }, buffers) = (self, &self.steps.buffers);
        if !buffers.is_fp8() || !needs.dgrad || out.dproduct.is_some() || out.dup_bias.is_some() {
            return Ok(false);
        }
        let dgrad = down_dgrad(steps, *needs, buffers.operand(Dy, &[Rowwise])?)?;
        Ok(dgrad.plan(steps.stream, buffers.write_codes(Dproduct, needs.dproduct)?)?.can_quantize())
    }
}

/// From `dy` through `down` and the activation. Returns the product's gradient where that is written in 16 bits: to
/// `given`, or else to the workspace.
fn through_down<'t>(
    steps: &'t Steps<'_>,
    needs: Needs,
    dy: Operand<'t>,
    given: &'t mut Option<TensorMut<'_>>,
) -> Result<Option<Tensor<'t>>> {
    let Steps { stream, routing, buffers, .. } = steps;
    if !needs.dgrad {
        if needs.units {
            let swiglu = steps.activation(Swiglu::backward(buffers.read(Product)?));
            swiglu.run_units(stream, routing.groups(), buffers.write(UnitsAgain)?)?;
        }
        return Ok(None);
    }
    let dgrad = down_dgrad(steps, needs, dy)?;
    match given {
        Some(given) => dgrad.run(stream, given.view_mut()).map(|()| Some(View::view(&*given))),
        None if buffers.fuses_casts() => {
            dgrad.run(stream, buffers.write_codes(Dproduct, needs.dproduct)?).map(|()| None)
        }
        None => dgrad.run(stream, buffers.write(Dproduct)?).and_then(|()| buffers.read(Dproduct).map(Some)),
    }
}

fn down_dgrad<'t>(steps: &'t Steps<'_>, needs: Needs, dy: Operand<'t>) -> Result<GroupedGemm<'t, 'static>> {
    let Steps { experts, buffers, .. } = steps;
    let mut swiglu = steps.activation(Swiglu::backward(buffers.read(Product)?));
    if needs.dgates {
        let [of_units, _] = buffers.dgate_parts();
        swiglu = swiglu.row_scale_grads(buffers.write_columns(DgateParts, of_units)?);
    }
    if needs.units && buffers.fuses_casts() {
        swiglu = swiglu.unit_codes(buffers.write_codes(UnitsAgain, &[Columnwise])?);
    } else if needs.units {
        swiglu = swiglu.units(buffers.write(UnitsAgain)?);
    }
    steps.grouped(experts.down_dgrad(dy).swiglu(swiglu))
}

/// The one pass over `dy` that the down projection's bias takes, for its own gradient and for its parts of the gates'.
fn down_bias_grads<'t>(steps: &'t Steps<'_>, dy: Tensor<'t>, wants_dgates: bool) -> Result<BiasGrads<'t>> {
    let Some(bias) = steps.experts.down_bias.filter(|_| wants_dgates) else {
        return Ok(BiasGrads::of_down(dy, None));
    };
    let [_, of_bias] = steps.buffers.dgate_parts();
    Ok(BiasGrads::of_down(dy, Some((bias, steps.buffers.write_columns(DgateParts, of_bias)?))))
}

/// Dgrad reads rowwise codes, and wgrad reads columnwise codes.
fn directions(rowwise: bool, columnwise: bool) -> &'static [Direction] {
    match (rowwise, columnwise) {
        (true, true) => Direction::BOTH,
        (true, false) => &[Rowwise],
        (false, true) => &[Columnwise],
        (false, false) => &[],
    }
}
