//! The layer on quantized weights that have no transposed copy.

use fusewire_moe::reference::Wanted;
use fusewire_moe::*;
use fusewire_testkit::compare::{self, Judge, LAYER_ERROR};
use fusewire_testkit::*;

use crate::problem::{NAMES, Problem};
use crate::widened;

const GPT_OSS: Nonlinearity = Nonlinearity::ClampedSwiglu(Clamp::new(7.0));

/// transformers' own layer. The problem has the dequantized weights.
struct GptOss {
    problem: Problem,
    weights: [StoredWeights<HostTensor>; 2],
    biases: [HostTensor; 2],
    /// `y`, `dx` and `dgates`.
    results: [Vec<f64>; 3],
}

impl GptOss {
    fn load() -> Self {
        let (fixture, names) = (Fixture::gpt_oss(), ["gate_up_proj", "down_proj"]);
        let biases = names.map(|name| fixture.tensor(&format!("{name}_bias")));
        let weights = names.map(|name| {
            let [blocks, scales] = ["blocks", "scales"].map(|part| fixture.tensor(&format!("{name}_{part}")));
            let of_scales = Shape::new(DType::E8M0, blocks.shape().rows, blocks.shape().cols / 32);
            StoredWeights::mxfp4(blocks, HostTensor::from_bytes(of_scales, scales.bytes().to_vec()).unwrap())
                .unwrap()
        });
        let [x, dy, ids, gates] = ["x", "dy", "ids", "gates"].map(|name| fixture.tensor(name));
        let [up, down] = weights.each_ref().map(StoredWeights::dequantize);
        let (top_k, experts) = (ids.shape().cols, biases[0].shape().rows);
        let (ids, gates) = (ids.values().map(|id| id as i32).collect(), gates.values().collect());
        let results = ["y", "dx", "dgates"].map(|name| widened(&fixture.tensor(name)));
        Self { problem: Problem { top_k, experts, ids, gates, x, dy, up, down }, weights, biases, results }
    }
}

fn like_gpt_oss<W, B>(experts: ExpertsBase<W, B>, [up_bias, down_bias]: [B; 2]) -> ExpertsBase<W, B> {
    experts.nonlinearity(GPT_OSS).interleaved(true).up_bias(up_bias).down_bias(down_bias)
}

#[test]
fn the_reference_is_transformers_gpt_oss() {
    let GptOss { problem: Problem { top_k, experts, ids, gates, x, dy, up, down }, biases, results, .. } =
        GptOss::load();
    assert_eq!(widened(&down), widened(&Fixture::gpt_oss().tensor("down_proj")));
    let routing = reference::Routing::new(&ids, &gates, top_k, experts).unwrap();
    let experts = like_gpt_oss(reference::Experts::new(&up, &down), biases.each_ref());
    let step = reference::Step::with_experts(&routing, &experts, &x, &dy, Wanted::ALL).unwrap();
    for ((ours, theirs), name) in [step.y, step.dx, step.dgates].iter().zip(&results).zip(NAMES) {
        let ours = HostTensor::from_fn(Shape::new(DType::F32, 1, ours.len()), |_, index| ours[index] as f32);
        compare::rows_within(&ours, theirs, 1e-5).map(drop).in_case(name);
    }
}

mod gpu {
    use fusewire_hadamard::Nvfp4Cast;
    use fusewire_hadamard::reference::dequantize;

    use super::*;
    use crate::options::Options;

    /// Holds a frozen layer's `y`, `dx` and `dgates` against those that are wanted.
    fn check(problem: &Problem, experts: Experts<'_>, wanted: &[Vec<f64>], bound: f64) {
        let results = problem.through(experts, Options { frozen: true, ..Options::TRAINED }).unwrap();
        let errors = [0, 1, 2].map(|index| compare::rows_within(&results[index], &wanted[index], bound));
        assert!(errors.iter().all(Result::is_ok), "{errors:?} for {:?}", experts.config(problem.experts));
    }

    fn problem() -> Problem {
        Problem::new(DType::BF16, 50, 2, 4, 160, 64)
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn gpt_oss_agrees_with_transformers() {
        let (stream, GptOss { problem, weights, biases, results }) = (gpu(), GptOss::load());
        let [up, down] =
            weights.each_ref().map(|weights| GuardedStored::new(&stream, weights, Placement::Dense));
        let biases = biases.each_ref().map(|bias| Guarded::new(&stream, bias, Placement::Dense));
        let experts =
            like_gpt_oss(Experts::new(up.view(), down.view()), biases.each_ref().map(Guarded::view));
        // A product that is rounded across the clamp loses or gains its whole gradient.
        check(&problem, experts, &results, 8.0 * LAYER_ERROR);
    }

    /// As ModelOpt stores it: a tensor for each projection of each expert.
    #[test]
    #[ignore = "needs a GPU"]
    fn nvfp4_in_lists_with_a_gate_of_its_own() {
        let (stream, mut problem) = (gpu(), problem());
        let pieces = |stack: &mut HostTensor, count: usize| -> Vec<GuardedStored> {
            let (shape, rows) = (stack.shape(), stack.shape().rows / count);
            let quantize = |piece| {
                quantize_stored(
                    &stack.rows(piece * rows..(piece + 1) * rows),
                    WeightFormat::Nvfp4,
                    1,
                    DType::E4M3,
                )
            };
            let pieces: Vec<_> = (0..count).map(quantize).collect();
            let values: Vec<f32> =
                pieces.iter().flat_map(|piece| Vec::from_iter(piece.dequantize().values())).collect();
            *stack = HostTensor::from_slice(&values, shape.rows, shape.cols).unwrap();
            pieces.iter().map(|piece| GuardedStored::new(&stream, piece, Placement::Dense)).collect()
        };
        let (both, down) =
            (pieces(&mut problem.up, 2 * problem.experts), pieces(&mut problem.down, problem.experts));
        let [gate, up] = [0, 1].map(|first| {
            List::new(&stream, both[first..].iter().step_by(2).map(GuardedStored::view)).unwrap()
        });
        let down = List::new(&stream, down.iter().map(GuardedStored::view)).unwrap();
        check(&problem, Experts::new(&up, &down).gate_proj(&gate), &problem.exact(), LAYER_ERROR);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn mxfp4_may_be_transposed() {
        let (stream, mut problem) = (gpu(), Problem::new(DType::BF16, 50, 2, 4, 160, 128));
        let turned = |stack: &HostTensor| {
            let (Shape { dtype, rows, cols }, each) = (stack.shape(), stack.shape().rows / problem.experts);
            let shape = Shape::new(dtype, rows / each * cols, each);
            HostTensor::from_fn(shape, |row, col| stack.get(row / cols * each + col, row % cols))
        };
        let [up, down] = [&mut problem.up, &mut problem.down].map(|stack| {
            let weights = quantize_stored(&turned(stack), WeightFormat::Mxfp4, 1, DType::E8M0);
            *stack = turned(&weights.dequantize());
            GuardedStored::new(&stream, &weights, Placement::Dense)
        });
        check(&problem, Experts::new(up.view(), down.view()).transposed(true), &problem.exact(), LAYER_ERROR);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn fp8_has_a_backward_pass() {
        let (stream, mut problem) = (gpu(), problem());
        let [up, down] = [&mut problem.up, &mut problem.down].map(|stack| {
            let weights = quantize_stored(stack, WeightFormat::Fp8Block, problem.experts, DType::F32);
            *stack = weights.dequantize();
            GuardedStored::new(&stream, &weights, Placement::Dense)
        });
        check(&problem, Experts::new(up.view(), down.view()), &problem.exact(), compare::FP8_LAYER_ERROR);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn what_the_nvfp4_cast_writes_serves_as_weights_alone() {
        let (stream, mut problem) = (gpu(), problem());
        let [up, down] = [&mut problem.up, &mut problem.down].map(|stack| {
            let layout = Quantization::Nvfp4.weights_layout(stack.shape(), problem.experts).unwrap();
            let mut codes = Quantized::zeros(&stream, layout, &[Direction::Rowwise]).unwrap();
            Nvfp4Cast::new(DeviceTensor::upload(&stream, stack).unwrap().view())
                .run(&stream, codes.view_mut())
                .unwrap();
            *stack =
                dequantize(&codes.download(&stream).unwrap(), Direction::Rowwise, None, DType::F32).unwrap();
            codes
        });
        check(
            &problem,
            Experts::new(up.view(), down.view()).weights_only(true),
            &problem.exact(),
            LAYER_ERROR,
        );
    }
}
