//! The transforms of `fusewire-hadamard`.

use fusewire_core::Direction;
use fusewire_hadamard::{Fwht, FwhtOptions, Rht, reference};
use pyo3::prelude::*;

use crate::argument::{Argument, optional};
use crate::error::Result;
use crate::operation::{Operation, Place};
use crate::torch::Object;

#[pyfunction]
pub fn fwht(
    x: Object<'_>,
    size: usize,
    scale: f32,
    signs: Option<Object<'_>>,
    inverse: bool,
    out: Object<'_>,
) -> Result<()> {
    let operation = Operation::on("x", &x)?;
    let (x, signs) = (operation.input("x", &x)?, operation.optional_input("signs", &signs)?);
    let (mut out, options) = (operation.output("out", &out)?, FwhtOptions::new(size).scale(scale));
    let options = if inverse { options.inverse() } else { options };
    operation.run(|place| match place {
        Place::Gpu(stream) => {
            let signs = optional(&signs, Argument::buffer::<f32>)?;
            signs
                .into_iter()
                .fold(Fwht::new(x.tensor()?, options), Fwht::signs)
                .run(stream, out.tensor_mut()?)
        }
        Place::Cpu => {
            out.write(&reference::fwht(&x.read()?, options, optional(&signs, Argument::to_vec)?.as_deref())?)
        }
    })
}

#[pyfunction]
pub fn rht(x: Object<'_>, columnwise: bool, signs: u16, inverse: bool, out: Object<'_>) -> Result<()> {
    let operation = Operation::on("x", &x)?;
    let (x, mut out) = (operation.input("x", &x)?, operation.output("out", &out)?);
    let direction = if columnwise { Direction::Columnwise } else { Direction::Rowwise };
    operation.run(|place| match place {
        Place::Gpu(stream) => {
            let transform = if inverse { Rht::inverse } else { Rht::new };
            transform(x.tensor()?, direction).signs(signs).run(stream, out.tensor_mut()?)
        }
        Place::Cpu if inverse => {
            out.write(&reference::inverse_rht(&x.read()?, direction, signs, out.shape()?)?)
        }
        Place::Cpu => out.write(&reference::rht(&x.read()?, direction, signs)?),
    })
}
