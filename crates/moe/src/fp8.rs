//! The layer's casts to FP8, and the FP8 form of a weight stack.

use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::{DType, Grouping, Layout, Quantized, Result, Scaling, Shape, Tensor, TensorMut, ensure};
use fusewire_transpose::Cast;

/// The layout in which a [`Layer`](crate::Layer) reads a stack of `shape` in FP8: E4M3 with 128x128 scales.
pub fn weights_layout(shape: Shape, experts: usize) -> Result<Layout> {
    Layout::grouped(Shape { dtype: DType::E4M3, ..shape }, Scaling::Block128x128, Grouping::Stacked(experts))
}

/// Enqueues the cast of a stack to its [`weights_layout`]. The forward pass reads the rowwise part of `out`, and the
/// backward pass the columnwise part. An infinite weight does not saturate: no value of its block is finite.
///
/// A matrix for a list has that layout with no grouping.
pub fn quantize_weights(
    stream: &CudaStream,
    weights: Tensor<'_>,
    out: Quantized<TensorMut<'_>>,
) -> Result<()> {
    match out.layout().grouping() {
        Grouping::Whole => check_listed("out", out.layout())?,
        _ => check_weights("out", out.layout(), out.layout().group_count())?,
    }
    cast(weights).run(stream, out)
}

/// The layout of the codes of routed rows.
pub(crate) fn routed_layout(shape: Shape, scaling: Scaling, experts: usize) -> Result<Layout> {
    Layout::grouped(Shape { dtype: DType::E4M3, ..shape }, scaling, Grouping::Routed(experts))
}

/// Every cast of the layer. An overflow must reach the results, where a training loop looks for it.
pub(crate) fn cast(x: Tensor<'_>) -> Cast<'_> {
    Cast::new(x).propagate_infinity(true)
}

/// Refuses any layout but a [`weights_layout`].
pub(crate) fn check_weights(argument: &'static str, layout: Layout, experts: usize) -> Result<()> {
    let wanted = weights_layout(layout.shape(), experts)?;
    ensure!(layout == wanted, Value, argument, "is {layout}, but must be {wanted}");
    Ok(())
}

/// Refuses any layout but that of one expert's weights in a list.
pub(crate) fn check_listed(argument: &'static str, layout: Layout) -> Result<()> {
    let wanted = Layout::new(Shape { dtype: DType::E4M3, ..layout.shape() }, Scaling::Block128x128)?;
    ensure!(layout == wanted, Value, argument, "has {layout}, but must have {wanted}");
    Ok(())
}
