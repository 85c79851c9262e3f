//! Training in MXFP8 and NVFP4: on the CPU against FP64, and on a GPU against the CPU.

use fusewire_hadamard::DEFAULT_SIGNS;
use fusewire_moe::reference::QuantizedStep;
use fusewire_moe::*;
use fusewire_testkit::compare::{FP8_LAYER_ERROR, NVFP4_LAYER_ERROR, assert_refused};

use crate::problem::{Problem, judge};

/// Each way to train: its quantization, its transform and its bound.
const WAYS: [(Quantization, Option<u16>, f64); 3] = [
    (Quantization::Mxfp8, None, FP8_LAYER_ERROR),
    (Quantization::Nvfp4, Some(DEFAULT_SIGNS), NVFP4_LAYER_ERROR),
    (Quantization::Nvfp4, None, NVFP4_LAYER_ERROR),
];

fn on_cpu(problem: &Problem, quantization: Quantization, rht: Option<u16>) -> [HostTensor; 5] {
    let Problem { ids, gates, top_k, experts, up, down, x, dy } = problem;
    let routing = reference::Routing::new(ids, gates, *top_k, *experts).unwrap();
    let step = match quantization {
        Quantization::Mxfp8 => QuantizedStep::mxfp8(&routing, up, down, x, dy),
        _ => QuantizedStep::nvfp4(rht, &routing, up, down, x, dy),
    };
    let QuantizedStep { y, dx, dgates, dup, ddown, .. } = step.unwrap();
    [y, dx, HostTensor::from_slice(&Vec::from_iter(dgates.values()), 1, ids.len()).unwrap(), dup, ddown]
}

#[test]
fn each_way_is_within_its_bound_of_fp64_and_the_transform_changes_only_wgrad() {
    let problem = Problem::new(DType::BF16, 200, 2, 3, 144, 72);
    let (exact, results) =
        (problem.exact(), WAYS.map(|(quantization, rht, _)| on_cpu(&problem, quantization, rht)));
    for (results, way) in results.iter().zip(WAYS) {
        judge(results, &exact, way.2, &format!("{way:?}"));
    }
    assert!(results[1][..3] == results[2][..3] && results[1][3..] != results[2][3..]);
}

#[test]
fn only_what_trains_has_a_layout() {
    let shape = Shape::new(DType::BF16, 32, 48);
    let layout = Quantization::Nvfp4.weights_layout(shape, 2).unwrap();
    assert_eq!(layout.to_string(), "E2M1 [32, 48] with Nvfp4 scales, in a stack of 2");
    assert_refused(Quantization::WeightsOnly.weights_layout(shape, 2), "quantization", Rule::Value);
}

mod gpu {
    use fusewire_testkit::*;

    use super::*;
    use crate::options::Options;
    use crate::{dot, widened};

    fn problem() -> Problem {
        Problem::new(DType::BF16, 100, 2, 8, 96, 64)
    }

    fn on_gpu(problem: &Problem, quantization: Quantization, options: Options) -> [HostTensor; 5] {
        let stream = gpu();
        let [up, down] = [&problem.up, &problem.down].map(|stack| {
            let layout = quantization.weights_layout(stack.shape(), problem.experts).unwrap();
            let mut codes = GuardedQuantized::new(
                &stream,
                &poisoned_quantized(layout, Direction::BOTH),
                Placement::Dense,
            );
            let stack = Guarded::new(&stream, stack, Placement::Dense);
            quantize_weights(&stream, stack.view(), codes.view_mut()).unwrap();
            codes
        });
        problem.through(Experts::new(up.view(), down.view()), options).unwrap()
    }

    /// A sum that differs in its last bit can change a code, so the two agree only to a part of the format's error.
    fn agrees_with_its_reference((quantization, rht, bound): (Quantization, Option<u16>, f64)) {
        let problem = problem();
        let results = on_gpu(&problem, quantization, Options { rht, ..Options::TRAINED });
        let wanted = on_cpu(&problem, quantization, rht).each_ref().map(widened);
        judge(&results, &wanted, bound / 10.0, &format!("{quantization:?}, {rht:?}"));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn mxfp8_is_its_reference() {
        agrees_with_its_reference(WAYS[0]);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn nvfp4_is_its_reference_with_and_without_the_transform() {
        WAYS[1..].iter().copied().for_each(agrees_with_its_reference);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn stochastic_gradients_repeat_with_their_state_and_improve_in_the_mean() {
        const RUNS: u64 = 32;
        let problem = problem();
        let run = |offset: u64| {
            let state = Some([7, 2 * offset, 7, 2 * offset + 1]);
            on_gpu(&problem, Quantization::Nvfp4, Options { state, ..Options::TRAINED })
        };
        let runs: Vec<[HostTensor; 5]> = (0..RUNS).map(run).collect();
        assert!(
            runs[0] == run(0) && runs[0][0] == runs[1][0],
            "only the state may change results, and never y"
        );

        let nearest = on_gpu(&problem, Quantization::Nvfp4, Options::TRAINED);
        for (index, exact) in problem.exact().iter().enumerate().skip(1) {
            let error = |values: Vec<f64>| {
                let difference: Vec<f64> = values.iter().zip(exact).map(|(got, exact)| got - exact).collect();
                dot(&difference, &difference)
            };
            let all: Vec<Vec<f64>> = runs.iter().map(|run| widened(&run[index])).collect();
            let mean = (0..exact.len()).map(|i| all.iter().map(|run| run[i]).sum::<f64>() / RUNS as f64);
            let (of_mean, of_nearest) = (error(mean.collect()), error(widened(&nearest[index])));
            assert!(of_mean < of_nearest, "result {index}: {of_mean} in the mean, {of_nearest} to nearest");
        }
    }
}
