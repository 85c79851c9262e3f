//! The experts' products and their activation as calls of the grouped GEMM, whatever their form.

use fusewire_grouped_gemm::{GroupedGemm, Operand, Swiglu};

use crate::Experts;

impl<'a> Experts<'a> {
    /// `up(x) + up_bias`.
    pub(crate) fn up_forward(&self, x: Operand<'a>) -> GroupedGemm<'a, 'static> {
        let product = self.through_up(|weights| GroupedGemm::forward(x, weights));
        self.up_bias.into_iter().fold(product, GroupedGemm::bias)
    }

    pub(crate) fn up_dgrad(&self, dproduct: Operand<'a>) -> GroupedGemm<'a, 'static> {
        self.through_up(|weights| GroupedGemm::dgrad(dproduct, weights))
    }

    /// `down(units)`. The units carry their gates, which the bias must too, so the combine adds that.
    pub(crate) fn down_forward(&self, units: Operand<'a>) -> GroupedGemm<'a, 'static> {
        GroupedGemm::forward(units, self.down).transposed(self.transposed)
    }

    pub(crate) fn down_dgrad(&self, dy: Operand<'a>) -> GroupedGemm<'a, 'static> {
        GroupedGemm::dgrad(dy, self.down).transposed(self.transposed)
    }

    /// The gradient of either product's weights, from that of its output and from its input.
    pub(crate) fn wgrad(&self, dout: Operand<'a>, input: Operand<'a>) -> GroupedGemm<'a, 'static> {
        GroupedGemm::wgrad(dout, input).transposed(self.transposed)
    }

    /// The gradient of `up`, or else of a gate projection that is a tensor of its own.
    pub(crate) fn up_wgrad(
        &self,
        dproduct: Operand<'a>,
        x: Operand<'a>,
        is_up: bool,
    ) -> GroupedGemm<'a, 'static> {
        let whole = self.wgrad(dproduct, x);
        if self.gate_proj.is_some() { whole.half(is_up) } else { whole }
    }

    /// Gives either direction of a [`Swiglu`] these experts' activation.
    pub(crate) fn activation<'s>(&self, swiglu: Swiglu<'s>) -> Swiglu<'s> {
        swiglu.nonlinearity(self.nonlinearity).interleaved(self.interleaved)
    }

    fn through_up(
        &self,
        product: impl Fn(Operand<'a>) -> GroupedGemm<'a, 'static>,
    ) -> GroupedGemm<'a, 'static> {
        let product = match self.gate_proj {
            Some(gate_proj) => product(gate_proj).second_weights(self.up),
            None => product(self.up),
        };
        product.transposed(self.transposed)
    }
}
