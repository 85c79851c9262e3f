//! The fast Walsh-Hadamard transform.

use fusewire_hadamard::*;
use fusewire_testkit::compare::{self, Judge, assert_refused};
use fusewire_testkit::*;
use proptest::prelude::*;

fn sizes() -> Vec<usize> {
    let mut sizes: Vec<usize> =
        [1, 12, 20, 28].iter().flat_map(|order| (0..16).map(move |bits| order << bits)).collect();
    sizes.retain(|size| (2..=32768).contains(size));
    sizes.sort_unstable();
    sizes
}

fn identity(size: usize) -> HostTensor {
    HostTensor::from_fn(Shape::new(DType::F32, size, size), |row, col| f32::from(row == col))
}

fn signs(count: usize) -> Vec<f32> {
    normal(Shape::new(DType::F32, 1, count), 9).values().map(f32::signum).collect()
}

fn assert_is_hadamard(h: &HostTensor) {
    let size = h.shape().rows;
    assert!(h.values().all(|entry| entry.abs() == 1.0));
    for (a, b) in (0..size * size).map(|index| (index / size, index % size)) {
        assert_eq!(
            (0..size).map(|i| h.get(a, i) * h.get(b, i)).sum::<f32>(),
            if a == b { size as f32 } else { 0.0 }
        );
    }
}

/// A Hadamard matrix that is not the built-in one, and not symmetric.
fn own_matrix(order: usize) -> HadamardMatrix {
    let mut entries = HadamardMatrix::built_in(order).unwrap().entries();
    entries.rotate_left(3 * order);
    HadamardMatrix::new(&entries).unwrap()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn it_keeps_norms_and_its_inverse_undoes_it(size in 0..32usize, runs in 1..4usize) {
        let size = sizes()[size];
        let (x, signs) = (normal(Shape::new(DType::F32, 2, runs * size), 1), signs(runs * size));
        let options = FwhtOptions::new(size).scale((size as f32).sqrt().recip());
        let y = reference::fwht(&x, options, Some(&signs)).unwrap();
        let [before, after] = [&x, &y].map(|t| t.values().map(|v| f64::from(v).powi(2)).sum::<f64>());
        prop_assert!((before - after).abs() <= 1e-6 * before);
        compare::close(&reference::fwht(&y, options.inverse(), Some(&signs)).unwrap(), &x, 1.0).in_case(size);
    }
}

#[test]
fn the_reference_is_the_kronecker_product_of_the_small_matrix_and_sylvesters() {
    for matrix in [12, 20, 28, 40].map(own_matrix) {
        let (order, entries) = (matrix.order(), matrix.entries());
        let columns =
            reference::fwht(&identity(4 * order), FwhtOptions::new(4 * order).matrix(matrix), None).unwrap();
        assert_is_hadamard(&columns);
        let entry = |i: usize, j: usize| {
            f32::from(entries[i / 4 * order + j / 4]) * (-1f32).powi((i & j & 3).count_ones() as i32)
        };
        assert_eq!(columns, HostTensor::from_fn(columns.shape(), |j, i| entry(i, j)));
    }
}

/// Checkpoints depend on them.
#[test]
fn the_built_in_matrices_never_change() {
    let row = |order: usize, index: usize| -> String {
        HadamardMatrix::built_in(order).unwrap().entries()[index * order..][..order]
            .iter()
            .map(|&e| if e > 0 { '+' } else { '-' })
            .collect()
    };
    assert_eq!(row(12, 1), "-++-+++---+-");
    assert_eq!(row(20, 1), "-++--++++-+-+----++-");
    assert_eq!(row(28, 3), "+---+--++-+--+-+-+-++-+--++-");
    assert_eq!(row(40, 21), "-++--++++-+-+----++-+--++----+-+-++++--+");
}

#[test]
fn a_bad_size_names_its_neighbours_and_a_bad_matrix_is_refused() {
    let message =
        |options: FwhtOptions| reference::fwht(&identity(1), options, None).unwrap_err().to_string();
    assert!(message(100.into()).ends_with("try 96 or 112") && message(0.into()).ends_with("try 2"));
    assert!(message(usize::MAX.into()).ends_with("try 32768"));
    assert!(message(FwhtOptions::new(64).matrix(own_matrix(12))).ends_with("try 48 or 96"));
    assert_refused(reference::fwht(&identity(6), 4, None), "x", Rule::Shape);
    assert_refused(
        reference::fwht(&identity(4), FwhtOptions::new(4).scale(0.0).inverse(), None),
        "scale",
        Rule::Value,
    );
    assert_refused(HadamardMatrix::new(&[1; 144]), "entries", Rule::Value);
    assert_refused(HadamardMatrix::new(&[i8::MIN; 144]), "entries", Rule::Value);
    assert_refused(HadamardMatrix::new(&[1; 145]), "entries", Rule::Shape);
    assert_refused(HadamardMatrix::built_in(36), "order", Rule::Value);
}

mod gpu {
    use rayon::prelude::*;

    use super::*;

    fn run(
        x: &HostTensor,
        options: FwhtOptions,
        signs: Option<&[f32]>,
        placement: Placement,
        in_place: bool,
    ) -> HostTensor {
        let stream = gpu();
        let (input, signs) =
            (Guarded::new(&stream, x, placement), signs.map(|signs| Guarded::floats(&stream, signs)));
        let mut out = Guarded::new(&stream, &if in_place { x.clone() } else { poison(x.shape()) }, placement);
        let fwht = if in_place { Fwht::in_place(options) } else { Fwht::new(input.view(), options) };
        signs.as_ref().map_or(fwht, |signs| fwht.signs(signs)).run(&stream, out.view_mut()).unwrap();
        out.download()
    }

    /// The options take turns, so each size meets every placement and type, and each option many sizes.
    #[test]
    #[ignore = "needs a GPU"]
    fn every_size_matches_the_reference() {
        let cases: Vec<_> = sizes()
            .into_iter()
            .enumerate()
            .flat_map(|(index, size)| (0..3).map(move |turn| (size, index, turn)))
            .collect();
        cases.par_iter().for_each(|&(size, index, turn)| {
            let (runs, mix) = (1 + (index + turn) % 3, index + 3 * turn);
            let x = normal(
                Shape::new(DType::WIDE[(index + turn) % 3], 3 + 20_000 / (runs * size), runs * size),
                2,
            );
            let options = FwhtOptions::new(size).scale(0.7 / (size as f32).sqrt());
            let (options, signs) = (
                if mix % 4 < 2 { options } else { options.inverse() },
                (mix % 2 == 0).then(|| signs(runs * size)),
            );
            let got = run(&x, options, signs.as_deref(), Placement::ALL[turn], mix % 5 < 2);
            compare::close(&got, &reference::fwht(&x, options, signs.as_deref()).unwrap(), 1.0)
                .in_case(format!("{size}, turn {turn}"));
        });
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn an_identity_gives_a_hadamard_matrix() {
        [12, 20, 28, 40].par_iter().for_each(|&order| {
            assert_is_hadamard(&run(&identity(order), order.into(), None, Placement::Dense, false));
            let own = FwhtOptions::new(8 * order).matrix(own_matrix(order));
            let h = run(&identity(8 * order), own, None, Placement::Dense, false);
            assert_eq!(h, reference::fwht(&identity(8 * order), own, None).unwrap());
            compare::close(&run(&h, own.inverse(), None, Placement::Dense, true), &identity(8 * order), 1.0)
                .in_case(order);
        });
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn empty_huge_and_bad_tensors() {
        for (rows, cols) in [(0, 64), (5, 0)] {
            let x = poison(Shape::new(DType::BF16, rows, cols));
            assert_eq!(run(&x, 64.into(), None, Placement::Dense, false), x);
        }
        let (stream, (rows, cols)) = (gpu(), cases::HUGE);
        let mut x = device_normal(&stream, rows, cols).unwrap();
        let last = |x: &DeviceTensor| download_block(&stream, x, rows - 3..rows, 0..cols).unwrap();
        let before = last(&x);
        assert_refused(
            Fwht::in_place(cols).signs(&Guarded::floats(&stream, &[1.0])).run(&stream, x.view_mut()),
            "signs",
            Rule::Shape,
        );
        assert_refused(Fwht::in_place(12).run(&stream, x.view_mut()), "x", Rule::Shape);
        Fwht::in_place(cols).run(&stream, x.view_mut()).unwrap();
        compare::close(&last(&x), &reference::fwht(&before, cols, None).unwrap(), 0.01).in_case("last rows");
    }
}
