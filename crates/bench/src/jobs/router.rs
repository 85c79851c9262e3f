//! The router's forward pass: Qwen3's, or with `groups` DeepSeek V3's.

use anyhow::{Result, ensure};
use fusewire_moe::cudarc::driver::CudaSlice;
use fusewire_moe::reference::TokenRouter;
use fusewire_moe::*;
use fusewire_testkit::{compare, normal as host_normal};

use super::{Input, Job, Stream, judged, normal, rows_of, sample};
use crate::workloads::Workload;

struct Choice {
    router: Router,
    logits: Input,
    bias: Option<CudaSlice<f32>>,
    ids: CudaSlice<i32>,
    gates: DeviceTensor,
}

pub(super) fn build(stream: &Stream, workload: &Workload) -> Result<Box<dyn Job>> {
    let (tokens, experts, top_k) =
        (workload.number("rows")?, workload.number("cols")?, workload.number("top_k")?);
    let (mut router, mut bias) = (Router::softmax(top_k).renormalize(true), None);
    if workload.op == "router_grouped" {
        let (groups, kept) = (workload.number("groups")?, workload.number("kept")?);
        router = Router::sigmoid(top_k).renormalize(true).scale(2.5).group_limit(groups, kept);
        let noise = host_normal(Shape::new(DType::F32, 1, experts), 0);
        bias = Some(stream.clone_htod(&noise.values().map(|value| value / 10.0).collect::<Vec<f32>>())?);
    }
    Ok(Box::new(Choice {
        router,
        logits: normal(stream, tokens, experts)?,
        bias,
        ids: stream.alloc_zeros(tokens * top_k)?,
        gates: DeviceTensor::zeros(stream, Shape::new(DType::F32, tokens, top_k))?,
    }))
}

impl Job for Choice {
    fn launch(&mut self, stream: &Stream) -> fusewire_moe::Result<()> {
        let bias = self.bias.as_ref().map(Buffer::from);
        self.router.forward(stream, self.logits.view(), bias, &mut self.ids, self.gates.view_mut())
    }

    fn check(&self, stream: &Stream) -> Result<()> {
        let (ids, top_k) = (stream.clone_dtoh(&self.ids)?, self.router.top_k());
        let bias = self.bias.as_ref().map(|bias| stream.clone_dtoh(bias)).transpose()?;
        for token in sample(self.logits.shape().rows, 64) {
            let logits: Vec<f32> = rows_of(stream, &self.logits, token..token + 1)?.values().collect();
            let wanted = TokenRouter::new(self.router, &logits, bias.as_deref())?;
            let got: Vec<usize> = ids[token * top_k..][..top_k].iter().map(|&id| id as usize).collect();
            ensure!(got == wanted.ids(), "token {token} chose {got:?}, wanted {:?}", wanted.ids());
            let gates = rows_of(stream, &self.gates, token..token + 1)?;
            for (got, wanted) in gates.values().zip(wanted.gates()) {
                judged(compare::close_scalar(got, wanted as f32), token)?;
            }
        }
        Ok(())
    }
}
