//! The operations on the CPU. They need no CUDA, and are the specification of the kernels.

mod fwht;
mod mxfp4;
mod nvfp4;
mod rht;

pub use fusewire_core::reference::{dequantize, dequantize_as_stored, swizzle_scales, unswizzle_scales};
pub use fwht::fwht;
pub use mxfp4::mxfp4_cast;
pub use nvfp4::{Nvfp4Cast, amax};
pub use rht::{inverse_rht, rht};
