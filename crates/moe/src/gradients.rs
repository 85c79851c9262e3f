//! The outputs of the backward pass.

use std::fmt::Debug;
use std::mem::transmute;

use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::{BufferMut, DType, List, Result, Shape, Shaped, TensorMut, ViewMut, ensure};
use fusewire_grouped_gemm::GroupedGemm;

use crate::experts::stacked;
use crate::{ExpertsConfig, Routing, checks};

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
    pub(crate) dup: Option<WeightsMut<'a>>,
    pub(crate) dgate_proj: Option<WeightsMut<'a>>,
    pub(crate) ddown: Option<WeightsMut<'a>>,
    pub(crate) dup_bias: Option<TensorMut<'a>>,
    pub(crate) ddown_bias: Option<TensorMut<'a>>,
    pub(crate) accumulate: bool,
}

/// Where a gradient of the experts' weights goes, whichever way those are kept. A stack converts into it, and so does a
/// list with a matrix for each expert.
#[derive(Debug)]
pub struct WeightsMut<'a>(Kept<'a>);

#[derive(Debug)]
enum Kept<'a> {
    Stack(TensorMut<'a>),
    /// With `'a` for the object's bound too, [`Gradients`] would not be covariant.
    List(&'a mut (dyn OutputList + 'static)),
}

/// A list of outputs, without the lifetime of its tensors.
trait OutputList: Debug + Send + Sync {
    fn stacked(&self, name: &'static str, count: usize) -> Result<Shape>;
    fn write(&mut self, stream: &CudaStream, wgrad: GroupedGemm<'_, '_>) -> Result<()>;
}

impl OutputList for List<TensorMut<'_>> {
    fn stacked(&self, name: &'static str, count: usize) -> Result<Shape> {
        stacked(name, self.items().iter().map(Shaped::shape), count)
    }

    fn write(&mut self, stream: &CudaStream, wgrad: GroupedGemm<'_, '_>) -> Result<()> {
        wgrad.run(stream, self)
    }
}

impl<'a> From<TensorMut<'a>> for WeightsMut<'a> {
    fn from(stack: TensorMut<'a>) -> Self {
        Self(Kept::Stack(stack))
    }
}

impl<'a, 'list: 'a> From<&'a mut List<TensorMut<'list>>> for WeightsMut<'a> {
    fn from(list: &'a mut List<TensorMut<'list>>) -> Self {
        // SAFETY: only the bound changes. The list is used during `'a` alone, through methods that keep nothing of it.
        Self(Kept::List(unsafe {
            transmute::<&'a mut (dyn OutputList + 'list), &'a mut (dyn OutputList + 'static)>(list)
        }))
    }
}

impl WeightsMut<'_> {
    /// Enqueues `wgrad` with this for its output.
    pub(crate) fn write(&mut self, stream: &CudaStream, wgrad: GroupedGemm<'_, '_>) -> Result<()> {
        match &mut self.0 {
            Kept::Stack(stack) => wgrad.run(stream, stack.view_mut()),
            Kept::List(list) => list.write(stream, wgrad),
        }
    }

    fn stacked(&self, name: &'static str, count: usize) -> Result<Shape> {
        match &self.0 {
            Kept::Stack(stack) => Ok(stack.shape()),
            Kept::List(list) => list.stacked(name, count),
        }
    }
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
        Self {
            dx: None,
            dgates: None,
            dproduct: None,
            dup: None,
            dgate_proj: None,
            ddown: None,
            dup_bias: None,
            ddown_bias: None,
            accumulate: false,
        }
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
    /// `[tokens * top_k, width]`, in the tokens' type; see [`ExpertsConfig::width`].
    pub fn dproduct(self, dproduct: TensorMut<'a>) -> Self {
        Self { dproduct: Some(dproduct), ..self }
    }

    /// The gradient of `up`, in the tokens' type or F32.
    pub fn dup(self, dup: impl Into<WeightsMut<'a>>) -> Self {
        Self { dup: Some(dup.into()), ..self }
    }

    /// The gradient of a gate projection that is a tensor of its own, in the tokens' type or F32.
    pub fn dgate_proj(self, dgate_proj: impl Into<WeightsMut<'a>>) -> Self {
        Self { dgate_proj: Some(dgate_proj.into()), ..self }
    }

    /// The gradient of `down`, in the tokens' type or F32.
    pub fn ddown(self, ddown: impl Into<WeightsMut<'a>>) -> Self {
        Self { ddown: Some(ddown.into()), ..self }
    }

    /// The gradient of `up_bias`, in F32, F16 or BF16.
    pub fn dup_bias(self, dup_bias: TensorMut<'a>) -> Self {
        Self { dup_bias: Some(dup_bias), ..self }
    }

    /// The gradient of `down_bias`, in F32, F16 or BF16.
    pub fn ddown_bias(self, ddown_bias: TensorMut<'a>) -> Self {
        Self { ddown_bias: Some(ddown_bias), ..self }
    }

    /// Adds to the gradients of weights and biases. The others are always overwritten.
    pub fn accumulate(self, on: bool) -> Self {
        Self { accumulate: on, ..self }
    }

    /// Whether any of them comes by way of `down`'s dgrad.
    pub(crate) fn need_down_dgrad(&self) -> bool {
        let of_product = self.dproduct.is_some() || self.dup_bias.is_some() || self.need_up_wgrad();
        self.dx.is_some() || self.dgates.is_some() || of_product
    }

    pub(crate) fn need_up_wgrad(&self) -> bool {
        self.dup.is_some() || self.dgate_proj.is_some()
    }

    /// Checks the gradients of weights and biases.
    pub(crate) fn check_parameters(&self, config: &ExpertsConfig, frozen: bool) -> Result<()> {
        for (name, is_asked, is_there) in [
            ("dgate_proj", self.dgate_proj.is_some(), config.is_separate()),
            ("dup_bias", self.dup_bias.is_some(), config.up_bias),
            ("ddown_bias", self.ddown_bias.is_some(), config.down_bias),
        ] {
            ensure!(
                is_there || !is_asked,
                Value,
                name,
                "is asked for, but the experts have no {}",
                &name[1..]
            );
        }
        for (name, gradient, like) in [
            ("dup", &self.dup, config.up_shape()),
            ("dgate_proj", &self.dgate_proj, config.up_shape()),
            ("ddown", &self.ddown, config.down_shape()),
        ] {
            let Some(gradient) = gradient else { continue };
            ensure!(!frozen, Value, name, "is asked for, but the layer is frozen");
            let got = gradient.stacked(name, config.count)?;
            let dtype = if got.dtype == DType::F32 { DType::F32 } else { config.dtype };
            let meaning = format_args!("like {}, in the tokens' type or F32", &name[1..]);
            checks::shape(name, got, Shape { dtype, ..like }, meaning)?;
        }
        self.dup_bias.iter().try_for_each(|dbias| checks::up_bias("dup_bias", dbias.shape(), config))?;
        self.ddown_bias.iter().try_for_each(|dbias| checks::down_bias("ddown_bias", dbias.shape(), config))
    }
}
