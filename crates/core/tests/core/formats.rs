use float8::{F8E4M3, F8E5M2};
use fusewire_core::DType;
use fusewire_testkit::seeded;
use proptest::prelude::*;

/// The code whose value is nearest, by search, with ties to the even code.
fn nearest(dtype: DType, value: f32) -> u32 {
    let sign = 1 << (dtype.bits() - 1);
    let magnitude = f64::from(value.abs().min(dtype.largest()));
    let distance = |code: u32| ((f64::from(dtype.decode(code)) - magnitude).abs(), code % 2);
    let code = (0..sign)
        .filter(|&code| dtype.decode(code).is_finite())
        .min_by(|&a, &b| distance(a).partial_cmp(&distance(b)).unwrap());
    code.unwrap() | if value.is_sign_negative() { sign } else { 0 }
}

#[test]
fn every_16_bit_value_rounds_to_the_nearest_code() {
    for value in (0..=0xFFFF).flat_map(|code| [DType::BF16.decode(code), DType::F16.decode(code)]) {
        for (dtype, nan) in [(DType::E4M3, 0x7F), (DType::E5M2, 0x7F), (DType::E2M1, 7)] {
            assert_eq!(
                dtype.encode(value),
                if value.is_nan() { nan } else { nearest(dtype, value) },
                "{value:e} to {dtype}"
            );
        }
    }
}

#[test]
fn every_code_has_its_value() {
    // `float8` takes the largest E5M2 code for infinity, so that one is checked by `largest`.
    for code in (0..=0xFFu8).filter(|code| code & 0x7F != 0x7B) {
        for (dtype, wanted) in
            [(DType::E4M3, F8E4M3::from_bits(code).to_f32()), (DType::E5M2, F8E5M2::from_bits(code).to_f32())]
        {
            let value = dtype.decode(code.into());
            assert!(
                value.to_bits() == wanted.to_bits() || value.is_nan() && wanted.is_nan(),
                "{code:#x} in {dtype}"
            );
        }
    }
    assert_eq!(
        [DType::E4M3.decode(0x7E), DType::E5M2.decode(0x7B)],
        [DType::E4M3.largest(), DType::E5M2.largest()]
    );
    assert_eq!(
        [0, 1, 2, 3, 4, 5, 6, 7, 15].map(|code| DType::E2M1.decode(code)),
        [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -6.0]
    );
}

#[test]
fn e2m1_ties_go_to_the_even_code() {
    assert_eq!(
        [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0].map(|tie| DType::E2M1.round(tie)),
        [0.0, 1.0, 1.0, 2.0, 2.0, 4.0, 4.0]
    );
    assert_eq!([-0.0, -0.1].map(|value| DType::E2M1.encode(value)), [8, 8]);
}

#[test]
fn e8m0_has_its_edges() {
    let tiny = f32::MIN_POSITIVE / 2.0;
    let values = [0.0, tiny, tiny * 1.001, 1.0, 1.001, f32::MAX, f32::INFINITY, f32::NAN];
    assert_eq!(values.map(|value| DType::E8M0.encode(value)), [0, 0, 1, 127, 128, 254, 254, 255]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn f32_values_round_once(value in -500.0..500.0f32, shift in 0..20) {
        for dtype in [DType::E4M3, DType::E5M2, DType::E2M1] {
            let value = value / (1 << shift) as f32;
            prop_assert_eq!(dtype.encode(value), nearest(dtype, value));
        }
    }
}

/// Which targets convert in hardware.
mod nvrtc {
    use fusewire_core::jit::{Arch, Nvrtc};

    use crate::jit::unit;

    /// The code of a kernel that encodes a word of `format`, with `prelude` before the header.
    fn encoder(format: &str, prelude: &str, arch: Arch) -> Vec<u8> {
        let text = format!(
            "{prelude}\n#include \"common/formats.cuh\"\n\
             extern \"C\" __global__ void probe(float (*in)[32 / {format}::BITS], u32* out) {{ *out = {format}::encode(*in); }}"
        );
        Nvrtc::get().unwrap().compile(&unit(text.leak()), arch).unwrap().code
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn fp8_is_left_to_software_on_ada_with_cuda_12_0() {
        for (arch, minor, in_hardware) in
            [("compute_89", 0, false), ("compute_89", 1, true), ("compute_90", 0, true)]
        {
            let version = format!(
                "#undef __CUDACC_VER_MAJOR__\n#define __CUDACC_VER_MAJOR__ 12\n\
                 #undef __CUDACC_VER_MINOR__\n#define __CUDACC_VER_MINOR__ {minor}"
            );
            for format in ["E4M3", "E5M2"] {
                let ptx = String::from_utf8(encoder(format, &version, arch.parse().unwrap())).unwrap();
                assert_eq!(
                    ptx.contains("cvt.rn.satfinite"),
                    in_hardware,
                    "{format} on {arch} with 12.{minor}"
                );
            }
        }
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn fp4_is_converted_in_hardware_on_every_blackwell() {
        let known = |&arch: &Arch| Nvrtc::get().unwrap().check_support(arch).is_ok();
        let blackwells: Vec<Arch> = (100..130).map(Arch::sm).filter(known).collect();
        assert!(!blackwells.is_empty());
        for arch in blackwells {
            let without_features = format!(
                "#undef __CUDA_ARCH_FAMILY_SPECIFIC__\n#undef __CUDA_ARCH_FEAT_SM{}_ALL",
                arch.capability()
            );
            assert!(encoder("E2M1", "", arch) != encoder("E2M1", &without_features, arch), "{arch}");
        }
    }
}
