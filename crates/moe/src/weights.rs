//! The FP8 form of a weight stack.

use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::{DType, Grouping, Layout, Quantized, Result, Scaling, Shape, Tensor, TensorMut, ensure};
use fusewire_transpose::Cast;

/// The layout in which a [`Layer`](crate::Layer) reads a stack of `shape` in FP8: E4M3 with 128x128 scales.
pub fn weights_layout(shape: Shape, experts: usize) -> Result<Layout> {
    Layout::grouped(Shape { dtype: DType::E4M3, ..shape }, Scaling::Block128x128, Grouping::Stacked(experts))
}

/// Enqueues the cast of a stack to its [`weights_layout`]. The forward pass reads the rowwise part of `out`, and the
/// backward pass the columnwise part.
pub fn quantize_weights(
    stream: &CudaStream,
    weights: Tensor<'_>,
    out: Quantized<TensorMut<'_>>,
) -> Result<()> {
    check("out", out.layout(), out.layout().group_count())?;
    Cast::new(weights).run(stream, out)
}

/// Refuses any layout but a [`weights_layout`].
pub(crate) fn check(argument: &'static str, layout: Layout, experts: usize) -> Result<()> {
    let wanted = weights_layout(layout.shape(), experts)?;
    ensure!(layout == wanted, Value, argument, "has {layout:?}, but must have {wanted:?}");
    Ok(())
}
