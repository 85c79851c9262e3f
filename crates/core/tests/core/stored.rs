//! Stored weights: which shapes are taken, and which scale each code gets.

use fusewire_core::*;
use fusewire_testkit::compare::{assert_refused, rows_within};
use fusewire_testkit::{normal, quantize_stored};

fn ones(dtype: DType, rows: usize, cols: usize) -> HostTensor {
    HostTensor::from_fn(Shape::new(dtype, rows, cols), |_, _| 1.0)
}

/// 1, 2, 3 and so on.
fn counting(dtype: DType, rows: usize, cols: usize) -> HostTensor {
    HostTensor::from_fn(Shape::new(dtype, rows, cols), |row, col| (row * cols + col + 1) as f32)
}

#[test]
fn blocks_start_anew_with_every_matrix() -> Result<()> {
    // Two experts with an inner size of 96. The scales have one shape, whether gate and up are apart or not.
    for (matrices, starts) in [(4, [0, 96, 192, 288]), (2, [0, 128, 192, 320])] {
        let weights =
            StoredWeights::fp8_blocks(ones(DType::E4M3, 384, 130), counting(DType::BF16, 4, 2), matrices)?;
        let wanted = HostTensor::from_fn(Shape::new(DType::F32, 384, 130), |row, col| {
            (2 * starts.iter().rposition(|&start| start <= row).unwrap() + col / 128 + 1) as f32
        });
        assert!(weights.dequantize() == wanted, "{matrices} matrices");
        assert_eq!(weights.shares_scales(2, 128), matrices == 2);
        assert!(weights.shares_scales(2, 32));
    }
    Ok(())
}

#[test]
fn flat_scales_count_in_any_shape() -> Result<()> {
    let column = |weights: StoredWeights<HostTensor>| weights.dequantize().values().collect::<Vec<f32>>();
    let (fp8, fp4) = (|| ones(DType::E4M3, 4, 1), ones(DType::E2M1, 4, 1));
    assert_eq!(column(StoredWeights::fp8_rows(fp8(), counting(DType::F32, 2, 2))?), [1.0, 2.0, 3.0, 4.0]);
    assert_eq!(column(StoredWeights::fp8_tensors(fp8(), counting(DType::F16, 1, 2))?), [1.0, 1.0, 2.0, 2.0]);
    let nvfp4 = StoredWeights::nvfp4(fp4, counting(DType::E4M3, 4, 1), counting(DType::F32, 2, 1))?;
    assert_eq!(column(nvfp4), [1.0, 2.0, 6.0, 8.0]);
    Ok(())
}

#[test]
fn every_format_gives_back_what_was_quantized() {
    use WeightFormat::*;
    let noise = normal(Shape::new(DType::F32, 4 * 136, 144), 0);
    let weights = HostTensor::from_fn(noise.shape(), |row, col| noise.get(row, col) * (1 + row / 100) as f32);
    let wanted: Vec<f64> = weights.values().map(f64::from).collect();
    for (format, scale_type, bound) in [
        (Fp8Tensor, DType::F32, 0.05),
        (Fp8Row, DType::BF16, 0.05),
        (Fp8Block, DType::E8M0, 0.05),
        (Mxfp4, DType::E8M0, 0.2),
        (Nvfp4, DType::E4M3, 0.15),
    ] {
        let restored = quantize_stored(&weights, format, 4, scale_type).dequantize();
        rows_within(&restored, &wanted, bound).unwrap_or_else(|error| panic!("{format:?}: {error}"));
    }
}

#[test]
fn shapes_that_do_not_fit_are_refused() {
    let (fp8, fp4) = (|| ones(DType::E4M3, 256, 768), || ones(DType::E2M1, 256, 768));
    let scales = |rows, cols| ones(DType::F32, rows, cols);
    let padded = StoredWeights::fp8_blocks(fp8(), scales(2, 8), 1).map(drop).unwrap_err().to_string();
    assert_eq!(
        padded,
        "scales is F32 [2, 8], but Fp8Block codes E4M3 [256, 768] in 1 matrices need F32 [2, 6]"
    );
    assert_refused(StoredWeights::fp8_blocks(fp8(), scales(2, 6), 0), "codes", Rule::Shape);
    assert_refused(StoredWeights::fp8_tensors(fp8(), scales(3, 1)), "codes", Rule::Shape);
    assert_refused(StoredWeights::fp8_rows(fp8(), scales(255, 1)), "scales", Rule::Shape);
    assert_refused(StoredWeights::fp8_rows(fp4(), scales(256, 1)), "codes", Rule::DType);
    assert_refused(StoredWeights::mxfp4(fp4(), scales(256, 24)), "scales", Rule::DType);
    let nvfp4 = StoredWeights::nvfp4(fp4(), ones(DType::E4M3, 256, 48), ones(DType::BF16, 1, 1));
    assert_refused(nvfp4, "tensor_scales", Rule::DType);

    // Blocks may not straddle experts, but one scale may cover them all.
    let blocks = StoredWeights::fp8_blocks(fp8(), scales(2, 6), 1).unwrap();
    assert_refused(blocks.check_groups("weights", 4), "weights", Rule::Shape);
    StoredWeights::fp8_tensors(fp8(), scales(1, 1)).unwrap().check_groups("weights", 4).unwrap();
}
