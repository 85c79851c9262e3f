//! Serves a layer whose experts are shared out among ranks, and compares each rank's outputs with the whole layer's.
//!
//! `cargo run --release [RANKS]` starts a process for each rank, two by default. It needs `libnccl.so` on the library
//! path. With fewer GPUs than ranks they share, which checks the results and says nothing about speed.

use std::ffi::c_char;
use std::io::{Read, Write};
use std::ops::Range;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::{env, io};

use anyhow::{Context, Result, anyhow, ensure};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, CudaViewMut};
use cudarc::nccl::result::NcclError;
use cudarc::nccl::{Comm, Id};
use fusewire_moe::{
    DType, DeviceTensor, Exchange, Experts, HostTensor, Inference, Router, Shape, Shaped, Tensor, View,
    ViewMut, open_gpu,
};

const EXPERTS: usize = 16;
const TOP_K: usize = 4;
const HIDDEN: usize = 1024;
const INNER: usize = 256;

type Stream = Arc<CudaStream>;

fn main() -> Result<()> {
    let ranks = env::args().nth(1).map_or(Ok(2), |ranks| ranks.parse()).context("RANKS is no number")?;
    let exchange = Exchange::new(ranks, EXPERTS, TOP_K, HIDDEN, DType::BF16)?;
    let Ok(rank) = env::var("RANK") else { return launch(ranks) };

    let (rank, mut id): (usize, _) = (rank.parse()?, [0; 128]);
    io::stdin().read_exact(&mut id)?;
    let stream = open_gpu(rank % CudaContext::device_count()? as usize)?.default_stream();
    let id = Id::uninit(id.map(|byte| byte as c_char));
    run(&Comm::from_rank(stream, rank, ranks, id).map_err(nccl)?, exchange)
}

/// Starts the ranks, and gives each NCCL's id on its standard input.
fn launch(ranks: usize) -> Result<()> {
    open_gpu(0)?;
    // SAFETY: there is no other thread yet.
    unsafe { env::set_var("NCCL_SOCKET_IFNAME", "lo") };
    let (id, must_share) = (Id::new().map_err(nccl)?, ranks > CudaContext::device_count()? as usize);
    let start = |rank: usize| -> Result<_> {
        let mut command = Command::new(env::current_exe()?);
        command.arg(ranks.to_string()).env("RANK", rank.to_string()).stdin(Stdio::piped());
        if must_share {
            // NCCL lets ranks share a GPU only if it takes them for different hosts.
            command.env("NCCL_HOSTID", format!("rank{rank}")).env("NCCL_IB_DISABLE", "1");
        }
        let mut child = command.spawn()?;
        child.stdin.take().context("no pipe")?.write_all(&id.internal().map(|byte| byte as u8))?;
        Ok(child)
    };
    for mut child in (0..ranks).map(start).collect::<Result<Vec<_>>>()? {
        ensure!(child.wait()?.success(), "a rank failed");
    }
    Ok(())
}

fn run(comm: &Comm, exchange: Exchange) -> Result<()> {
    let (stream, rank, ranks) = (&comm.stream(), comm.rank(), comm.world_size());
    let (tokens, share) = (300 + 50 * rank, EXPERTS / ranks);
    let matrix = |dtype, rows, cols| DeviceTensor::zeros(stream, Shape::new(dtype, rows, cols));
    let x = noise(stream, 1000 * rank..1000 * rank + tokens, HIDDEN, 2.0)?;
    let logits = noise(stream, 1000 * rank..1000 * rank + tokens, EXPERTS, 2.0)?;
    let (mut ids, mut gates) =
        (stream.alloc_zeros::<i32>(tokens * TOP_K)?, matrix(DType::F32, tokens, TOP_K)?);
    Router::softmax(TOP_K).renormalize(true).forward(
        stream,
        logits.view(),
        None,
        &mut ids,
        gates.view_mut(),
    )?;

    // Plan, and learn how many packets every rank has for every other. This is the one read from the device.
    let (mut plan, mut counts) =
        (stream.alloc_zeros(exchange.plan_len(tokens))?, stream.alloc_zeros(ranks * ranks)?);
    exchange.plan(stream, &ids, &mut plan)?;
    comm.all_gather(&plan.slice(..ranks), &mut counts).map_err(nccl)?;
    let counts: Vec<i32> = stream.clone_dtoh(&counts)?;
    let sent = Vec::from_iter((0..ranks).map(|peer| counts[rank * ranks + peer] as usize));
    let received = Vec::from_iter((0..ranks).map(|peer| counts[peer * ranks + rank] as usize));
    let (outgoing, incoming, each): (usize, usize, _) =
        (sent.iter().sum(), received.iter().sum(), exchange.packet_len());

    // The tokens go to their experts.
    let (mut packets, mut arrived) =
        (stream.alloc_zeros(outgoing * each)?, stream.alloc_zeros(incoming * each)?);
    exchange.pack(stream, x.view(), &ids, gates.view(), &plan, &mut packets)?;
    all_to_all(comm, each, &packets, &sent, arrived.as_view_mut(), &received).map_err(nccl)?;
    let (mut their_ids, mut their_gates) =
        (stream.alloc_zeros(incoming * TOP_K)?, matrix(DType::F32, incoming, TOP_K)?);
    exchange.unpack(stream, &arrived, None, &mut their_ids, their_gates.view_mut())?;
    let own = rank * share..(rank + 1) * share;
    let outputs = serve(stream, own, exchange.tokens_in(&arrived)?, &their_ids, their_gates.view())?;

    // One row comes back for each packet.
    let (mut returned, mut y) =
        (matrix(DType::BF16, outgoing, HIDDEN)?, matrix(DType::BF16, tokens, HIDDEN)?);
    all_to_all(comm, 2 * HIDDEN, outputs.bytes(), &received, returned.bytes_mut(), &sent).map_err(nccl)?;
    exchange.sum(stream, returned.view(), &plan, y.view_mut())?;

    let whole = serve(stream, 0..EXPERTS, x.view(), &ids, gates.view())?;
    let error = relative_error(&y.download(stream)?, &whole.download(stream)?);
    let bytes = (outgoing - sent[rank]) * each / tokens;
    println!(
        "rank {rank}: sent {bytes} bytes a token to other ranks, and differs from one GPU by {error:.4}"
    );
    ensure!(error < 0.01, "that is too much");
    Ok(())
}

/// Exchanges rows of `each` bytes, of which `sent` go to each rank and `received` come from it.
fn all_to_all(
    comm: &Comm,
    each: usize,
    from: &CudaSlice<u8>,
    sent: &[usize],
    mut to: CudaViewMut<'_, u8>,
    received: &[usize],
) -> Result<(), NcclError> {
    let (mut read, mut written) = (0, 0);
    cudarc::nccl::group_start()?;
    for (peer, (sent, received)) in (0..).zip(sent.iter().zip(received)) {
        comm.send(&from.slice(read * each..(read + sent) * each), peer)?;
        comm.recv(&mut to.slice_mut(written * each..(written + received) * each), peer)?;
        (read, written) = (read + sent, written + received);
    }
    cudarc::nccl::group_end().map(drop)
}

/// Runs some of the model's experts, among which `ids` count from 0.
fn serve(
    stream: &Stream,
    experts: Range<usize>,
    x: Tensor<'_>,
    ids: &CudaSlice<i32>,
    gates: Tensor<'_>,
) -> Result<DeviceTensor> {
    let stack = |rows: usize, cols| noise(stream, experts.start * rows..experts.end * rows, cols, 0.1);
    let (up, down) = (stack(2 * INNER, HIDDEN)?, stack(HIDDEN, INNER)?);
    let inference =
        Inference::new(Experts::new(up.view(), down.view()), experts.len(), TOP_K, x.shape().rows)?;
    let mut y = DeviceTensor::zeros(stream, x.shape())?;
    inference.run(stream, x, ids, gates, y.view_mut(), &mut inference.workspace(stream)?)?;
    Ok(y)
}

/// Some rows of an endless matrix of noise, which is the same on every rank.
fn noise(stream: &Stream, rows: Range<usize>, cols: usize, width: f32) -> Result<DeviceTensor> {
    let value = |row: usize, col: usize| {
        let index = ((rows.start + row) * cols + col) as u32;
        let mixed = (0..3).fold(index, |bits, _| (bits ^ bits >> 15).wrapping_mul(0x9E37_79B1));
        width * (mixed as f32 / u32::MAX as f32 - 0.5)
    };
    Ok(DeviceTensor::upload(stream, &HostTensor::from_fn(Shape::new(DType::BF16, rows.len(), cols), value))?)
}

fn relative_error(got: &HostTensor, wanted: &HostTensor) -> f32 {
    let difference: f32 = got.values().zip(wanted.values()).map(|(got, wanted)| (got - wanted).powi(2)).sum();
    (difference / wanted.values().map(|value| value * value).sum::<f32>()).sqrt()
}

fn nccl(error: NcclError) -> anyhow::Error {
    anyhow!("NCCL failed: {error:?}")
}
