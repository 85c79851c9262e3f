//! The demo at a model's expert shape.

use anyhow::{Context, Result};
use fusewire_bench::jobs::hadamard::{RotatedNvfp4, RowTransform};
use fusewire_bench::jobs::moe::Step;
use fusewire_bench::jobs::padding::Packed;
use fusewire_bench::jobs::{Job, Stream, normal};
use fusewire_bench::timing::Rotation;
use fusewire_bench::workloads::{self, Workload};

/// What a step's speed is measured in.
enum Work {
    Bytes(usize),
    Flops(f64),
}

fn step(stream: &Stream, family: &str, name: &str, work: Work, job: impl Job + 'static) -> Result<()> {
    let rotation = Rotation::of(stream, vec![Box::new(job)])?;
    let [_, _, _, _, us, ..] = rotation.microseconds()?;
    rotation.check().with_context(|| format!("\"{name}\" differs from its reference"))?;
    let speed = match work {
        Work::Bytes(bytes) => format!("{:5.0} GB/s", bytes as f64 / us / 1e3),
        Work::Flops(flops) => format!("{:5.0} TFLOP/s", flops / us / 1e6),
    };
    println!("{family:9} {name:44} {us:8.1} µs  {speed:13}  checked");
    Ok(())
}

pub fn run(stream: &Stream, model: &str) -> Result<()> {
    let all = workloads::load(None)?;
    let find = |op: &str| -> Result<&Workload> {
        let name = format!("{op}/{model}");
        all.iter().find(|workload| workload.name == name).with_context(|| format!("no workload {name}"))
    };
    let (bf16, fp8) = (find("moe_layer")?, find("moe_layer_fp8")?);
    let (sizes, top_k, hidden) = (bf16.sizes()?, bf16.number("top_k")?, bf16.number("hidden")?);
    let (rows, padded_rows): (usize, usize) = (sizes.iter().sum(), bf16.padded_sizes()?.iter().sum());
    println!(
        "{}, {model}: {} tokens, top {top_k} of {} experts, hidden {hidden}, inner {}\n",
        stream.context().name()?,
        rows / top_k,
        sizes.len(),
        bf16.number("inner")?
    );

    for (precision, layer) in [("BF16", bf16), ("FP8", fp8)] {
        let name = format!("route, forward and backward in {precision}");
        step(stream, "moe", &name, Work::Flops(layer.flops()?), Step::new(stream, layer)?)?;
    }
    let mut nvfp4 = bf16.clone();
    nvfp4.op = "moe_layer_nvfp4_cast".into();
    let name = "the same in NVFP4, with the weights' cast";
    step(stream, "moe", name, Work::Flops(nvfp4.flops()?), Step::new(stream, &nvfp4)?)?;

    let x = normal(stream, rows, hidden)?;
    let moving = |bytes_in_column: usize| Work::Bytes(bytes_in_column * hidden);
    let pad = Packed::new(stream, true, x.clone(), sizes, 128)?;
    step(stream, "padding", "pad each expert's rows to 128", moving(2 * (rows + padded_rows)), pad)?;
    let nvfp4 = RotatedNvfp4::new(stream, x.clone(), Some(sizes))?;
    step(stream, "hadamard", "NVFP4 cast of rows and of rotated columns", moving(3 * rows), nvfp4)?;
    step(
        stream,
        "hadamard",
        "Walsh-Hadamard transform of each row",
        moving(4 * rows),
        RowTransform::new(stream, x)?,
    )
}
