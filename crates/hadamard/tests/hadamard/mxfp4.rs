//! The MXFP4 cast, and the way back.

use fusewire_hadamard::reference::mxfp4_cast;
use fusewire_hadamard::*;
use fusewire_testkit::compare::{self, Judge};
use fusewire_testkit::*;

#[test]
fn a_scale_is_the_least_power_that_needs_no_saturation() {
    let mut x = HostTensor::zeros(Shape::new(DType::F32, 1, 100));
    [(0, 6.0), (1, -0.75), (32, 6.5), (64, f32::NAN)]
        .into_iter()
        .for_each(|(col, value)| x.set(0, col, value));
    let weights = mxfp4_cast(&x).unwrap();
    assert_eq!(weights.scales().bytes(), [127, 128, 255, 0]);
    let values = weights.dequantize();
    assert_eq!([0, 1, 32, 99].map(|col| values.get(0, col)), [6.0, -1.0, 6.0, 0.0]);
    assert!(values.get(0, 95).is_nan());
}

#[test]
fn casting_its_own_values_changes_none() {
    let values = mxfp4_cast(&normal(Shape::new(DType::BF16, 9, 200), 1)).unwrap().dequantize();
    compare::same(&mxfp4_cast(&values).unwrap().dequantize(), &values).unwrap();
}

mod gpu {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn mxfp4_matches_the_reference_there_and_back() {
        let stream = gpu();
        for (dtype, rows, cols, placement) in [
            (DType::BF16, 70, 2880, Placement::Dense),
            (DType::BF16, 0, 64, Placement::Dense),
            (DType::F16, 33, 77, Placement::Shifted),
            (DType::F32, 5, 40, Placement::Strided),
        ] {
            // Random bits have every exponent, and NaN.
            for x in [normal, random_bytes].map(|make| make(Shape::new(dtype, rows, cols), 2)) {
                let (wanted, input) = (mxfp4_cast(&x).unwrap(), Guarded::new(&stream, &x, placement));
                let [mut codes, mut scales] = Mxfp4Cast::output_shapes(x.shape())
                    .map(|shape| Guarded::poisoned(&stream, shape, placement));
                Mxfp4Cast::new(input.view()).run(&stream, codes.view_mut(), scales.view_mut()).unwrap();
                compare::identical(&scales.download(), wanted.scales()).in_case(x.shape());
                compare::identical(&codes.download(), wanted.codes()).in_case(x.shape());

                let mut out = Guarded::poisoned(&stream, Shape::new(DType::F32, rows, cols), placement);
                StoredWeights::mxfp4(codes.view(), scales.view())
                    .unwrap()
                    .dequantize_into(&stream, out.view_mut())
                    .unwrap();
                compare::same(&out.download(), &wanted.dequantize()).in_case(x.shape());
            }
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn other_stored_weights_are_dequantized_too() {
        use fusewire_core::WeightFormat::{Fp8Block, Fp8Row, Fp8Tensor, Nvfp4};
        let (stream, shape) = (gpu(), Shape::new(DType::F32, 4 * 150, 272));
        for (format, scales) in
            [(Nvfp4, DType::E4M3), (Fp8Block, DType::F32), (Fp8Row, DType::F32), (Fp8Tensor, DType::F32)]
        {
            let weights = quantize_stored(&normal(shape, 3), format, 4, scales);
            let mut out = Guarded::poisoned(&stream, shape, Placement::Dense);
            let on_device = GuardedStored::new(&stream, &weights, Placement::Strided);
            on_device.view().dequantize_into(&stream, out.view_mut()).unwrap();
            compare::same(&out.download(), &weights.dequantize()).in_case(format!("{format:?}"));
        }
    }
}
