//! The layer on the CPU, in FP64. It needs no CUDA, and is the specification of the kernels.

use fusewire_core::{HostTensor, Result, Shape, Shaped, ensure};

use crate::{ExpertId, checks, routing};

/// What a [`Routing`](crate::Routing) holds after its update.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Routing {
    /// The choices of each token.
    pub top_k: usize,
    /// The rows of each expert.
    pub sizes: Vec<usize>,
    /// The row of each choice, or -1.
    pub choice_rows: Vec<i32>,
    /// The token of each row, or -1.
    pub row_tokens: Vec<i32>,
    /// The gate of each row, or 0.
    pub row_gates: Vec<f32>,
    /// Whether an id was neither an expert's nor -1.
    pub fault: bool,
}

impl Routing {
    /// Sorts `ids` and `gates`, which are `[tokens, top_k]`.
    pub fn new(ids: &[i32], gates: &[f32], top_k: usize, experts: usize) -> Result<Self> {
        let pairs = routing::check(ids.len().checked_div(top_k).unwrap_or(0), top_k, experts)?;
        for (name, len) in [("ids", ids.len()), ("gates", gates.len())] {
            ensure!(len == pairs, Shape, name, "has {len} elements, but whole tokens have {pairs}");
        }
        let is_expert = |id: i32| (0..experts as i32).contains(&id);
        let mut order: Vec<usize> = (0..pairs).filter(|&pair| is_expert(ids[pair])).collect();
        order.sort_by_key(|&pair| ids[pair]);

        let (mut sizes, mut rows) = (vec![0; experts], vec![-1; pairs]);
        let (mut row_tokens, mut row_gates) = (rows.clone(), vec![0.0; pairs]);
        for (row, pair) in order.into_iter().enumerate() {
            sizes[ids[pair] as usize] += 1;
            (rows[pair], row_tokens[row], row_gates[row]) = (row as i32, (pair / top_k) as i32, gates[pair]);
        }
        let fault = ids.iter().any(|&id| id != -1 && !is_expert(id));
        Ok(Self { top_k, sizes, choice_rows: rows, row_tokens, row_gates, fault })
    }

    /// As [`Routing::update_from`](crate::Routing::update_from): `gates` is `[tokens, top_k]`.
    pub fn from_router<I: ExpertId>(ids: &[I], gates: &HostTensor, experts: usize) -> Result<Self> {
        let Shape { rows: tokens, cols: top_k, .. } = gates.shape();
        checks::gates("gates", gates.shape(), tokens, top_k)?;
        checks::choices("ids", ids.len(), tokens, top_k)?;
        // An id that does not fit is no expert's, and neither is the largest that does.
        let ids: Vec<i32> = ids.iter().map(|&id| i32::try_from(id.into()).unwrap_or(i32::MAX)).collect();
        Self::new(&ids, &Vec::from_iter(gates.values()), top_k, experts)
    }

    /// [`dispatch`](crate::dispatch).
    pub fn dispatch(&self, x: &HostTensor, out: &mut HostTensor) -> Result<()> {
        checks::dispatch(x.shape(), out.shape(), self.tokens(), self.top_k)?;
        for (token, row) in
            (0..self.tokens()).flat_map(|token| self.rows_of(token).map(move |row| (token, row)))
        {
            out.row_bytes_mut(row..row + 1).copy_from_slice(x.row_bytes(token..token + 1));
        }
        Ok(())
    }

    /// [`Combine`](crate::Combine), bit for bit.
    pub fn combine(&self, y: &HostTensor, gated: bool) -> Result<HostTensor> {
        let gate = |row: usize| if gated { self.row_gates[row] } else { 1.0 };
        Ok(HostTensor::from_fn(checks::rows(y.shape(), self.tokens(), self.top_k)?, |token, col| {
            self.rows_of(token).fold(0.0, |sum: f32, row| gate(row).mul_add(y.get(row, col), sum))
        }))
    }

    fn tokens(&self) -> usize {
        self.choice_rows.len() / self.top_k
    }

    fn rows_of(&self, token: usize) -> impl Iterator<Item = usize> {
        self.choice_rows[token * self.top_k..][..self.top_k]
            .iter()
            .filter_map(|&row| usize::try_from(row).ok())
    }
}

/// One expert. A layer's output for a token is the sum of [`forward`](Self::forward) over its choices, and each of
/// its gradients is a sum of [`backward`](Self::backward).
#[derive(Clone, Debug)]
pub struct Expert {
    hidden: usize,
    inner: usize,
    up: Vec<f64>,
    down: Vec<f64>,
}

/// The gradients that come from one choice of one token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ChoiceGradients {
    /// Of the token.
    pub dx: Vec<f64>,
    /// Of the gate.
    pub dgate: f64,
    /// Of `up(x)`. Its outer product with `x` is the gradient of `up`.
    pub dproduct: Vec<f64>,
    /// The gated units. The outer product of `dy` with them is the gradient of `down`.
    pub units: Vec<f64>,
}

impl Expert {
    /// An expert from its own `[2 * inner, hidden]` and `[hidden, inner]` weights.
    pub fn new(up: &HostTensor, down: &HostTensor) -> Result<Self> {
        let (hidden, inner) = checks::stacks(up.shape(), down.shape(), 1)?;
        Ok(Self { hidden, inner, up: values(up), down: values(down) })
    }

    /// `gate * down(silu(a) * b)`, where `[a, b] = up(x)`. `x` has `hidden` values.
    pub fn forward(&self, x: &[f64], gate: f64) -> Result<Vec<f64>> {
        self.check("x", x)?;
        let units: Vec<f64> = self.pairs(x).map(|(a, b)| gate * a * sigmoid(a) * b).collect();
        Ok(times(&self.down, self.hidden, &units))
    }

    /// The gradients of `dy · forward(x, gate)`. `dy` is like `x`.
    pub fn backward(&self, x: &[f64], gate: f64, dy: &[f64]) -> Result<ChoiceGradients> {
        self.check("x", x)?;
        self.check("dy", dy)?;
        let (mut dgate, mut da, mut db, mut units) = (0.0, Vec::new(), Vec::new(), Vec::new());
        for ((a, b), dunit) in self.pairs(x).zip(transposed_times(&self.down, self.inner, dy)) {
            let (silu, slope) = (a * sigmoid(a), sigmoid(a) * (1.0 + a * sigmoid(-a)));
            dgate += dunit * silu * b;
            da.push(gate * dunit * slope * b);
            db.push(gate * dunit * silu);
            units.push(gate * silu * b);
        }
        let dproduct = [da, db].concat();
        Ok(ChoiceGradients { dx: transposed_times(&self.up, self.hidden, &dproduct), dgate, dproduct, units })
    }

    fn check(&self, argument: &'static str, token: &[f64]) -> Result<()> {
        ensure!(
            token.len() == self.hidden,
            Shape,
            argument,
            "has {} values, but needs {}",
            token.len(),
            self.hidden
        );
        Ok(())
    }

    fn pairs(&self, x: &[f64]) -> impl Iterator<Item = (f64, f64)> {
        let mut a = times(&self.up, 2 * self.inner, x);
        let b = a.split_off(self.inner);
        a.into_iter().zip(b)
    }
}

/// A layer's output and all its gradients, each row after row.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// `[tokens, hidden]`.
    pub y: Vec<f64>,
    /// `[tokens, hidden]`.
    pub dx: Vec<f64>,
    /// `[tokens, top_k]`.
    pub dgates: Vec<f64>,
    /// Like `up`.
    pub dup: Vec<f64>,
    /// Like `down`.
    pub ddown: Vec<f64>,
}

impl Step {
    /// [`Layer::forward`](crate::Layer::forward) and [`Layer::backward`](crate::Layer::backward), with no rounding.
    pub fn new(
        routing: &Routing,
        up: &HostTensor,
        down: &HostTensor,
        x: &HostTensor,
        dy: &HostTensor,
    ) -> Result<Self> {
        let (hidden, inner) = checks::stacks(up.shape(), down.shape(), routing.sizes.len())?;
        x.shape().must_be("x", Shape::new(x.shape().dtype, routing.tokens(), hidden))?;
        dy.shape().must_be("dy", x.shape())?;
        let zeros = |like: &HostTensor| vec![0.0; like.shape().rows * like.shape().cols];
        let mut step =
            Self { y: zeros(x), dx: zeros(x), dgates: Vec::new(), dup: zeros(up), ddown: zeros(down) };

        let mut row_dgates = Vec::new();
        for (index, &size) in routing.sizes.iter().enumerate() {
            let own = |stack: &HostTensor, rows: usize| stack.rows(index * rows..(index + 1) * rows);
            let expert = Expert::new(&own(up, 2 * inner), &own(down, hidden))?;
            for row in row_dgates.len()..row_dgates.len() + size {
                let (token, gate) = (routing.row_tokens[row] as usize, routing.row_gates[row].into());
                let [x, dy] = [x, dy].map(|tokens| values(&tokens.rows(token..token + 1)));
                let gradients = expert.backward(&x, gate, &dy)?;
                add_outer(&mut step.y[token * hidden..], &[1.0], &expert.forward(&x, gate)?);
                add_outer(&mut step.dx[token * hidden..], &[1.0], &gradients.dx);
                add_outer(&mut step.dup[index * expert.up.len()..], &gradients.dproduct, &x);
                add_outer(&mut step.ddown[index * expert.down.len()..], &dy, &gradients.units);
                row_dgates.push(gradients.dgate);
            }
        }
        step.dgates = routing
            .choice_rows
            .iter()
            .map(|&row| usize::try_from(row).map_or(0.0, |row| row_dgates[row]))
            .collect();
        Ok(step)
    }
}

fn values(tensor: &HostTensor) -> Vec<f64> {
    tensor.values().map(f64::from).collect()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn times(matrix: &[f64], rows: usize, x: &[f64]) -> Vec<f64> {
    (0..rows).map(|row| matrix[row * x.len()..].iter().zip(x).map(|(m, x)| m * x).sum()).collect()
}

fn transposed_times(matrix: &[f64], cols: usize, y: &[f64]) -> Vec<f64> {
    let mut sums = vec![0.0; cols];
    y.iter().enumerate().for_each(|(row, &y)| add_outer(&mut sums, &[y], &matrix[row * cols..][..cols]));
    sums
}

/// Adds `column * row` to the matrix at the start of `sums`.
fn add_outer(sums: &mut [f64], column: &[f64], row: &[f64]) {
    for (index, factor) in column.iter().enumerate() {
        sums[index * row.len()..].iter_mut().zip(row).for_each(|(sum, value)| *sum += factor * value);
    }
}
