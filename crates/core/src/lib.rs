//! What the Fusewire crates share: tensor descriptors, groups, number formats, errors, and the compiler that
//! turns their embedded CUDA sources into running kernels.
//!
//! Applications depend on a family crate, such as `fusewire-padding`, which re-exports [`types`].
//!
//! ```no_run
//! use fusewire_core::{Groups, Tensor, half::bf16, open_gpu};
//!
//! let stream = open_gpu(0)?.default_stream();
//! let buffer = stream.alloc_zeros::<bf16>(300 * 2048)?;
//! let tokens = Tensor::new(&buffer, 300, 2048)?;
//! let experts = Groups::from_sizes(&stream, &[100, 0, 200])?;
//! # Ok::<(), fusewire_core::Error>(())
//! ```

mod activation;
mod argument;
mod buffer;
mod driver;
mod dtype;
mod error;
mod groups;
mod held;
mod host;
mod list;
mod mirror;
mod nonlinearity;
mod owned;
mod quantized;
mod registry;
mod scaling;
mod shape;
mod stored;
mod tensor;
mod uses;

// The Fusewire crates pin one another's exact version, so these are theirs to change.
#[doc(hidden)]
pub mod jit;
#[doc(hidden)]
pub mod kernel;

pub use activation::Activation;
#[doc(hidden)]
pub use argument::{Argument, Input};
pub use driver::driver_version;
#[doc(hidden)]
pub use held::Held;
pub use kernel::Device;
pub use nonlinearity::{Clamp, Nonlinearity};
#[doc(hidden)]
pub use quantized::ScaleBlock;
pub use quantized::{
    Dequantize, Direction, Grouping, LAYOUT_FORMAT, Layout, Part, Quantized, Scaling, swizzle_scales,
    unswizzle_scales,
};
pub use stored::{StoredWeights, WeightFormat};
pub use types::*;

/// What every family crate re-exports.
pub mod types {
    pub use {cudarc, half};

    pub use crate::buffer::{Buffer, BufferMut};
    pub use crate::driver::open_gpu;
    pub use crate::dtype::{DType, E2M1x2, E4M3, E5M2, E8M0, Element};
    pub use crate::error::{Error, Result, Rule};
    pub use crate::groups::{Groups, padded_capacity};
    pub use crate::host::HostTensor;
    pub use crate::jit::add_built_kernels;
    pub use crate::kernel::{warm_up, with_dependent_launches};
    pub use crate::list::List;
    pub use crate::owned::DeviceTensor;
    pub use crate::shape::{MAX_EXTENT, Shape, Shaped};
    pub use crate::tensor::{Tensor, TensorMut, View, ViewMut};
}

/// The CPU twins of device code that several families use.
#[doc(hidden)]
pub mod reference {
    pub use crate::host::gather;
    pub use crate::nonlinearity::Unit;
    pub use crate::quantized::reference::{swizzle_scales, unswizzle_scales};
    pub use crate::quantized::{dequantize, dequantize_as_stored};
    pub use crate::scaling::{ScaleRule, amax, amax_or_nan, mxfp8_scale};
}

/// The variants of this crate's own kernels.
#[doc(hidden)]
pub fn catalogue(coverage: kernel::Coverage) -> Vec<jit::Unit> {
    let clear = coverage.select([kernel::Clear]);
    [clear, kernel::column_sums::catalogue(coverage), quantized::catalogue(coverage)].concat()
}
