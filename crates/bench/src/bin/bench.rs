//! Times workloads and prints one JSON line for each, in the format of the peer scripts.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use fusewire_bench::foreign::Neighbour;
use fusewire_bench::host;
use fusewire_bench::jobs::{self, Job, Stream};
use fusewire_bench::timing::{self, Rotation};
use fusewire_bench::workloads::{self, Workload};
use fusewire_testkit::allocated_bytes;
use serde_json::{Value, json};

/// Times Fusewire's kernels and checks their results.
#[derive(Parser)]
struct Arguments {
    /// Runs only the workloads whose names contain one of these
    name_parts: Vec<String>,
    /// A file of workloads, in place of the project's own
    #[arg(long, value_name = "FILE")]
    workloads: Option<PathBuf>,
    /// What to measure
    #[arg(long, value_enum, default_value_t = Measure::Kernels)]
    measure: Measure,
    /// Leaves out the checks and the other back ends, for tuning
    #[arg(long)]
    quick: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Measure {
    /// The GPU's time for each workload
    Kernels,
    /// The host's time for a warm call
    Calls,
    /// The time of each call in a chain of direct launches, with and without `with_dependent_launches`
    Chains,
    /// The peak memory of each layer, with the gradient of `up` deferred
    Memory,
    /// The time of a cold compile of each kernel, which needs no GPU
    Compiles,
    /// Nothing: one plain launch of each workload, for a profiler
    Once,
}

fn time_kernels(stream: &Stream, workload: &Workload, backend: &str, checked: bool) -> Result<Value> {
    let bytes = workload.least_bytes()?;
    let before = allocated_bytes(stream)?;
    let rotation = Rotation::new(stream, bytes, || jobs::build(stream, workload, backend))?;
    let neighbour = workload.optional_number("held_sms")?.map(Neighbour::start).transpose()?;
    let [min, _, _, _, us, _, _, _, max] = rotation.microseconds()?;
    neighbour.map_or(Ok(()), |neighbour| neighbour.stop(stream))?;
    if checked {
        rotation.check()?;
    }
    let tenths = |value: f64| (value * 10.0).round() / 10.0;
    let mut line = json!({
        "workload": workload.name, "peer": backend, "us": tenths(us), "min": tenths(min), "max": tenths(max),
        "gb_s": (bytes as f64 / us / 1e3).round() as u64, "checked": checked, "gpu": stream.context().name()?,
    });
    if let Some(activations) = rotation.jobs()[0].activation_bytes() {
        // Nothing is allocated during a step, so what a job holds is its peak.
        line["peak_mib"] = json!(((allocated_bytes(stream)? - before) / rotation.jobs().len()) >> 20);
        line["activation_mib"] = json!(activations >> 20);
    }
    if workload.is_gemm() || workload.is_layer() || workload.is_served() {
        line["tflop_s"] = json!((workload.flops()? / us / 1e6).round() as u64);
    }
    Ok(line)
}

fn deferred_peak(stream: &Stream, workload: &Workload) -> Result<Value> {
    let before = allocated_bytes(stream)?;
    let mut step = jobs::moe::Step::new(stream, workload)?;
    let peak = step.launch_leanly(stream)? - before;
    step.check(stream)?;
    Ok(json!({
        "workload": workload.name, "peer": "fusewire-deferred", "peak_mib": peak >> 20, "checked": true,
        "gpu": stream.context().name()?,
    }))
}

fn launch_once(stream: &Stream, workload: &Workload, backend: &str) -> Result<Value> {
    jobs::build(stream, workload, backend)?.launch(stream)?;
    stream.synchronize()?;
    Ok(json!({"launched": workload.name, "backend": backend}))
}

fn main() -> Result<ExitCode> {
    let Arguments { name_parts, workloads, measure, quick } = Arguments::parse();
    if measure == Measure::Compiles {
        host::compile_times()?.iter().for_each(|line| println!("{line}"));
        return Ok(ExitCode::SUCCESS);
    }
    let mut workloads = workloads::load(workloads.as_deref())?;
    workloads.retain(|workload| {
        name_parts.is_empty() || name_parts.iter().any(|part| workload.name.contains(part))
    });
    ensure!(!workloads.is_empty(), "no workload has a name with any of {name_parts:?}");

    let (stream, mut status) = (timing::stream()?, ExitCode::SUCCESS);
    for workload in &workloads {
        for backend in jobs::backends(workload).iter().take(if quick { 1 } else { usize::MAX }) {
            let line = match measure {
                Measure::Calls => host::call_cost(workload, backend),
                Measure::Chains => host::chain_cost(workload, backend),
                Measure::Memory if workload.is_layer() => deferred_peak(&stream, workload),
                Measure::Memory => continue,
                Measure::Once => launch_once(&stream, workload, backend),
                _ => time_kernels(&stream, workload, backend, !quick),
            };
            match line {
                Ok(line) => println!("{line}"),
                Err(error) => {
                    eprintln!("{} ({backend}) failed: {error:#}", workload.name);
                    status = ExitCode::FAILURE;
                }
            }
        }
    }
    Ok(status)
}
