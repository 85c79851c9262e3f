//! Transposes and fused casts for FP8 training, with the bytes of NVIDIA Transformer Engine.
//!
//! | Operation | What it does |
//! |---|---|
//! | [`Cast`] | Reads a tensor, a buffer of groups or a list once; applies an activation or its gradient; writes it rowwise, columnwise or both under any [`Scaling`]; gives the amax and the bias gradient |
//! | [`Dequantize`] | The way back |
//! | [`swizzle_scales`], [`unswizzle_scales`] | Reorder MXFP8 or NVFP4 scales that exist |
//! | [`DelayedScaling`] | Updates the amax histories and scales of many tensors |
//! | [`Transpose`] | Moves elements unchanged, with an optional bias gradient |
//! | [`swap_leading`] | Exchanges the two leading dimensions |
//!
//! No operation reads back to the host, so all can be captured in a CUDA graph. `docs/numerics.md` is the contract.
//!
//! ```no_run
//! use fusewire_transpose::*;
//!
//! let stream = open_gpu(0)?.default_stream();
//! let x = DeviceTensor::zeros(&stream, Shape::new(DType::BF16, 4096, 2048))?;
//! let experts = Groups::from_sizes(&stream, &[1000, 0, 3096])?;
//!
//! // Unpadded tokens in; the operands of an FP8 forward pass and an FP8 weight gradient out.
//! let codes = Shape::new(DType::E4M3, 4096, 2048);
//! let layout = Layout::grouped(codes, Scaling::Block1x128, Grouping::Routed(3))?;
//! let mut out = Quantized::zeros(&stream, layout, Direction::BOTH)?;
//! Cast::new(x.view()).groups(&experts).run(&stream, out.view_mut())?;
//! # Ok::<(), Error>(())
//! ```

mod cast;
mod config;
mod dbias;
mod delayed;
mod gating;
pub mod reference;
mod scale;
mod swap;
mod transpose;

pub use cast::Cast;
pub use dbias::{dbias_workspace, dbias_workspace_len};
pub use delayed::DelayedScaling;
use fusewire_core::jit::Unit;
use fusewire_core::kernel::Coverage;
pub use fusewire_core::types::*;
pub use fusewire_core::{
    Activation, Clamp, Dequantize, Direction, Grouping, LAYOUT_FORMAT, Layout, Nonlinearity, Part, Quantized,
    Scaling, swizzle_scales, unswizzle_scales,
};
pub use swap::swap_leading;
pub use transpose::Transpose;

/// The variants of this crate's kernels.
#[doc(hidden)]
pub fn catalogue(coverage: Coverage) -> Vec<Unit> {
    let kernels = [config::catalogue, delayed::catalogue, swap::catalogue];
    kernels.iter().flat_map(|catalogue| catalogue(coverage)).collect()
}
