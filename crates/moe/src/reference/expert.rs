//! One expert, on the tokens that chose it.

use fusewire_core::reference::Unit;
use fusewire_core::{HostTensor, Result, Shaped, ensure};

use super::Experts;
use super::matrix::{Matrix, add_scaled, dot};
use crate::ExpertsConfig;

/// One expert. A layer's output for a token is the sum of [`forward`](Self::forward) over its choices, and each of
/// its gradients is a sum of [`backward`](Self::backward).
#[derive(Clone, Debug)]
pub struct Expert {
    config: ExpertsConfig,
    /// Both are `[out, in]`. A gate projection of its own has joined `up`, as its upper half.
    up: Matrix,
    down: Matrix,
    /// Empty where there is none.
    up_bias: Vec<f64>,
    down_bias: Vec<f64>,
}

/// The gradients that come from one choice of one token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ChoiceGradients {
    /// Of the token.
    pub dx: Vec<f64>,
    /// Of the gate.
    pub dgate: f64,
    /// Of `up(x)` and of its bias. Its outer product with `x` is the gradient of `up`.
    pub dproduct: Vec<f64>,
    /// The gated units. The outer product of `dy` with them is the gradient of `down`.
    pub units: Vec<f64>,
}

impl Expert {
    /// A SwiGLU expert from its own `[2 * inner, hidden]` and `[hidden, inner]` weights.
    pub fn new(up: &HostTensor, down: &HostTensor) -> Result<Self> {
        Self::of(&Experts::new(up, down))
    }

    /// An expert of any form, from a description of it alone.
    pub fn of(expert: &Experts<'_>) -> Result<Self> {
        Ok(Self::among(expert, expert.config(1)?, 0))
    }

    pub(super) fn among(experts: &Experts<'_>, config: ExpertsConfig, index: usize) -> Self {
        let own = |stack: &HostTensor| {
            let rows = stack.shape().rows / config.count;
            Matrix::gather(stack, index * rows..(index + 1) * rows)
        };
        let weights = |stack| if config.transposed { own(stack).transposed() } else { own(stack) };
        let bias = |biases: Option<&HostTensor>| biases.map(|biases| own(biases).values).unwrap_or_default();
        let up = match experts.gate_proj {
            Some(gate_proj) => weights(gate_proj).above(weights(experts.up)),
            None => weights(experts.up),
        };
        let down = weights(experts.down);
        Self { config, up, down, up_bias: bias(experts.up_bias), down_bias: bias(experts.down_bias) }
    }

    /// `gate * (down(nonlinearity(up(x) + up_bias)) + down_bias)`. `x` has `hidden` values.
    pub fn forward(&self, x: &[f64], gate: f64) -> Result<Vec<f64>> {
        let product = self.product(&self.token("x", x)?);
        Ok(self.output(&self.units(&product, &[gate]), &[gate]).values)
    }

    /// The gradients of `dy · forward(x, gate)`. `dy` is like `x`.
    pub fn backward(&self, x: &[f64], gate: f64, dy: &[f64]) -> Result<ChoiceGradients> {
        let product = self.product(&self.token("x", x)?);
        let (dproduct, dgates) = self.dproduct_and_dgates(&product, &[gate], &self.token("dy", dy)?);
        let (dx, units) = (self.dx(&dproduct).values, self.units(&product, &[gate]).values);
        Ok(ChoiceGradients { dx, dgate: dgates[0], dproduct: dproduct.values, units })
    }

    /// What enters the nonlinearity. From here on, matrices and `gates` have a row for each token.
    pub(super) fn product(&self, x: &Matrix) -> Matrix {
        let mut product = x.times_transposed(&self.up);
        (0..x.rows).for_each(|row| add_scaled(product.row_mut(row), 1.0, &self.up_bias));
        product
    }

    /// What leaves it, times the gates.
    pub(super) fn units(&self, product: &Matrix, gates: &[f64]) -> Matrix {
        let mut units = Matrix::zeros(product.rows, self.config.inner);
        for (row, gate) in gates.iter().enumerate() {
            for (index, unit) in units.row_mut(row).iter_mut().enumerate() {
                *unit = gate * self.unit(product.row(row), index).value;
            }
        }
        units
    }

    pub(super) fn output(&self, units: &Matrix, gates: &[f64]) -> Matrix {
        let mut y = units.times_transposed(&self.down);
        gates.iter().enumerate().for_each(|(row, &gate)| add_scaled(y.row_mut(row), gate, &self.down_bias));
        y
    }

    pub(super) fn dproduct_and_dgates(
        &self,
        product: &Matrix,
        gates: &[f64],
        dy: &Matrix,
    ) -> (Matrix, Vec<f64>) {
        let (dunits, mut dproduct) = (dy.times(&self.down), Matrix::zeros(product.rows, product.cols));
        let mut dgates = Vec::new();
        for (row, gate) in gates.iter().enumerate() {
            let mut dgate = if self.config.down_bias { dot(dy.row(row), &self.down_bias) } else { 0.0 };
            for (index, dunit) in dunits.row(row).iter().enumerate() {
                let (unit, (a, b)) = (self.unit(product.row(row), index), self.columns_of(index));
                dgate += dunit * unit.value;
                dproduct.row_mut(row)[a] = gate * dunit * unit.da;
                b.into_iter().for_each(|b| dproduct.row_mut(row)[b] = gate * dunit * unit.db);
            }
            dgates.push(dgate);
        }
        (dproduct, dgates)
    }

    pub(super) fn dx(&self, dproduct: &Matrix) -> Matrix {
        dproduct.times(&self.up)
    }

    fn unit(&self, product: &[f64], index: usize) -> Unit {
        let (a, b) = self.columns_of(index);
        self.config.nonlinearity.unit(product[a], b.map_or(1.0, |b| product[b]))
    }

    /// The one or two columns of the product that a unit comes of.
    fn columns_of(&self, unit: usize) -> (usize, Option<usize>) {
        if self.config.is_interleaved() {
            return (2 * unit, Some(2 * unit + 1));
        }
        (unit, self.config.nonlinearity.is_gated().then_some(self.config.inner + unit))
    }

    fn token(&self, argument: &'static str, token: &[f64]) -> Result<Matrix> {
        let (len, hidden) = (token.len(), self.config.hidden);
        ensure!(len == hidden, Shape, argument, "has {len} values, but needs {hidden}");
        Ok(Matrix::of_row(token))
    }
}
