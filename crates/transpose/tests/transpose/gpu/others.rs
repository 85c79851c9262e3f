//! Transposes, dequantization and delayed scaling.

use fusewire_testkit::compare::{self, Judge};
use fusewire_testkit::*;
use fusewire_transpose::*;
use rayon::prelude::*;

use crate::recipe::Recipe;

#[test]
#[ignore = "needs a GPU"]
fn transposes_move_every_bit() {
    [DType::F32, DType::F16, DType::BF16, DType::E4M3, DType::E5M2, DType::E8M0].par_iter().for_each(
        |&dtype| {
            let stream = gpu();
            for &(rows, cols) in cases::SHAPES {
                let x = random_bytes(Shape::new(dtype, rows, cols), 1);
                let wanted = reference::transpose(&x).unwrap();
                for placement in Placement::ALL {
                    let mut out = Guarded::poisoned(&stream, wanted.shape(), placement);
                    Transpose::new(Guarded::new(&stream, &x, placement).view())
                        .run(&stream, out.view_mut())
                        .unwrap();
                    compare::identical(&out.download(), &wanted).in_case(format!("{placement:?}"));
                }
            }
        },
    );
}

#[test]
#[ignore = "needs a GPU"]
fn an_fp8_transpose_sums_its_dequantized_columns() {
    let stream = gpu();
    for (turn, &(rows, cols)) in cases::SHAPES.iter().enumerate() {
        let x = normal(Shape::new(DType::FP8[turn % 2], rows, cols), 2);
        let mut out = Guarded::poisoned(&stream, x.shape().transposed(), Placement::Dense);
        let mut dbias =
            Guarded::poisoned(&stream, Shape::new(DType::WIDE[turn % 3], 1, cols), Placement::Shifted);
        let mut workspace =
            dbias_workspace(&stream, &Layout::new(x.shape(), Scaling::PerTensor).unwrap()).unwrap();
        let (input, scale_inv) =
            (Guarded::new(&stream, &x, Placement::Strided), Guarded::floats(&stream, &[0.3]));
        Transpose::new(input.view())
            .scale_inv(&scale_inv)
            .dbias(dbias.view_mut(), &mut workspace)
            .run(&stream, out.view_mut())
            .unwrap();
        compare::identical(&out.download(), &reference::transpose(&x).unwrap()).in_case("codes");
        let values =
            HostTensor::from_fn(Shape::new(DType::F32, rows, cols), |row, col| x.get(row, col) * 0.3);
        compare::column_sums(&dbias.download(), &values, &[rows], 0.0).in_case(x.shape());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn leading_dimensions_swap() {
    let stream = gpu();
    for (outer, inner, cols) in [(0, 3, 8), (1, 1, 1), (7, 13, 1), (64, 3, 2048), (5, 129, 1025), (3, 4, 0)] {
        for (dtype, placement) in [DType::BF16, DType::F32, DType::E4M3].into_iter().zip(Placement::ALL) {
            let x = random_bytes(Shape::new(dtype, outer * inner, cols), 3);
            let mut out = Guarded::poisoned(&stream, x.shape(), placement);
            swap_leading(&stream, Guarded::new(&stream, &x, placement).view(), outer, out.view_mut())
                .unwrap();
            compare::identical(&out.download(), &reference::swap_leading(&x, outer).unwrap()).in_case(outer);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn dequantization_of_every_scheme_and_code() {
    Scaling::FP8.par_iter().enumerate().for_each(|(turn, &scaling)| {
        let whole = |dtype| Recipe::new(dtype, scaling);
        let stacked = Recipe { grouping: Grouping::Stacked(3), ..whole(DType::E4M3) };
        let recipes = [
            (whole(DType::E4M3), 144, 272),
            (whole(DType::E5M2), 303, 45),
            (stacked, 390, 144),
            (whole(DType::E5M2).routed(&[128, 0, 130, 65]), 340, 144),
            (whole(DType::E4M3).routed(&[3; 150]), 460, 16),
        ];
        recipes.par_iter().enumerate().for_each(|(index, (recipe, rows, cols))| {
            let (stream, shape) = (gpu(), Shape::new(DType::WIDE[(turn + index) % 3], *rows, *cols));
            let cast = recipe.on_cpu(&normal(shape, 4), None).out;
            let is_data = |t: &HostTensor| t.shape().dtype == recipe.output;
            let x = cast
                .try_map(|t| Ok(if is_data(t) { random_bytes(t.shape(), 5) } else { t.clone() }))
                .unwrap();
            let (input, groups) = (
                GuardedQuantized::new(&stream, &x, Placement::Dense),
                Groups::from_sizes(&stream, &recipe.sizes).unwrap(),
            );
            for &direction in Direction::BOTH {
                let mut out = Guarded::new(&stream, &HostTensor::zeros(shape), Placement::ALL[index % 3]);
                let dequantize = Dequantize::new(input.view(), direction);
                recipe
                    .routing()
                    .map_or(dequantize, |_| dequantize.groups(&groups))
                    .run(&stream, out.view_mut())
                    .unwrap();
                let wanted = reference::dequantize(&x, direction, recipe.routing(), shape.dtype).unwrap();
                compare::same(&out.download(), &wanted).in_case(format!("{direction:?} {recipe:?}"));
            }
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn delayed_scaling_updates_many_tensors() {
    let stream = gpu();
    let recipes =
        [DelayedScaling::new(DType::E4M3), DelayedScaling::new(DType::E5M2).most_recent().margin(2.0)];
    for (length, recipe, is_reduced) in [1, 2, 16, 257, 1024]
        .into_iter()
        .flat_map(|l| recipes.map(|r| [(l, r, false), (l, r, true)]).concat())
    {
        let random = normal(Shape::new(DType::F32, length, 70), 6);
        let mut history = HostTensor::from_fn(random.shape(), |row, col| match (row, col % 7) {
            (_, 0) | (0, 1) => 0.0,
            (0, 2) => f32::INFINITY,
            (_, 3) => 1e-42,
            _ => random.get(row, col).abs(),
        });
        let (mut scale, reduced): (Vec<f32>, Vec<f32>) =
            (0..70).map(|i| (i as f32, (i % 2 * i) as f32)).unzip();
        let (mut on_gpu, mut gpu_scale) =
            (Guarded::new(&stream, &history, Placement::Shifted), Guarded::floats(&stream, &scale));
        if is_reduced {
            recipe
                .run_reduced(&stream, &Guarded::floats(&stream, &reduced), on_gpu.view_mut(), &mut gpu_scale)
                .unwrap();
        } else {
            recipe.run(&stream, on_gpu.view_mut(), &mut gpu_scale).unwrap();
        }
        reference::update_scales(recipe, is_reduced.then_some(&reduced), &mut history, &mut scale).unwrap();
        compare::identical(&on_gpu.download(), &history).in_case(length);
        assert_eq!(gpu_scale.values(), scale, "{length} {recipe:?}");
    }
}
