//! Every transpose and cast in the Transformer Engine fixture, from the references and from the GPU.

use fusewire_testkit::compare::{self, Judge};
use fusewire_testkit::{Fixture, block_of};
use fusewire_transpose::*;

use crate::recipe::{Outcome, Recipe, Scale};

pub type Run<'a> = &'a dyn Fn(&Recipe, &HostTensor, Option<&HostTensor>) -> Outcome;

const DIRECTIONS: [(Direction, &str); 2] = [(Direction::Rowwise, ""), (Direction::Columnwise, "_t")];

pub fn per_tensor_casts(run: Run) {
    let fixture = Fixture::load();
    for source in ["x", "special"] {
        for (dtype, suffix) in [(DType::E4M3, "e4m3"), (DType::E5M2, "e5m2")] {
            let recipe =
                Recipe { scale: Scale::Given(fixture.scale()), ..Recipe::new(dtype, Scaling::PerTensor) };
            let (got, name) =
                (run(&recipe, &fixture.tensor(source), None), format!("cast_transpose.{source}.{suffix}"));
            for (direction, t) in DIRECTIONS {
                let part = got.out.part(direction).unwrap();
                compare::identical(&part.data, &fixture.tensor(&format!("{name}.data{t}"))).in_case(&name);
                assert_eq!(part.scale_inv, Some(fixture.tensor(&format!("{name}.scale_inv"))));
            }
            assert_eq!(got.amax, [fixture.tensor(&format!("{name}.amax")).get(0, 0)], "{name}");
        }
    }
}

pub fn fused_gradients(run: Run) {
    use Activation::*;
    let fixture = Fixture::load();
    let [x, z, gated] = ["x", "z", "gated"].map(|name| fixture.tensor(name));
    let plain = [
        ("dbias_dgelu", Gelu),
        ("dbias_dsilu", Silu),
        ("dbias_dqgelu", QuickGelu),
        ("dbias_drelu", Relu),
        ("dbias_dsrelu", SquaredRelu),
    ];
    let gates = [
        ("dgeglu", Gelu),
        ("dswiglu", Silu),
        ("dqgeglu", QuickGelu),
        ("dreglu", Relu),
        ("dsreglu", SquaredRelu),
    ];
    let mut cases = vec![("dbias", None, false, &x, None)];
    cases.extend(plain.map(|(name, f)| (name, Some(Nonlinearity::Plain(f)), f.is_smooth(), &z, Some(&x))));
    cases
        .extend(gates.map(|(name, f)| (name, Some(Nonlinearity::Gated(f)), f.is_smooth(), &gated, Some(&x))));

    for (name, nonlinearity, smooth, input, dy) in cases {
        let (scale, dbias) = (Scale::Given(fixture.scale()), name.starts_with("dbias"));
        let recipe = Recipe { scale, nonlinearity, dbias, ..Recipe::new(DType::E4M3, Scaling::PerTensor) };
        let got = run(&recipe, input, dy);
        let [rowwise, columnwise] = DIRECTIONS.map(|(direction, _)| &got.out.part(direction).unwrap().data);
        let (data, amax) =
            (fixture.tensor(&format!("{name}.data")), fixture.tensor(&format!("{name}.amax")).get(0, 0));
        if smooth {
            compare::close(rowwise, &data, 0.001).in_case(name);
            compare::close_scalar(got.amax[0], amax).in_case(name);
        } else {
            compare::identical(rowwise, &data).in_case(name);
            assert_eq!(got.amax, [amax], "{name}");
        }
        assert_eq!(columnwise, &reference::transpose(rowwise).unwrap(), "{name}");
        if let Some(dbias) = got.dbias {
            compare::close(&dbias, &fixture.tensor(&format!("{name}.dbias")), 0.02).in_case(name);
        }
    }
}

pub fn block_casts(run: Run) {
    let fixture = Fixture::load();
    let x = fixture.tensor("x");
    for (scaling, scheme) in [(Scaling::Block1x128, "block_1x128"), (Scaling::Block128x128, "block_128x128")]
    {
        for (power_of_two, name) in [(None, format!("{scheme}.pow2")), (Some(false), scheme.to_owned())] {
            let got = run(&Recipe { power_of_two, ..Recipe::new(DType::E4M3, scaling) }, &x, None);
            for (direction, t) in DIRECTIONS {
                let part = got.out.part(direction).unwrap();
                compare::identical(&part.data, &fixture.tensor(&format!("{name}.data{t}"))).in_case(&name);

                let (ours, theirs) =
                    (part.scale_inv.as_ref().unwrap(), fixture.tensor(&format!("{name}.scale_inv{t}")));
                assert_eq!(ours.shape(), theirs.shape());
                let Shape { rows, cols, .. } = part.data.shape();
                let used = if scaling == Scaling::Block1x128 { rows } else { cols.div_ceil(128) };
                let [ours, theirs] =
                    [ours, &theirs].map(|scales| block_of(scales, 0..scales.shape().rows, 0..used));
                compare::identical(&ours, &theirs).in_case(&name);
            }
        }
    }
}

#[test]
fn the_reference_matches_per_tensor_casts() {
    per_tensor_casts(&Recipe::on_cpu);
}

#[test]
fn the_reference_matches_fused_gradients() {
    fused_gradients(&Recipe::on_cpu);
}

#[test]
fn the_reference_matches_block_casts() {
    block_casts(&Recipe::on_cpu);
}
