//! `fusewire-padding`. Spare rows of every output are zeros.

use fusewire_core::{HostTensor, Shaped};
use fusewire_padding::{self as padding, reference, zero_spare_rows};
use pyo3::prelude::*;

use crate::error::Result;
use crate::offsets::Offsets;
use crate::operation::{Operation, Place};
use crate::torch::Object;

#[pyfunction]
pub fn padded_capacity(rows: usize, groups: usize, multiple: usize) -> Result<usize> {
    Ok(padding::padded_capacity(rows, groups, multiple)?)
}

#[pyfunction]
pub fn pad_groups(
    x: Object<'_>,
    offsets: Object<'_>,
    multiple: usize,
    out: Object<'_>,
    padded_offsets: Object<'_>,
) -> Result<()> {
    let operation = Operation::on("x", &x)?;
    let (x, offsets) = (operation.input("x", &x)?, Offsets::new(&operation, &offsets)?);
    let (mut out, mut padded) = (operation.output("out", &out)?, Offsets::new(&operation, &padded_offsets)?);
    operation.run(|place| match place {
        Place::Gpu(stream) => {
            let (groups, mut padded) = (offsets.groups(stream)?, padded.groups(stream)?);
            padding::pad_groups(stream, x.tensor()?, &groups, multiple, out.tensor_mut()?, &mut padded)?;
            zero_spare_rows(stream, &padded, out.tensor_mut()?)
        }
        Place::Cpu => {
            let mut rows = HostTensor::zeros(out.shape()?);
            padded.write_sizes(&reference::pad_groups(
                &x.read()?,
                &offsets.sizes(x.rows())?,
                multiple,
                &mut rows,
            )?)?;
            out.write(&rows)
        }
    })
}

#[pyfunction]
pub fn unpad_groups(x: Object<'_>, offsets: Object<'_>, multiple: usize, out: Object<'_>) -> Result<()> {
    let operation = Operation::on("x", &x)?;
    let (x, offsets) = (operation.input("x", &x)?, Offsets::new(&operation, &offsets)?);
    let mut out = operation.output("out", &out)?;
    operation.run(|place| match place {
        Place::Gpu(stream) => {
            let groups = offsets.groups(stream)?;
            padding::unpad_groups(stream, x.tensor()?, &groups, multiple, out.tensor_mut()?)?;
            zero_spare_rows(stream, &groups, out.tensor_mut()?)
        }
        Place::Cpu => {
            let mut rows = HostTensor::zeros(out.shape()?);
            reference::unpad_groups(&x.read()?, &offsets.sizes(rows.shape().rows)?, multiple, &mut rows)?;
            out.write(&rows)
        }
    })
}
