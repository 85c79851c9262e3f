//! Seeded data on the host.

use std::ops::Range;

use fusewire_core::{Direction, HostTensor, Layout, Quantized, Shape, Shaped};
use proptest::test_runner::{Config, RngSeed};
use rand::rngs::SmallRng;
use rand::{Rng, RngCore, SeedableRng};
use rand_distr::StandardNormal;

/// The byte around and inside outputs. It is NaN in every format that has one.
pub(crate) const POISON: u8 = 0xFF;

/// Standard normal values.
pub fn normal(shape: Shape, seed: u64) -> HostTensor {
    let mut rng = SmallRng::seed_from_u64(seed);
    HostTensor::from_fn(shape, |_, _| rng.sample(StandardNormal))
}

/// Random bits.
pub fn random_bytes(shape: Shape, seed: u64) -> HostTensor {
    let mut tensor = HostTensor::zeros(shape);
    SmallRng::seed_from_u64(seed).fill_bytes(tensor.row_bytes_mut(0..shape.rows));
    tensor
}

/// What an output holds before an operation.
pub fn poison(shape: Shape) -> HostTensor {
    HostTensor::from_bytes(shape, vec![POISON; shape.rows * shape.row_bytes()]).unwrap()
}

/// [`poison`] in every buffer.
pub fn poisoned_quantized(layout: Layout, directions: &[Direction]) -> Quantized<HostTensor> {
    Quantized::from_fn(layout, directions, |shape| Ok(poison(shape))).unwrap()
}

/// A copy of a rectangle.
pub fn block_of(tensor: &HostTensor, rows: Range<usize>, cols: Range<usize>) -> HostTensor {
    let mut block = HostTensor::zeros(Shape::new(tensor.shape().dtype, rows.len(), cols.len()));
    for (to_row, row) in rows.enumerate() {
        for (to_col, col) in cols.clone().enumerate() {
            block.set_code(to_row, to_col, tensor.code(row, col));
        }
    }
    block
}

/// The settings of every property test: few cases, and the same ones each time.
pub fn seeded() -> Config {
    Config { cases: 96, rng_seed: RngSeed::Fixed(0xF05E), failure_persistence: None, ..Config::default() }
}
