//! The router of `fusewire-moe`.

use fusewire_core::{HostTensor, Shaped};
use fusewire_moe::Router;
use fusewire_moe::reference::TokenRouter;
use pyo3::prelude::*;

use crate::argument::{Argument, optional};
use crate::error::{Result, named};
use crate::operation::{Operation, Place};
use crate::torch::Object;

type Constructor = fn(usize) -> Router;

const SCORINGS: &[(&str, Constructor)] = &[("softmax", Router::softmax), ("sigmoid", Router::sigmoid)];

/// `Router` in `_native.pyi`.
type PyRouter = (String, usize, bool, f32, Option<[usize; 2]>);

/// What both passes read.
struct Inputs {
    router: Router,
    logits: Argument,
    bias: Option<Argument>,
}

impl Inputs {
    fn new(
        operation: &Operation<'_, '_>,
        logits: &Object<'_>,
        bias: &Option<Object<'_>>,
        router: PyRouter,
    ) -> Result<Self> {
        let (scoring, top_k, renormalize, scale, group_limit) = router;
        let router = named("scoring", &scoring, SCORINGS)?(top_k).renormalize(renormalize).scale(scale);
        let router = group_limit.map_or(router, |[groups, kept]| router.group_limit(groups, kept));
        Ok(Self {
            router,
            logits: operation.input("logits", logits)?,
            bias: operation.optional_input("bias", bias)?,
        })
    }

    fn tokens_on_cpu(&self) -> fusewire_core::Result<Vec<TokenRouter>> {
        let (logits, bias) = (self.logits.read()?, optional(&self.bias, Argument::to_vec)?);
        let route = |token| TokenRouter::new(self.router, &row(&logits, token), bias.as_deref());
        (0..logits.shape().rows).map(route).collect()
    }
}

fn row<T: From<f32>>(matrix: &HostTensor, index: usize) -> Vec<T> {
    matrix.rows(index..index + 1).values().map(T::from).collect()
}

#[pyfunction]
pub fn route(
    logits: Object<'_>,
    bias: Option<Object<'_>>,
    router: PyRouter,
    gates: Object<'_>,
    ids: Object<'_>,
) -> Result<()> {
    let operation = Operation::on("logits", &logits)?;
    let inputs = Inputs::new(&operation, &logits, &bias, router)?;
    let (mut gates, mut ids) = (operation.output("gates", &gates)?, operation.output("ids", &ids)?);
    operation.run(|place| match place {
        Place::Gpu(stream) => {
            let (logits, bias) = (inputs.logits.tensor()?, optional(&inputs.bias, Argument::buffer)?);
            inputs.router.forward(stream, logits, bias, ids.buffer_mut::<i64>()?, gates.tensor_mut()?)
        }
        Place::Cpu => {
            let tokens = inputs.tokens_on_cpu()?;
            ids.write_slice(&Vec::from_iter(tokens.iter().flat_map(TokenRouter::ids).map(|&id| id as i64)))?;
            gates.write_rounded(&Vec::from_iter(tokens.iter().flat_map(TokenRouter::gates)))
        }
    })
}

/// The kernel reads the ids, and the reference chooses again.
#[pyfunction]
pub fn route_backward(
    logits: Object<'_>,
    bias: Option<Object<'_>>,
    router: PyRouter,
    dgates: Object<'_>,
    ids: Object<'_>,
    dlogits: Object<'_>,
) -> Result<()> {
    let operation = Operation::on("logits", &logits)?;
    let inputs = Inputs::new(&operation, &logits, &bias, router)?;
    let (dgates, ids) = (operation.input("dgates", &dgates)?, operation.dense_input("ids", &ids)?);
    let mut dlogits = operation.output("dlogits", &dlogits)?;
    operation.run(|place| match place {
        Place::Gpu(stream) => {
            let (logits, dgates) = (inputs.logits.tensor()?, dgates.tensor()?);
            inputs.router.backward(stream, logits, ids.buffer::<i64>()?, dgates, None, dlogits.tensor_mut()?)
        }
        Place::Cpu => {
            let (dgates, mut values) = (dgates.read()?, Vec::new());
            for (index, token) in (0..dgates.shape().rows).zip(inputs.tokens_on_cpu()?) {
                values.extend(token.backward(&row(&dgates, index), None)?);
            }
            dlogits.write_rounded(&values)
        }
    })
}
