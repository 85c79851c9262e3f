//! Many tensors in one cast.

use fusewire_testkit::compare::{self, Judge};
use fusewire_testkit::*;
use fusewire_transpose::*;
use rayon::prelude::*;

use crate::recipe::{Recipe, Scale};

/// Normal values, with NaN in the spare rows and once in the first group.
fn tokens(rows: usize, cols: usize, sizes: &[usize]) -> HostTensor {
    let (x, used) = (normal(Shape::new(DType::BF16, rows, cols), 1), sizes.iter().sum());
    HostTensor::from_fn(
        x.shape(),
        |row, col| if row >= used || row + col == 0 { f32::NAN } else { x.get(row, col) },
    )
}

#[test]
#[ignore = "needs a GPU"]
fn routed_groups_with_every_scheme() {
    Recipe::schemes(DType::E4M3).par_iter().for_each(|recipe| {
        cases::routings().par_iter().enumerate().for_each(|(turn, (rows, sizes))| {
            let (cols, placement) =
                [(136, Placement::Dense), (45, Placement::Shifted), (8, Placement::Strided)][turn % 3];
            let recipe = Recipe { dbias: true, placement, ..recipe.clone().routed(sizes) };
            assert!(!recipe.check(&gpu(), &tokens(*rows, cols, sizes)).fault);
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn thousands_of_groups() {
    let (rows, sizes) = cases::crowded_routing();
    Recipe::schemes(DType::E4M3).par_iter().for_each(|recipe| {
        let recipe = Recipe { dbias: true, ..recipe.clone().routed(&sizes) };
        let rowwise = Recipe { dbias: false, directions: &[Direction::Rowwise], ..recipe.clone() };
        [recipe, rowwise]
            .par_iter()
            .for_each(|recipe| assert!(!recipe.check(&gpu(), &tokens(rows, 8, &sizes)).fault));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn stacked_weights_are_tiled_group_by_group() {
    Recipe::schemes(DType::E4M3).into_par_iter().for_each(|recipe| {
        for (count, rows) in [(1, 70), (3, 130), (5, 256), (2, 0)] {
            let recipe = Recipe { grouping: Grouping::Stacked(count), dbias: true, ..recipe.clone() };
            recipe.check(&gpu(), &normal(Shape::new(DType::BF16, count * rows, 200), 2));
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn bad_offsets_are_clamped_and_flagged() {
    for (offsets, mended) in cases::bad_offsets() {
        let recipe = Recipe {
            bad_offsets: Some(offsets),
            dbias: true,
            ..Recipe::new(DType::E4M3, Scaling::Block1x128).routed(&mended)
        };
        let rowwise = Recipe { dbias: false, directions: &[Direction::Rowwise], ..recipe.clone() };
        for recipe in [recipe, rowwise] {
            assert!(recipe.check(&gpu(), &tokens(cases::BAD_OFFSET_ROWS, 136, &mended)).fault);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gathered_rows_with_and_without_a_gated_gradient() {
    [(272, false), (272, true), (46, true), (46, false)].par_iter().for_each(|&(cols, backward)| {
        let (stream, x) = (gpu(), normal(Shape::new(DType::BF16, 50, cols), 3));
        let dy = backward.then(|| normal(Shape::new(DType::BF16, 50, cols / 2), 4));
        let nonlinearity = backward.then_some(Nonlinearity::Gated(Activation::SquaredRelu));
        for stray in [None, Some(-1), Some(50)] {
            // The indices of spare rows are never looked at.
            let mut rows: Vec<i32> = (0..340).map(|row| if row < 323 { row * 7 % 50 } else { -1 }).collect();
            rows[200] = stray.unwrap_or(0);
            let recipe = Recipe {
                gather: Some(rows),
                nonlinearity,
                ..Recipe::new(DType::E4M3, Scaling::Block1x128).routed(&[128, 0, 130, 65])
            };
            assert_eq!(
                recipe.check_with(&stream, &x, dy.as_ref(), &recipe.values(&x, dy.as_ref())).fault,
                stray.is_some()
            );
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn lists_equal_one_call_for_each_tensor() {
    let mut lists = vec![cases::SHAPES[..8].to_vec()];
    lists.extend(
        cases::routings()
            .iter()
            .map(|(_, sizes)| sizes.iter().enumerate().map(|(i, &rows)| (rows, 8 + i % 3 * 80)).collect()),
    );
    Recipe::schemes(DType::E4M3).par_iter().for_each(|recipe| {
        let stream = gpu();
        // The longest list is slow to set up, and differs from the others only in its lookup.
        for shapes in lists.iter().filter(|shapes| shapes.len() < 1000 || recipe.scale == Scale::Current) {
            let xs: Vec<_> = shapes
                .iter()
                .enumerate()
                .map(|(i, &(rows, cols))| normal(Shape::new(DType::BF16, rows, cols), i as u64))
                .collect();
            let scales: Vec<f32> = (0..xs.len()).map(|i| 3.0 + i as f32).collect();
            let own = |i: usize| {
                if let Scale::Given(_) = recipe.scale { Scale::Given(scales[i]) } else { recipe.scale }
            };
            let wanted: Vec<_> = xs
                .iter()
                .enumerate()
                .map(|(i, x)| Recipe { scale: own(i), ..recipe.clone() }.on_cpu(x, None))
                .collect();

            let inputs: Vec<_> = xs.iter().map(|x| Guarded::new(&stream, x, Placement::Dense)).collect();
            let blank = |layout| {
                GuardedQuantized::new(&stream, &poisoned_quantized(layout, Direction::BOTH), Placement::Dense)
            };
            let mut outputs: Vec<_> = wanted.iter().map(|outcome| blank(outcome.out.layout())).collect();
            let (scale, mut amax) = (Guarded::floats(&stream, &scales), Guarded::floats(&stream, &scales));
            let list = List::new(&stream, inputs.iter().map(Guarded::view)).unwrap();
            let cast = match recipe.scale {
                Scale::One => Cast::list(&list),
                Scale::Given(_) => Cast::list(&list).scale(&scale).amax(&mut amax),
                Scale::Current => Cast::list(&list).current_scaling(&mut amax),
            };
            cast.run(
                &stream,
                &mut List::new(&stream, outputs.iter_mut().map(GuardedQuantized::view_mut)).unwrap(),
            )
            .unwrap();
            for ((got, amax), wanted) in outputs.iter().zip(amax.values()).zip(&wanted) {
                compare::same_quantized(&got.download(), &wanted.out).in_case(format!("{recipe:?}"));
                assert!(recipe.scale == Scale::One || amax == wanted.amax[0]);
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_follows_the_routing() {
    let (stream, x) = (gpu(), normal(Shape::new(DType::BF16, 256, 136), 5));
    let wanted = Recipe {
        scale: Scale::Current,
        dbias: true,
        ..Recipe::new(DType::E4M3, Scaling::PerTensor).routed(&[0, 256])
    }
    .on_cpu(&x, None);
    let layout = wanted.out.layout();
    let (input, mut groups) =
        (DeviceTensor::upload(&stream, &x).unwrap(), Groups::from_sizes(&stream, &[128, 128]).unwrap());
    let mut out =
        GuardedQuantized::new(&stream, &poisoned_quantized(layout, Direction::BOTH), Placement::Dense);
    let (mut amax, mut workspace) =
        (Guarded::floats(&stream, &[9.0; 2]), dbias_workspace(&stream, &layout).unwrap());
    let mut dbias = Guarded::poisoned(&stream, Shape::new(DType::F32, 2, 136), Placement::Dense);
    let mut call = || {
        let cast = Cast::new(input.view()).groups(&groups).current_scaling(&mut amax);
        cast.dbias(dbias.view_mut(), &mut workspace).run(&stream, out.view_mut())
    };
    warm_up(&mut call).unwrap();
    let graph = capture(&stream, call).unwrap();

    groups.set_sizes(&stream, &[0, 256]).unwrap();
    graph.launch().unwrap();
    compare::same_quantized(&out.download(), &wanted.out).in_case("replay");
    assert_eq!(amax.values(), wanted.amax);
    let first = dbias.download();
    compare::column_sums(&first, &x, &[0, 256], 0.0).in_case("replay");
    graph.launch().unwrap();
    assert_eq!(dbias.download(), first);
}
