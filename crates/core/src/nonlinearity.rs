//! What turns one or two columns of a product into a unit. The device twin is `gate_at` in `activations.cuh`.

use bytemuck::{Pod, Zeroable};

use crate::activation::swish;
use crate::{Activation, Result, Shape, ensure, mirror};

/// An activation, plain or gated, as a cast, a GEMM or an expert applies it. An [`Activation`] converts into one.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Nonlinearity {
    /// `f(x)`.
    Plain(Activation),
    /// `f(a) * b`, where `a` is the left half of the input's columns and `b` the right half. With
    /// [`Activation::Silu`] this is SwiGLU, and with [`Activation::Sigmoid`] GLU.
    Gated(Activation),
    /// A gated unit with both inputs limited; see [`Clamp`].
    ClampedSwiglu(Clamp),
}

/// The options of clamped SwiGLU: `A * sigmoid(alpha * A) * (clamp(b, -limit, limit) + offset)`, where
/// `A = min(a, limit)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Clamp {
    limit: f32,
    alpha: f32,
    offset: f32,
    after_activation: bool,
}

impl Clamp {
    /// A positive `limit`, with an alpha of 1.702 and an offset of 1, as in gpt-oss.
    pub const fn new(limit: f32) -> Self {
        Self { limit, alpha: 1.702, offset: 1.0, after_activation: false }
    }

    /// Another factor inside the sigmoid.
    pub const fn alpha(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// Another offset of the linear half.
    pub const fn offset(self, offset: f32) -> Self {
        Self { offset, ..self }
    }

    /// Limits `a * sigmoid(alpha * a)` in place of `a`. Alpha must then be positive.
    pub const fn after_activation(self, on: bool) -> Self {
        Self { after_activation: on, ..self }
    }

    /// The limit of `a`. The activation rises wherever it is positive, so to limit it is to limit `a` where it gets
    /// there, and kernels know only one place for the clamp.
    fn gate_limit(self) -> f32 {
        if !self.after_activation || self.limit.is_infinite() {
            return self.limit;
        }
        let (limit, alpha) = (f64::from(self.limit), f64::from(self.alpha));
        // The sigmoid is at least a half here, so Newton's method starts within a factor of two.
        let step = |a: f64, _| {
            let (value, slope) = swish(a, alpha);
            a - (value - limit) / slope
        };
        (0..6).fold(limit, step) as f32
    }
}

/// `Clamp` in `activations.cuh`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ClampRecord {
    gate_limit: f32,
    up_limit: f32,
    alpha: f32,
    offset: f32,
}

mirror!(ClampRecord { gate_limit, up_limit, alpha, offset });

/// A unit in FP64, with its slopes along `a` and `b`.
#[derive(Clone, Copy, Debug)]
pub struct Unit {
    /// `f(a) * g(b)`.
    pub value: f64,
    /// `f'(a) * g(b)`.
    pub da: f64,
    /// `f(a) * g'(b)`.
    pub db: f64,
}

impl From<Activation> for Nonlinearity {
    fn from(activation: Activation) -> Self {
        Self::Plain(activation)
    }
}

impl Nonlinearity {
    /// `silu(a) * b`.
    pub const SWIGLU: Self = Self::Gated(Activation::Silu);

    /// Whether a unit has two inputs.
    pub const fn is_gated(self) -> bool {
        !matches!(self, Self::Plain(_))
    }

    /// The shape of its result for the input `x`, which is also the shape of `dy`.
    pub fn output_shape(self, x: Shape) -> Result<Shape> {
        self.check()?;
        if !self.is_gated() {
            return Ok(x);
        }
        ensure!(x.cols.is_multiple_of(2), Shape, "x", "is {x}, but a gated unit needs two equal halves");
        Ok(Shape { cols: x.cols / 2, ..x })
    }

    /// Refuses a clamp that makes no sense.
    #[doc(hidden)]
    pub fn check(self) -> Result<()> {
        let Self::ClampedSwiglu(clamp @ Clamp { limit, alpha, offset, after_activation }) = self else {
            return Ok(());
        };
        let valid = limit > 0.0 && alpha.is_finite() && offset.is_finite();
        ensure!(valid, Value, "clamp", "is {clamp:?}, but the limit must be positive and the others finite");
        let rises = alpha > 0.0 || !after_activation;
        ensure!(rises, Value, "clamp", "is {clamp:?}, but needs a positive alpha after the activation");
        Ok(())
    }

    /// What a kernel's variant depends on. Clamped SwiGLU has none.
    #[doc(hidden)]
    pub const fn function(self) -> Option<Activation> {
        match self {
            Self::Plain(f) | Self::Gated(f) => Some(f),
            Self::ClampedSwiglu(_) => None,
        }
    }

    /// What a kernel's parameter has of it.
    #[doc(hidden)]
    pub fn clamp_record(self) -> ClampRecord {
        let Self::ClampedSwiglu(clamp @ Clamp { limit, alpha, offset, .. }) = self else {
            return ClampRecord::default();
        };
        ClampRecord { gate_limit: clamp.gate_limit(), up_limit: limit, alpha, offset }
    }

    /// A unit is `f(a) * g(b)`. Returns `f` and `g`, each as its value and its slope. A plain activation has a `g` of 1.
    #[doc(hidden)]
    pub fn factors(self, a: f64, b: f64) -> [(f64, f64); 2] {
        let Clamp { limit, alpha, offset, after_activation } = match self {
            Self::Plain(f) => return [f.in_fp64(a), (1.0, 0.0)],
            Self::Gated(f) => return [f.in_fp64(a), (b, 1.0)],
            Self::ClampedSwiglu(clamp) => clamp,
        };
        let [limit, alpha, offset] = [limit, alpha, offset].map(f64::from);
        let (f, slope) = swish(if after_activation { a } else { a.min(limit) }, alpha);
        let (f, limited) = if after_activation { (f.min(limit), f) } else { (f, a) };
        let g = b.max(-limit).min(limit) + offset;
        [(f, if limited <= limit { slope } else { 0.0 }), (g, f64::from(b.abs() <= limit))]
    }

    /// The unit that comes of `a` and `b`.
    #[doc(hidden)]
    pub fn unit(self, a: f64, b: f64) -> Unit {
        let [(f, df), (g, dg)] = self.factors(a, b);
        Unit { value: f * g, da: df * g, db: f * dg }
    }
}

/// The type in `activations.cuh` that stands for a [`Nonlinearity::function`].
pub fn activation_name(function: Option<Activation>) -> String {
    function.map_or("ClampedSwiglu".into(), |function| format!("{function:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gates_limit_is_where_the_activation_reaches_the_limit() {
        for limit in [1e-6, 0.01, 0.5, 1.25, 7.0, 300.0, 1e30] {
            for alpha in [1e-3, 1.0, 1.702, 50.0] {
                let gate_limit = Clamp::new(limit).alpha(alpha).after_activation(true).gate_limit();
                let (reached, _) = swish(gate_limit.into(), alpha.into());
                assert!((reached / f64::from(limit) - 1.0).abs() < 2e-7, "{reached} for {limit}, {alpha}");
            }
        }
    }
}
