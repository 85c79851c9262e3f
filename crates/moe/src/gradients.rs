//! The outputs of the backward pass.

use fusewire_core::{BufferMut, TensorMut};

/// The outputs of [`Layer::backward`](crate::Layer::backward).
#[derive(Debug)]
#[must_use]
pub struct Gradients<'a> {
    pub(crate) dx: TensorMut<'a>,
    pub(crate) dgates: BufferMut<'a, f32>,
    pub(crate) up: Up<'a>,
    pub(crate) ddown: TensorMut<'a>,
    pub(crate) accumulate: bool,
}

/// How far the pass goes towards the gradient of `up`.
#[derive(Debug)]
pub(crate) enum Up<'a> {
    Weights(TensorMut<'a>),
    Product(TensorMut<'a>),
}

impl<'a> Gradients<'a> {
    /// Each has the extents of what it is the gradient of. `dx` has the tokens' type, and `dup` and `ddown` have that
    /// or F32. A choice with no expert here gets a zero in `dgates`, and an expert with no tokens gets zeros.
    pub fn new(
        dx: TensorMut<'a>,
        dgates: impl Into<BufferMut<'a, f32>>,
        dup: TensorMut<'a>,
        ddown: TensorMut<'a>,
    ) -> Self {
        Self { dx, dgates: dgates.into(), up: Up::Weights(dup), ddown, accumulate: false }
    }

    /// Leaves the last product to [`Layer::up_wgrad`](crate::Layer::up_wgrad), and gives its input in place of `dup`:
    /// `dproduct` is `[tokens * top_k, 2 * inner]`, of the tokens' type. `saved` and the workspace can then be freed
    /// before `dup` is allocated, and `dx` is ready one product sooner.
    pub fn deferring_up(
        dx: TensorMut<'a>,
        dgates: impl Into<BufferMut<'a, f32>>,
        dproduct: TensorMut<'a>,
        ddown: TensorMut<'a>,
    ) -> Self {
        Self { dx, dgates: dgates.into(), up: Up::Product(dproduct), ddown, accumulate: false }
    }

    /// Adds to `dup` and `ddown`. The others are always overwritten.
    pub fn accumulate(self, on: bool) -> Self {
        Self { accumulate: on, ..self }
    }
}
