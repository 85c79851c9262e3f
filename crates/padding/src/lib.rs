//! Pads and unpads the rows of many tensors in one launch, at the speed of a memory copy.
//!
//! Padding copies a tensor's rows and fills the rows after them with zero bytes; unpadding copies the leading
//! rows back. Each is the gradient of the other. Columns are never padded and values never converted, so every
//! [`DType`] works.
//!
//! | Tensors | Pad | Unpad |
//! |---|---|---|
//! | One | [`pad`] | [`unpad`] |
//! | A [`List`], each with its own rows and columns | [`pad_list`] | [`unpad_list`] |
//! | One buffer of [`Groups`] whose sizes are on the device | [`pad_groups`] | [`unpad_groups`] |
//!
//! ```no_run
//! use fusewire_padding::{Groups, Tensor, TensorMut, half::bf16, open_gpu, pad_groups, padded_capacity};
//!
//! let stream = open_gpu(0)?.default_stream();
//! let tokens = stream.alloc_zeros::<bf16>(100 * 2048)?;
//! let experts = Groups::from_sizes(&stream, &[70, 0, 30])?;
//!
//! let rows = padded_capacity(100, experts.count(), 16)?;
//! let mut padded = stream.alloc_zeros::<bf16>(rows * 2048)?;
//! let mut padded_experts = Groups::from_sizes(&stream, &[0; 3])?;
//! let (x, out) = (Tensor::new(&tokens, 100, 2048)?, TensorMut::new(&mut padded, rows, 2048)?);
//! pad_groups(&stream, x, &experts, 16, out, &mut padded_experts)?; // now 80, 0 and 32 rows
//! # Ok::<(), fusewire_padding::Error>(())
//! ```

mod config;
mod grouped;
pub mod reference;
mod separate;
mod spare;

use fusewire_core::jit::Unit;
use fusewire_core::kernel::Coverage;
pub use fusewire_core::types::*;
pub use grouped::{pad_groups, unpad_groups};
pub use separate::{pad, pad_list, unpad, unpad_list};
pub use spare::zero_spare_rows;

/// The variants of this crate's kernels.
#[doc(hidden)]
pub fn catalogue(coverage: Coverage) -> Vec<Unit> {
    [config::catalogue(coverage), coverage.select([spare::ZeroSpare])].concat()
}
