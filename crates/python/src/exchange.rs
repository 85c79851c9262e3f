//! Both sides of an exchange between ranks. Plans are I32 vectors, and packets are rows of bytes.

use fusewire_core::{HostTensor, Rule};
use fusewire_moe::reference;
use pyo3::prelude::*;

use crate::argument::Argument;
use crate::error::Result;
use crate::operation::{Operation, Place};
use crate::routing::{Choices, with_id_type};
use crate::torch::{Element, Object};

#[pyclass(frozen)]
pub struct Exchange(fusewire_moe::Exchange);

#[pymethods]
impl Exchange {
    /// `sizes` are the ranks, the experts, `top_k` and `hidden`.
    #[new]
    fn new(sizes: [usize; 4], dtype: Object<'_>, fp8: bool, capacity: Option<usize>) -> Result<Self> {
        let (Element::Float(dtype), [ranks, experts, top_k, hidden]) = (Element::of("x", &dtype)?, sizes)
        else {
            return Err(
                fusewire_core::Error::invalid("x", Rule::DType, "must be floating-point".into()).into()
            );
        };
        let exchange = fusewire_moe::Exchange::new(ranks, experts, top_k, hidden, dtype)?;
        let exchange = if fp8 { exchange.fp8()? } else { exchange };
        Ok(Self(capacity.map_or(Ok(exchange), |capacity| exchange.capacity(capacity))?))
    }

    fn packet_len(&self) -> usize {
        self.0.packet_len()
    }

    fn plan_len(&self, tokens: usize) -> usize {
        self.0.plan_len(tokens)
    }

    fn plan(&self, ids: Object<'_>, plan: Object<'_>) -> Result<()> {
        let operation = Operation::on("ids", &ids)?;
        let (ids, mut plan) = (operation.dense_input("ids", &ids)?, operation.output("plan", &plan)?);
        operation.run(|place| {
            with_id_type!(ids, Id => match place {
                Place::Gpu(stream) => self.0.plan(stream, ids.buffer::<Id>()?, plan.buffer_mut()?),
                Place::Cpu => plan.write_slice(&self.on_cpu().plan(&ids.to_vec::<Id>()?)?),
            })
        })
    }

    fn pack(
        &self,
        x: Object<'_>,
        ids: Object<'_>,
        gates: Object<'_>,
        plan: Object<'_>,
        packets: Object<'_>,
    ) -> Result<()> {
        let operation = Operation::on("x", &x)?;
        let (x, Choices { ids, gates }) =
            (operation.input("x", &x)?, Choices::new(&operation, &ids, &gates)?);
        let (plan, mut packets) =
            (operation.dense_input("plan", &plan)?, operation.output("packets", &packets)?);
        operation.run(|place| {
            with_id_type!(ids, Id => match place {
                Place::Gpu(stream) => {
                    let (ids, gates) = (ids.buffer::<Id>()?, gates.tensor()?);
                    self.0.pack(stream, x.tensor()?, ids, gates, plan.buffer()?, packets.buffer_mut()?)
                }
                Place::Cpu => {
                    let (ids, mut bytes) = (ids.to_vec::<Id>()?, vec![0; packets.len()]);
                    self.on_cpu().pack(&x.read()?, &ids, &gates.read()?, &plan.to_vec()?, &mut bytes)?;
                    packets.write_slice(&bytes)
                }
            })
        })
    }

    fn unpack(
        &self,
        packets: Object<'_>,
        x: Option<Object<'_>>,
        ids: Object<'_>,
        gates: Object<'_>,
    ) -> Result<()> {
        let operation = Operation::on("packets", &packets)?;
        let (packets, mut x) =
            (operation.dense_input("packets", &packets)?, operation.optional_output("x", &x)?);
        let (mut ids, mut gates) = (operation.output("ids", &ids)?, operation.output("gates", &gates)?);
        operation.run(|place| match place {
            Place::Gpu(stream) => {
                let x = x.as_mut().map(Argument::tensor_mut).transpose()?;
                self.0.unpack(stream, packets.buffer()?, x, ids.buffer_mut()?, gates.tensor_mut()?)
            }
            Place::Cpu => {
                let (tokens, their_ids, their_gates) = self.on_cpu().unpack(&packets.to_vec()?)?;
                x.iter_mut().try_for_each(|x| x.write(&tokens))?;
                ids.write_slice(&their_ids).and_then(|()| gates.write(&their_gates))
            }
        })
    }

    fn spread(&self, dy: Object<'_>, plan: Object<'_>, out: Object<'_>) -> Result<()> {
        let operation = Operation::on("dy", &dy)?;
        let (dy, plan) = (operation.input("dy", &dy)?, operation.dense_input("plan", &plan)?);
        let mut out = operation.output("out", &out)?;
        operation.run(|place| match place {
            Place::Gpu(stream) => self.0.spread(stream, dy.tensor()?, plan.buffer()?, out.tensor_mut()?),
            Place::Cpu => {
                let mut rows = HostTensor::zeros(out.shape()?);
                self.on_cpu().spread(&dy.read()?, &plan.to_vec()?, &mut rows)?;
                out.write(&rows)
            }
        })
    }

    fn sum(&self, y: Object<'_>, plan: Object<'_>, out: Object<'_>) -> Result<()> {
        let operation = Operation::on("y", &y)?;
        let (y, plan) = (operation.input("y", &y)?, operation.dense_input("plan", &plan)?);
        let mut out = operation.output("out", &out)?;
        operation.run(|place| match place {
            Place::Gpu(stream) => self.0.sum(stream, y.tensor()?, plan.buffer()?, out.tensor_mut()?),
            Place::Cpu => out.write(&self.on_cpu().sum(&y.read()?, &plan.to_vec()?)?),
        })
    }
}

impl Exchange {
    fn on_cpu(&self) -> reference::Exchange {
        reference::Exchange(self.0)
    }
}
