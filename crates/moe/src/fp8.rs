//! The layer's casts to FP8, and the FP8 form of a weight stack.

use fusewire_core::{DType, Grouping, Layout, Result, Scaling, Shape, Tensor};
use fusewire_transpose::Cast;

use crate::Quantization;

/// The layout in which a [`Layer`](crate::Layer) reads a stack of `shape` in FP8: E4M3 with 128x128 scales. It is short
/// for [`Quantization::weights_layout`] of `Fp8`.
pub fn weights_layout(shape: Shape, experts: usize) -> Result<Layout> {
    Quantization::Fp8.weights_layout(shape, experts)
}

/// The layout of the codes of routed rows.
pub(crate) fn routed_layout(shape: Shape, scaling: Scaling, experts: usize) -> Result<Layout> {
    Layout::grouped(Shape { dtype: DType::E4M3, ..shape }, scaling, Grouping::Routed(experts))
}

/// Every cast of the layer. An overflow must reach the results, where a training loop looks for it.
pub(crate) fn cast(x: Tensor<'_>) -> Cast<'_> {
    Cast::new(x).propagate_infinity(true)
}
