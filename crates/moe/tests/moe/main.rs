//! The expert layer: its reference, its kernels' variants, and the kernels against the reference.

mod accuracy;
mod autograd;
mod exchange;
mod foreign;
mod form;
mod forms;
mod gpu;
mod gradients;
mod microscaled;
mod options;
mod overflow;
mod problem;
mod recipe;
mod refusals;
mod router;
mod stored;

use fusewire_moe::reference::{Expert, Routing};
use fusewire_moe::{DType, HostTensor, Rule, Shape};
use fusewire_testkit::compare::assert_refused;
use fusewire_testkit::{normal, seeded};
use problem::Problem;
use proptest::prelude::*;

fn widened(tensor: &HostTensor) -> Vec<f64> {
    tensor.values().map(f64::from).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn rows_are_in_order_of_expert_then_choice(ids in prop::collection::vec(-2..7i32, 0..40), experts in 1..7usize) {
        let gates: Vec<f32> = (0..ids.len()).map(|pair| pair as f32).collect();
        let routing = Routing::new(&ids, &gates, 1, experts).unwrap();
        let used: usize = routing.sizes.iter().sum();
        let keys: Vec<_> = routing.row_tokens[..used].iter().map(|&token| (ids[token as usize], token)).collect();
        prop_assert!(keys.is_sorted_by(|a, b| a < b) && routing.row_tokens[used..].iter().all(|&token| token == -1));
        for (pair, (&id, &row)) in ids.iter().zip(&routing.choice_rows).enumerate() {
            prop_assert_eq!(row >= 0, (0..experts as i32).contains(&id));
            prop_assert!(row < 0 || routing.row_gates[row as usize] == pair as f32);
        }
        prop_assert_eq!(routing.fault, ids.iter().any(|&id| id < -1 || id >= experts as i32));
    }

    #[test]
    fn an_experts_gradients_are_its_slopes(hidden in 1..6usize, inner in 0..5usize, gate in -2.0..2.0f64, seed: u64) {
        let tensor = |rows, cols, salt| normal(Shape::new(DType::F32, rows, cols), seed ^ salt);
        let expert = Expert::new(&tensor(2 * inner, hidden, 1), &tensor(hidden, inner, 2)).unwrap();
        let [x, dy, way] = [3, 4, 5].map(|salt| widened(&tensor(1, hidden, salt)));
        let along = |t: f64| {
            let x: Vec<f64> = x.iter().zip(&way).map(|(x, way)| x + t * way).collect();
            dot(&dy, &expert.forward(&x, gate + t).unwrap())
        };
        let gradients = expert.backward(&x, gate, &dy).unwrap();
        prop_assert!(((along(1e-6) - along(-1e-6)) / 2e-6 - dot(&gradients.dx, &way) - gradients.dgate).abs() < 1e-5);
    }
}

/// The layer is linear in the gates and in `down`, and sees only the product of `up` and `x`.
#[test]
fn a_steps_gradients_agree_with_its_output() {
    let problem = Problem::new(DType::BF16, 9, 3, 4, 5, 6);
    let [y, dx, dgates, dup, ddown] = problem.exact();
    let [x, dy, up, down] = [&problem.x, &problem.dy, &problem.up, &problem.down].map(widened);
    let (gates, loss): (Vec<f64>, _) =
        (problem.gates.iter().map(|&gate| gate.into()).collect(), dot(&y, &dy));
    for (a, b) in [(dot(&dgates, &gates), loss), (dot(&ddown, &down), loss), (dot(&dup, &up), dot(&dx, &x))] {
        assert!(a != 0.0 && (a - b).abs() < 1e-9, "{a} is not {b}");
    }
}

#[test]
fn the_reference_refuses_bad_input() {
    assert_refused(Routing::new(&[0; 4], &[0.0; 4], 0, 2), "top_k", Rule::Value);
    assert_refused(Routing::new(&[0; 4], &[0.0; 4], 3, 2), "ids", Rule::Shape);
    assert_refused(Routing::new(&[0; 4], &[0.0; 2], 2, 2), "gates", Rule::Shape);
    assert_refused(Routing::new(&[], &[], 2, usize::MAX), "experts", Rule::Limit);
}

#[test]
fn an_i64_id_is_not_cut_to_its_low_half() {
    let gates =
        HostTensor::from_fn(Shape::new(DType::BF16, 2, 2), |token, choice| (2 * token + choice) as f32);
    let routing = Routing::from_router(&[1, -1, 1_i64 << 32, 0], &gates, 2).unwrap();
    assert_eq!((routing.choice_rows, routing.row_gates), (vec![1, -1, -1, 0], vec![3.0, 0.0, 0.0, 0.0]));
    assert!(routing.fault);
}

#[test]
fn a_layout_reads_as_its_shape_scaling_and_grouping() {
    let layout = fusewire_moe::weights_layout(Shape::new(DType::BF16, 32, 48), 2).unwrap();
    assert_eq!(layout.to_string(), "E4M3 [32, 48] with Block128x128 scales, in a stack of 2");
}

mod nvrtc {
    #[test]
    #[ignore = "needs NVRTC"]
    fn kernels_compile() {
        fusewire_testkit::compile_catalogue(fusewire_moe::catalogue);
    }
}
