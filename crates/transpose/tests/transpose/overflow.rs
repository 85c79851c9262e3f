//! What becomes of an infinity, and of a fused value that overflows.

use fusewire_testkit::*;
use fusewire_transpose::*;

use crate::recipe::{Recipe, Scale};

const SIZES: [usize; 3] = [130, 0, 41];
/// Where the values are infinite. It is in the last group, whose columns end in zeros.
const ROW: usize = 150;
const COL: usize = 131;

/// Every scheme that takes its scales from an amax.
fn recipes(propagate_infinity: bool) -> impl Iterator<Item = Recipe> {
    let all = DType::FP8.iter().flat_map(|&output| Recipe::schemes(output));
    all.filter(|recipe| !matches!(recipe.scale, Scale::Given(_)))
        .map(move |recipe| Recipe { propagate_infinity, ..recipe.routed(&SIZES) })
}

fn input(value: f32) -> HostTensor {
    let mut x = normal(Shape::new(DType::BF16, SIZES.iter().sum(), 264), 1);
    x.set(ROW, COL, value);
    x
}

/// An infinity of each sign, and a finite input that its activation takes past F32.
fn overflows() -> [(HostTensor, Option<Nonlinearity>); 3] {
    let squared = Some(Activation::SquaredRelu.into());
    [(input(f32::INFINITY), None), (input(f32::NEG_INFINITY), None), (input(1e25), squared)]
}

/// The rows and columns of the values that are not finite.
fn not_finite(out: &Quantized<HostTensor>, direction: Direction) -> Vec<(usize, usize)> {
    let values = reference::dequantize(out, direction, Some(&SIZES), DType::F32).unwrap();
    let Shape { rows, cols, .. } = values.shape();
    let places = (0..rows).flat_map(|row| (0..cols).map(move |col| (row, col)));
    places.filter(|&(row, col)| !values.get(row, col).is_finite()).collect()
}

#[test]
fn a_propagated_infinity_spoils_its_block_and_no_other() {
    for (x, nonlinearity) in overflows() {
        for recipe in recipes(true).filter(|recipe| !recipe.scaling.is_mxfp8()) {
            let out = Recipe { nonlinearity, ..recipe.clone() }.on_cpu(&x, None).out;
            for &direction in Direction::BOTH {
                let (rows, cols) = match (recipe.scaling, direction) {
                    (Scaling::PerTensor, _) => (130..171, 0..264),
                    (Scaling::Block128x128, _) => (130..171, 128..256),
                    (_, Direction::Rowwise) => (ROW..ROW + 1, 128..256),
                    (_, Direction::Columnwise) => (130..171, COL..COL + 1),
                };
                let block: Vec<_> = rows.flat_map(|row| cols.clone().map(move |col| (row, col))).collect();
                assert!(not_finite(&out, direction) == block, "{direction:?} of {recipe:?}");
            }
        }
    }
}

#[test]
fn by_default_an_infinity_saturates_except_in_mxfp8() {
    for (x, nonlinearity) in overflows() {
        for recipe in recipes(false) {
            let out = Recipe { nonlinearity, ..recipe.clone() }.on_cpu(&x, None).out;
            let wanted = if recipe.scaling.is_mxfp8() { vec![(ROW, COL)] } else { Vec::new() };
            for &direction in Direction::BOTH {
                assert_eq!(not_finite(&out, direction), wanted, "{direction:?} of {recipe:?}");
            }
        }
    }
}

#[test]
fn the_option_changes_nothing_without_an_infinity() {
    for x in [DType::BF16.largest(), f32::NAN].map(input) {
        for (on, off) in recipes(true).zip(recipes(false)) {
            assert!(on.on_cpu(&x, None).out == off.on_cpu(&x, None).out, "{on:?}");
        }
    }
}

mod gpu {
    use rayon::prelude::*;

    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn overflows_are_cast_as_the_reference_casts_them() {
        let pairs: Vec<(Recipe, Recipe)> =
            recipes(true).zip(recipes(false)).filter(|(recipe, _)| recipe.output == DType::E4M3).collect();
        overflows().into_par_iter().for_each(|(x, nonlinearity)| {
            pairs.par_iter().for_each(|(on, off)| {
                for recipe in [on, off] {
                    Recipe { nonlinearity, ..recipe.clone() }.check(&gpu(), &x);
                }
            });
        });
    }
}
