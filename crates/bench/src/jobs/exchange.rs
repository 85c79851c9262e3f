//! The kernels on both sides of an exchange between ranks. Each token chooses its experts among `fan_out` random ranks,
//! as under DeepSeek's group limit.

use anyhow::{Result, ensure};
use fusewire_moe::cudarc::driver::CudaSlice;
use fusewire_moe::*;
use fusewire_testkit::compare;
use rand::prelude::*;
use rand::rngs::SmallRng;

use super::{Input, Job, Stream, judged, normal};
use crate::workloads::Workload;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Plan,
    Pack,
    Unpack,
    Sum,
}

/// A workload on the host.
struct Batch {
    step: Step,
    exchange: Exchange,
    tokens: Shape,
    top_k: usize,
    ids: Vec<i64>,
    plan: Vec<i32>,
    packets: usize,
}

impl Batch {
    fn new(workload: &Workload) -> Result<Self> {
        let [tokens, hidden, top_k, experts, ranks] =
            ["rows", "cols", "top_k", "experts", "ranks"].map(|field| workload.number(field));
        let (tokens, top_k, experts, ranks) =
            (Shape::new(DType::BF16, tokens?, hidden?), top_k?, experts?, ranks?);
        let (step, fp8) = match workload.op.as_str() {
            "exchange_plan" => (Step::Plan, false),
            "exchange_pack" => (Step::Pack, false),
            "exchange_pack_fp8" => (Step::Pack, true),
            "exchange_unpack_fp8" => (Step::Unpack, true),
            _ => (Step::Sum, false),
        };
        let exchange = Exchange::new(ranks, experts, top_k, tokens.cols, tokens.dtype)?;
        let exchange = if fp8 { exchange.fp8()? } else { exchange };
        let (fan_out, each, mut rng) =
            (workload.number("fan_out")?, experts / ranks, SmallRng::seed_from_u64(0));
        let most = ranks.min(top_k);
        ensure!((1..=most).contains(&fan_out), "\"fan_out\" is {fan_out}, but must be from 1 to {most}");
        let mut ids = Vec::new();
        for _ in 0..tokens.rows {
            let owners = rand::seq::index::sample(&mut rng, ranks, fan_out).into_vec();
            let mut own = Vec::from_iter(
                (0..top_k).map(|choice| owners[choice % fan_out] * each + rng.random_range(0..each)),
            );
            own.shuffle(&mut rng);
            ids.extend(own.into_iter().map(|id| id as i64));
        }
        let plan = reference::Exchange(exchange).plan(&ids)?;
        let packets = plan[..ranks].iter().sum::<i32>() as usize;
        Ok(Self { step, exchange, tokens, top_k, ids, plan, packets })
    }
}

struct Buffers {
    batch: Batch,
    x: DeviceTensor,
    ids: CudaSlice<i64>,
    gates: Input,
    plan: CudaSlice<i32>,
    packets: CudaSlice<u8>,
    /// These three have a row for each packet.
    rows: DeviceTensor,
    their_ids: CudaSlice<i32>,
    their_gates: DeviceTensor,
}

pub(super) fn build(stream: &Stream, workload: &Workload) -> Result<Box<dyn Job>> {
    let batch @ Batch { step, exchange, tokens, top_k, packets, .. } = Batch::new(workload)?;
    // A plan moves few bytes and so has many jobs, which get no buffers that they do not use.
    let (packets, cols) = if step == Step::Plan { (0, 0) } else { (packets, tokens.cols) };
    let mut job = Buffers {
        x: fusewire_testkit::device_normal(stream, tokens.rows, cols)?,
        ids: stream.clone_htod(&batch.ids)?,
        gates: normal(stream, tokens.rows, top_k)?,
        plan: if step == Step::Plan {
            stream.alloc_zeros(batch.plan.len())?
        } else {
            stream.clone_htod(&batch.plan)?
        },
        packets: stream.alloc_zeros(packets * exchange.packet_len())?,
        rows: fusewire_testkit::device_normal(stream, packets, cols)?,
        their_ids: stream.alloc_zeros(packets * top_k)?,
        their_gates: DeviceTensor::zeros(stream, Shape::new(DType::F32, packets, top_k))?,
        batch,
    };
    if step == Step::Unpack {
        job.run(stream, Step::Pack)?;
    }
    Ok(Box::new(job))
}

impl Buffers {
    fn run(&mut self, stream: &Stream, step: Step) -> fusewire_moe::Result<()> {
        let Self {
            batch: Batch { exchange, .. },
            x,
            ids,
            gates,
            plan,
            packets,
            rows,
            their_ids,
            their_gates,
        } = self;
        match step {
            Step::Plan => exchange.plan(stream, &*ids, plan),
            Step::Pack => exchange.pack(stream, x.view(), &*ids, gates.view(), &*plan, packets),
            Step::Unpack => {
                exchange.unpack(stream, &*packets, Some(rows.view_mut()), their_ids, their_gates.view_mut())
            }
            Step::Sum => exchange.sum(stream, rows.view(), &*plan, x.view_mut()),
        }
    }
}

impl Job for Buffers {
    fn launch(&mut self, stream: &Stream) -> fusewire_moe::Result<()> {
        self.run(stream, self.batch.step)
    }

    fn check(&self, stream: &Stream) -> Result<()> {
        let (Batch { step, ids, plan, .. }, on_cpu) = (&self.batch, reference::Exchange(self.batch.exchange));
        match step {
            Step::Plan => ensure!(stream.clone_dtoh(&self.plan)? == *plan, "the plan differs"),
            Step::Pack => {
                let (x, gates, mut wanted) =
                    (self.x.download(stream)?, self.gates.download(stream)?, vec![0; self.packets.len()]);
                on_cpu.pack(&x, ids, &gates, plan, &mut wanted)?;
                ensure!(stream.clone_dtoh(&self.packets)? == wanted, "the packets differ");
            }
            Step::Unpack => {
                let (tokens, ids, _) = on_cpu.unpack(&stream.clone_dtoh(&self.packets)?)?;
                ensure!(stream.clone_dtoh(&self.their_ids)? == ids, "the ids differ");
                judged(compare::identical(&self.rows.download(stream)?, &tokens), "tokens")?;
            }
            Step::Sum => {
                let wanted = on_cpu.sum(&self.rows.download(stream)?, plan)?;
                judged(compare::identical(&self.x.download(stream)?, &wanted), "sums")?;
            }
        }
        Ok(())
    }
}
