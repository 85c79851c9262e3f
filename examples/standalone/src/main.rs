//! Three experts multiply their own rows of one buffer. Building it needs no CUDA.

use std::process::ExitCode;

use fusewire_grouped_gemm::half::bf16;
use fusewire_grouped_gemm::{GroupedGemm, Groups, Result, Tensor, TensorMut, open_gpu};

const SIZES: [usize; 3] = [130, 0, 65];
const ROWS: usize = 195;
const N: usize = 96;
const K: usize = 64;

/// The tokens are all 1, and the weights of expert `e` are all `e + 1`.
fn multiply() -> Result<Vec<bf16>> {
    let stream = open_gpu(0)?.default_stream();
    let weights: Vec<bf16> =
        [1.0, 2.0, 3.0].into_iter().flat_map(|value| [bf16::from_f32(value); N * K]).collect();
    let (x, weights) = (stream.clone_htod(&[bf16::ONE; ROWS * K])?, stream.clone_htod(&weights)?);
    let mut y = stream.alloc_zeros::<bf16>(ROWS * N)?;

    GroupedGemm::forward(Tensor::new(&x, ROWS, K)?, Tensor::new(&weights, SIZES.len() * N, K)?)
        .groups(&Groups::from_sizes(&stream, &SIZES)?)
        .run(&stream, TensorMut::new(&mut y, ROWS, N)?)?;
    Ok(stream.clone_dtoh(&y)?)
}

fn main() -> ExitCode {
    let Ok(y) = multiply().inspect_err(|error| eprintln!("{error}")) else { return ExitCode::FAILURE };
    let (first, last) = y.split_at(SIZES[0] * N);
    assert!(first.iter().all(|y| y.to_f32() == 64.0) && last.iter().all(|y| y.to_f32() == 192.0));
    println!("each of the {ROWS} rows met its own expert");
    ExitCode::SUCCESS
}
