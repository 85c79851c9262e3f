//! Why NVFP4 training rotates: the error of a weight gradient with and without the random Hadamard transform.
//!
//! `dw = dyᵀ x` sums over tokens. The transform is orthogonal, so applying it to the columns of both inputs
//! leaves that sum alone. Without it, an outlier flushes the 15 values that share its scale to zero, and the
//! gradient loses their signal. With it, that loss becomes noise, which averages out over the tokens. So it pays
//! while the lost signal outweighs the added noise: not for huge outliers, nor where the inputs share no signal.
//!
//! It uses the CPU references, which give the kernels' bytes, so it runs anywhere.

use fusewire_hadamard::*;
use fusewire_testkit::normal;

const TOKENS: usize = 16384;
const WIDTH: usize = 32;

/// `signal` times a value for each token that all inputs share, plus noise. About one value in twenty has
/// `outlier` times the noise.
fn activations(signal: f32, outlier: f32, seed: u64) -> HostTensor {
    let shape = Shape::new(DType::BF16, TOKENS, WIDTH);
    let (shared, noise, lots) = (normal(shape, 0), normal(shape, seed), normal(shape, seed + 1));
    HostTensor::from_fn(shape, |row, col| {
        signal * shared.get(row, 0)
            + noise.get(row, col) * if lots.get(row, col) > 1.65 { outlier } else { 1.0 }
    })
}

/// The columns of `x`, as rows, after a trip through NVFP4.
fn quantized_columns(x: &HostTensor, signs: Option<u16>) -> Result<HostTensor> {
    let layout = Layout::new(Shape { dtype: DType::E2M1, ..x.shape() }, Scaling::Nvfp4)?;
    let mut out = Quantized::from_fn(layout, &[Direction::Columnwise], |shape| Ok(HostTensor::zeros(shape)))?;
    let cast = reference::Nvfp4Cast::new(x);
    signs.map_or(cast, |signs| cast.rht(signs)).run(&mut out)?;
    reference::dequantize_as_stored(&out, Direction::Columnwise, None, DType::F32)
}

/// `term(n, k, token)`, summed over the tokens.
fn gradient(term: impl Fn(usize, usize, usize) -> f32) -> Vec<f64> {
    let entry =
        |index: usize| (0..TOKENS).map(|token| f64::from(term(index / WIDTH, index % WIDTH, token))).sum();
    (0..WIDTH * WIDTH).map(entry).collect()
}

fn main() -> Result<()> {
    println!("relative error of an NVFP4 weight gradient over {TOKENS} tokens");
    println!("signal  outliers   plain  with RHT");
    for (signal, outlier) in [(1.0, 1.0), (1.0, 10.0), (1.0, 30.0), (0.0, 30.0)] {
        let (dy, x) = (activations(signal, outlier, 1), activations(signal, outlier, 3));
        let exact = gradient(|n, k, token| dy.get(token, n) * x.get(token, k));
        let error = |signs: Option<u16>| -> Result<f64> {
            let (dy, x) = (quantized_columns(&dy, signs)?, quantized_columns(&x, signs)?);
            let got = gradient(|n, k, token| dy.get(n, token) * x.get(k, token));
            let squares: f64 = got.iter().zip(&exact).map(|(got, exact)| (got - exact).powi(2)).sum();
            Ok((squares / exact.iter().map(|value| value * value).sum::<f64>()).sqrt())
        };
        println!("{signal:6}  {outlier:7}x  {:.4}  {:8.4}", error(None)?, error(Some(DEFAULT_SIGNS))?);
    }
    Ok(())
}
