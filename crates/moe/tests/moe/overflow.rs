//! An overflow shows in the results that it feeds, and changes no others.

use fusewire_moe::*;

use crate::problem::{NAMES, Problem};
use crate::recipe::in_fp8;

const TOKENS: usize = 200;
const EXPERTS: usize = 4;
const TOKEN: usize = 77;

/// A way to spoil a step, at `TOKEN` or at its expert.
#[derive(Clone, Copy, Debug)]
enum Overflow {
    X(f32),
    Dy(f32),
    Gate(f32),
    Up(f32),
    Down(f32),
    /// The inputs are finite, but the SwiGLU's result is not.
    Activations,
    /// The inputs and the forward pass are finite, but the SwiGLU's gradient is not.
    ActivationGradients,
}

impl Overflow {
    fn of_inputs() -> impl Iterator<Item = Self> {
        let places = [Self::X, Self::Dy, Self::Gate, Self::Up, Self::Down];
        places.into_iter().flat_map(|place| [f32::INFINITY, f32::NEG_INFINITY, f32::NAN].map(place))
    }

    /// For BF16's range.
    fn all() -> impl Iterator<Item = Self> {
        Self::of_inputs().chain([Self::Activations, Self::ActivationGradients])
    }

    fn applied_to(self, mut problem: Problem) -> Problem {
        let expert = problem.ids[TOKEN] as usize;
        let set_weight = |stack: &mut HostTensor, value| {
            stack.set(expert * stack.shape().rows / EXPERTS + 3, 5, value);
        };
        let scale_token = |tokens: &mut HostTensor, factor: f32| {
            (0..tokens.shape().cols).for_each(|col| tokens.set(TOKEN, col, tokens.get(TOKEN, col) * factor));
        };
        match self {
            Self::X(value) => problem.x.set(TOKEN, 5, value),
            Self::Dy(value) => problem.dy.set(TOKEN, 5, value),
            Self::Gate(value) => problem.gates[TOKEN] = value,
            Self::Up(value) => set_weight(&mut problem.up, value),
            Self::Down(value) => set_weight(&mut problem.down, value),
            Self::Activations => scale_token(&mut problem.x, 1e25),
            Self::ActivationGradients => {
                scale_token(&mut problem.dy, 1e30);
                problem.gates[TOKEN] = 1e15;
            }
        }
        problem
    }

    /// The results that must show it.
    fn shows_in(self) -> &'static [&'static str] {
        match self {
            Self::X(_) | Self::Up(_) => &NAMES,
            Self::Dy(_) => &["dx", "dgates", "dup", "ddown"],
            Self::Gate(_) => &["y", "dx", "dup", "ddown"],
            Self::Down(_) => &["y", "dx", "dgates", "dup"],
            Self::Activations => &["y", "dgates", "dup", "ddown"],
            Self::ActivationGradients => &["dx", "dup", "ddown"],
        }
    }

    /// Whether it reaches each token's or each expert's share of a result.
    fn reach(self, name: &str, ids: &[i32]) -> Vec<bool> {
        match (name, self) {
            ("dup" | "ddown", _) => (0..EXPERTS as i32).map(|expert| expert == ids[TOKEN]).collect(),
            (_, Self::Up(_) | Self::Down(_)) => ids.iter().map(|&id| id == ids[TOKEN]).collect(),
            _ => (0..TOKENS).map(|token| token == TOKEN).collect(),
        }
    }
}

fn problem(dtype: DType, hidden: usize, inner: usize) -> Problem {
    let ids = (0..TOKENS).map(|token| (token % EXPERTS) as i32).collect();
    Problem { ids, ..Problem::new(dtype, TOKENS, 1, EXPERTS, hidden, inner) }
}

/// Runs `step` under each overflow, and names those that are hidden or that spread.
fn faults(
    problem: &Problem,
    overflows: impl Iterator<Item = Overflow>,
    step: impl Fn(&Problem) -> [HostTensor; 5],
) -> Vec<String> {
    let (clean, mut faults) = (step(problem), Vec::new());
    for overflow in overflows {
        let spoilt = step(&overflow.applied_to(problem.clone()));
        for ((name, clean), spoilt) in NAMES.into_iter().zip(&clean).zip(&spoilt) {
            let [clean, spoilt]: [Vec<f32>; 2] = [clean, spoilt].map(|result| result.values().collect());
            let reach = overflow.reach(name, &problem.ids);
            let len = clean.len() / reach.len();
            let (reached, others): (Vec<_>, Vec<_>) =
                clean.chunks(len).zip(spoilt.chunks(len)).zip(reach).partition(|&(_, reached)| reached);
            let is_hidden = reached.iter().any(|((_, share), _)| share.iter().all(|value| value.is_finite()));
            if is_hidden && overflow.shows_in().contains(&name) {
                faults.push(format!("{overflow:?} is hidden in {name}"));
            }
            if others.iter().any(|((clean, spoilt), _)| clean != spoilt) {
                faults.push(format!("{overflow:?} spreads in {name}"));
            }
        }
    }
    faults
}

#[test]
fn the_recipe_shows_every_overflow() {
    let faults = faults(&problem(DType::BF16, 32, 16), Overflow::all(), in_fp8);
    assert!(faults.is_empty(), "{faults:#?}");
}

mod gpu {
    use fusewire_testkit::Placement;

    use super::*;
    use crate::problem::Buffers;

    fn step(problem: &Problem, fp8: bool, placement: Placement) -> [HostTensor; 5] {
        let mut buffers = Buffers::new(problem, fp8, placement);
        buffers.step(false).unwrap();
        buffers.results()
    }

    /// The first shape runs on TMA with a fused SwiGLU, and the second on realigning loads.
    fn check(dtype: DType, fp8: bool, overflows: &[Overflow]) {
        for (hidden, inner, placement) in [(256, 192, Placement::Dense), (131, 67, Placement::Shifted)] {
            let problem = problem(dtype, hidden, inner);
            let faults = faults(&problem, overflows.iter().copied(), |problem| step(problem, fp8, placement));
            assert!(faults.is_empty(), "{placement:?}: {faults:?}");
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn fp8_shows_every_overflow() {
        check(DType::BF16, true, &Vec::from_iter(Overflow::all()));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn bf16_shows_every_overflow() {
        check(DType::BF16, false, &Vec::from_iter(Overflow::all()));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn f16_shows_every_input_that_is_not_finite() {
        check(DType::F16, false, &Vec::from_iter(Overflow::of_inputs()));
    }

    /// `a` and `b` are 300, and their product is past F16, although `down` would bring it back.
    #[test]
    #[ignore = "needs a GPU"]
    fn f16_overflows_between_the_products() {
        let y = |dtype| {
            let full = |rows, value| HostTensor::from_fn(Shape::new(dtype, rows, 1), |_, _| value);
            let (x, dy, up, down) = (full(1, 1.0), full(1, 1.0), full(2, 300.0), full(1, 1.0 / 1024.0));
            let problem = Problem { top_k: 1, experts: 1, ids: vec![0], gates: vec![1.0], x, dy, up, down };
            assert_eq!(problem.exact()[0], [87.890625]);
            step(&problem, false, Placement::Dense)[0].get(0, 0)
        };
        assert_eq!([DType::F16, DType::BF16].map(y), [f32::INFINITY, 88.0]);
    }
}
