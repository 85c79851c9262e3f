//! Activation functions and their derivatives on the CPU. The device twin is `activations.cuh`.

use std::f64::consts::{FRAC_1_SQRT_2, TAU};

/// An activation function `f`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// GELU in its tanh form.
    Gelu,
    /// `x * sigmoid(x)`.
    Silu,
    /// `x * sigmoid(1.702 * x)`.
    QuickGelu,
    /// `max(x, 0)`. NaN gives 0.
    Relu,
    /// The square of [`Relu`](Self::Relu).
    SquaredRelu,
    /// `1 / (1 + exp(-x))`. Its gated form is GLU.
    Sigmoid,
    /// GELU in its exact form, `x * Φ(x)`, which is PyTorch's default.
    GeluErf,
}

impl Activation {
    /// All of them.
    pub const ALL: &[Self] = &[
        Self::Gelu,
        Self::Silu,
        Self::QuickGelu,
        Self::Relu,
        Self::SquaredRelu,
        Self::Sigmoid,
        Self::GeluErf,
    ];

    /// `f(x)` and `f'(x)`. The smooth ones are computed in FP64 and rounded once.
    pub fn evaluate(self, x: f32) -> (f32, f32) {
        let (value, slope) = self.in_fp64(x.into());
        (value as f32, slope as f32)
    }

    pub(crate) fn in_fp64(self, x: f64) -> (f64, f64) {
        match self {
            Self::Gelu => {
                // 0.5 + 0.5 * tanh(u) is sigmoid(2u), which loses no digits where x is negative.
                let twice = 2.0 * 0.797_884_56;
                times_sigmoid(
                    x,
                    twice * x * (1.0 + 0.044_715 * x * x),
                    twice * (1.0 + 3.0 * 0.044_715 * x * x),
                )
            }
            Self::Silu => swish(x, 1.0),
            Self::QuickGelu => swish(x, 1.702_f32.into()),
            Self::Relu if x > 0.0 => (x, 1.0),
            Self::SquaredRelu if x > 0.0 => (x * x, 2.0 * x),
            Self::Relu | Self::SquaredRelu => (0.0, 0.0),
            Self::Sigmoid => {
                let [value, complement] = [x, -x].map(sigmoid);
                (value, value * complement)
            }
            Self::GeluErf => {
                let (below, density) =
                    (0.5 * libm::erfc(-x * FRAC_1_SQRT_2), (-0.5 * x * x).exp() / TAU.sqrt());
                (x * below, below + x * density)
            }
        }
    }

    /// Whether the GPU may differ from [`evaluate`](Self::evaluate) by rounding error.
    #[doc(hidden)]
    pub const fn is_smooth(self) -> bool {
        !matches!(self, Self::Relu | Self::SquaredRelu)
    }
}

/// `x * sigmoid(alpha * x)` and its derivative.
pub(crate) fn swish(x: f64, alpha: f64) -> (f64, f64) {
    times_sigmoid(x, alpha * x, alpha)
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// `x * sigmoid(u)` and its derivative, where `u` depends on `x` with the slope `du`.
fn times_sigmoid(x: f64, u: f64, du: f64) -> (f64, f64) {
    let sigmoid = sigmoid(u);
    (x * sigmoid, sigmoid + x * du * sigmoid * (1.0 - sigmoid))
}
