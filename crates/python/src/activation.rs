//! `fusewire.Activation`, as the fields that pass through PyTorch's dispatcher.

use fusewire_core::{Activation, Clamp, Nonlinearity, ensure};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::error::{Result, named};

const FUNCTIONS: &[(&str, Activation)] = &[
    ("silu", Activation::Silu),
    ("gelu", Activation::GeluErf),
    ("gelu_tanh", Activation::Gelu),
    ("quick_gelu", Activation::QuickGelu),
    ("relu", Activation::Relu),
    ("relu2", Activation::SquaredRelu),
    ("sigmoid", Activation::Sigmoid),
];

/// Whether there is a gate, and whether it is interleaved.
const GATES: &[(&str, (bool, bool))] =
    &[("halves", (true, false)), ("interleaved", (true, true)), ("none", (false, false))];

/// The function, the gate, and the fields of a clamp if there is one.
pub type PyActivation = (PyBackedStr, PyBackedStr, Option<[f32; 4]>);

/// What lies between the two products.
#[derive(Clone, Copy)]
pub struct Between {
    pub nonlinearity: Nonlinearity,
    pub interleaved: bool,
}

impl Between {
    pub fn new((function, gate, clamp): &PyActivation) -> fusewire_core::Result<Self> {
        let (function, (is_gated, interleaved)) =
            (named("function", function, FUNCTIONS)?, named("gate", gate, GATES)?);
        let nonlinearity = match *clamp {
            None if is_gated => Nonlinearity::Gated(function),
            None => Nonlinearity::Plain(function),
            Some([limit, alpha, offset, after]) => {
                let is_swiglu = is_gated && function == Activation::Silu;
                ensure!(
                    is_swiglu,
                    Value,
                    "clamp",
                    "needs a gated silu, but the function is {function:?} and the gate {gate}"
                );
                Nonlinearity::ClampedSwiglu(
                    Clamp::new(limit).alpha(alpha).offset(offset).after_activation(after != 0.0),
                )
            }
        };
        nonlinearity.check()?;
        Ok(Self { nonlinearity, interleaved })
    }
}

/// The unit that comes of each gate and up value, in FP64. It is how a model's own code is compared with ours.
#[pyfunction]
pub fn units(activation: PyActivation, gate: Vec<f64>, up: Vec<f64>) -> Result<Vec<f64>> {
    let Between { nonlinearity, .. } = Between::new(&activation)?;
    Ok(gate.into_iter().zip(up).map(|(gate, up)| nonlinearity.unit(gate, up).value).collect())
}
