//! Experts of every form against FP64.

use fusewire_moe::Activation::{Gelu, GeluErf, Relu, Silu, SquaredRelu};
use fusewire_moe::GateUp::{Halves, Interleaved, Separate};
use fusewire_moe::Nonlinearity::{ClampedSwiglu, Gated, Plain};
use fusewire_moe::reference::Wanted;
use fusewire_moe::*;

use crate::form::{Form, NAMES};
use crate::{dot, widened};

/// Halfway between two BF16 values, so that rounding a product never takes it across.
const LIMIT: f32 = 1.25 + 1.0 / 256.0;
const GPT_OSS: Nonlinearity = ClampedSwiglu(Clamp::new(LIMIT));
const DEEPSEEK: Nonlinearity = ClampedSwiglu(Clamp::new(LIMIT).alpha(1.0).offset(0.0));

/// Its alpha has the activation reach the limit at another such place.
fn clamped_after() -> Nonlinearity {
    let alpha = (LIMIT / 0.25).ln() / (LIMIT + 0.25);
    ClampedSwiglu(Clamp::new(LIMIT).alpha(alpha).offset(0.0).after_activation(true))
}

/// Five BF16 experts.
fn config(
    [hidden, inner]: [usize; 2],
    nonlinearity: Nonlinearity,
    gate_up: GateUp,
    transposed: bool,
    biases: [bool; 2],
) -> ExpertsConfig {
    let mut config = ExpertsConfig::new(5, hidden, inner, DType::BF16);
    (config.nonlinearity, config.gate_up, config.transposed) = (nonlinearity, gate_up, transposed);
    [config.up_bias, config.down_bias] = biases;
    config
}

/// Every activation in every order that it can have. The other options change from one to the next.
fn every_activation(sizes: [usize; 2]) -> Vec<ExpertsConfig> {
    let functions = [Silu, Gelu, GeluErf, Relu, SquaredRelu];
    let gated = functions.map(Gated).into_iter().chain([GPT_OSS, DEEPSEEK, clamped_after()]);
    let gated = gated.flat_map(|gated| [Halves, Interleaved, Separate].map(|order| (gated, order)));
    let all = gated.chain(functions.map(|function| (Plain(function), Halves))).enumerate();
    all.map(|(turn, (f, order))| config(sizes, f, order, turn % 2 == 1, [turn % 4 < 2, turn % 5 < 3]))
        .collect()
}

/// Moves every input a little along a random way, in F32 values that are exact.
#[test]
fn the_references_gradients_are_its_slopes() {
    const STEP: f32 = 1.0 / 65536.0;
    for config in every_activation([6, 4]) {
        let form = Form::random(config, 9, 2, DType::BF16);
        let way =
            |like: &HostTensor| fusewire_testkit::normal(Shape { dtype: DType::E4M3, ..like.shape() }, 9);
        let moved = |tensor: &HostTensor, step: f32| {
            let (way, shape) = (way(tensor), Shape { dtype: DType::F32, ..tensor.shape() });
            HostTensor::from_fn(shape, |row, col| tensor.get(row, col) + step * way.get(row, col))
        };
        let at = |step: f32| {
            let mut form = form.clone();
            (form.tokens.x, form.tokens.dy) = (moved(&form.tokens.x, step), moved(&form.tokens.dy, 0.0));
            form.tokens.gates.iter_mut().for_each(|gate| *gate += step);
            form.parameters = form.parameters.each_ref().map(|all| all.as_ref().map(|all| moved(all, step)));
            dot(&form.on_cpu(Wanted::ALL)[0], &widened(&form.tokens.dy))
        };
        let [_, dx, dgates, dparameters @ ..] = form.on_cpu(Wanted::ALL);
        let of_parameters = form
            .parameters
            .iter()
            .zip(dparameters)
            .filter_map(|(all, gradient)| Some(dot(&gradient, &widened(&way(all.as_ref()?)))));
        let slope = of_parameters.sum::<f64>()
            + dot(&dx, &widened(&way(&form.tokens.x)))
            + dgates.iter().sum::<f64>();
        let measured = (at(STEP) - at(-STEP)) / f64::from(2.0 * STEP);
        assert!(
            (measured - slope).abs() < 2e-3 * (1.0 + slope.abs()),
            "{measured} is not {slope} for {config:?}"
        );
    }
}

#[test]
fn the_reference_computes_only_what_is_wanted() {
    let form = Form::random(config([6, 4], GPT_OSS, Separate, true, [true; 2]), 9, 2, DType::F32);
    let all = form.on_cpu(Wanted::ALL);
    for (flag, own) in [0..1, 1..2, 2..3, 3..6, 6..8].into_iter().enumerate() {
        let mut wanted = Wanted::NONE;
        *[&mut wanted.y, &mut wanted.dx, &mut wanted.dgates, &mut wanted.weights, &mut wanted.biases][flag] =
            true;
        for (index, got) in form.on_cpu(wanted).iter().enumerate() {
            let is_right =
                if own.contains(&index) { !got.is_empty() && *got == all[index] } else { got.is_empty() };
            assert!(is_right, "{} under {wanted:?}", NAMES[index]);
        }
    }
}

#[test]
fn forms_that_do_not_fit_are_refused_in_words() {
    let bf16 = |rows, cols| HostTensor::zeros(Shape::new(DType::BF16, rows, cols));
    let (up, down, turned, odd, short) =
        (bf16(2 * 8, 6), bf16(2 * 6, 4), bf16(2 * 6, 8), bf16(2 * 6, 7), bf16(2, 4));
    let (plain, narrow, wide) = (reference::Experts::new(&up, &down), bf16(2 * 4, 6), bf16(2 * 8, 6));
    let after = Clamp::new(1.0).alpha(-1.0).after_activation(true);
    for (experts, message) in [
        (
            plain.nonlinearity(Relu),
            "up is BF16 [16, 6], but must be BF16 [8, 6]: for each of 2 experts, a row for each column of down, which is BF16 [12, 4]",
        ),
        (
            reference::Experts::new(&turned, &wide).transposed(true),
            "down is BF16 [16, 6], but must be BF16 [8, 6]: for each of 2 experts, a row for each pair of columns of up, which is BF16 [12, 8]",
        ),
        (
            reference::Experts::new(&odd, &narrow).transposed(true),
            "up is BF16 [12, 7], but needs as many columns for the gate as for the up projection",
        ),
        (
            reference::Experts::new(&narrow, &down).gate_proj(&up),
            "gate_proj is BF16 [16, 6], but must be BF16 [8, 6]: like up",
        ),
        (
            plain.up_bias(&short),
            "up_bias is BF16 [2, 4], but must be BF16 [2, 8]: the experts by the features of the gate and up projections",
        ),
        (
            plain.down_bias(&short),
            "down_bias is BF16 [2, 4], but must be BF16 [2, 6]: the experts by the weights' hidden size",
        ),
        (plain.nonlinearity(Relu).interleaved(true), "interleaved is on, but Plain(Relu) has no gate"),
        (plain.nonlinearity(Relu).gate_proj(&up), "gate_proj is given, but Plain(Relu) has no gate"),
        (plain.gate_proj(&up).interleaved(true), "interleaved is on, but gate_proj is a tensor of its own"),
        (
            plain.nonlinearity(ClampedSwiglu(after)),
            &format!("clamp is {after:?}, but needs a positive alpha after the activation"),
        ),
    ] {
        assert_eq!(experts.config(2).unwrap_err().to_string(), message);
    }
}

mod gpu {
    use fusewire_testkit::compare::{self, Judge, LAYER_ERROR};
    use fusewire_testkit::{Placement, poison};
    use rayon::prelude::*;

    use super::*;
    use crate::form::Run;

    /// What the norm of an FP8 result's error stays within, as a share of the result's norm.
    const FP8_ERROR: f64 = 1.0 / 8.0;

    /// Hidden and inner sizes. The first fuses, and leaves half a tile of plain units.
    const WHOLE_BLOCKS: [usize; 2] = [136, 192];
    const ALIGNED: [usize; 2] = [136, 264];
    const ODD: [usize; 2] = [131, 67];

    /// So few that the tiles are the lowest, which compile soonest.
    const TOKENS: usize = 80;

    /// The error of the worst row, or in FP8 of the whole tensor.
    fn error_of(got: &HostTensor, wanted: &[f64], is_fp8: bool) -> f64 {
        if !is_fp8 {
            return compare::rows_within(got, wanted, f64::MAX).unwrap_or(f64::NAN);
        }
        let errors = Vec::from_iter(widened(got).iter().zip(wanted).map(|(got, wanted)| got - wanted));
        (dot(&errors, &errors) / dot(wanted, wanted)).sqrt()
    }

    fn agree_with_fp64(cases: impl IntoIterator<Item = (ExpertsConfig, DType, Run)>) {
        let strays = |case @ &(config, bias_type, run): &(ExpertsConfig, DType, Run)| {
            let (form, is_fp8) =
                (Form::random(config, TOKENS, 2, bias_type), config.quantization == Quantization::Fp8);
            let (results, mut exact) = (form.on_gpu(run).unwrap(), form.on_cpu(Wanted::ALL));
            exact[3..].iter_mut().flatten().for_each(|value| *value *= run.steps as f64);
            let error = |((name, got), wanted): ((_, Option<_>), Vec<_>)| {
                Some((name, error_of(&got?, &wanted, is_fp8)))
            };
            let errors = Vec::from_iter(NAMES.into_iter().zip(results).zip(exact).filter_map(error));
            println!("{errors:.4?} for {case:?}");
            !errors.iter().all(|&(_, error)| error <= if is_fp8 { FP8_ERROR } else { LAYER_ERROR })
        };
        let strayed: Vec<_> = Vec::from_iter(cases).into_par_iter().filter(strays).collect();
        assert!(strayed.is_empty(), "{strayed:?}");
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn in_the_epilogues() {
        let mut in_f16 = config(WHOLE_BLOCKS, Plain(SquaredRelu), Halves, false, [false, true]);
        in_f16.dtype = DType::F16;
        agree_with_fp64([
            (config(WHOLE_BLOCKS, GPT_OSS, Interleaved, true, [true; 2]), DType::BF16, Run::STACKED),
            (config(WHOLE_BLOCKS, clamped_after(), Separate, false, [true, false]), DType::F32, Run::STACKED),
            (config(WHOLE_BLOCKS, Plain(GeluErf), Halves, true, [true; 2]), DType::F32, Run::STACKED),
            (config(WHOLE_BLOCKS, Gated(Gelu), Separate, true, [false; 2]), DType::BF16, Run::LISTED),
            (in_f16, DType::F16, Run::LISTED),
        ]);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn every_activation_after_its_product() {
        agree_with_fp64(
            every_activation(ALIGNED).into_iter().map(|config| (config, DType::BF16, Run::STACKED)),
        );
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn at_odd_sizes_and_addresses() {
        let run = Run { placement: Placement::Shifted, ..Run::STACKED };
        agree_with_fp64([
            (config(ODD, GPT_OSS, Interleaved, true, [true; 2]), DType::BF16, run),
            (config(ODD, Gated(Relu), Separate, true, [true; 2]), DType::BF16, run),
            (config(ODD, Plain(Silu), Halves, true, [true; 2]), DType::BF16, run),
            (config([0, 64], GPT_OSS, Separate, true, [true; 2]), DType::BF16, run),
            (config([64, 0], GPT_OSS, Interleaved, true, [true; 2]), DType::BF16, run),
        ]);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn in_fp8() {
        let cases = [
            (config([144, 192], GPT_OSS, Interleaved, true, [true; 2]), Run::STACKED),
            (config([144, 128], DEEPSEEK, Separate, false, [false; 2]), Run::LISTED),
            (config([144, 256], Gated(GeluErf), Separate, true, [true; 2]), Run::STACKED),
            (config([144, 128], Plain(SquaredRelu), Halves, false, [false; 2]), Run::STACKED),
        ];
        agree_with_fp64(cases.map(|(mut config, run)| {
            config.quantization = Quantization::Fp8;
            (config, DType::BF16, run)
        }));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn gradients_of_weights_and_biases_accumulate() {
        let run = Run { steps: 2, placement: Placement::Strided, ..Run::STACKED };
        agree_with_fp64([(
            config(WHOLE_BLOCKS, clamped_after(), Separate, false, [true; 2]),
            DType::F32,
            run,
        )]);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn each_gradient_is_the_same_when_it_alone_is_asked_for() {
        let form = Form::random(
            config(WHOLE_BLOCKS, clamped_after(), Separate, false, [true; 2]),
            TOKENS,
            2,
            DType::F32,
        );
        let all = form.on_gpu(Run::STACKED).unwrap().map(Option::unwrap);
        for (alone, name) in NAMES.into_iter().enumerate().skip(1) {
            let asked = std::array::from_fn(|index| index == alone);
            let results = form.on_gpu(Run { asked, ..Run::STACKED }).unwrap().map(Option::unwrap);
            for index in 1..NAMES.len() {
                let wanted = if asked[index] { &all[index] } else { &poison(all[index].shape()) };
                compare::identical(&results[index], wanted).in_case(format!("{} with {name}", NAMES[index]));
            }
        }
    }
}
