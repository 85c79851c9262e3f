use std::sync::Arc;

use fusewire_hadamard::cudarc::driver::CudaStream;
use fusewire_hadamard::*;
use fusewire_testkit::compare::{self, Judge, assert_refused};
use fusewire_testkit::*;
use rayon::prelude::*;

use super::{PLAIN, Recipe};

impl Recipe {
    fn on_gpu(
        &self,
        stream: &Arc<CudaStream>,
        x: &HostTensor,
        groups: &Groups,
        placement: Placement,
    ) -> GuardedQuantized {
        let (input, mut out) =
            (Guarded::new(stream, x, placement), GuardedQuantized::new(stream, &self.blank(x), placement));
        let state = self.state.map(|state| stream.clone_htod(&state).unwrap());
        let amax = self.amax.each_ref().map(|amax| amax.as_ref().map(|amax| Guarded::floats(stream, amax)));
        let mut cast = Nvfp4Cast::new(input.view());
        cast = self.routing().map_or(cast, |_| cast.groups(groups));
        cast = self.signs.map_or(cast, |signs| cast.rht(signs));
        cast = state.as_ref().map_or(cast, |state| cast.stochastic(state));
        for (&direction, amax) in Direction::BOTH.iter().zip(&amax) {
            cast = amax.as_ref().map_or(cast, |amax| cast.given_amax(direction, amax));
        }
        if self.square { cast.square_blocks() } else { cast }.run(stream, out.view_mut()).unwrap();
        out
    }

    fn run_dense(&self, x: &HostTensor) -> Quantized<HostTensor> {
        let stream = gpu();
        self.on_gpu(&stream, x, &Groups::from_sizes(&stream, &self.sizes).unwrap(), Placement::Dense)
            .download()
    }

    /// Holds the cast and its dequantization to the references.
    fn check_with(&self, stream: &Arc<CudaStream>, x: &HostTensor, groups: &Groups, placement: Placement) {
        let case = format!(
            "{} {placement:?} {:?}",
            x.shape(),
            Self { sizes: self.sizes.iter().copied().take(8).collect(), ..self.clone() }
        );
        let (got, wanted) = (self.on_gpu(stream, x, groups, placement), self.on_cpu(x));
        compare::same_quantized(&got.download(), &wanted).in_case(&case);
        for (&direction, as_stored) in self.directions.iter().flat_map(|d| [(d, false), (d, true)]) {
            let reference = if as_stored { reference::dequantize_as_stored } else { reference::dequantize };
            let values = reference(&wanted, direction, self.routing(), DType::F32).unwrap();
            let mut out = Guarded::new(stream, &HostTensor::zeros(values.shape()), placement);
            let dequantize = self.routing().map_or(Dequantize::new(got.view(), direction), |_| {
                Dequantize::new(got.view(), direction).groups(groups)
            });
            if as_stored { dequantize.as_stored() } else { dequantize }.run(stream, out.view_mut()).unwrap();
            compare::same(&out.download(), &values).in_case(format!("dequantizing {direction:?} of {case}"));
        }
    }

    fn check(&self, x: &HostTensor, placement: Placement) {
        let stream = gpu();
        let mut groups = Groups::from_sizes(&stream, &self.sizes).unwrap();
        self.check_with(&stream, x, &groups, placement);
        assert!(!groups.take_fault(&stream).unwrap());
    }
}

/// Multiples of 1/64, whose transforms are exact in F32, so that the GPU and the FP64 reference round the same sums.
fn data(dtype: DType, rows: usize, cols: usize) -> HostTensor {
    let x = normal(Shape::new(dtype, rows, cols), 1);
    HostTensor::from_fn(x.shape(), |row, col| {
        (x.get(row, col) * (1 << (row / 16 % 5 + col / 16 % 3 + 4)) as f32).round() / 64.0
    })
}

#[test]
#[ignore = "needs a GPU"]
fn the_fixture_matches() {
    super::matches_the_fixture(&Recipe::run_dense);
}

#[test]
#[ignore = "needs a GPU"]
fn every_tie_rounds_to_even() {
    super::rounds_every_tie_to_even(&Recipe::run_dense);
    let (recipe, x) = super::unscaled(4370, |row, col| {
        DType::BF16.decode((15 * row + col) as u32 % 0x10000).clamp(-6.0, 6.0)
    });
    recipe.check(&x, Placement::Dense);
}

#[test]
#[ignore = "needs a GPU"]
fn every_16_bit_value_rounds_like_the_reference_under_any_amax() {
    // An amax that is too low saturates blocks, and a huge one makes their multipliers subnormal.
    let amaxes = [1e-36, 1e-3, 2.625, 3.0, 7.0, 448.0, 60000.0, 1e36, 3e38];
    amaxes.par_iter().for_each(|&amax| {
        for dtype in [DType::BF16, DType::F16] {
            // A block has 16 values that are `step` codes apart, and so spans from a part of a binade to several.
            let x = HostTensor::from_fn(Shape::new(dtype, 1 << 16, 48), |row, col| {
                let step = [1, 37, 301][col / 16];
                dtype.decode(((row + col % 16 * step) % (1 << 16)) as u32)
            });
            let (directions, amax) = (&[Direction::Rowwise], [Some(vec![amax]), None]);
            Recipe { directions, amax, ..Recipe::all()[0].clone() }.check(&x, Placement::Dense);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn stochastic_rounding_has_no_bias_and_repeats() {
    super::rounds_stochastically_with_no_bias(&Recipe::run_dense);
}

#[test]
#[ignore = "needs a GPU"]
fn every_recipe_at_every_shape() {
    Recipe::all().par_iter().enumerate().for_each(|(index, recipe)| {
        cases::SHAPES.par_iter().enumerate().for_each(|(turn, &(rows, cols))| {
            let recipe = Recipe { scaling: Scaling::NVFP4[index % 2], ..recipe.clone() };
            recipe.check(&data(DType::BF16, rows, cols), Placement::ALL[(index + turn) % 3]);
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_type_and_direction_with_given_and_measured_amaxes() {
    let directions: [&[Direction]; 3] = [&[Direction::Rowwise], &[Direction::Columnwise], Direction::BOTH];
    Recipe::all().par_iter().enumerate().for_each(|(index, recipe)| {
        (0..3).into_par_iter().for_each(|turn| {
            let amax = [(index % 2 == 0).then(|| vec![3.0]), (index < 2).then(|| vec![700.0])];
            let recipe = Recipe {
                directions: directions[turn],
                scaling: Scaling::NVFP4[turn % 2],
                amax,
                ..recipe.clone()
            };
            recipe.check(&data(DType::WIDE[(index + turn) % 3], 272, 160), Placement::Dense);
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn groups_with_empty_ones_everywhere_and_nan_in_spare_rows() {
    Recipe::all().par_iter().for_each(|recipe| {
        cases::routings().par_iter().enumerate().for_each(|(turn, (rows, sizes))| {
            let (x, used) = (
                data(DType::BF16, *rows, if sizes.len() > 100 { 8 } else { [160, 45][turn % 2] }),
                sizes.iter().sum(),
            );
            let x = HostTensor::from_fn(x.shape(), |row, col| {
                if row >= used || row + col == 0 { f32::NAN } else { x.get(row, col) }
            });
            recipe.clone().routed(sizes).check(&x, Placement::Dense);
        });
        Recipe { grouping: Grouping::Stacked(3), ..recipe.clone() }
            .check(&data(DType::BF16, 3 * 130, 160), Placement::Dense);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn thousands_of_groups() {
    let (rows, sizes) = cases::crowded_routing();
    Recipe::all()[1].clone().routed(&sizes).check(&data(DType::BF16, rows, 8), Placement::Dense);
}

#[test]
#[ignore = "needs a GPU"]
fn bad_offsets_are_clamped_and_flagged() {
    let stream = gpu();
    for (offsets, mended) in cases::bad_offsets() {
        let mut groups = Groups::from_offsets(stream.clone_htod(&offsets).unwrap()).unwrap();
        Recipe::all()[1].clone().routed(&mended).check_with(
            &stream,
            &data(DType::BF16, cases::BAD_OFFSET_ROWS, 160),
            &groups,
            Placement::Dense,
        );
        assert!(groups.take_fault(&stream).unwrap());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn zeros_tiny_values_nan_and_infinity() {
    Recipe::all().par_iter().for_each(|recipe| {
        for (fill, odd) in [
            (0.0, 0.0),
            (1e-38, 0.0),
            (1.0, f32::NAN),
            (1.0, f32::INFINITY),
            (1.0, -1e4),
            (1.0 / 4096.0, 1024.0),
        ] {
            let x = HostTensor::from_fn(Shape::new(DType::BF16, 32, 32), |row, col| {
                if (row, col) == (3, 5) { odd } else { fill }
            });
            recipe.check(&x, Placement::Dense);
            let out = recipe.run_dense(&x);
            let scales = out.part(Direction::Rowwise).unwrap().scale_inv.as_ref().unwrap();
            assert_eq!(scales.values().any(f32::is_nan), odd.is_nan());
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn fused_equals_the_unfused_steps_on_any_data() {
    let (stream, x) = (gpu(), normal(Shape::new(DType::BF16, 1000, 720), 2));
    let x = HostTensor::from_fn(x.shape(), |row, col| x.get(row, col) * (x.get(999 - row, col) * 8.0).exp2());
    let input = DeviceTensor::upload(&stream, &x).unwrap();
    let mut rotated =
        DeviceTensor::zeros(&stream, Rht::output_shape(x.shape(), Direction::Columnwise)).unwrap();
    let [mut before, mut after] = [(); 2].map(|()| Guarded::floats(&stream, &[1e30]));
    Rht::new(input.view(), Direction::Columnwise).run(&stream, rotated.view_mut()).unwrap();
    Amax::new(input.view()).run(&stream, &mut before, &mut after).unwrap();

    let fused = Recipe::all()[1].run_dense(&x);
    for (direction, source, amax) in
        [(Direction::Rowwise, x, before), (Direction::Columnwise, rotated.download(&stream).unwrap(), after)]
    {
        let unfused = Recipe { directions: &[Direction::Rowwise], ..PLAIN }.run_dense(&source);
        assert!(fused.part(direction) == unfused.part(Direction::Rowwise), "{direction:?}");
        assert_eq!(fused.part(direction).unwrap().amax, Some(amax.download()));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_follows_the_routing() {
    let (stream, x) = (gpu(), data(DType::BF16, 256, 160));
    let recipe = Recipe::all()[1].clone().routed(&[0, 256]);
    let (input, mut groups) =
        (DeviceTensor::upload(&stream, &x).unwrap(), Groups::from_sizes(&stream, &[128, 128]).unwrap());
    let mut out = GuardedQuantized::new(&stream, &recipe.blank(&x), Placement::Dense);
    let [mut before, mut after] = [(); 2].map(|()| Guarded::floats(&stream, &[1e30; 2]));
    let mut call = || {
        Amax::new(input.view()).groups(&groups).signs(5).run(&stream, &mut before, &mut after)?;
        Nvfp4Cast::new(input.view()).groups(&groups).rht(DEFAULT_SIGNS).run(&stream, out.view_mut())
    };
    warm_up(&mut call).unwrap();
    let graph = capture(&stream, call).unwrap();

    groups.set_sizes(&stream, &[0, 256]).unwrap();
    graph.launch().unwrap();
    compare::same_quantized(&out.download(), &recipe.on_cpu(&x)).in_case("replay");
    let amax: Vec<[f32; 2]> = before.values().into_iter().zip(after.values()).map(Into::into).collect();
    assert_eq!(amax, reference::amax(&x, &[0, 256], 5).unwrap());
}

#[test]
#[ignore = "needs a GPU"]
fn huge_tensors_are_exact_to_the_last_row() {
    let (stream, rows, cols) = (gpu(), cases::HUGE.0, cases::HUGE.1);
    let (x, amax) = (device_normal(&stream, rows, cols).unwrap(), Guarded::floats(&stream, &[5.0]));
    let layout = Layout::new(Shape::new(DType::E2M1, rows, cols), Scaling::Nvfp4).unwrap();
    let mut out = Quantized::zeros(&stream, layout, Direction::BOTH).unwrap();
    Nvfp4Cast::new(x.view())
        .given_amax(Direction::Rowwise, &amax)
        .given_amax(Direction::Columnwise, &amax)
        .run(&stream, out.view_mut())
        .unwrap();

    let last = rows - 17..rows;
    let wanted = Recipe { amax: [Some(vec![5.0]), Some(vec![5.0])], ..PLAIN }
        .on_cpu(&download_block(&stream, &x, last.clone(), 0..cols).unwrap());
    for (direction, rows, cols) in
        [(Direction::Rowwise, last, 0..cols), (Direction::Columnwise, 0..cols, rows - 17..rows + 15)]
    {
        let got = download_block(&stream, &out.part(direction).unwrap().data, rows, cols).unwrap();
        compare::identical(&got, &wanted.part(direction).unwrap().data).in_case(format!("{direction:?}"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn bad_input_and_the_noop_flag_leave_the_output_untouched() {
    let (stream, x) = (gpu(), data(DType::BF16, 32, 32));
    let (input, other) =
        (DeviceTensor::upload(&stream, &x).unwrap(), DeviceTensor::upload(&stream, &x.rows(0..16)).unwrap());
    let (mut out, short_state) = (
        GuardedQuantized::new(&stream, &PLAIN.blank(&x), Placement::Dense),
        stream.alloc_zeros::<u64>(1).unwrap(),
    );
    let (groups, one) = (Groups::from_sizes(&stream, &[32]).unwrap(), Guarded::floats(&stream, &[1.0]));
    let (cast, mut run) = (Nvfp4Cast::new(input.view()), |cast: Nvfp4Cast| cast.run(&stream, out.view_mut()));
    assert_refused(run(Nvfp4Cast::new(other.view())), "out", Rule::Shape);
    assert_refused(run(cast.rht(0).square_blocks()), "square_blocks", Rule::Value);
    assert_refused(run(cast.stochastic(&short_state)), "state", Rule::Shape);
    assert_refused(run(cast.groups(&groups)), "groups", Rule::Shape);
    run(cast.skip_if(&one)).unwrap();
    assert_eq!(out.download(), PLAIN.blank(&x));
}
