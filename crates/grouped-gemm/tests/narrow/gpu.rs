use fusewire_grouped_gemm::*;
use fusewire_testkit::compare::{self, Judge};
use fusewire_testkit::*;

use crate::case::{Case, Form, scale_type};

const BF16: Form = Form::Plain(DType::BF16);
const MXFP4: Form = Form::Stored(WeightFormat::Mxfp4, 1);
/// With a tensor scale for gate and another for up.
const NVFP4: Form = Form::Stored(WeightFormat::Nvfp4, 2);

/// Groups whose mean chooses tiles of 64, 128 and 256 rows. Between them they have every height.
const LOW: &[usize] = &[1, 0, 17, 33, 64, 5, 70, 0];
const MIDDLE: &[usize] = &[3, 100, 0, 128, 77, 20, 90];
const HIGH: &[usize] = &[256, 0, 140, 161, 530, 9, 200, 250, 88];

/// Sets a config with tiles of `tile_rows`, where the device has that kernel.
fn tiled(case: Case, tile_rows: usize, cluster: usize) -> Case {
    let problem = Problem::new(case.pass, DType::BF16, 1, 1, 1, 1);
    let mut config = Config::choose(&problem, &Device::of(gpu().context()).unwrap());
    (config.tile_rows, config.cluster, config.stages) = (tile_rows, cluster, 4);
    Case { config: Some(config), ..case }
}

/// Multiplies the identity by weights that have every pair of a code and a scale, so that the product is their values.
fn every_code_with_every_scale(format: WeightFormat, pass: Pass, tile_rows: usize) {
    let (stream, (n, k), length) = (gpu(), (256, 512), if format == WeightFormat::Mxfp4 { 32 } else { 16 });
    let mut codes = HostTensor::zeros(Shape::new(DType::E2M1, n, k));
    let mut scales = HostTensor::zeros(Shape::new(scale_type(format), n, k / length));
    // A value that is not finite spoils every sum that it enters, so each line of a sum has one scale.
    let scale_at = |row: usize, col: usize, round: usize| match pass {
        Pass::Forward => row,
        _ => (col / length + round * k / length) % 256,
    };
    for round in 0..if pass == Pass::Forward { 1 } else { 256 * length / k } {
        for (row, col) in (0..n).flat_map(|row| (0..k).map(move |col| (row, col))) {
            // The first half has only magnitudes up to 1, whose values are finite under every scale.
            let (along, across) = if pass == Pass::Forward { (col, row) } else { (row, col) };
            let code = (along * 7 + along / 16 + across) % 16;
            let overflows = format == WeightFormat::Mxfp4 && scale_at(row, col, round) + code % 8 / 2 > 255;
            codes.set_code(row, col, if overflows { code & 9 } else { code } as u32);
            scales.set_code(row, col / length, scale_at(row, col, round) as u32);
        }
        let weights = match format {
            WeightFormat::Mxfp4 => StoredWeights::mxfp4(codes.clone(), scales.clone()),
            _ => StoredWeights::nvfp4(
                codes.clone(),
                scales.clone(),
                HostTensor::from_slice(&[0.75f32], 1, 1).unwrap(),
            ),
        }
        .unwrap();
        let (depth, width) = if pass == Pass::Forward { (k, n) } else { (n, k) };
        let identity =
            HostTensor::from_fn(Shape::new(DType::BF16, depth, depth), |row, col| f32::from(row == col));
        let (x, on_device) = (
            Guarded::new(&stream, &identity, Placement::Dense),
            GuardedStored::new(&stream, &weights, Placement::Dense),
        );
        let mut out = Guarded::poisoned(&stream, Shape::new(DType::F32, depth, width), Placement::Dense);
        let groups = Groups::from_sizes(&stream, &[depth]).unwrap();
        let gemm = if pass == Pass::Forward { GroupedGemm::forward } else { GroupedGemm::dgrad };
        let config = tiled(Case::new(pass, [BF16, MXFP4], &[], 0, 0), tile_rows, 1).config.unwrap();
        gemm(x.view(), on_device.view()).groups(&groups).config(config).run(&stream, out.view_mut()).unwrap();

        let (values, out) = (weights.dequantize(), out.download());
        let value =
            |row, col| if pass == Pass::Forward { values.get(col, row) } else { values.get(row, col) };
        let wanted = HostTensor::from_fn(out.shape(), |row, col| value(row, col) + 0.0);
        let got = HostTensor::from_fn(out.shape(), |row, col| out.get(row, col) + 0.0);
        compare::same(&got, &wanted).in_case(format!("{format:?} in {pass:?}, round {round}"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_mxfp4_code_with_every_scale() {
    every_code_with_every_scale(WeightFormat::Mxfp4, Pass::Forward, 64);
    every_code_with_every_scale(WeightFormat::Mxfp4, Pass::Dgrad, 64);
}

#[test]
#[ignore = "needs a GPU"]
fn every_nvfp4_code_with_every_scale() {
    every_code_with_every_scale(WeightFormat::Nvfp4, Pass::Forward, 64);
    every_code_with_every_scale(WeightFormat::Nvfp4, Pass::Dgrad, 64);
}

#[test]
#[ignore = "needs a GPU"]
fn mxfp4_at_every_tile_height() {
    for (sizes, tile_rows, cluster) in [(LOW, 64, 1), (MIDDLE, 128, 2), (HIGH, 256, 2)] {
        // A depth of 2880 ends inside a stage, and its rows of scales are 90 bytes.
        tiled(Case::new(Pass::Forward, [BF16, MXFP4], sizes, 200, 2880), tile_rows, cluster).check();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gathered_tokens_with_a_bias() {
    for (weights, sizes) in [(MXFP4, LOW), (NVFP4, MIDDLE)] {
        Case { gathered: true, bias: true, ..Case::new(Pass::Forward, [BF16, weights], sizes, 176, 600) }
            .check();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn dgrad_reads_the_weights_of_the_forward_pass() {
    tiled(Case::new(Pass::Dgrad, [BF16, MXFP4], HIGH, 328, 416), 256, 2).check();
    Case::new(Pass::Dgrad, [BF16, NVFP4], LOW, 384, 200).check();
    Case::new(Pass::Dgrad, [BF16, Form::Cast(Scaling::Nvfp4Swizzled)], LOW, 200, 304).check();
}

#[test]
#[ignore = "needs a GPU"]
fn fp8_weights_under_16_bit_tokens() {
    let (f16, blocks) = (Form::Plain(DType::F16), Form::Stored(WeightFormat::Fp8Block, 2));
    Case { listed: true, ..Case::new(Pass::Forward, [f16, blocks], LOW, 400, 328) }.check();
    Case::new(Pass::Dgrad, [BF16, Form::Stored(WeightFormat::Fp8Row, 1)], LOW, 200, 272).check();
    Case::new(Pass::Dgrad, [BF16, Form::Cast(Scaling::Block128x128)], LOW, 328, 272).check();
}

fn all_passes(scaling: Scaling) {
    for pass in [Pass::Forward, Pass::Dgrad, Pass::Wgrad] {
        tiled(Case::new(pass, [Form::Cast(scaling); 2], HIGH, 328, 400), 256, 2).check();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn all_passes_in_nvfp4() {
    Scaling::NVFP4.iter().copied().for_each(all_passes);
}

#[test]
#[ignore = "needs a GPU"]
fn all_passes_in_mxfp8() {
    [Scaling::Mxfp8, Scaling::Mxfp8Swizzled].into_iter().for_each(all_passes);
}

#[test]
#[ignore = "needs a GPU"]
fn rows_at_any_byte_take_the_portable_kernel() {
    for (pass, weights, n, k) in [(Pass::Forward, NVFP4, 150, 333), (Pass::Dgrad, MXFP4, 77, 200)] {
        let case = Case::new(pass, [BF16, weights], LOW, n, k);
        Case { placement: Placement::Shifted, bias: true, ..case }.check();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_scale_of_nan_spoils_only_what_its_block_feeds() {
    let (stream, (rows, n, k), (row, block)) = (gpu(), (20, 192, 320), (70, 3));
    let clean =
        quantize_stored(&normal(Shape::new(DType::BF16, n, k), 1), WeightFormat::Mxfp4, 1, DType::E8M0);
    let mut scales = clean.scales().clone();
    scales.set(row, block, f32::NAN);
    let weights = [clean.clone(), StoredWeights::mxfp4(clean.codes().clone(), scales).unwrap()];
    let groups = Groups::from_sizes(&stream, &[rows]).unwrap();

    for (pass, depth, width, fed) in
        [(Pass::Forward, k, n, row..row + 1), (Pass::Dgrad, n, k, 32 * block..32 * block + 32)]
    {
        let x = Guarded::new(&stream, &normal(Shape::new(DType::BF16, rows, depth), 2), Placement::Dense);
        let [clean, spoiled] = weights.each_ref().map(|weights| {
            let weights = GuardedStored::new(&stream, weights, Placement::Dense);
            let mut out = Guarded::poisoned(&stream, Shape::new(DType::BF16, rows, width), Placement::Dense);
            let gemm = if pass == Pass::Forward { GroupedGemm::forward } else { GroupedGemm::dgrad };
            gemm(x.view(), weights.view()).groups(&groups).run(&stream, out.view_mut()).unwrap();
            out.download()
        });
        let wanted = HostTensor::from_fn(clean.shape(), |row, col| {
            if fed.contains(&col) { f32::NAN } else { clean.get(row, col) }
        });
        assert!(clean.values().all(f32::is_finite));
        compare::same(&spoiled, &wanted).in_case(format!("{pass:?}"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn what_cannot_be_expanded_is_refused_by_name() {
    let stream = gpu();
    let zeros = |dtype, rows, cols| DeviceTensor::zeros(&stream, Shape::new(dtype, rows, cols)).unwrap();
    let (groups, dy, mut dx) =
        (Groups::from_sizes(&stream, &[8]).unwrap(), zeros(DType::BF16, 8, 96), zeros(DType::BF16, 8, 64));
    let halves =
        StoredWeights::nvfp4(zeros(DType::E2M1, 96, 64), zeros(DType::E4M3, 96, 4), zeros(DType::F32, 2, 1))
            .unwrap();
    let cast = |dtype, scaling, rows, cols, grouping| {
        let layout = Layout::grouped(Shape::new(dtype, rows, cols), scaling, grouping).unwrap();
        Quantized::zeros(&stream, layout, Direction::BOTH).unwrap()
    };
    let dy_codes = cast(DType::E2M1, Scaling::Nvfp4, 8, 96, Grouping::Routed(1));
    let nvfp4 = cast(DType::E2M1, Scaling::Nvfp4, 96, 64, Grouping::Stacked(1));
    let mxfp8 = cast(DType::E4M3, Scaling::Mxfp8, 96, 64, Grouping::Stacked(1));
    for (dgrad, argument, rule) in [
        (GroupedGemm::dgrad(dy.view(), halves.view()), "weights", Rule::Shape),
        (GroupedGemm::dgrad(dy_codes.view(), halves.view()), "weights", Rule::Value),
        (GroupedGemm::dgrad(dy_codes.view(), mxfp8.view()), "weights", Rule::DType),
        (GroupedGemm::dgrad(dy_codes.view(), nvfp4.view()), "workspace", Rule::Value),
    ] {
        compare::assert_refused(dgrad.groups(&groups).run(&stream, dx.view_mut()), argument, rule);
    }
}
