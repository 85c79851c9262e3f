//! What Fusewire costs outside a graph: a cold compile, a warm call beside a bare launch, and a chain of calls.

use std::time::Instant;

use anyhow::Result;
use fusewire_core::jit::{Arch, Nvrtc, Unit};
use fusewire_core::kernel::Coverage;
use fusewire_core::with_dependent_launches;
use fusewire_testkit::{gpu, tracked_gpu};
use serde_json::{Value, json};

use crate::foreign::bare_launcher;
use crate::jobs::{self, Stream};
use crate::workloads::Workload;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// For each kernel, the seconds that NVRTC takes for `sm_90a`, over variants that cover every pair of options. It
/// needs no GPU.
pub fn compile_times() -> Result<Vec<Value>> {
    let units = fusewire_catalogue::units(Arch::HOPPER, Coverage::Pairs);
    let time = |unit: &Unit| -> Result<(&'static str, f64)> {
        let (nvrtc, start) = (Nvrtc::get()?, Instant::now());
        nvrtc.compile(unit, Arch::HOPPER)?;
        Ok((unit.source.entry(), start.elapsed().as_secs_f64()))
    };
    let times: Vec<(&str, f64)> = units.iter().map(time).collect::<Result<_>>()?;
    let lines = times.chunk_by(|a, b| a.0 == b.0).map(|variants| {
        let seconds: Vec<f64> = variants.iter().map(|(_, seconds)| (seconds * 100.0).round() / 100.0).collect();
        let slowest = seconds.iter().copied().fold(0.0, f64::max);
        json!({"compile": variants[0].0, "variants": seconds.len(), "max_s": slowest, "median_s": median(seconds)})
    });
    Ok(lines.collect())
}

/// Microseconds for each call of a burst.
struct Burst {
    /// Until the last is enqueued.
    enqueued: f64,
    /// Until the GPU has finished the last.
    finished: f64,
}

/// The medians of 31 bursts that are too short to fill the queue.
fn time_bursts(stream: &Stream, mut call: impl FnMut() -> Result<()>) -> Result<Burst> {
    const CALLS: u32 = 50;
    let mut burst = || -> Result<(f64, f64)> {
        let start = Instant::now();
        let for_each_call = || start.elapsed().as_secs_f64() * 1e6 / f64::from(CALLS);
        (0..CALLS).try_for_each(|_| call())?;
        let enqueued = for_each_call();
        stream.synchronize()?;
        Ok((enqueued, for_each_call()))
    };
    let (enqueued, finished) = (0..31).map(|_| burst()).collect::<Result<_>>()?;
    let [enqueued, finished] = [enqueued, finished].map(|times| (median(times) * 100.0).round() / 100.0);
    Ok(Burst { enqueued, finished })
}

/// The host's time for one call of `workload`, with cudarc's event tracking off and on.
pub fn call_cost(workload: &Workload, backend: &str) -> Result<Value> {
    let cost = |stream: Stream| -> Result<f64> {
        let mut job = jobs::build(&stream, workload, backend)?;
        Ok(time_bursts(&stream, || Ok(job.launch(&stream)?))?.enqueued)
    };
    let stream = gpu();
    let bare = time_bursts(&stream, bare_launcher(&stream)?)?.enqueued;
    let (untracked, tracked) = (cost(gpu())?, cost(tracked_gpu())?);
    Ok(
        json!({"call": workload.name, "backend": backend, "bare_us": bare, "host_us": untracked, "tracked_host_us": tracked}),
    )
}

/// The time of one call of `workload` in a chain on a stream of its own, by default and with dependent launches.
pub fn chain_cost(workload: &Workload, backend: &str) -> Result<Value> {
    let stream = gpu();
    let mut job = jobs::build(&stream, workload, backend)?;
    let plain = time_bursts(&stream, || Ok(job.launch(&stream)?))?.finished;
    let chain = || time_bursts(&stream, || Ok(job.launch(&stream)?));
    // SAFETY: the stream is synchronised before it is dropped, even after an error.
    let dependent = unsafe { with_dependent_launches(chain) };
    stream.synchronize()?;
    Ok(json!({"chain": workload.name, "backend": backend, "us": plain, "dependent_us": dependent?.finished}))
}
