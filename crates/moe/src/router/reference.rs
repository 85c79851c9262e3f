//! The router on the CPU, in FP64.

use std::cmp::Ordering;

use fusewire_core::{Result, ensure};

use super::{Router, Scoring, each_expert};

/// What a [`Router`] makes of one token.
#[derive(Clone, Debug)]
pub struct TokenRouter {
    router: Router,
    logits: Vec<f64>,
    ids: Vec<usize>,
}

impl TokenRouter {
    /// Chooses among the experts of `logits`.
    pub fn new(router: Router, logits: &[f32], bias: Option<&[f32]>) -> Result<Self> {
        router.check_experts(logits.len())?;
        bias.map_or(Ok(()), |bias| each_expert("bias", bias.len(), logits.len()))?;
        let token =
            Self { router, logits: logits.iter().map(|&logit| logit.into()).collect(), ids: Vec::new() };

        let mut keys = token.logits.clone();
        if bias.is_some() || router.group_limit.is_some() {
            keys = token.scores();
            keys.iter_mut().zip(bias.unwrap_or_default()).for_each(|(key, &bias)| *key += f64::from(bias));
        }
        let mut ids = best_first(&keys);
        if let Some((groups, kept)) = router.group_limit {
            let size = keys.len() / groups;
            let two_best = |group: &[f64]| best_first(group)[..2].iter().map(|&member| group[member]).sum();
            let groups = best_first(&keys.chunks(size).map(two_best).collect::<Vec<f64>>());
            ids.retain(|id| groups[..kept].contains(&(id / size)));
        }
        ids.truncate(router.top_k);
        Ok(Self { ids, ..token })
    }

    /// The chosen experts, best first.
    pub fn ids(&self) -> &[usize] {
        &self.ids
    }

    /// The gate of each choice.
    pub fn gates(&self) -> Vec<f64> {
        let scores = self.scores();
        let gates = match self.router.renormalize {
            true => self.shares_among(&self.ids),
            false => self.ids.iter().map(|&id| scores[id]).collect(),
        };
        gates.iter().map(|gate| gate * f64::from(self.router.scale)).collect()
    }

    /// Each expert's score over the sum of all. [`Router::balance`] gives their mean over the tokens.
    pub fn shares(&self) -> Vec<f64> {
        self.shares_among(&self.experts())
    }

    /// The gradient of the logits, given those of the gates and of the [`shares`](Self::shares).
    pub fn backward(&self, dgates: &[f64], dshares: Option<&[f64]>) -> Result<Vec<f64>> {
        let (top_k, experts) = (self.ids.len(), self.experts());
        ensure!(
            dgates.len() == top_k,
            Shape,
            "dgates",
            "has {} elements, but top_k is {top_k}",
            dgates.len()
        );
        let dunscaled: Vec<f64> = dgates.iter().map(|dgate| dgate * f64::from(self.router.scale)).collect();
        let mut dlogits = vec![0.0; experts.len()];
        if self.router.renormalize {
            self.add_through_shares(&self.ids, &dunscaled, &mut dlogits);
        } else {
            let mut dscores = dlogits.clone();
            self.ids.iter().zip(dunscaled).for_each(|(&id, dscore)| dscores[id] = dscore);
            match self.router.scoring {
                Scoring::Softmax => self.add_through_shares(&experts, &dscores, &mut dlogits),
                Scoring::Sigmoid => {
                    dlogits = self.scores().iter().zip(dscores).map(|(s, ds)| ds * s * (1.0 - s)).collect();
                }
            }
        }
        if let Some(dshares) = dshares {
            each_expert("dshares", dshares.len(), experts.len())?;
            self.add_through_shares(&experts, dshares, &mut dlogits);
        }
        Ok(dlogits)
    }

    fn experts(&self) -> Vec<usize> {
        (0..self.logits.len()).collect()
    }

    fn scores(&self) -> Vec<f64> {
        match self.router.scoring {
            Scoring::Softmax => self.shares(),
            Scoring::Sigmoid => self.logits.iter().map(|&logit| sigmoid(logit)).collect(),
        }
    }

    /// The scores of `experts`, over their sum.
    fn shares_among(&self, experts: &[usize]) -> Vec<f64> {
        let logits = experts.iter().map(|&expert| self.logits[expert]);
        let peak = logits.clone().fold(f64::NEG_INFINITY, f64::max);
        let (scores, floor): (Vec<f64>, f64) = match self.router.scoring {
            Scoring::Softmax => (logits.map(|logit| (logit - peak).exp()).collect(), 0.0),
            Scoring::Sigmoid => (logits.map(sigmoid).collect(), 1e-20),
        };
        let sum = scores.iter().sum::<f64>() + floor;
        scores.iter().map(|score| score / sum).collect()
    }

    /// Adds what the gradient of [`shares_among`](Self::shares_among) gives the logits.
    fn add_through_shares(&self, experts: &[usize], dshares: &[f64], dlogits: &mut [f64]) {
        let shares = self.shares_among(experts);
        let mean: f64 = shares.iter().zip(dshares).map(|(share, dshare)| share * dshare).sum();
        for ((&expert, share), dshare) in experts.iter().zip(shares).zip(dshares) {
            let log_slope = match self.router.scoring {
                Scoring::Softmax => 1.0,
                Scoring::Sigmoid => 1.0 - sigmoid(self.logits[expert]),
            };
            dlogits[expert] += share * log_slope * (dshare - mean);
        }
    }
}

fn sigmoid(logit: f64) -> f64 {
    1.0 / (1.0 + (-logit).exp())
}

/// The indices of `keys`: NaN first, then from the largest down. The sort is stable, so ties go to the lower index.
fn best_first(keys: &[f64]) -> Vec<usize> {
    let compare = |a: f64, b: f64| -> Ordering { b.partial_cmp(&a).unwrap_or(b.is_nan().cmp(&a.is_nan())) };
    let mut order: Vec<usize> = (0..keys.len()).collect();
    order.sort_by(|&a, &b| compare(keys[a], keys[b]));
    order
}
