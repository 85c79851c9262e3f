//! The NVFP4 cast: one description that runs on the CPU and on the GPU, and what must hold on both.

mod gpu;

use fusewire_hadamard::*;
use fusewire_testkit::compare::{self, Judge};
use fusewire_testkit::*;
use proptest::collection::vec;
use proptest::prelude::*;

#[derive(Clone, Debug)]
struct Recipe {
    scaling: Scaling,
    directions: &'static [Direction],
    signs: Option<u16>,
    square: bool,
    state: Option<[u64; 2]>,
    amax: [Option<Vec<f32>>; 2],
    grouping: Grouping,
    sizes: Vec<usize>,
}

type Run<'a> = &'a dyn Fn(&Recipe, &HostTensor) -> Quantized<HostTensor>;

const PLAIN: Recipe = Recipe {
    scaling: Scaling::Nvfp4,
    directions: Direction::BOTH,
    signs: None,
    square: false,
    state: None,
    amax: [None, None],
    grouping: Grouping::Whole,
    sizes: Vec::new(),
};

impl Recipe {
    /// Those of activations with no transform, activations, weights and gradients.
    fn all() -> [Self; 4] {
        let rotated = Self { signs: Some(DEFAULT_SIGNS), ..PLAIN };
        [
            PLAIN,
            rotated.clone(),
            Self { square: true, ..PLAIN },
            Self { state: Some([1 << 40 | 7, 1 << 33 | 5]), ..rotated },
        ]
    }

    fn routed(self, sizes: &[usize]) -> Self {
        Self { grouping: Grouping::Routed(sizes.len()), sizes: sizes.to_vec(), ..self }
    }

    fn routing(&self) -> Option<&[usize]> {
        matches!(self.grouping, Grouping::Routed(_)).then_some(&self.sizes)
    }

    fn blank(&self, x: &HostTensor) -> Quantized<HostTensor> {
        poisoned_quantized(
            Layout::grouped(Shape { dtype: DType::E2M1, ..x.shape() }, self.scaling, self.grouping).unwrap(),
            self.directions,
        )
    }

    fn on_cpu(&self, x: &HostTensor) -> Quantized<HostTensor> {
        let mut cast = reference::Nvfp4Cast::new(x);
        cast = self.routing().map_or(cast, |sizes| cast.groups(sizes));
        cast = self.signs.map_or(cast, |signs| cast.rht(signs));
        cast = self.state.map_or(cast, |state| cast.stochastic(state));
        for (&direction, amax) in Direction::BOTH.iter().zip(&self.amax) {
            cast = amax.as_ref().map_or(cast, |amax| cast.given_amax(direction, amax));
        }
        let mut out = self.blank(x);
        if self.square { cast.square_blocks() } else { cast }.run(&mut out).unwrap();
        out
    }
}

fn matches_the_fixture(run: Run) {
    let fixture = Fixture::load();
    let recipes = [
        ("nvfp4", PLAIN),
        ("nvfp4_rht", Recipe { signs: Some(fixture.signs()), ..PLAIN }),
        ("nvfp4_16x16", Recipe { square: true, ..PLAIN }),
    ];
    for (name, recipe) in recipes {
        let out = run(&recipe, &fixture.tensor("x"));
        for (direction, t) in [(Direction::Rowwise, ""), (Direction::Columnwise, "_t")] {
            let (part, [data, scales, amax]) = (
                out.part(direction).unwrap(),
                ["data", "scale_inv", "amax"].map(|field| fixture.tensor(&format!("{name}.{field}{t}"))),
            );
            compare::identical(part.amax.as_ref().unwrap(), &amax).in_case(name);
            compare::identical(
                &block_of(part.scale_inv.as_ref().unwrap(), 0..scales.shape().rows, 0..scales.shape().cols),
                &scales,
            )
            .in_case(name);
            compare::identical(&part.data, &data).in_case(name);
        }
    }
}

#[test]
fn an_infinity_spoils_its_tensor_unless_the_amax_is_given() {
    let mut x = normal(Shape::new(DType::BF16, 32, 32), 1);
    x.set(3, 5, f32::NEG_INFINITY);
    for recipe in Recipe::all() {
        let given = Recipe { amax: [Some(vec![4.0]), Some(vec![4.0])], ..recipe.clone() };
        for (recipe, saturates) in [(recipe, false), (given, true)] {
            for &direction in Direction::BOTH {
                let values = reference::dequantize(&recipe.on_cpu(&x), direction, None, DType::F32).unwrap();
                assert!(
                    values.values().all(|value| value.is_finite() == saturates),
                    "{direction:?} of {recipe:?}"
                );
            }
        }
    }
}

/// Each block has a 6, under an amax of 2688, so the elements reach the rounding unscaled.
fn unscaled(rows: usize, value: impl Fn(usize, usize) -> f32) -> (Recipe, HostTensor) {
    let recipe = Recipe { directions: &[Direction::Rowwise], amax: [Some(vec![2688.0]), None], ..PLAIN };
    (
        recipe,
        HostTensor::from_fn(
            Shape::new(DType::F32, rows, 16),
            |row, col| if col == 15 { 6.0 } else { value(row, col) },
        ),
    )
}

fn rounds_every_tie_to_even(run: Run) {
    const TIES: [f32; 7] = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0];
    let near = |row: usize, tie: f32| [tie.next_down(), tie, tie.next_up()][row];
    let (recipe, x) = unscaled(3, |row, col| {
        if col == 14 { -0.0 } else { near(row, TIES[col % 7]) * if col < 7 { 1.0 } else { -1.0 } }
    });
    let out = run(&recipe, &x);
    for (row, codes) in
        [[0, 1, 2, 3, 4, 5, 6], [0, 2, 2, 4, 4, 6, 6], [1, 2, 3, 4, 5, 6, 7]].into_iter().enumerate()
    {
        let got: Vec<u32> =
            (0..16).map(|col| out.part(Direction::Rowwise).unwrap().data.code(row, col)).collect();
        assert_eq!(got, [&codes[..], &codes.map(|code| code + 8), &[8, 7]].concat());
    }
}

fn rounds_stochastically_with_no_bias(run: Run) {
    const ROWS: usize = 8192;
    let value = |col: usize| (col as f32 - 7.0) * 0.83 + 0.1;
    let (recipe, x) = unscaled(ROWS, |_, col| value(col));
    let codes = |state| {
        run(&Recipe { state: Some(state), ..recipe.clone() }, &x)
            .part(Direction::Rowwise)
            .unwrap()
            .data
            .clone()
    };
    let first = codes([1, 0]);
    assert!(first == codes([1, 0]) && first != codes([2, 0]) && first != codes([1, 1]));
    for col in 0..15 {
        // Four standard errors of a step of 2, and the 1/256 of a step that one random byte can resolve.
        let mean = (0..ROWS).map(|row| first.get(row, col)).sum::<f32>() / ROWS as f32;
        assert!(
            (mean - value(col)).abs() < 4.0 / (ROWS as f32).sqrt() + 2.0 / 256.0,
            "{} has a mean of {mean}",
            value(col)
        );
    }
}

#[test]
fn the_reference_matches_the_fixture() {
    matches_the_fixture(&Recipe::on_cpu);
}

#[test]
fn the_reference_rounds_every_tie_to_even() {
    rounds_every_tie_to_even(&Recipe::on_cpu);
}

#[test]
fn the_reference_rounds_stochastically_with_no_bias() {
    rounds_stochastically_with_no_bias(&Recipe::on_cpu);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_group_is_cast_like_a_tensor_of_its_own(recipe in 0..3usize, sizes in vec(prop_oneof![Just(0), 0..150usize], 0..4), cols in 1..40usize) {
        let (recipe, x) = (Recipe::all()[recipe].clone(), normal(Shape::new(DType::BF16, sizes.iter().sum(), cols), 1));
        let packed = recipe.clone().routed(&sizes).on_cpu(&x);
        for &direction in Direction::BOTH {
            let (together, mut start) = (reference::dequantize(&packed, direction, Some(&sizes), DType::F32).unwrap(), 0);
            for &size in &sizes {
                let alone = reference::dequantize(&recipe.on_cpu(&x.rows(start..start + size)), direction, None, DType::F32).unwrap();
                prop_assert_eq!(together.rows(start..start + size), alone);
                start += size;
            }
        }
    }

    #[test]
    fn rotated_columns_come_back_to_within_rounding(rows in 16..70usize, cols in 8..40usize) {
        let x = normal(Shape::new(DType::F32, rows, cols), 2);
        let stored = reference::dequantize_as_stored(&Recipe::all()[1].on_cpu(&x), Direction::Columnwise, None, DType::F32).unwrap();
        let back = reference::inverse_rht(&stored, Direction::Columnwise, DEFAULT_SIGNS, x.shape()).unwrap();
        let error: f32 = x.values().zip(back.values()).map(|(x, back)| (x - back).powi(2)).sum();
        prop_assert!(error < 0.02 * x.values().map(|x| x * x).sum::<f32>());
    }

    #[test]
    fn square_blocks_give_both_directions_the_same_values(rows in 1..70usize, cols in 1..70usize) {
        let out = Recipe::all()[2].on_cpu(&normal(Shape::new(DType::BF16, rows, cols), 3));
        let [rowwise, columnwise] = [Direction::Rowwise, Direction::Columnwise].map(|d| reference::dequantize(&out, d, None, DType::F32).unwrap());
        prop_assert_eq!(rowwise, columnwise);
    }
}
