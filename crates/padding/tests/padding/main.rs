//! Padding: the references, the kernel's variants, and the kernel against the references.

mod gpu;

use fusewire_padding::{DType, Rule, Shape, Shaped, padded_capacity, reference};
use fusewire_testkit::compare::assert_refused;
use fusewire_testkit::{poison, random_bytes, seeded};
use proptest::collection::vec;
use proptest::prelude::*;

const DTYPES: [DType; 7] =
    [DType::F32, DType::F16, DType::BF16, DType::E4M3, DType::E5M2, DType::E2M1, DType::E8M0];

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn padding_appends_zeros_and_unpadding_drops_them(dtype in 0..7usize, rows in 0..20usize, extra in 0..20usize, cols in 0..9usize) {
        let x = random_bytes(Shape::new(DTYPES[dtype], rows, cols), 1);
        let (mut padded, mut back) = (poison(Shape { rows: rows + extra, ..x.shape() }), poison(x.shape()));
        reference::pad(&x, &mut padded).unwrap();
        reference::unpad(&padded, &mut back).unwrap();
        prop_assert_eq!(back, x);
        prop_assert!(padded.row_bytes(rows..rows + extra).iter().all(|&byte| byte == 0));
    }

    #[test]
    fn groups_pad_like_separate_tensors(sizes in vec(0..40usize, 0..8), multiple in 1..33usize) {
        let x = random_bytes(Shape::new(DType::BF16, sizes.iter().sum(), 3), 2);
        let rows = padded_capacity(x.shape().rows, sizes.len(), multiple).unwrap();
        let (mut padded, mut back) = (poison(Shape { rows, ..x.shape() }), poison(x.shape()));
        let padded_sizes = reference::pad_groups(&x, &sizes, multiple, &mut padded).unwrap();
        let (mut from, mut to) = (0, 0);
        for (&size, padded_size) in sizes.iter().zip(padded_sizes) {
            prop_assert!(padded_size % multiple == 0 && padded_size - size < multiple);
            let mut alone = poison(Shape { rows: padded_size, ..x.shape() });
            reference::pad(&x.rows(from..from + size), &mut alone).unwrap();
            prop_assert_eq!(padded.rows(to..to + padded_size), alone);
            (from, to) = (from + size, to + padded_size);
        }
        reference::unpad_groups(&padded, &sizes, multiple, &mut back).unwrap();
        prop_assert_eq!(back, x);
    }
}

#[test]
fn a_short_output_is_told_what_it_needs() {
    let (x, mut out) = (poison(Shape::new(DType::F32, 100, 4)), poison(Shape::new(DType::F32, 96, 4)));
    let error = reference::pad_groups(&x, &[100], 16, &mut out).unwrap_err();
    assert_eq!(
        error.to_string(),
        "out has 96 rows, but padding 100 rows in 1 groups to a multiple of 16 can need 112"
    );
    assert_refused(reference::pad(&x, &mut out), "out", Rule::Shape);
}

mod nvrtc {
    #[test]
    #[ignore = "needs NVRTC"]
    fn kernels_compile() {
        fusewire_testkit::compile_catalogue(|_, coverage| fusewire_padding::catalogue(coverage));
    }
}
