//! Grouped GEMM: the reference, the choice of config, the kernels' variants, and the kernels against the reference.

mod awkward;
mod case;
mod codes;
#[cfg(feature = "cutlass")]
mod cutlass;
mod fusions;
mod gpu;
mod library;
mod stored;

use fusewire_core::jit::Arch;
use fusewire_grouped_gemm::reference::Product;
use fusewire_grouped_gemm::*;
use fusewire_testkit::compare::assert_refused;
use fusewire_testkit::{normal, seeded};
use proptest::prelude::*;

const PASSES: [Pass; 3] = [Pass::Forward, Pass::Dgrad, Pass::Wgrad];

fn extent() -> impl Strategy<Value = usize> {
    prop_oneof![0..300usize, 0..100_000usize, Just(MAX_EXTENT), Just(usize::MAX)]
}

proptest! {
    #![proptest_config(seeded())]

    /// All three are derivatives of one number: the sum of dy * (x wᵀ).
    #[test]
    fn the_passes_are_adjoint(m in 0..9usize, n in 0..9usize, k in 0..9usize) {
        let [x, w, dy] = [(m, k, 1), (n, k, 2), (m, n, 3)].map(|(rows, cols, seed)| normal(Shape::new(DType::BF16, rows, cols), seed));
        let dot = |pass, first, second, with: &HostTensor| {
            let (product, Shape { rows, cols, .. }) = (Product::new(pass, first, second).unwrap(), with.shape());
            (0..rows * cols).map(|i| product.get(i / cols, i % cols) * f64::from(with.get(i / cols, i % cols))).sum::<f64>()
        };
        let forward = dot(Pass::Forward, &x, &w, &dy);
        prop_assert!((dot(Pass::Dgrad, &dy, &w, &x) - forward).abs() < 1e-9 && (dot(Pass::Wgrad, &dy, &x, &w) - forward).abs() < 1e-9);
    }

    #[test]
    fn every_chosen_config_can_run(pass in 0..3usize, fp8: bool, groups in extent(), rows in extent(), n in extent(), k in extent(), sms in 1..200usize) {
        let (dtype, mut device) = (if fp8 { DType::E4M3 } else { DType::BF16 }, Device::H100);
        device.multiprocessors = sms;
        let problem = Problem::new(PASSES[pass], dtype, groups, rows, n, k);
        let config = Config::choose(&problem, &device);
        prop_assert!(config.backend == Backend::Hopper && config.stages >= 4 && config.check(dtype, &device).is_ok(), "{config}");
        device.arch = Arch::sm(80);
        prop_assert_eq!(Config::choose(&problem, &device), Config::PORTABLE);
    }

    #[test]
    fn decode_gets_one_tile_for_each_expert_and_a_deep_pipeline(groups in 1..300usize, each in 0..=64usize, n in 1..9000usize) {
        let config = Config::choose(&Problem::new(Pass::Forward, DType::BF16, groups, groups * each, n, 2048), &Device::H100);
        prop_assert!((64..=128).contains(&config.tile_rows) && config.stages >= 6, "{config}");
    }
}

#[test]
fn the_reference_multiplies_adds_a_bias_and_accumulates() {
    let matrix = |values: &[f32], rows| HostTensor::from_slice(values, rows, values.len() / rows).unwrap();
    let product = Product::new(Pass::Forward, &matrix(&[1.0, 2.0], 1), &matrix(&[3.0, 4.0, 5.0, -6.0], 2))
        .unwrap()
        .bias(&[0.5, 7.0])
        .unwrap();
    let mut out = product.rounded(DType::F32);
    assert_eq!(out, matrix(&[11.5, 0.0], 1));
    product.accumulate(&mut out).unwrap();
    assert_eq!(out, matrix(&[23.0, 0.0], 1));
    assert_refused(Product::new(Pass::Dgrad, &out, &out), "second", Rule::Shape);
}

#[test]
fn the_references_gelu_bends_below_zero() {
    let row = |values: &[f32]| HostTensor::from_slice(values, values.len(), 1).unwrap();
    let product = Product::new(Pass::Forward, &row(&[-1.0, 1.0, 11.5]), &row(&[1.0])).unwrap();
    for (got, wanted) in product.gelu(DType::F32).values().zip([-0.158_808, 0.841_192, 11.5]) {
        assert!((got - wanted).abs() < 1e-6, "{got} for {wanted}");
    }
}

#[test]
fn a_config_prints_and_a_bad_one_is_refused() {
    let mut config =
        Config::choose(&Problem::new(Pass::Forward, DType::BF16, 64, 1 << 16, 4096, 4096), &Device::H100);
    assert_eq!(config.to_string(), "Hopper 256x128, cluster 2, 4 stages, band 12");
    config.stages = 5;
    assert_refused(config.check(DType::BF16, &Device::H100), "config", Rule::Limit);
    config.tile_rows = 100;
    assert_refused(config.check(DType::BF16, &Device::H100), "config", Rule::Value);
}

mod nvrtc {
    #[test]
    #[ignore = "needs NVRTC"]
    fn kernels_compile_with_no_spills_and_no_serialised_wgmma() {
        fusewire_testkit::compile_catalogue(fusewire_grouped_gemm::catalogue);
    }
}
