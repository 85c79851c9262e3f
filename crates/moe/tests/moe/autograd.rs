//! The layer against PyTorch's autograd, which ran plain SwiGLU in BF16, and the other kinds of expert in FP64.

use fusewire_moe::reference::Wanted;
use fusewire_moe::*;
use fusewire_testkit::Fixture;
use fusewire_testkit::compare::LAYER_ERROR;

use crate::form::{self, Form};
use crate::problem::{NAMES, Problem, judge};

/// The problem, and PyTorch's results with `dgates` as one row.
fn fixture() -> (Problem, [HostTensor; 5]) {
    let fixture = Fixture::autograd();
    let [ids, gates, x, dy, up, down] =
        ["ids", "gates", "x", "dy", "up", "down"].map(|name| fixture.tensor(name));
    let (top_k, experts) = (ids.shape().cols, down.shape().rows / x.shape().cols);
    let (ids, gates) = (ids.values().map(|id| id as i32).collect(), gates.values().collect());
    let mut results = NAMES.map(|name| fixture.tensor(name));
    results[2] =
        HostTensor::from_bytes(results[2].shape().transposed(), results[2].bytes().to_vec()).unwrap();
    (Problem { top_k, experts, ids, gates, x, dy, up, down }, results)
}

#[test]
fn the_reference_agrees_with_pytorch() {
    let (problem, theirs) = fixture();
    judge(&theirs, &problem.exact(), LAYER_ERROR, "PyTorch");
}

/// Each kind that `autograd_forms.py` wrote, and PyTorch's results in the order of [`form::NAMES`].
fn kinds() -> Vec<(&'static str, Form, [Option<HostTensor>; 8])> {
    use Nonlinearity::{ClampedSwiglu, Gated, Plain};
    let (fixture, silu) = (Fixture::autograd_forms(), Clamp::new(1.25).alpha(1.0).offset(0.0));
    let [ids, gates, x, dy] = ["ids", "gates", "x", "dy"].map(|name| fixture.tensor(name));
    let (top_k, hidden) = (ids.shape().cols, x.shape().cols);
    let (ids, gates) = (ids.values().map(|id| id as i32).collect(), gates.values().collect());
    let tokens = Problem { ids, gates, x, dy, ..Problem::new(DType::BF16, 0, top_k, 2, hidden, 0) };

    let read = |(kind, nonlinearity, gate_up, transposed)| {
        let own = |name| {
            Some(format!("{kind}.{name}")).filter(|name| fixture.has(name)).map(|name| fixture.tensor(&name))
        };
        let parameters = ["up", "gate_proj", "down", "up_bias", "down_bias"].map(own);
        let mut config = ExpertsConfig::new(tokens.experts, hidden, 64, DType::BF16);
        (config.nonlinearity, config.gate_up, config.transposed) = (nonlinearity, gate_up, transposed);
        (config.up_bias, config.down_bias) = (parameters[3].is_some(), parameters[4].is_some());
        (kind, Form { config, tokens: tokens.clone(), parameters }, form::NAMES.map(own))
    };
    let all = [
        ("gpt_oss", ClampedSwiglu(Clamp::new(1.25)), GateUp::Interleaved, true),
        ("deepseek_v4", ClampedSwiglu(silu), GateUp::Halves, false),
        ("step3p7", ClampedSwiglu(silu.after_activation(true)), GateUp::Separate, false),
        ("gated_gelu_tanh", Gated(Activation::Gelu), GateUp::Separate, true),
        ("gated_relu", Gated(Activation::Relu), GateUp::Halves, false),
        ("gelu", Plain(Activation::GeluErf), GateUp::Halves, false),
        ("squared_relu", Plain(Activation::SquaredRelu), GateUp::Halves, false),
    ];
    all.map(read).into()
}

/// Both are FP64, so they differ by no more than the stored values' rounding.
#[test]
fn the_reference_agrees_with_pytorch_on_every_kind() {
    for (kind, form, theirs) in kinds() {
        for ((name, ours), theirs) in form::NAMES.into_iter().zip(form.on_cpu(Wanted::ALL)).zip(theirs) {
            let theirs = theirs.as_ref().map(crate::widened).unwrap_or_default();
            let is_near = |(ours, theirs): (&f64, &f64)| (ours - theirs).abs() <= ours.abs() / 256.0 + 1e-6;
            assert!(ours.len() == theirs.len() && ours.iter().zip(&theirs).all(is_near), "{name} of {kind}");
        }
    }
}

mod gpu {
    use fusewire_testkit::Placement;
    use fusewire_testkit::compare::{self, Judge};
    use rayon::prelude::*;

    use super::*;
    use crate::form::Run;
    use crate::problem::Buffers;

    #[test]
    #[ignore = "needs a GPU"]
    fn every_kind_agrees_with_pytorch() {
        kinds().into_par_iter().for_each(|(kind, form, theirs)| {
            for ((name, ours), theirs) in
                form::NAMES.into_iter().zip(form.on_gpu(Run::STACKED).unwrap()).zip(theirs)
            {
                let Some(theirs) = theirs.as_ref().map(crate::widened) else { continue };
                compare::rows_within(&ours.unwrap(), &theirs, LAYER_ERROR)
                    .map(drop)
                    .in_case(format!("{name} of {kind}"));
            }
        });
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_layer_agrees_with_pytorch() {
        let (problem, theirs) = fixture();
        let mut buffers = Buffers::new(&problem, false, Placement::Dense);
        buffers.step(false).unwrap();
        judge(&buffers.results(), &theirs.each_ref().map(crate::widened), LAYER_ERROR, "against PyTorch");
    }
}
