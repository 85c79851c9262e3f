//! The functions that a cast can apply on its way.

use fusewire_core::{Activation, Result, Shape, ensure};

/// What [`Cast::forward`](crate::Cast::forward) applies, and [`Cast::backward`](crate::Cast::backward)
/// differentiates. An [`Activation`] converts into one.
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
    pub(crate) limit: f32,
    pub(crate) alpha: f32,
    pub(crate) offset: f32,
}

impl Clamp {
    /// A positive `limit`, with an alpha of 1.702 and an offset of 1.
    pub const fn new(limit: f32) -> Self {
        Self { limit, alpha: 1.702, offset: 1.0 }
    }

    /// Another factor inside the sigmoid.
    pub const fn alpha(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// Another offset of the linear half.
    pub const fn offset(self, offset: f32) -> Self {
        Self { offset, ..self }
    }
}

impl From<Activation> for Nonlinearity {
    fn from(activation: Activation) -> Self {
        Self::Plain(activation)
    }
}

impl Nonlinearity {
    /// The shape of its result for the input `x`, which is also the shape of `dy`.
    pub fn output_shape(self, x: Shape) -> Result<Shape> {
        if let Self::ClampedSwiglu(clamp @ Clamp { limit, alpha, offset }) = self {
            let valid = limit > 0.0 && alpha.is_finite() && offset.is_finite();
            ensure!(
                valid,
                Value,
                "clamp",
                "is {clamp:?}, but the limit must be positive and the others finite"
            );
        }
        if let Self::Plain(_) = self {
            return Ok(x);
        }
        ensure!(x.cols.is_multiple_of(2), Shape, "x", "is {x}, but a gated unit needs two equal halves");
        Ok(Shape { cols: x.cols / 2, ..x })
    }
}
