//! The demo on the CPU references. With no kernel to compare, each step is checked against what it must preserve.

use std::time::Instant;

use anyhow::{Result, ensure};
use fusewire_core::kernel::group_ranges;
use fusewire_core::{
    DType, Direction, Grouping, HostTensor, Layout, Scaling, Shape, Shaped, padded_capacity,
};
use fusewire_grouped_gemm::Pass;
use fusewire_grouped_gemm::reference::Product;
use fusewire_hadamard::DEFAULT_SIGNS;
use fusewire_hadamard::reference::{inverse_rht, rht};
use fusewire_padding::reference::{pad_groups, unpad_groups};
use fusewire_testkit::{normal, poison, poisoned_quantized};
use fusewire_transpose::reference::{Quantize, dequantize};

const SIZES: [usize; 4] = [130, 0, 65, 61];
const N: usize = 96;
const K: usize = 256;

/// The norm of the difference over the norm of `wanted`.
fn relative_error(got: &HostTensor, wanted: &HostTensor) -> f32 {
    let error: f32 = got.values().zip(wanted.values()).map(|(got, wanted)| (got - wanted).powi(2)).sum();
    (error / wanted.values().map(|value| value * value).sum::<f32>().max(f32::MIN_POSITIVE)).sqrt()
}

/// Runs a step that returns its relative error, which may be up to `bound`.
fn step(family: &str, name: &str, bound: f32, run: impl FnOnce() -> Result<f32>) -> Result<()> {
    let start = Instant::now();
    let error = run()?;
    ensure!(error <= bound, "\"{name}\" has a relative error of {error}, above {bound}");
    println!(
        "{family:13} {name:44} {:6.1} ms  relative error {error:.4}  checked",
        start.elapsed().as_secs_f64() * 1e3
    );
    Ok(())
}

pub fn run() -> Result<()> {
    let rows = SIZES.iter().sum();
    println!("{} experts, {rows} routed tokens, weights {N} x {K}\n", SIZES.len());
    let (x, weights) =
        (normal(Shape::new(DType::BF16, rows, K), 1), normal(Shape::new(DType::BF16, SIZES.len() * N, K), 2));

    step("padding", "pad each expert's tokens, and unpad them", 0.0, || {
        let mut padded = poison(Shape { rows: padded_capacity(rows, SIZES.len(), 128)?, ..x.shape() });
        let mut back = poison(x.shape());
        pad_groups(&x, &SIZES, 128, &mut padded)?;
        unpad_groups(&padded, &SIZES, 128, &mut back)?;
        Ok(relative_error(&back, &x))
    })?;
    step("transpose", "cast them to FP8 columns, and dequantize", 1.0 / 16.0, || {
        let layout = Layout::grouped(
            Shape::new(DType::E4M3, rows, K),
            Scaling::Block1x128,
            Grouping::Routed(SIZES.len()),
        )?;
        let mut codes = poisoned_quantized(layout, Direction::BOTH);
        Quantize::new(&x, DType::BF16).groups(&SIZES).run(&mut codes)?;
        Ok(relative_error(&dequantize(&codes, Direction::Columnwise, Some(&SIZES), DType::F32)?, &x))
    })?;
    step("hadamard", "16-point RHT of their columns, and back", 1.0 / 128.0, || {
        let rotated = rht(&x, Direction::Columnwise, DEFAULT_SIGNS)?;
        Ok(relative_error(&inverse_rht(&rotated, Direction::Columnwise, DEFAULT_SIGNS, x.shape())?, &x))
    })?;
    step("grouped-gemm", "forward, plain and with both inputs rotated", 1.0 / 128.0, || {
        let (rotated_x, rotated_weights) =
            (rht(&x, Direction::Rowwise, DEFAULT_SIGNS)?, rht(&weights, Direction::Rowwise, DEFAULT_SIGNS)?);
        group_ranges(&SIZES, rows)?.into_iter().enumerate().try_fold(0.0, |worst: f32, (expert, tokens)| {
            let forward = |x: &HostTensor, weights: &HostTensor| -> Result<HostTensor> {
                Ok(Product::new(
                    Pass::Forward,
                    &x.rows(tokens.clone()),
                    &weights.rows(expert * N..(expert + 1) * N),
                )?
                .rounded(DType::F32))
            };
            Ok(worst.max(relative_error(&forward(&rotated_x, &rotated_weights)?, &forward(&x, &weights)?)))
        })
    })
}
