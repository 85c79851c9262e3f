//! A whole layer, expert by expert.

use fusewire_core::{HostTensor, Result, Shape, Shaped};

use super::matrix::{Matrix, add_scaled};
use super::{Expert, Experts, Routing};
use crate::{ExpertsConfig, checks};

/// [`Layer::forward`](crate::Layer::forward), with no rounding: `[tokens, hidden]`, row after row.
pub fn forward(routing: &Routing, experts: &Experts<'_>, x: &HostTensor) -> Result<Vec<f64>> {
    Ok(Step::with_experts(routing, experts, x, x, Wanted { y: true, ..Wanted::NONE })?.y)
}

/// Which results a [`Step`] computes. Start from a constant, and set the fields that differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Wanted {
    /// The output.
    pub y: bool,
    /// The gradient of the tokens.
    pub dx: bool,
    /// The gradient of the gates.
    pub dgates: bool,
    /// The gradients of the weights.
    pub weights: bool,
    /// The gradients of the biases.
    pub biases: bool,
}

impl Wanted {
    /// Everything.
    pub const ALL: Self = Self { y: true, dx: true, dgates: true, weights: true, biases: true };
    /// Nothing.
    pub const NONE: Self = Self { y: false, dx: false, dgates: false, weights: false, biases: false };
}

/// A layer's output and its gradients, each row after row. One that is not wanted is empty, as is the gradient of
/// something that the experts do not have.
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
    /// Like `gate_proj`.
    pub dgate_proj: Vec<f64>,
    /// Like `down`.
    pub ddown: Vec<f64>,
    /// Like `up_bias`.
    pub dup_bias: Vec<f64>,
    /// Like `down_bias`.
    pub ddown_bias: Vec<f64>,
}

impl Step {
    /// [`with_experts`](Self::with_experts), for everything of plain SwiGLU experts.
    pub fn new(
        routing: &Routing,
        up: &HostTensor,
        down: &HostTensor,
        x: &HostTensor,
        dy: &HostTensor,
    ) -> Result<Self> {
        Self::with_experts(routing, &Experts::new(up, down), x, dy, Wanted::ALL)
    }

    /// [`Layer::forward`](crate::Layer::forward) and [`Layer::backward`](crate::Layer::backward), with no rounding. It
    /// skips the products that nothing `wanted` needs.
    pub fn with_experts(
        routing: &Routing,
        experts: &Experts<'_>,
        x: &HostTensor,
        dy: &HostTensor,
        wanted: Wanted,
    ) -> Result<Self> {
        let config = experts.config(routing.sizes.len())?;
        let tokens = Shape::new(x.shape().dtype, routing.tokens(), config.hidden);
        checks::layer_tokens([("x", x.shape()), ("dy", dy.shape())], tokens)?;

        let (mut step, mut row_dgates, mut start) = (Self::zeros(&config, tokens, wanted), Vec::new(), 0);
        for (index, &size) in routing.sizes.iter().enumerate().filter(|&(_, &size)| size > 0) {
            let rows = Rows {
                index,
                tokens: routing.row_tokens[start..][..size].iter().map(|&token| token as usize).collect(),
                gates: routing.row_gates[start..][..size].iter().map(|&gate| gate.into()).collect(),
            };
            row_dgates.extend(step.add(
                &Expert::among(experts, config, index),
                &config,
                &rows,
                [x, dy],
                wanted,
            ));
            start += size;
        }
        if wanted.dgates {
            let of_choice = |&row: &i32| usize::try_from(row).map_or(0.0, |row| row_dgates[row]);
            step.dgates = routing.choice_rows.iter().map(of_choice).collect();
        }
        Ok(step)
    }

    fn zeros(config: &ExpertsConfig, tokens: Shape, wanted: Wanted) -> Self {
        let zeros = |is_wanted: bool, len: usize| vec![0.0; if is_wanted { len } else { 0 }];
        let like = |is_wanted: bool, shape: Shape| zeros(is_wanted, shape.rows * shape.cols);
        Self {
            y: like(wanted.y, tokens),
            dx: like(wanted.dx, tokens),
            dgates: Vec::new(),
            dup: like(wanted.weights, config.up_shape()),
            dgate_proj: like(wanted.weights && config.is_separate(), config.up_shape()),
            ddown: like(wanted.weights, config.down_shape()),
            dup_bias: zeros(wanted.biases && config.up_bias, config.count * config.width()),
            ddown_bias: zeros(wanted.biases && config.down_bias, config.count * config.hidden),
        }
    }

    /// Adds what comes of one expert, and returns the gradients of its rows' gates.
    fn add(
        &mut self,
        expert: &Expert,
        config: &ExpertsConfig,
        rows: &Rows,
        [x, dy]: [&HostTensor; 2],
        wanted: Wanted,
    ) -> Vec<f64> {
        let (x, gates) = (rows.gather(x), &rows.gates);
        let product = expert.product(&x);
        let units = expert.units(&product, gates);
        if wanted.y {
            rows.scatter(&expert.output(&units, gates), &mut self.y);
        }
        if (Wanted { y: false, ..wanted }) == Wanted::NONE {
            return Vec::new();
        }

        let dy = rows.gather(dy);
        let (dproduct, dgates) = expert.dproduct_and_dgates(&product, gates, &dy);
        if wanted.dx {
            rows.scatter(&expert.dx(&dproduct), &mut self.dx);
        }
        if wanted.weights {
            let wgrad = |dout: Matrix, input: &Matrix| {
                if config.transposed { dout.times(input).transposed() } else { dout.times(input) }
            };
            let mut dfeatures = dproduct.transposed();
            if config.is_separate() {
                rows.put(&wgrad(dfeatures.rows(0..config.inner), &x), &mut self.dgate_proj);
                dfeatures = dfeatures.rows(config.inner..config.width());
            }
            rows.put(&wgrad(dfeatures, &x), &mut self.dup);
            rows.put(&wgrad(dy.transposed(), &units), &mut self.ddown);
        }
        if wanted.biases && config.up_bias {
            rows.put(&Matrix::of_row(&vec![1.0; gates.len()]).times(&dproduct), &mut self.dup_bias);
        }
        if wanted.biases && config.down_bias {
            rows.put(&Matrix::of_row(gates).times(&dy), &mut self.ddown_bias);
        }
        dgates
    }
}

/// The choices that fell on the expert with this index.
struct Rows {
    index: usize,
    tokens: Vec<usize>,
    gates: Vec<f64>,
}

impl Rows {
    fn gather(&self, all: &HostTensor) -> Matrix {
        Matrix::gather(all, self.tokens.iter().copied())
    }

    /// Adds each row to that of its token.
    fn scatter(&self, rows: &Matrix, all: &mut [f64]) {
        for (row, token) in self.tokens.iter().enumerate() {
            add_scaled(&mut all[token * rows.cols..], 1.0, rows.row(row));
        }
    }

    /// Puts the expert's own matrix in its place in a stack.
    fn put(&self, own: &Matrix, stack: &mut [f64]) {
        stack[self.index * own.values.len()..][..own.values.len()].copy_from_slice(&own.values);
    }
}
