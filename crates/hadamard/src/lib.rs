//! Hadamard transforms for low-precision training.
//!
//! [`Rht`] is the 16-point random Hadamard transform that NVFP4 training applies before it rounds, with the
//! bytes of NVIDIA Transformer Engine. `docs/numerics.md` is the contract.
//!
//! ```no_run
//! use fusewire_hadamard::*;
//!
//! let stream = open_gpu(0)?.default_stream();
//! let x = DeviceTensor::zeros(&stream, Shape::new(DType::BF16, 4096, 2048))?;
//! let mut y = DeviceTensor::zeros(&stream, Rht::output_shape(x.shape(), Direction::Columnwise))?;
//! Rht::new(x.view(), Direction::Columnwise).run(&stream, y.view_mut())?; // [2048, 4096]
//! # Ok::<(), Error>(())
//! ```

pub mod reference;
mod rht;

pub use fusewire_core::Direction;
use fusewire_core::jit::Unit;
use fusewire_core::kernel::Coverage;
pub use fusewire_core::types::*;
pub use rht::{DEFAULT_SIGNS, Rht};

/// The variants of this crate's kernels.
#[doc(hidden)]
pub fn catalogue(coverage: Coverage) -> Vec<Unit> {
    rht::catalogue(coverage)
}
