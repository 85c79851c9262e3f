//! The demo at Qwen3-30B-A3B's expert shape.

use anyhow::{Context, Result};
use fusewire_bench::jobs::cast::{FusedCast, Options};
use fusewire_bench::jobs::gemm::Gemm;
use fusewire_bench::jobs::hadamard::{ColumnRht, RotatedNvfp4, RowTransform};
use fusewire_bench::jobs::padding::Packed;
use fusewire_bench::jobs::{Job, Stream, normal};
use fusewire_bench::timing::Rotation;
use fusewire_bench::workloads;
use fusewire_grouped_gemm::Pass;
use fusewire_transpose::{Activation, Scaling};

/// What a step's speed is measured in.
enum Work {
    Bytes(usize),
    Flops(f64),
}

pub fn run(stream: &Stream) -> Result<()> {
    let layer = workloads::load(None)?
        .into_iter()
        .find(|workload| workload.name == "fprop/qwen3")
        .context("no Qwen3 workload")?;
    let (sizes, n, k) = (layer.sizes()?, layer.number("n")?, layer.number("k")?);
    let (rows, padded_rows): (usize, usize) = (sizes.iter().sum(), layer.padded_sizes()?.iter().sum());
    println!(
        "{}: {} experts, {rows} routed tokens, weights {n} x {k}\n",
        stream.context().name()?,
        sizes.len()
    );

    let (x, weights, dy) =
        (normal(stream, rows, k)?, normal(stream, sizes.len() * n, k)?, normal(stream, rows, n)?);
    let routed = Options { sizes: Some(sizes.to_vec()), ..Options::default() };
    let dgelu =
        Options { backward: Some((Activation::Gelu.into(), dy.clone())), dbias: true, ..routed.clone() };
    let step = |family: &str, name: &str, work: Work, job: Box<dyn Job>| -> Result<()> {
        let rotation = Rotation::of(stream, vec![job])?;
        let [_, _, _, _, us, ..] = rotation.microseconds()?;
        rotation.check().with_context(|| format!("\"{name}\" differs from its reference"))?;
        let speed = match work {
            Work::Bytes(bytes) => format!("{:5.0} GB/s", bytes as f64 / us / 1e3),
            Work::Flops(flops) => format!("{:5.0} TFLOP/s", flops / us / 1e6),
        };
        println!("{family:13} {name:44} {us:7.1} µs  {speed:13}  checked");
        Ok(())
    };

    let padded_bytes = || Work::Bytes(2 * k * (rows + padded_rows));
    step(
        "padding",
        "pad each expert's tokens to 128 rows",
        padded_bytes(),
        Box::new(Packed::new(stream, true, x.clone(), sizes, 128)?),
    )?;
    let cast = FusedCast::new(stream, x.clone(), Scaling::Block1x128, routed)?;
    step("transpose", "pad + cast them to FP8, in both directions", padded_bytes(), Box::new(cast))?;
    let cast = FusedCast::new(stream, normal(stream, rows, n)?, Scaling::PerTensor, dgelu)?;
    step("transpose", "dGELU + dbias + FP8 cast + transpose", Work::Bytes(6 * rows * n), Box::new(cast))?;
    step(
        "hadamard",
        "16-point RHT of the tokens' columns",
        Work::Bytes(4 * rows * k),
        Box::new(ColumnRht::new(stream, x.clone())?),
    )?;
    let nvfp4 = RotatedNvfp4::new(stream, x.clone(), Some(sizes))?;
    step(
        "hadamard",
        "NVFP4 cast of rows and of rotated columns",
        Work::Bytes(3 * rows * k),
        Box::new(nvfp4),
    )?;
    step(
        "hadamard",
        "Walsh-Hadamard transform of each token",
        Work::Bytes(4 * rows * k),
        Box::new(RowTransform::new(stream, x.clone())?),
    )?;
    for (precision, fp8) in [("BF16", false), ("FP8", true)] {
        for (pass, inputs) in
            [(Pass::Forward, [&x, &weights]), (Pass::Dgrad, [&dy, &weights]), (Pass::Wgrad, [&dy, &x])]
        {
            let gemm = Gemm::new(stream, pass, inputs.map(Clone::clone), sizes, fp8)?;
            step(
                "grouped-gemm",
                &format!("{precision} {}", format!("{pass:?}").to_lowercase()),
                Work::Flops(layer.flops()?),
                Box::new(gemm),
            )?;
        }
    }
    Ok(())
}
