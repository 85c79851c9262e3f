//! The demo on the CPU references. With no kernel to compare, each step is checked against what it must preserve.

use std::time::Instant;

use anyhow::{Result, ensure};
use fusewire_core::{DType, Direction, HostTensor, Shape, Shaped, padded_capacity};
use fusewire_hadamard::DEFAULT_SIGNS;
use fusewire_hadamard::reference::{inverse_rht, rht};
use fusewire_moe::reference::{QuantizedStep, Routing, Step};
use fusewire_moe::weights_layout;
use fusewire_padding::reference::{pad_groups, unpad_groups};
use fusewire_testkit::{normal, poison, poisoned_quantized};
use fusewire_transpose::reference::{Quantize, dequantize, gather};

const TOKENS: usize = 128;
const TOP_K: usize = 2;
const EXPERTS: usize = 4;
const HIDDEN: usize = 256;
const INNER: usize = 96;

/// The norm of the difference over the norm of `wanted`.
fn relative_error<T: Into<f64>>(
    got: impl IntoIterator<Item = T>,
    wanted: impl IntoIterator<Item = T>,
) -> f64 {
    let pairs = got.into_iter().map(T::into).zip(wanted.into_iter().map(T::into));
    let (error, size) = pairs.fold((0.0, 0.0), |(error, size), (got, wanted): (f64, f64)| {
        (error + (got - wanted).powi(2), size + wanted * wanted)
    });
    (error / size).sqrt()
}

/// Runs a step that returns its relative error, which may be up to `bound`.
fn step(family: &str, name: &str, bound: f64, run: impl FnOnce() -> Result<f64>) -> Result<()> {
    let start = Instant::now();
    let error = run()?;
    ensure!(error <= bound, "\"{name}\" has a relative error of {error}, above {bound}");
    println!(
        "{family:9} {name:44} {:6.1} ms  relative error {error:.4}  checked",
        start.elapsed().as_secs_f64() * 1e3
    );
    Ok(())
}

pub fn run() -> Result<()> {
    println!("{TOKENS} tokens, top {TOP_K} of {EXPERTS} experts, hidden {HIDDEN}, inner {INNER}\n");
    let random = |rows: usize, cols: usize, seed: u64| normal(Shape::new(DType::BF16, rows, cols), seed);
    let (x, dy) = (random(TOKENS, HIDDEN, 1), random(TOKENS, HIDDEN, 2));
    let (up, down) = (random(EXPERTS * 2 * INNER, HIDDEN, 3), random(EXPERTS * HIDDEN, INNER, 4));
    let ids: Vec<i32> = (0..TOKENS * TOP_K).map(|pair| (pair * pair % 11 % EXPERTS) as i32).collect();
    let gates: Vec<f32> = random(TOKENS, TOP_K, 5).values().collect();
    let routing = Routing::new(&ids, &gates, TOP_K, EXPERTS)?;

    // The output is linear in the gates, so their gradient must give back its product with dy.
    step("moe", "forward and backward, against each other", 1e-9, || {
        let Step { y, dgates, .. } = Step::new(&routing, &up, &down, &x, &dy)?;
        let dot = |a: &[f64], b: &[f32]| a.iter().zip(b).map(|(a, &b)| a * f64::from(b)).sum::<f64>();
        Ok(relative_error([dot(&dgates, &gates)], [dot(&y, &dy.values().collect::<Vec<f32>>())]))
    })?;
    step("moe", "forward with FP8 weights, against BF16", 1.0 / 16.0, || {
        let through_fp8 = |stack: &HostTensor| -> Result<HostTensor> {
            let mut codes = poisoned_quantized(weights_layout(stack.shape(), EXPERTS)?, Direction::BOTH);
            Quantize::new(stack, DType::BF16).run(&mut codes)?;
            Ok(dequantize(&codes, Direction::Rowwise, None, DType::F32)?)
        };
        let got = Step::new(&routing, &through_fp8(&up)?, &through_fp8(&down)?, &x, &dy)?;
        Ok(relative_error(got.y, Step::new(&routing, &up, &down, &x, &dy)?.y))
    })?;
    step("moe", "gradient of up in NVFP4, against FP64", 0.5, || {
        let got = QuantizedStep::nvfp4(Some(DEFAULT_SIGNS), &routing, &up, &down, &x, &dy)?.dup;
        Ok(relative_error(
            Vec::from_iter(got.values().map(f64::from)),
            Step::new(&routing, &up, &down, &x, &dy)?.dup,
        ))
    })?;

    let rows = gather(&x, &routing.row_tokens);
    step("padding", "pad each expert's rows, and unpad them", 0.0, || {
        let mut padded = poison(Shape { rows: padded_capacity(ids.len(), EXPERTS, 128)?, ..rows.shape() });
        let mut back = poison(rows.shape());
        pad_groups(&rows, &routing.sizes, 128, &mut padded)?;
        unpad_groups(&padded, &routing.sizes, 128, &mut back)?;
        Ok(relative_error(back.values(), rows.values()))
    })?;
    step("hadamard", "16-point RHT of their columns, and back", 1.0 / 128.0, || {
        let rotated = rht(&rows, Direction::Columnwise, DEFAULT_SIGNS)?;
        let back = inverse_rht(&rotated, Direction::Columnwise, DEFAULT_SIGNS, rows.shape())?;
        Ok(relative_error(back.values(), rows.values()))
    })
}
