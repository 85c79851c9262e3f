//! The layouts of a layer's codes in each [`Quantization`], and the casts to them.

use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::{
    Buffer, DType, Error, Grouping, Groups, Layout, Quantized, Result, Rule, Scaling, Shape, Tensor,
    TensorMut,
};
use fusewire_hadamard::{DEFAULT_SIGNS, Nvfp4Cast};
use fusewire_transpose::Cast;

use crate::{Quantization, fp8};

impl Quantization {
    /// The layout of a stack of `shape` that has a [`Layer`](crate::Layer) train in this way, which is `Fp8`, `Mxfp8` or
    /// `Nvfp4`. [`quantize_weights`] fills it.
    pub fn weights_layout(self, shape: Shape, experts: usize) -> Result<Layout> {
        self.layout(shape, Grouping::Stacked(experts))
    }

    /// That of the weights, and in MXFP8 and NVFP4 that of everything.
    pub(crate) fn layout(self, shape: Shape, grouping: Grouping) -> Result<Layout> {
        let (dtype, scaling) = match self {
            Self::Fp8 => (DType::E4M3, Scaling::Block128x128),
            Self::Mxfp8 => (DType::E4M3, Scaling::Mxfp8),
            Self::Nvfp4 => (DType::E2M1, Scaling::Nvfp4),
            Self::None | Self::WeightsOnly => {
                let problem = format!("is {self:?}, but only Fp8, Mxfp8 and Nvfp4 have a layout");
                return Err(Error::invalid("quantization", Rule::Value, problem));
            }
        };
        Layout::grouped(Shape { dtype, ..shape }, scaling, grouping)
    }

    /// The one whose weights have `layout`. Any other layout is refused, and so is any other `grouping`.
    pub(crate) fn of_weights(argument: &'static str, layout: Layout, grouping: Grouping) -> Result<Self> {
        let nearest = match layout.scaling() {
            scaling if scaling.is_nvfp4() => Self::Nvfp4,
            scaling if scaling.is_mxfp8() => Self::Mxfp8,
            _ => Self::Fp8,
        };
        let wanted = nearest.layout(layout.shape(), grouping)?;
        let problem = match grouping {
            _ if layout == wanted => return Ok(nearest),
            Grouping::Whole => format!("has {layout}, but must have {wanted}"),
            _ => format!("is {layout}, but must be {wanted}"),
        };
        Err(Error::invalid(argument, Rule::Value, problem))
    }

    /// Whether the tokens are cast before a product.
    pub(crate) fn casts_tokens(self) -> bool {
        self == Self::Fp8 || self.is_microscaled()
    }

    pub(crate) fn is_microscaled(self) -> bool {
        matches!(self, Self::Mxfp8 | Self::Nvfp4)
    }
}

/// Enqueues the cast of a stack to its [`weights_layout`](Quantization::weights_layout). The forward pass reads the rowwise
/// part of `out`, and the backward pass the columnwise part. An infinite weight does not saturate: no value of its block is
/// finite.
///
/// A matrix for a list has that layout with no grouping.
pub fn quantize_weights(
    stream: &CudaStream,
    weights: Tensor<'_>,
    out: Quantized<TensorMut<'_>>,
) -> Result<()> {
    let layout = out.layout();
    let is_listed = layout.grouping() == Grouping::Whole;
    let grouping = if is_listed { Grouping::Whole } else { Grouping::Stacked(layout.group_count()) };
    match Quantization::of_weights("out", layout, grouping)? {
        Quantization::Nvfp4 => Nvfp4Cast::new(weights).square_blocks().run(stream, out),
        Quantization::Mxfp8 => Cast::new(weights).run(stream, out),
        _ => fp8::cast(weights).run(stream, out),
    }
}

/// How one tensor of routed rows is cast to NVFP4.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rounding<'a> {
    /// Of the Hadamard transform.
    pub signs: Option<u16>,
    /// Of stochastic rounding.
    pub state: Option<Buffer<'a, u64>>,
}

impl Rounding<'_> {
    pub const DEFAULT: Self = Self { signs: Some(DEFAULT_SIGNS), state: None };
}

/// Enqueues the cast of routed `rows` to the format of `out`.
pub(crate) fn cast_rows(
    stream: &CudaStream,
    rows: Tensor<'_>,
    groups: &Groups,
    rounding: Rounding<'_>,
    out: Quantized<TensorMut<'_>>,
) -> Result<()> {
    match out.layout().scaling() {
        Scaling::Nvfp4 => {
            let cast = rounding.signs.into_iter().fold(Nvfp4Cast::new(rows).groups(groups), Nvfp4Cast::rht);
            rounding.state.into_iter().fold(cast, Nvfp4Cast::stochastic).run(stream, out)
        }
        Scaling::Mxfp8 => Cast::new(rows).groups(groups).run(stream, out),
        _ => fp8::cast(rows).groups(groups).run(stream, out),
    }
}
