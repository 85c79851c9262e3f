//! The 16-point transform.

use fusewire_hadamard::*;
use fusewire_testkit::compare::{self, Judge, assert_refused};
use fusewire_testkit::*;
use proptest::prelude::*;

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn it_keeps_norms_and_its_inverse_undoes_it(rows in 0..40usize, cols in 0..40usize, signs: u16, direction in 0..2usize) {
        let (x, direction) = (normal(Shape::new(DType::F32, rows, cols), 1), Direction::BOTH[direction]);
        let y = reference::rht(&x, direction, signs).unwrap();
        let [before, after] = [&x, &y].map(|t| t.values().map(|v| f64::from(v).powi(2)).sum::<f64>());
        prop_assert!((before - after).abs() <= 1e-6 * before);
        compare::close(&reference::inverse_rht(&y, direction, signs, x.shape()).unwrap(), &x, 1.0).in_case(signs);
    }
}

#[test]
fn the_reference_matches_the_fixture() {
    let fixture = Fixture::load();
    let y = reference::rht(&fixture.tensor("x"), Direction::Columnwise, fixture.signs()).unwrap();
    compare::close(&y, &fixture.tensor("rht16_columns.data"), 1e-6).in_case("rht16_columns");
    assert_eq!(fixture.signs(), DEFAULT_SIGNS);
}

mod gpu {
    use rayon::prelude::*;

    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn the_fixture_matches() {
        let (stream, fixture) = (gpu(), Fixture::load());
        let (x, wanted) = (
            Guarded::new(&stream, &fixture.tensor("x"), Placement::Dense),
            fixture.tensor("rht16_columns.data"),
        );
        let mut y = Guarded::poisoned(&stream, wanted.shape(), Placement::Dense);
        Rht::new(x.view(), Direction::Columnwise).signs(fixture.signs()).run(&stream, y.view_mut()).unwrap();
        compare::close(&y.download(), &wanted, 1e-6).in_case("rht16_columns");
        assert!(
            y.values().iter().zip(wanted.values()).all(|(a, b)| a.is_sign_negative() == b.is_sign_negative())
        );
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn both_directions_and_their_inverses_at_every_shape() {
        let kinds: Vec<_> = DType::WIDE
            .iter()
            .flat_map(|&dtype| Direction::BOTH.iter().map(move |&direction| (dtype, direction)))
            .collect();
        kinds.par_iter().for_each(|&(dtype, direction)| {
            let stream = gpu();
            for (turn, &(rows, cols)) in cases::SHAPES.iter().enumerate() {
                let (x, signs) =
                    (normal(Shape::new(dtype, rows, cols), 2), DEFAULT_SIGNS.rotate_left(turn as u32));
                let wanted = reference::rht(&x, direction, signs).unwrap();
                let wanted_back = reference::inverse_rht(&wanted, direction, signs, x.shape()).unwrap();
                let share = if dtype == DType::F32 { 1.0 } else { 1e-3 };
                for placement in Placement::ALL {
                    let [input, transformed] = [&x, &wanted].map(|t| Guarded::new(&stream, t, placement));
                    let [mut y, mut back] =
                        [&wanted, &x].map(|t| Guarded::poisoned(&stream, t.shape(), placement));
                    Rht::new(input.view(), direction).signs(signs).run(&stream, y.view_mut()).unwrap();
                    Rht::inverse(transformed.view(), direction)
                        .signs(signs)
                        .run(&stream, back.view_mut())
                        .unwrap();
                    compare::close(&y.download(), &wanted, share)
                        .in_case(format!("{direction:?} {placement:?}"));
                    compare::close(&back.download(), &wanted_back, share)
                        .in_case(format!("inverse {direction:?} {placement:?}"));
                }
            }
        });
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn huge_tensors_are_right_to_the_last_row() {
        let (stream, (rows, cols)) = (gpu(), cases::HUGE);
        let x = device_normal(&stream, rows, cols).unwrap();
        let mut y =
            DeviceTensor::zeros(&stream, Rht::output_shape(x.shape(), Direction::Columnwise)).unwrap();
        Rht::new(x.view(), Direction::Columnwise).run(&stream, y.view_mut()).unwrap();
        let wanted = reference::rht(
            &download_block(&stream, &x, rows - 17..rows, 0..cols).unwrap(),
            Direction::Columnwise,
            DEFAULT_SIGNS,
        );
        compare::close(
            &download_block(&stream, &y, 0..cols, rows - 17..rows + 15).unwrap(),
            &wanted.unwrap(),
            1e-4,
        )
        .in_case("last rows");
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn bad_input_is_refused_with_the_output_untouched() {
        let stream = gpu();
        let [x, codes] = [DType::BF16, DType::E4M3]
            .map(|dtype| DeviceTensor::zeros(&stream, Shape::new(dtype, 20, 20)).unwrap());
        let mut out = Guarded::poisoned(&stream, x.shape(), Placement::Dense);
        assert_refused(
            Rht::new(x.view(), Direction::Rowwise).run(&stream, out.view_mut()),
            "out",
            Rule::Shape,
        );
        assert_refused(
            Rht::inverse(x.view(), Direction::Rowwise).run(&stream, out.view_mut()),
            "out",
            Rule::Shape,
        );
        assert_refused(
            Rht::new(codes.view(), Direction::Rowwise).run(&stream, out.view_mut()),
            "x",
            Rule::DType,
        );
        assert_eq!(out.download(), poison(x.shape()));
    }
}
