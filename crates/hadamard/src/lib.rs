//! Hadamard transforms and fused NVFP4 casts, for GPUs from Ampere on.
//!
//! | Operation | What it does |
//! |---|---|
//! | [`Nvfp4Cast`] | Casts a tensor or a buffer of groups to NVFP4, rowwise and columnwise from one read, with an optional random Hadamard transform (RHT) of the columns |
//! | [`Amax`] | The amaxes before and after the RHT, in one pass |
//! | [`Dequantize`] | The way back from NVFP4 |
//! | [`Mxfp4Cast`] | Casts weights to MXFP4, in the layout of gpt-oss |
//! | [`Rht`] | The 16-point RHT on its own, and its inverse |
//! | [`Fwht`] | The fast Walsh-Hadamard transform of rows, at sizes up to 32768 |
//!
//! The NVFP4 and RHT bytes are NVIDIA Transformer Engine's. `docs/numerics.md` is the contract.
//!
//! ```no_run
//! use fusewire_hadamard::*;
//!
//! let stream = open_gpu(0)?.default_stream();
//! let x = DeviceTensor::zeros(&stream, Shape::new(DType::BF16, 4096, 2048))?;
//! let layout = Layout::new(Shape::new(DType::E2M1, 4096, 2048), Scaling::Nvfp4)?;
//! let mut out = Quantized::zeros(&stream, layout, Direction::BOTH)?;
//! Nvfp4Cast::new(x.view()).rht(DEFAULT_SIGNS).run(&stream, out.view_mut())?;
//! # Ok::<(), Error>(())
//! ```

mod fwht;
mod mxfp4;
mod nvfp4;
pub mod reference;
mod rht;

use fusewire_core::embed;
use fusewire_core::jit::{Arch, File, Unit};
use fusewire_core::kernel::Coverage;
pub use fusewire_core::types::*;
pub use fusewire_core::{
    Dequantize, Direction, Grouping, LAYOUT_FORMAT, Layout, Part, Quantized, Scaling, StoredWeights,
    swizzle_scales, unswizzle_scales,
};
pub use fwht::{Fwht, FwhtOptions, HadamardMatrix};
pub use mxfp4::Mxfp4Cast;
pub use nvfp4::{Amax, Nvfp4Cast};
pub use rht::{DEFAULT_SIGNS, Rht};

const HEADERS: &[File] = &[
    embed!("hadamard" / "butterfly.cuh"),
    embed!("hadamard" / "nvfp4.cuh"),
    embed!("hadamard" / "panel.cuh"),
    embed!("hadamard" / "philox.cuh"),
    embed!("hadamard" / "rht16.cuh"),
    embed!("hadamard" / "slab.cuh"),
    embed!("hadamard" / "small_matrix.cuh"),
];

/// The variants of this crate's kernels.
#[doc(hidden)]
pub fn catalogue(arch: Arch, coverage: Coverage) -> Vec<Unit> {
    [
        rht::catalogue(coverage),
        nvfp4::catalogue(coverage),
        mxfp4::catalogue(coverage),
        fwht::catalogue(arch, coverage),
    ]
    .concat()
}
