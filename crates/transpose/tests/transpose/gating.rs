//! Interleaved gates and row scales.

use fusewire_testkit::compare::{self, Judge, assert_refused};
use fusewire_testkit::*;
use fusewire_transpose::*;

fn row(values: &[f32]) -> HostTensor {
    HostTensor::from_fn(Shape::new(DType::BF16, 1, values.len()), |_, col| values[col])
}

#[test]
fn interleaving_takes_runs_from_the_halves_in_turn() {
    let halves = row(&[0.0, 1.0, 2.0, 3.0, 10.0, 11.0, 12.0, 13.0]);
    for (run, wanted) in [
        (1, row(&[0.0, 10.0, 1.0, 11.0, 2.0, 12.0, 3.0, 13.0])),
        (2, row(&[0.0, 1.0, 10.0, 11.0, 2.0, 3.0, 12.0, 13.0])),
        (4, halves.clone()),
    ] {
        assert_eq!(reference::interleave(&halves, run).unwrap(), wanted);
        assert_eq!(reference::deinterleave(&wanted, run).unwrap(), halves);
    }
    for run in [0, 3, 8] {
        assert_refused(reference::interleave(&halves, run), "interleaved", Rule::Value);
    }
}

#[test]
fn glu_gates_with_a_sigmoid() {
    let (glu, x) = (Nonlinearity::Gated(Activation::Sigmoid), row(&[0.0, 200.0, -200.0, 6.0, 7.0, 8.0]));
    assert_eq!(reference::forward(glu, &x).unwrap().values().collect::<Vec<_>>(), [3.0, 7.0, 0.0]);
    assert_eq!(reference::row_scale_grads(glu, &x, &row(&[2.0, -1.0, 5.0])).unwrap(), [-1.0]);
}

mod gpu {
    use rayon::prelude::*;

    use super::*;
    use crate::recipe::Recipe;

    const CLAMPED: Nonlinearity = Nonlinearity::ClampedSwiglu(Clamp::new(1.25));
    const SIZES: [usize; 3] = [130, 0, 9];
    /// With three spare rows.
    const ROWS: usize = 142;

    #[derive(Clone, Copy, Debug)]
    struct Case {
        nonlinearity: Nonlinearity,
        dtype: DType,
        units: usize,
        run: Option<usize>,
    }

    impl Case {
        /// The F32 values of a routed cast with row scales, and the parts of their gradients if it has a `dy`.
        fn on_gpu(
            &self,
            x: &HostTensor,
            dy: Option<&HostTensor>,
            scales: &[f32],
        ) -> (HostTensor, HostTensor) {
            let (stream, cols) = (gpu(), if dy.is_some() { 2 * self.units } else { self.units });
            let upload = |host: &HostTensor| Guarded::new(&stream, host, Placement::Dense);
            let x = upload(&reference::interleave(x, self.run.unwrap_or(self.units)).unwrap());
            let (dy, scales) = (dy.map(upload), Guarded::floats(&stream, scales));
            let (shape, groups) =
                (Shape::new(DType::F32, ROWS, cols), Groups::from_sizes(&stream, &SIZES).unwrap());
            let mut values = upload(&poison(shape));
            let mut parts = upload(&poison(Shape { cols: cols.div_ceil(128), ..shape }));

            let cast = Cast::new(x.view()).groups(&groups).row_scales(&scales);
            let cast = match &dy {
                Some(dy) => cast.backward(self.nonlinearity, dy.view()).row_scale_grads(parts.view_mut()),
                None => cast.forward(self.nonlinearity),
            };
            let layout = Layout::grouped(shape, Scaling::PerTensor, Grouping::Routed(SIZES.len())).unwrap();
            let out = Quantized::new(layout).with(Direction::Rowwise, Part::new(values.view_mut())).unwrap();
            self.run.into_iter().fold(cast, Cast::interleaved).run(&stream, out).unwrap();
            (values.download(), parts.download())
        }

        fn check(&self) {
            let Self { nonlinearity, dtype, units, run } = *self;
            let (x, dy) =
                (normal(Shape::new(dtype, ROWS, 2 * units), 1), normal(Shape::new(dtype, ROWS, units), 2));
            let scales: Vec<f32> = normal(Shape::new(DType::F32, 1, ROWS), 3).values().collect();
            let used = SIZES.iter().sum();
            let judge = |got: &HostTensor, wanted: HostTensor| {
                compare::close(&got.rows(0..used), &wanted.rows(0..used), 1.0).in_case(format!("{self:?}"));
                assert_eq!(got.rows(used..ROWS), poison(got.shape()).rows(used..ROWS), "{self:?}");
            };

            let forward = reference::forward(nonlinearity, &x).unwrap();
            let ((y, _), (dx, parts)) =
                rayon::join(|| self.on_gpu(&x, None, &scales), || self.on_gpu(&x, Some(&dy), &scales));
            judge(&y, reference::scale_rows(&forward, &scales).unwrap());

            let halves =
                reference::backward(nonlinearity, &x, &reference::scale_rows(&dy, &scales).unwrap()).unwrap();
            judge(&dx, reference::interleave(&halves, run.unwrap_or(units)).unwrap());
            let wanted = reference::row_scale_grads(nonlinearity, &x, &dy).unwrap();
            for (row, wanted) in wanted.into_iter().enumerate().take(used) {
                let got: f32 = parts.rows(row..row + 1).values().sum();
                let magnitudes: f32 =
                    (0..units).map(|unit| (dy.get(row, unit) * forward.get(row, unit)).abs()).sum();
                assert!((got - wanted).abs() <= 1e-5 * magnitudes, "{self:?}, row {row}: {got} for {wanted}");
            }
            assert_eq!(parts.rows(used..ROWS), poison(parts.shape()).rows(used..ROWS), "{self:?}");
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn every_order_with_row_scales_in_both_passes() {
        let kinds = [(CLAMPED, DType::BF16), (Nonlinearity::Gated(Activation::Sigmoid), DType::F32)];
        let orders = [
            (200, None),
            (200, Some(1)),
            (192, Some(32)),
            (200, Some(40)),
            (200, Some(5)),
            (75, None),
            (75, Some(1)),
        ];
        kinds.par_iter().for_each(|&(nonlinearity, dtype)| {
            orders.par_iter().for_each(|&(units, run)| Case { nonlinearity, dtype, units, run }.check());
        });
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn an_interleaved_input_gives_the_bytes_of_its_halves() {
        let (stream, x) = (gpu(), normal(Shape::new(DType::BF16, 150, 2 * 192), 4));
        let recipe = Recipe { nonlinearity: Some(CLAMPED), ..Recipe::new(DType::E4M3, Scaling::Block1x128) };
        let wanted = recipe.on_gpu(&stream, &x, None).out;
        for run in [1, 32] {
            let x = Guarded::new(&stream, &reference::interleave(&x, run).unwrap(), Placement::Dense);
            let blank = poisoned_quantized(wanted.layout(), Direction::BOTH);
            let mut out = GuardedQuantized::new(&stream, &blank, Placement::Dense);
            Cast::new(x.view()).forward(CLAMPED).interleaved(run).run(&stream, out.view_mut()).unwrap();
            compare::same_quantized(&out.download(), &wanted).in_case(run);
        }
    }
}
