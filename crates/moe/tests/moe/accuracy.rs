//! The bounds of `docs/numerics.md`, on the inputs that come nearest to them.

use fusewire_moe::*;
use fusewire_testkit::compare;

use crate::problem::{NAMES, Problem};
use crate::recipe::in_fp8;

/// What the norm of a result's error stays within, as a share of the result's norm.
const BF16_ERROR: f64 = 1.0 / 128.0;
const F16_ERROR: f64 = 1.0 / 1024.0;
const FP8_ERROR: f64 = 1.0 / 8.0;

/// Tokens, choices, experts, hidden and inner.
type Extents = [usize; 5];

/// Where experts have few tokens, single rows of the weights' gradients stray far.
const FEW_TOKENS: Extents = [30, 2, 9, 136, 64];

fn problem(dtype: DType, [tokens, top_k, experts, hidden, inner]: Extents) -> Problem {
    Problem::new(dtype, tokens, top_k, experts, hidden, inner)
}

/// Holds each whole result to `bound`, and prints its error with that of its worst row.
fn judge_tensors(results: &[HostTensor; 5], wanted: &[Vec<f64>; 5], bound: f64, case: &str) {
    let errors = [0, 1, 2, 3, 4].map(|i| {
        let squares =
            results[i].values().zip(&wanted[i]).map(|(got, wanted)| (f64::from(got) - wanted).powi(2));
        (squares.sum::<f64>() / crate::dot(&wanted[i], &wanted[i])).sqrt()
    });
    let rows = [0, 1, 2, 3, 4].map(|i| compare::rows_within(&results[i], &wanted[i], f64::MAX).unwrap());
    println!("{case}: tensors {errors:.5?}, rows {rows:.4?}");
    for (name, error) in NAMES.into_iter().zip(errors) {
        assert!(error <= bound, "{name} of {case} is off by {error}, above {bound}");
    }
}

#[test]
fn the_recipe_is_within_its_bound_with_few_tokens() {
    let problem = problem(DType::BF16, FEW_TOKENS);
    judge_tensors(&in_fp8(&problem), &problem.exact(), FP8_ERROR, "the recipe");
}

mod gpu {
    use fusewire_grouped_gemm::Config;
    use fusewire_testkit::compare::Judge;
    use fusewire_testkit::{Placement, gpu};
    use fusewire_transpose::Cast;
    use rayon::prelude::*;

    use super::*;
    use crate::problem::Buffers;

    #[test]
    #[ignore = "needs a GPU"]
    fn whole_results_are_within_their_bounds_however_few_tokens_an_expert_has() {
        let shapes = [FEW_TOKENS, [2048, 1, 2048, 64, 64], [1000, 2, 32, 128, 128], [256, 2, 4, 512, 256]];
        let kinds = [
            (DType::BF16, false, BF16_ERROR),
            (DType::F16, false, F16_ERROR),
            (DType::BF16, true, FP8_ERROR),
        ];
        let cases: Vec<_> = shapes.into_iter().flat_map(|shape| kinds.map(|kind| (shape, kind))).collect();
        cases.into_par_iter().for_each(|(shape, (dtype, fp8, bound))| {
            let problem = problem(dtype, shape);
            let mut buffers = Buffers::new(&problem, fp8, Placement::Dense);
            buffers.step(false).unwrap();
            judge_tensors(
                &buffers.results(),
                &problem.exact(),
                bound,
                &format!("{shape:?}, {dtype}, FP8 {fp8}"),
            );
        });
    }

    /// The FP8 product of two lines of 128 values, which are all the same but the first.
    fn fp8_product(first: f32, rest: [f32; 2], config: Option<Config>) -> Result<f32> {
        let (stream, shape) = (gpu(), Shape::new(DType::BF16, 128, 128));
        let groups = Groups::from_sizes(&stream, &[shape.rows])?;
        let operand = |layout: Layout, rest| {
            let values = HostTensor::from_fn(shape, |_, col| if col == 0 { first } else { rest });
            let mut codes = Quantized::zeros(&stream, layout, &[Direction::Rowwise])?;
            let values = DeviceTensor::upload(&stream, &values)?;
            let (cast, is_routed) = (Cast::new(values.view()), layout.grouping() == Grouping::Routed(1));
            if is_routed { cast.groups(&groups) } else { cast }.run(&stream, codes.view_mut())?;
            Result::<_>::Ok(codes)
        };
        let routed =
            Layout::grouped(Shape { dtype: DType::E4M3, ..shape }, Scaling::Block1x128, Grouping::Routed(1))?;
        let x = operand(routed, rest[0])?;
        let weights = operand(weights_layout(shape, 1)?, rest[1])?;
        let mut y = DeviceTensor::zeros(&stream, Shape { dtype: DType::F32, ..shape })?;
        let mut product = GroupedGemm::forward(x.view(), weights.view()).groups(&groups);
        if let Some(config) = config {
            product = product.config(config);
        }
        product.run(&stream, y.view_mut())?;
        Ok(y.download(&stream)?.get(0, 0))
    }

    /// Hopper's tensor core cuts each term off 13 bits below the largest. The last input puts 127 terms just under that.
    #[test]
    #[ignore = "needs a GPU"]
    fn an_fp8_sum_with_one_large_term_is_within_the_worst_case() {
        const WORST_CASE: f64 = 1.0 / 64.0;
        for (first, rest) in [(448.0, [3.5, 3.5]), (256.0, [2.25, 3.5])] {
            let exact = f64::from(first * first) + 127.0 * f64::from(rest[0] * rest[1]);
            for (config, extra) in [(None, WORST_CASE), (Some(Config::PORTABLE), 0.0)] {
                let got = fp8_product(first, rest, config).unwrap();
                println!("{got} for {exact}: {:.5} of it, with {config:?}", 1.0 - f64::from(got) / exact);
                compare::sum_within_bound(got, DType::F32, exact, exact, 128, extra).in_case(first);
            }
        }
    }
}
