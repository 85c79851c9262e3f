//! The router: its reference against transformers, and its kernels against both.

use fusewire_moe::reference::TokenRouter;
use fusewire_moe::*;
use fusewire_testkit::compare::{self, Judge, assert_refused};
use fusewire_testkit::*;
use proptest::prelude::*;

use crate::widened;

/// A batch, and the gradients that reach its gates and its mean scores.
#[derive(Clone, Debug)]
struct Batch {
    router: Router,
    logits: HostTensor,
    bias: Option<Vec<f32>>,
    dgates: HostTensor,
    dmean_scores: Option<Vec<f32>>,
}

#[derive(Debug, Default, PartialEq)]
struct Results {
    ids: Vec<usize>,
    gates: Vec<f64>,
    dlogits: Vec<f64>,
    counts: Vec<i32>,
    mean_scores: Vec<f64>,
}

impl Batch {
    fn random(router: Router, dtype: DType, tokens: usize, experts: usize, biased: bool) -> Self {
        let floats = |seed, size: f32| {
            normal(Shape::new(DType::F32, 1, experts), seed).values().map(|x| x * size).collect()
        };
        Self {
            router,
            logits: normal(Shape::new(dtype, tokens, experts), 1),
            bias: biased.then(|| floats(2, 0.05)),
            dgates: normal(Shape::new(dtype, tokens, router.top_k()), 3),
            dmean_scores: Some(floats(4, tokens as f32)),
        }
    }

    fn exact(&self) -> Results {
        let Shape { rows: tokens, cols: experts, .. } = self.logits.shape();
        let dshares: Option<Vec<f64>> =
            self.dmean_scores.as_ref().map(|all| all.iter().map(|&d| f64::from(d) / tokens as f64).collect());
        let mut all =
            Results { counts: vec![0; experts], mean_scores: vec![0.0; experts], ..Results::default() };
        for row in 0..tokens {
            let logits: Vec<f32> = self.logits.rows(row..row + 1).values().collect();
            let token = TokenRouter::new(self.router, &logits, self.bias.as_deref()).unwrap();
            all.ids.extend(token.ids());
            all.gates.extend(token.gates());
            all.dlogits.extend(
                token.backward(&widened(&self.dgates.rows(row..row + 1)), dshares.as_deref()).unwrap(),
            );
            token.ids().iter().for_each(|&id| all.counts[id] += 1);
            all.mean_scores
                .iter_mut()
                .zip(token.shares())
                .for_each(|(mean, share)| *mean += share / tokens as f64);
        }
        all
    }

    /// On the GPU, with gates in the type of their gradients.
    fn run<I: ExpertId + From<i8> + cudarc::driver::DeviceRepr + Send + Sync>(
        &self,
        placement: Placement,
    ) -> Result<Results> {
        let (stream, shape) = (gpu(), self.logits.shape());
        let [logits, dgates] =
            [&self.logits, &self.dgates].map(|host| Guarded::new(&stream, host, placement));
        let [mut dlogits, mut gates] =
            [shape, self.dgates.shape()].map(|shape| Guarded::poisoned(&stream, shape, placement));
        let [bias, dmeans] = [&self.bias, &self.dmean_scores]
            .map(|host| host.as_ref().map(|host| Guarded::floats(&stream, host)));
        let [mut means, mut workspace] = [shape.cols, Router::balance_workspace_len(shape.cols)]
            .map(|len| Guarded::floats(&stream, &vec![f32::NAN; len]));
        let pairs = shape.rows * self.router.top_k();
        let mut ids = stream.clone_htod(&vec![I::from(-1); pairs + 1])?;
        let mut counts = stream.clone_htod(&vec![-1; shape.cols])?;

        let router = self.router;
        router.forward(
            &stream,
            logits.view(),
            bias.as_ref().map(Buffer::from),
            &mut ids.slice_mut(..pairs),
            gates.view_mut(),
        )?;
        let chosen = ids.slice(..pairs);
        router.backward(
            &stream,
            logits.view(),
            &chosen,
            dgates.view(),
            dmeans.as_ref().map(Buffer::from),
            dlogits.view_mut(),
        )?;
        router.balance(&stream, logits.view(), &chosen, &mut counts, &mut means, &mut workspace)?;

        workspace.download();
        let mut ids: Vec<i64> = stream.clone_dtoh(&ids)?.into_iter().map(Into::into).collect();
        assert_eq!(ids.pop(), Some(-1));
        Ok(Results {
            ids: ids.into_iter().map(|id| id as usize).collect(),
            gates: widened(&gates.download()),
            dlogits: widened(&dlogits.download()),
            counts: stream.clone_dtoh(&counts)?,
            mean_scores: widened(&means.download()),
        })
    }

    fn check(&self, placement: Placement) {
        let got = match placement {
            Placement::Dense => self.run::<i64>(placement),
            _ => self.run::<i32>(placement),
        };
        let (got, wanted, dtype) = (got.unwrap(), self.exact(), self.logits.shape().dtype);
        let case = format!("{:?} of {}", self.router, self.logits.shape());
        assert!(got.ids == wanted.ids && got.counts == wanted.counts, "other choices in {case}");
        near(&got.gates, &wanted.gates, dtype).in_case(format!("gates in {case}"));
        near(&got.dlogits, &wanted.dlogits, dtype).in_case(format!("dlogits in {case}"));
        near(&got.mean_scores, &wanted.mean_scores, DType::F32).in_case(format!("mean scores in {case}"));
    }
}

/// Within a rounding to `dtype`, and a few roundings to F32 of the largest value.
fn near(got: &[f64], wanted: &[f64], dtype: DType) -> compare::Verdict {
    assert_eq!(got.len(), wanted.len());
    let largest = wanted.iter().fold(0.0, |largest: f64, value| largest.max(value.abs()));
    got.iter().zip(wanted).enumerate().try_for_each(|(index, (&got, &wanted))| {
        compare::sum_within_bound(got as f32, dtype, wanted, largest, 16, 0.0)
            .map_err(|error| format!("{index} {error}"))
    })
}

fn deepseek_v3() -> Router {
    Router::sigmoid(8).renormalize(true).scale(2.5).group_limit(8, 4)
}

/// Holds what `compute` gives against the file that `routers.py` wrote.
fn check_against_transformers(compute: impl Fn(&Batch) -> Results) {
    let fixture = Fixture::routers();
    for (model, router) in [
        ("qwen3", Router::softmax(8).renormalize(true)),
        ("qwen3_unnormalized", Router::softmax(8)),
        ("mixtral", Router::softmax(2).renormalize(true)),
        ("deepseek_v3", deepseek_v3()),
        ("gpt_oss", Router::softmax_after_top_k(4)),
    ] {
        let theirs = |name: &str| fixture.tensor(&format!("{model}.{name}"));
        let (logits, biased) = (theirs("logits"), router == deepseek_v3());
        let Shape { rows: tokens, cols: experts, .. } = logits.shape();
        let bias = biased.then(|| theirs("bias").values().collect());
        let mut batch = Batch { router, logits, bias, dgates: theirs("dgates"), dmean_scores: None };

        // DeepSeek's choices come in no order, so each of ours looks for its place among them.
        let first = compute(&batch);
        let in_our_order = |tensor: HostTensor| {
            let ids = theirs("ids");
            HostTensor::from_fn(tensor.shape(), |token, choice| {
                let id = first.ids[token * router.top_k() + choice] as f32;
                let place = (0..router.top_k()).find(|&place| ids.get(token, place) == id);
                tensor.get(
                    token,
                    place.unwrap_or_else(|| panic!("{model} did not choose {id} for token {token}")),
                )
            })
        };
        near(&first.gates, &widened(&in_our_order(theirs("gates"))), DType::F32).in_case(model);
        batch.dgates = in_our_order(theirs("dgates"));
        if !biased {
            let weights: Vec<f32> =
                first.counts.iter().map(|&count| (experts as i32 * count) as f32 / tokens as f32).collect();
            let loss =
                weights.iter().zip(&first.mean_scores).map(|(&weight, mean)| f64::from(weight) * mean).sum();
            near(&[loss], &widened(&theirs("balancing_loss")), DType::F32).in_case(model);
            batch.dmean_scores = Some(weights);
        }
        near(&compute(&batch).dlogits, &widened(&theirs("dlogits")), DType::F32).in_case(model);
    }
}

/// Every combination of the options, for at least 8 experts in a multiple of 4.
fn every_router() -> impl Iterator<Item = Router> {
    let scorings = [Router::softmax(3), Router::sigmoid(3)].into_iter();
    let gates = scorings.flat_map(|router| [router.scale(0.7), router.renormalize(true)]);
    gates.flat_map(|router| [router, router.group_limit(4, 2)])
}

#[test]
fn the_reference_agrees_with_transformers() {
    check_against_transformers(Batch::exact);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_gradient_is_the_slope(kind in 0..8usize, expert in 0..8usize, seed: u64) {
        let router = every_router().nth(kind).unwrap();
        let [logits, dgates, dshares] = [(8, 1), (3, 2), (8, 3)].map(|(len, salt)| normal(Shape::new(DType::F16, 1, len), seed ^ salt));
        let moved = |step: f32| {
            let mut logits: Vec<f32> = logits.values().collect();
            logits[expert] += step;
            TokenRouter::new(router, &logits, None).unwrap()
        };
        let (dgates, dshares, step) = (widened(&dgates), widened(&dshares), 1.0 / 4096.0);
        let loss = |token: TokenRouter| crate::dot(&token.gates(), &dgates) + crate::dot(&token.shares(), &dshares);
        prop_assume!(moved(step).ids() == moved(-step).ids());
        let slope = (loss(moved(step)) - loss(moved(-step))) / f64::from(2.0 * step);
        prop_assert!((moved(0.0).backward(&dgates, Some(&dshares)).unwrap()[expert] - slope).abs() < 1e-6);
    }
}

#[test]
fn ties_go_to_the_lower_id_and_nan_comes_first() {
    let ids = |router, logits: &[f32]| TokenRouter::new(router, logits, None).unwrap().ids().to_vec();
    assert_eq!(ids(Router::softmax(4), &[-0.0, 1.0, 0.0, f32::NAN, 1.0]), [3, 1, 4, 0]);
    assert_eq!(ids(Router::sigmoid(2).group_limit(3, 1), &[9.0, -9.0, 1.0, 2.0, 2.0, 1.0]), [3, 2]);
}

#[test]
fn options_that_leave_no_choice_are_refused() {
    let route = |router, experts| TokenRouter::new(router, &vec![0.0; experts], None);
    assert_refused(route(Router::softmax(0), 8), "top_k", Rule::Value);
    assert_refused(route(Router::softmax(9), 8), "top_k", Rule::Value);
    assert_refused(route(Router::softmax(33), 64), "top_k", Rule::Limit);
    assert_refused(route(Router::softmax(1), 1025), "logits", Rule::Limit);
    for (groups, kept) in [(0, 0), (3, 2), (8, 8), (4, 1), (4, 5)] {
        assert_refused(route(Router::sigmoid(3).group_limit(groups, kept), 8), "group_limit", Rule::Value);
    }
    assert_refused(TokenRouter::new(Router::sigmoid(1), &[0.0; 8], Some(&[0.0; 7])), "bias", Rule::Shape);
}

mod gpu {
    use rayon::prelude::*;

    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn the_router_agrees_with_transformers() {
        check_against_transformers(|batch| batch.run::<i64>(Placement::Dense).unwrap());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn every_option_agrees_with_the_reference() {
        for (index, router) in every_router().enumerate() {
            for biased in [false, true] {
                Batch::random(router, DType::WIDE[index % 3], 37, 60, biased)
                    .check(Placement::ALL[(index + 1) % 3]);
            }
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn few_and_many_tokens_experts_and_choices() {
        [
            (Router::softmax(1), 5, 1),
            (Router::softmax(2), 0, 8),
            (Router::sigmoid(32), 3, 32),
            (Router::softmax_after_top_k(8), 2500, 129),
            (deepseek_v3(), 9, 384),
            (Router::sigmoid(32).group_limit(32, 1), 9, 1024),
        ]
        .into_par_iter()
        .for_each(|(router, tokens, experts)| {
            Batch::random(router, DType::BF16, tokens, experts, experts > 256).check(Placement::Strided);
        });
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn ties_infinities_and_nan_give_the_references_ids() -> Result<()> {
        let special = [0.0, -0.0, 1.0, f32::NEG_INFINITY, f32::INFINITY, f32::NAN];
        let dice = random_bytes(Shape::new(DType::E4M3, 40, 60), 0);
        for router in every_router() {
            let mut batch = Batch::random(router, DType::F32, 40, 60, false);
            // The first rows are one value throughout, and the rest draw from more and more of them.
            batch.logits = HostTensor::from_fn(batch.logits.shape(), |row, col| {
                special.get(row).copied().unwrap_or(special[dice.code(row, col) as usize % (row / 6).max(1)])
            });
            let (got, wanted) = (batch.run::<i32>(Placement::Dense)?, batch.exact());
            assert_eq!(got.ids, wanted.ids, "{router:?}");
            near(&got.gates, &wanted.gates, DType::F32).in_case(format!("{router:?}"));
        }
        Ok(())
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_token_has_the_same_bits_in_any_batch() -> Result<()> {
        let batch = Batch { dmean_scores: None, ..Batch::random(deepseek_v3(), DType::F32, 8192, 256, true) };
        let all = batch.run::<i32>(Placement::Dense)?;
        assert!(all == batch.run::<i32>(Placement::Dense)?);
        for rows in [0..1, 4099..4100, 7001..8192] {
            let (logits, dgates) = (batch.logits.rows(rows.clone()), batch.dgates.rows(rows.clone()));
            let few = Batch { logits, dgates, ..batch.clone() }.run::<i64>(Placement::Shifted)?;
            let of = |width: usize| rows.start * width..rows.end * width;
            assert!(
                few.ids == all.ids[of(8)]
                    && few.gates == all.gates[of(8)]
                    && few.dlogits == all.dlogits[of(256)]
            );
        }
        Ok(())
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn ids_of_no_expert_are_left_out_and_wrong_shapes_refused() -> Result<()> {
        let (stream, router) = (gpu(), Router::sigmoid(3));
        let zeros = |cols| DeviceTensor::zeros(&stream, Shape::new(DType::F32, 1, cols));
        let (logits, dgates) = (zeros(4)?, Guarded::floats(&stream, &[f32::NAN, 4.0, f32::NAN]));
        let (mut ids, mut dlogits) =
            (stream.clone_htod(&[-1, 2, 1_i64 << 32])?, Guarded::floats(&stream, &[7.0; 4]));
        router.backward(&stream, logits.view(), &ids, dgates.view(), None, dlogits.view_mut())?;
        assert_eq!(dlogits.values(), [0.0, 0.0, 1.0, 0.0]);

        assert_refused(
            router.forward(&stream, logits.view(), None, &mut ids, zeros(2)?.view_mut()),
            "gates",
            Rule::Shape,
        );
        let refused =
            Router::sigmoid(2).forward(&stream, logits.view(), None, &mut ids, zeros(2)?.view_mut());
        assert_refused(refused, "ids", Rule::Shape);
        let refused =
            router.backward(&stream, logits.view(), &ids, dgates.view(), None, zeros(5)?.view_mut());
        assert_refused(refused, "dlogits", Rule::Shape);
        Ok(())
    }
}
