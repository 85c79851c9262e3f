//! How an FP8 layer scales what it casts.

use fusewire_core::Scaling;

/// Which elements share a scale in an FP8 [`Layer`](crate::Layer). All codes are E4M3 and all scales are powers of two.
/// The recipes differ only in the weights' gradients. [`QuantizedStep`](crate::reference::QuantizedStep) is their specification.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Recipe {
    /// DeepSeek-V3's: 128x128 for the weights, and 1x128 along the depth for everything else.
    #[default]
    Blockwise,
    /// The same, but in wgrad `x` and the units have 128x128 scales. That product then scales each sum once and not twice,
    /// which is much faster. The codes keep their precision down to 2^-14 of the largest value in their tile.
    TiledWgrad,
}

impl Recipe {
    /// The scales of wgrad's second input.
    pub(crate) fn wgrad_scaling(self) -> Scaling {
        match self {
            Self::Blockwise => Scaling::Block1x128,
            Self::TiledWgrad => Scaling::Block128x128,
        }
    }
}
