//! The outputs of the backward pass.

use fusewire_core::{BufferMut, DType, Result, Shape, TensorMut};

use crate::{Routing, checks};

/// The outputs of [`Layer::backward`](crate::Layer::backward). It computes those that are given, and skips every
/// product that only the others need.
///
/// Each has the extents of what it is the gradient of. A choice with no expert here gets a zero in `dgates`, and an
/// expert with no tokens gets zeros.
#[derive(Debug)]
#[must_use]
pub struct Gradients<'a> {
    pub(crate) dx: Option<TensorMut<'a>>,
    pub(crate) dgates: Option<Dgates<'a>>,
    pub(crate) dproduct: Option<TensorMut<'a>>,
    pub(crate) dup: Option<TensorMut<'a>>,
    pub(crate) ddown: Option<TensorMut<'a>>,
    pub(crate) accumulate: bool,
}

#[derive(Debug)]
pub(crate) enum Dgates<'a> {
    Flat(BufferMut<'a, f32>),
    Tensor(TensorMut<'a>),
}

impl<'a> Dgates<'a> {
    /// A flat buffer may be longer than the choices.
    pub fn into_tensor(self, routing: &Routing) -> Result<TensorMut<'a>> {
        let (tokens, top_k) = (routing.tokens(), routing.top_k());
        match self {
            Self::Tensor(dgates) => Ok(dgates),
            Self::Flat(dgates) => {
                checks::choices("dgates", dgates.len().min(tokens * top_k), tokens, top_k)?;
                TensorMut::from_buffer(dgates, Shape::new(DType::F32, tokens, top_k), top_k)
            }
        }
    }
}

impl<'a> Gradients<'a> {
    /// All four, with `dgates` in F32.
    pub fn new(
        dx: TensorMut<'a>,
        dgates: impl Into<BufferMut<'a, f32>>,
        dup: TensorMut<'a>,
        ddown: TensorMut<'a>,
    ) -> Self {
        Self { dgates: Some(Dgates::Flat(dgates.into())), ..Self::none().dx(dx).dup(dup).ddown(ddown) }
    }

    /// As [`new`](Self::new), with [`dproduct`](Self::dproduct) in place of `dup`. `saved` and the workspace can then be
    /// freed before `dup` is allocated, and `dx` is ready one product sooner.
    #[doc(alias = "gate_up_proj")]
    pub fn deferring_up(
        dx: TensorMut<'a>,
        dgates: impl Into<BufferMut<'a, f32>>,
        dproduct: TensorMut<'a>,
        ddown: TensorMut<'a>,
    ) -> Self {
        Self {
            dgates: Some(Dgates::Flat(dgates.into())),
            ..Self::none().dx(dx).dproduct(dproduct).ddown(ddown)
        }
    }

    /// No gradient yet. Ask for each with the method of its name.
    pub fn none() -> Self {
        Self { dx: None, dgates: None, dproduct: None, dup: None, ddown: None, accumulate: false }
    }

    /// The gradient of `x`, in its type.
    pub fn dx(self, dx: TensorMut<'a>) -> Self {
        Self { dx: Some(dx), ..self }
    }

    /// The gradient of the gates: `[tokens, top_k]` in F32, F16 or BF16. It is summed in F32, and rounded once.
    pub fn dgates(self, dgates: TensorMut<'a>) -> Self {
        Self { dgates: Some(Dgates::Tensor(dgates)), ..self }
    }

    /// The gradient of `up`'s product, from which [`Layer::up_wgrad`](crate::Layer::up_wgrad) makes `dup` later. It is
    /// `[tokens * top_k, 2 * inner]`, in the tokens' type.
    pub fn dproduct(self, dproduct: TensorMut<'a>) -> Self {
        Self { dproduct: Some(dproduct), ..self }
    }

    /// The gradient of `up`, in the tokens' type or F32.
    pub fn dup(self, dup: TensorMut<'a>) -> Self {
        Self { dup: Some(dup), ..self }
    }

    /// The gradient of `down`, in the tokens' type or F32.
    pub fn ddown(self, ddown: TensorMut<'a>) -> Self {
        Self { ddown: Some(ddown), ..self }
    }

    /// Adds to `dup` and `ddown`. The others are always overwritten.
    pub fn accumulate(self, on: bool) -> Self {
        Self { accumulate: on, ..self }
    }

    /// Whether any of them comes by way of `down`'s dgrad.
    pub(crate) fn need_down_dgrad(&self) -> bool {
        self.dx.is_some() || self.dgates.is_some() || self.dproduct.is_some() || self.dup.is_some()
    }
}
