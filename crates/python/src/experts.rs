//! The experts as an argument: one description for the kernels and for the reference.

use fusewire_core::{HostTensor, Result};
use fusewire_moe::{Experts, ExpertsBase, reference};
use pyo3::prelude::*;

use crate::activation::{Between, PyActivation};
use crate::argument::{Argument, optional};
use crate::error;
use crate::operand::{Input, PyOperand};
use crate::operation::Operation;
use crate::torch::Object;

/// `Experts` in `_native.pyi`.
#[derive(FromPyObject)]
pub struct PyExperts<'py>(
    /// How many there are.
    usize,
    /// `up` and `down`.
    (PyOperand<'py>, PyOperand<'py>),
    /// Their biases.
    (Option<Object<'py>>, Option<Object<'py>>),
    PyActivation,
    /// Whether they are transposed.
    bool,
);

pub struct Weights {
    pub count: usize,
    up: Input,
    down: Input,
    up_bias: Option<Argument>,
    down_bias: Option<Argument>,
    between: Between,
    transposed: bool,
}

impl Weights {
    pub fn new(operation: &Operation<'_, '_>, experts: &PyExperts<'_>) -> error::Result<Self> {
        let PyExperts(count, (up, down), (up_bias, down_bias), activation, transposed) = experts;
        Ok(Self {
            count: *count,
            up: Input::new(operation, "up", up)?,
            down: Input::new(operation, "down", down)?,
            up_bias: operation.optional_input("up_bias", up_bias)?,
            down_bias: operation.optional_input("down_bias", down_bias)?,
            between: Between::new(activation)?,
            transposed: *transposed,
        })
    }

    pub fn on_gpu(&self) -> Result<Experts<'_>> {
        let biases =
            [optional(&self.up_bias, Argument::tensor)?, optional(&self.down_bias, Argument::tensor)?];
        Ok(self.with_options(Experts::new(self.up.operand()?, self.down.operand()?), biases))
    }

    /// Lends `compute` the values that the weights stand for.
    pub fn on_cpu<T>(&self, compute: impl FnOnce(&reference::Experts<'_>) -> Result<T>) -> Result<T> {
        let (up, down) = (self.up.values(None)?, self.down.values(None)?);
        let biases: [Option<HostTensor>; 2] =
            [optional(&self.up_bias, Argument::read)?, optional(&self.down_bias, Argument::read)?];
        compute(
            &self.with_options(reference::Experts::new(&up, &down), biases.each_ref().map(Option::as_ref)),
        )
    }

    fn with_options<W, B>(
        &self,
        experts: ExpertsBase<W, B>,
        [up_bias, down_bias]: [Option<B>; 2],
    ) -> ExpertsBase<W, B> {
        let Between { nonlinearity, interleaved } = self.between;
        let experts = experts.nonlinearity(nonlinearity).interleaved(interleaved).transposed(self.transposed);
        let experts = up_bias.into_iter().fold(experts, ExpertsBase::up_bias);
        down_bias.into_iter().fold(experts, ExpertsBase::down_bias)
    }
}
