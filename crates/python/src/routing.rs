//! The sort of `fusewire-moe`, and the moves between tokens and their rows.

use std::sync::Arc;

use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::{HostTensor, Shape, ensure};
use fusewire_moe::{Combine, Routing, reference};
use fusewire_padding::zero_spare_rows;
use pyo3::prelude::*;

use crate::argument::Argument;
use crate::error::Result;
use crate::offsets::Offsets;
use crate::operation::{Operation, Place};
use crate::torch::{Element, Object};

/// Evaluates `$body` with `$Id` as the type of `$ids`.
macro_rules! with_id_type {
    ($ids:expr, $Id:ident => $body:expr) => {
        if $ids.element() == $crate::torch::Element::I32 {
            type $Id = i32;
            $body
        } else {
            type $Id = i64;
            $body
        }
    };
}
pub(crate) use with_id_type;

/// What a router gives: `[tokens, top_k]` ids and gates.
pub struct Choices {
    pub ids: Argument,
    pub gates: Argument,
}

impl Choices {
    pub fn new(operation: &Operation<'_, '_>, ids: &Object<'_>, gates: &Object<'_>) -> Result<Self> {
        Ok(Self { ids: operation.dense_input("ids", ids)?, gates: operation.input("gates", gates)? }
            .checked()?)
    }

    fn checked(self) -> fusewire_core::Result<Self> {
        let Self { ids, gates } = &self;
        let are_integers = matches!(ids.element(), Element::I32 | Element::I64);
        ensure!(are_integers, DType, "ids", "is {ids}, but must be I32 or I64");
        let agree = (ids.rows(), ids.cols()) == (gates.rows(), gates.cols());
        ensure!(agree, Shape, "gates", "is {gates}, but must have the shape of ids, which is {ids}");
        Ok(self)
    }

    pub fn tokens(&self) -> usize {
        self.ids.rows()
    }

    pub fn top_k(&self) -> usize {
        self.ids.cols()
    }

    pub fn sort(&self, stream: &CudaStream, routing: &mut Routing) -> fusewire_core::Result<()> {
        with_id_type!(self.ids, Id => routing.update_from(stream, self.ids.buffer::<Id>()?, self.gates.tensor()?))
    }

    pub fn sorted_on_cpu(&self, experts: usize) -> fusewire_core::Result<reference::Routing> {
        with_id_type!(self.ids, Id => reference::Routing::from_router(&self.ids.to_vec::<Id>()?, &self.gates.read()?, experts))
    }
}

/// The fields of `fusewire.Routing`.
type PyRouting<'py> = (Object<'py>, Object<'py>, Object<'py>, Object<'py>);

struct Parts {
    offsets: Offsets,
    choice_rows: Argument,
    row_tokens: Argument,
    row_gates: Argument,
}

impl Parts {
    fn new(
        operation: &Operation<'_, '_>,
        (row_gates, row_tokens, choice_rows, offsets): &PyRouting<'_>,
    ) -> Result<Self> {
        Ok(Self {
            offsets: Offsets::new(operation, offsets)?,
            choice_rows: operation.dense_input("choice_rows", choice_rows)?,
            row_tokens: operation.dense_input("row_tokens", row_tokens)?,
            row_gates: operation.dense_input("row_gates", row_gates)?,
        })
    }

    /// The routing must not outlive `self`.
    fn on_gpu(&self, stream: &Arc<CudaStream>) -> fusewire_core::Result<Routing> {
        let (tokens, top_k, rows) =
            (self.choice_rows.rows(), self.choice_rows.cols(), self.choice_rows.len());
        let arrays = [
            self.choice_rows.address_of::<i32>(rows)?,
            self.row_tokens.address_of::<i32>(rows)?,
            self.row_gates.address_of::<f32>(rows)?,
        ];
        // SAFETY: each array has an element for every row, and every caller drops the routing when it has launched.
        unsafe { Routing::from_raw_parts(self.offsets.groups(stream)?, tokens, top_k, arrays) }
    }

    /// All that a dispatch or a combine reads.
    fn on_cpu(&self) -> fusewire_core::Result<reference::Routing> {
        let (choice_rows, row_gates): (Vec<i32>, _) = (self.choice_rows.to_vec()?, self.row_gates.to_vec()?);
        let rows = choice_rows.len();
        for &row in &choice_rows {
            ensure!(
                (-1..rows as i64).contains(&row.into()),
                Value,
                "choice_rows",
                "has {row}, but there are {rows} rows"
            );
        }
        let mut routing = reference::Routing::new(&vec![-1; rows], &row_gates, self.choice_rows.cols(), 1)?;
        (routing.choice_rows, routing.row_gates) = (choice_rows, row_gates);
        Ok(routing)
    }
}

#[pyfunction]
pub fn sort_choices(ids: Object<'_>, gates: Object<'_>, out: PyRouting<'_>) -> Result<()> {
    let operation = Operation::on("ids", &ids)?;
    let (choices, mut out) = (Choices::new(&operation, &ids, &gates)?, Parts::new(&operation, &out)?);
    operation.run(|place| match place {
        Place::Gpu(stream) => choices.sort(stream, &mut out.on_gpu(stream)?),
        Place::Cpu => {
            let sorted = choices.sorted_on_cpu(out.offsets.count())?;
            out.offsets.write_sizes(&sorted.sizes)?;
            out.choice_rows.write_slice(&sorted.choice_rows)?;
            out.row_tokens.write_slice(&sorted.row_tokens)?;
            out.row_gates.write_slice(&sorted.row_gates)
        }
    })
}

#[pyfunction]
pub fn dispatch(x: Object<'_>, routing: PyRouting<'_>, out: Object<'_>) -> Result<()> {
    let operation = Operation::on("x", &x)?;
    let (x, routing) = (operation.input("x", &x)?, Parts::new(&operation, &routing)?);
    let mut out = operation.output("out", &out)?;
    operation.run(|place| match place {
        Place::Gpu(stream) => {
            let routing = routing.on_gpu(stream)?;
            fusewire_moe::dispatch(stream, x.tensor()?, &routing, out.tensor_mut()?)?;
            zero_spare_rows(stream, routing.groups(), out.tensor_mut()?)
        }
        Place::Cpu => {
            let mut rows = HostTensor::zeros(Shape { rows: out.rows(), ..x.shape()? });
            routing.on_cpu()?.dispatch(&x.read()?, &mut rows)?;
            out.write(&rows)
        }
    })
}

#[pyfunction]
pub fn combine(y: Object<'_>, routing: PyRouting<'_>, gated: bool, out: Object<'_>) -> Result<()> {
    let operation = Operation::on("y", &y)?;
    let (y, routing) = (operation.input("y", &y)?, Parts::new(&operation, &routing)?);
    let mut out = operation.output("out", &out)?;
    operation.run(|place| match place {
        Place::Gpu(stream) => {
            Combine::new(y.tensor()?, &routing.on_gpu(stream)?).gated(gated).run(stream, out.tensor_mut()?)
        }
        Place::Cpu => out.write(&routing.on_cpu()?.combine(&y.read()?, gated)?),
    })
}
