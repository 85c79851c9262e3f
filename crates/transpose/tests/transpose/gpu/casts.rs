//! Casts of one tensor against the reference.

use fusewire_testkit::compare::{self, Judge};
use fusewire_testkit::*;
use fusewire_transpose::*;
use rayon::prelude::*;

use crate::fixture;
use crate::properties::{nonlinearities, special_blocks};
use crate::recipe::{Recipe, Scale};

const DIRECTIONS: [&[Direction]; 3] = [&[Direction::Rowwise], &[Direction::Columnwise], Direction::BOTH];

#[test]
#[ignore = "needs a GPU"]
fn the_fixture_matches() {
    [fixture::per_tensor_casts, fixture::fused_gradients, fixture::block_casts].par_iter().for_each(|part| {
        let stream = gpu();
        part(&|recipe, x, dy| recipe.on_gpu(&stream, x, dy));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_16_bit_value_converts_like_the_reference() {
    let codes: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    let outputs = [DType::FP8, DType::WIDE].concat();
    let pairs: Vec<_> =
        outputs.iter().flat_map(|&output| [(DType::BF16, output), (DType::F16, output)]).collect();
    pairs.par_iter().for_each(|&(input, output)| {
        let x = HostTensor::from_bytes(Shape::new(input, 256, 256), codes.clone()).unwrap();
        // A scale that is no power of two fills the F32 mantissa before the rounding.
        for scale in [Scale::One, Scale::Given(0.731)] {
            Recipe { scale, ..Recipe::new(output, Scaling::PerTensor) }.check(&gpu(), &x);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_scheme_at_every_shape_and_placement() {
    Recipe::schemes(DType::E4M3).par_iter().for_each(|recipe| {
        cases::SHAPES.par_iter().for_each(|&(rows, cols)| {
            let (stream, x) = (gpu(), normal(Shape::new(DType::BF16, rows, cols), 1));
            for placement in Placement::ALL {
                Recipe { placement, dbias: true, ..recipe.clone() }.check(&stream, &x);
            }
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn large_wide_and_tall_tensors() {
    [(256, 65536), (65536, 128)].par_iter().for_each(|&(rows, cols)| {
        let x = normal(Shape::new(DType::BF16, rows, cols), 2);
        Recipe::schemes(DType::E4M3)
            .into_par_iter()
            .for_each(|recipe| drop(Recipe { dbias: true, ..recipe }.check(&gpu(), &x)));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_pair_of_types_in_every_direction() {
    let outputs = [DType::FP8, DType::WIDE].concat();
    let pairs: Vec<_> =
        DType::WIDE.iter().flat_map(|&input| outputs.iter().map(move |&output| (input, output))).collect();
    pairs.par_iter().for_each(|&(input, output)| {
        let stream = gpu();
        for (directions, (rows, cols)) in
            DIRECTIONS.into_iter().flat_map(|d| [(d, (144, 272)), (d, (303, 301))])
        {
            Recipe { directions, ..Recipe::new(output, Scaling::PerTensor) }
                .check(&stream, &normal(Shape::new(input, rows, cols), 3));
        }
    });
}

/// The F32 values of the GPU must be close to the FP64 reference, and every fused cast must equal the reference's
/// cast of those very values. Types, dbias and alignment take turns. Directions do too, except in a full run.
#[test]
#[ignore = "needs a GPU"]
fn every_fusion_with_every_scheme_equals_the_unfused_steps() {
    let fusions =
        nonlinearities().into_iter().flat_map(|f| [(Some(f), false), (Some(f), true)]).chain([(None, false)]);
    fusions.collect::<Vec<_>>().par_iter().enumerate().for_each(|(turn, &(nonlinearity, backward))| {
        let (input, (rows, cols)) =
            (DType::WIDE[turn % 3], [(65, 96), (303, 300), (150, 400), (43, 86), (260, 512)][turn % 5]);
        let x = normal(Shape::new(input, rows, cols), 4);
        let x =
            HostTensor::from_fn(x.shape(), |row, col| x.get(row, col) * if row == 1 { 30.0 } else { 2.0 });
        let dy = nonlinearity.filter(|_| backward).map(|f| normal(f.output_shape(x.shape()).unwrap(), 5));

        let unfused =
            Recipe { nonlinearity, directions: DIRECTIONS[0], ..Recipe::new(DType::F32, Scaling::PerTensor) };
        let values =
            unfused.on_gpu(&gpu(), &x, dy.as_ref()).out.part(Direction::Rowwise).unwrap().data.clone();
        let exact = unfused.on_cpu(&x, dy.as_ref()).out.part(Direction::Rowwise).unwrap().data.clone();
        match nonlinearity {
            Some(Nonlinearity::Plain(f) | Nonlinearity::Gated(f)) if !f.is_smooth() => {
                compare::same(&values, &exact)
            }
            _ => compare::close(&values, &exact, 1.0),
        }
        .in_case(format!("{nonlinearity:?}, backward: {backward}"));

        Recipe::schemes(DType::FP8[turn / 2 % 2]).into_par_iter().enumerate().for_each(|(scheme, recipe)| {
            let turn = turn + scheme;
            for &directions in if is_full_run() { &DIRECTIONS[..] } else { &DIRECTIONS[turn % 3..][..1] } {
                let recipe = Recipe { nonlinearity, directions, dbias: turn % 4 < 2, ..recipe.clone() };
                recipe.check_with(&gpu(), &x, dy.as_ref(), &values);
            }
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn zeros_tiny_values_nan_and_infinity_on_every_path() {
    DType::WIDE.par_iter().for_each(|&input| {
        Recipe::schemes(DType::E4M3).into_par_iter().for_each(|recipe| {
            let (stream, x) = (gpu(), special_blocks(input));
            recipe.check(&stream, &x);
            Recipe { placement: Placement::Shifted, ..recipe.clone() }.check(&stream, &x);
            if !recipe.scaling.is_mxfp8() {
                for (epsilon, on) in [(0.0, false), (0.0, true), (1e-4, false)] {
                    Recipe { epsilon, power_of_two: Some(on), ..recipe.clone() }
                        .check(&stream, &block_of(&x, 0..128, 0..256));
                }
            }
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn huge_tensors_are_exact_to_the_last_row() {
    // With twice the columns, the FP8 outputs pass 2^32 bytes too.
    let (stream, rows, cols) = (gpu(), cases::HUGE.0, 2 * cases::HUGE.1);
    let x = device_normal(&stream, rows, cols).unwrap();
    let layout = Layout::new(Shape::new(DType::E4M3, rows, cols), Scaling::Block1x128).unwrap();
    let mut out = Quantized::zeros(&stream, layout, Direction::BOTH).unwrap();
    Cast::new(x.view()).run(&stream, out.view_mut()).unwrap();

    let last = rows - 129..rows;
    let wanted = Recipe::new(DType::E4M3, Scaling::Block1x128)
        .on_cpu(&download_block(&stream, &x, last.clone(), 0..cols).unwrap(), None);
    for (direction, rows, cols) in
        [(Direction::Rowwise, last.clone(), 0..cols), (Direction::Columnwise, 0..cols, last)]
    {
        let got = download_block(&stream, &out.part(direction).unwrap().data, rows, cols).unwrap();
        compare::identical(&got, &wanted.out.part(direction).unwrap().data).in_case(format!("{direction:?}"));
    }
}
