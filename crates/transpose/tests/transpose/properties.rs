//! What must hold of the references, whatever the input.

use fusewire_testkit::compare::{self, Judge, assert_refused};
use fusewire_testkit::*;
use fusewire_transpose::*;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::recipe::{Recipe, Scale};

pub fn nonlinearities() -> Vec<Nonlinearity> {
    let clamped = Nonlinearity::ClampedSwiglu(Clamp::new(1.25).offset(0.5));
    Activation::ALL
        .iter()
        .flat_map(|&f| [Nonlinearity::Plain(f), Nonlinearity::Gated(f)])
        .chain([clamped])
        .collect()
}

fn scales(out: &Quantized<HostTensor>, direction: Direction) -> &HostTensor {
    out.part(direction).unwrap().scale_inv.as_ref().unwrap()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn dequantizing_returns_to_within_rounding(scheme in 1..6usize, rows in 0..200usize, cols in 0..200usize) {
        let x = normal(Shape::new(DType::BF16, rows, cols), 1);
        let out = Recipe::schemes(DType::E4M3)[scheme].on_cpu(&x, None).out;
        for &direction in Direction::BOTH {
            let back = reference::dequantize(&out, direction, None, DType::F32).unwrap();
            prop_assert!(x.values().zip(back.values()).all(|(x, back)| (x - back).abs() <= x.abs() / 15.9 + 1e-4));
        }
    }

    #[test]
    fn a_group_is_quantized_like_a_tensor_of_its_own(scheme in 1..6usize, sizes in vec(0..150usize, 0..4), cols in 1..140usize) {
        let recipe = Recipe::schemes(DType::E5M2).swap_remove(scheme);
        let x = normal(Shape::new(DType::F16, sizes.iter().sum(), cols), 2);
        let packed = recipe.clone().routed(&sizes).on_cpu(&x, None).out;
        for &direction in Direction::BOTH {
            let (together, mut start) = (reference::dequantize(&packed, direction, Some(&sizes), DType::F32).unwrap(), 0);
            for &size in &sizes {
                let alone = recipe.on_cpu(&x.rows(start..start + size), None).out;
                prop_assert_eq!(together.rows(start..start + size), reference::dequantize(&alone, direction, None, DType::F32).unwrap());
                start += size;
            }
        }
    }

    #[test]
    fn backward_is_the_slope_of_forward(f in 0..nonlinearities().len(), a in -4.0..4.0f32, b in -4.0..4.0f32) {
        prop_assume!([a, a - 1.25, b.abs() - 1.25].iter().all(|kink| kink.abs() > 0.02));
        let f = nonlinearities()[f];
        let inputs = if let Nonlinearity::Plain(_) = f { vec![a] } else { vec![a, b] };
        let tensor = |values: &[f32]| HostTensor::from_slice(values, 1, values.len()).unwrap();
        let slopes = reference::backward(f, &tensor(&inputs), &tensor(&[1.0])).unwrap();
        for (index, slope) in slopes.values().enumerate() {
            let [low, high] = [-0.01, 0.01].map(|step| {
                let mut moved = inputs.clone();
                moved[index] += step;
                reference::forward(f, &tensor(&moved)).unwrap().get(0, 0)
            });
            prop_assert!(((high - low) / 0.02 - slope).abs() < 2e-3);
        }
    }

    #[test]
    fn transposes_and_swaps_undo_themselves(outer in 1..9usize, inner in 1..9usize, cols in 0..9usize) {
        let x = random_bytes(Shape::new(DType::F16, outer * inner, cols), 3);
        prop_assert_eq!(&reference::transpose(&reference::transpose(&x).unwrap()).unwrap(), &x);
        let swapped = reference::swap_leading(&x, outer).unwrap();
        prop_assert_eq!(swapped.row_bytes(outer - 1..outer), x.row_bytes((outer - 1) * inner..(outer - 1) * inner + 1));
        prop_assert_eq!(reference::swap_leading(&swapped, inner).unwrap(), x);
    }
}

#[test]
fn grouped_columns_start_at_multiples_of_128_and_end_in_zeros() {
    let x = HostTensor::from_fn(Shape::new(DType::F32, 140, 1), |row, _| if row < 3 { 1.0 } else { 2.0 });
    let out = Recipe { scale: Scale::One, ..Recipe::new(DType::E4M3, Scaling::PerTensor) }
        .routed(&[3, 0, 130])
        .on_cpu(&x, None)
        .out;
    let column: Vec<f32> = out.part(Direction::Columnwise).unwrap().data.values().collect();
    assert_eq!(column[..384], [vec![1.0; 3], vec![0.0; 125], vec![2.0; 130], vec![0.0; 126]].concat());
    assert!(column.len() == 512 && column[384..].iter().all(|spare| spare.is_nan()));
}

#[test]
fn mxfp8_scales_have_their_documented_codes_and_places() {
    let x = HostTensor::from_fn(Shape::new(DType::F32, 160, 192), |row, col| {
        if (row, col) == (133, 170) { 449.0 } else { 0.0 }
    });
    let [plain, swizzled] =
        [Scaling::Mxfp8, Scaling::Mxfp8Swizzled].map(|s| Recipe::new(DType::E4M3, s).on_cpu(&x, None).out);
    let only = |scales: &HostTensor| {
        let set: Vec<_> = scales
            .bytes()
            .iter()
            .enumerate()
            .filter(|(_, code)| **code != 0)
            .map(|(at, code)| (at, *code))
            .collect();
        (scales.shape().rows, scales.shape().cols, set)
    };
    assert_eq!(only(scales(&plain, Direction::Rowwise)), (256, 8, vec![(133 * 8 + 5, 128)]));
    assert_eq!(only(scales(&plain, Direction::Columnwise)), (8, 256, vec![(4 * 256 + 170, 128)]));
    assert_eq!(only(scales(&swizzled, Direction::Rowwise)), (256, 8, vec![(512 * 3 + 16 * 5 + 1, 128)]));
    assert_eq!(only(scales(&swizzled, Direction::Columnwise)), (256, 8, vec![(512 * 3 + 16 * 10 + 4, 128)]));
    assert_eq!(plain.part(Direction::Columnwise).unwrap().data.get(133, 170), 224.0);
}

/// Four tiles in a row: zeros; 1e-38 with a zero; ones with a NaN; ones with an infinity.
pub fn special_blocks(dtype: DType) -> HostTensor {
    HostTensor::from_fn(Shape::new(dtype, 128, 512), |row, col| {
        match (col / 128, row == 0 && col % 128 == 0) {
            (0, _) | (1, true) => 0.0,
            (1, false) => 1e-38,
            (2, true) => f32::NAN,
            (3, true) => f32::INFINITY,
            _ => 1.0,
        }
    })
}

#[test]
fn special_blocks_follow_the_rules() {
    let x = special_blocks(DType::F32);
    let blocks = Recipe::new(DType::E4M3, Scaling::Block128x128).on_cpu(&x, None).out;
    assert_eq!(
        scales(&blocks, Direction::Rowwise).values().collect::<Vec<_>>(),
        [1.0, 0.5f32.powi(127), 1.0 / 256.0, 1.0]
    );
    let codes = &blocks.part(Direction::Rowwise).unwrap().data;
    assert_eq!([0, 128, 256, 384].map(|col| codes.code(0, col)), [0, 0, 0x7F, 0x7E]);

    let mx = Recipe::new(DType::E4M3, Scaling::Mxfp8).on_cpu(&x, None).out;
    assert_eq!(
        [0, 4, 8, 12, 13].map(|block| scales(&mx, Direction::Rowwise).code(0, block)),
        [0, 0, 255, 254, 119]
    );
}

#[test]
fn delayed_scaling_shifts_the_history_and_keeps_unusable_scales() {
    let history =
        || HostTensor::from_slice(&[2.0f32, 0.0, f32::INFINITY, 7.0, 0.0, 1.0, 4.0, 0.0, 1.0], 3, 3).unwrap();
    let (mut shifted, mut scale) = (history(), [9.0; 3]);
    reference::update_scales(DelayedScaling::new(DType::E4M3), None, &mut shifted, &mut scale).unwrap();
    assert_eq!(scale, [64.0, 9.0, 9.0]);
    assert_eq!(shifted.values().collect::<Vec<_>>(), [0.0, 0.0, 0.0, 4.0, 0.0, 1.0, 2.0, 0.0, f32::INFINITY]);

    let recipe = DelayedScaling::new(DType::E4M3).most_recent().margin(1.0);
    reference::update_scales(recipe, Some(&[0.0, 0.0, 8.0]), &mut history(), &mut scale).unwrap();
    assert_eq!(scale, [112.0, 9.0, 28.0]);
    assert_refused(
        reference::update_scales(DelayedScaling::new(DType::BF16), None, &mut history(), &mut scale),
        "dtype",
        Rule::DType,
    );
}

#[test]
fn a_wide_copy_is_scaled_only_if_it_is_transposed() {
    let x = normal(Shape::new(DType::BF16, 5, 7), 4);
    let both = Recipe { scale: Scale::Given(2.0), ..Recipe::new(DType::BF16, Scaling::PerTensor) };
    let rowwise =
        |recipe: &Recipe| recipe.on_cpu(&x, None).out.part(Direction::Rowwise).unwrap().data.clone();
    compare::identical(&rowwise(&Recipe { directions: &[Direction::Rowwise], ..both.clone() }), &x)
        .in_case("rowwise");
    assert!(rowwise(&both).values().zip(x.values()).all(|(scaled, x)| scaled == 2.0 * x));
}
