//! Grouped GEMM for mixture-of-experts layers: forward, dgrad and wgrad in BF16, F16 and FP8, on unpadded
//! groups whose sizes the host never sees.
//!
//! | Pass | For each group | Shapes |
//! |---|---|---|
//! | [`GroupedGemm::forward`] | `y = x wᵀ` | `x` `[M, K]`, `w` `[N, K]`, `y` `[M, N]` |
//! | [`GroupedGemm::dgrad`] | `dx = dy w` | `dy` `[M, N]`, `dx` `[M, K]` |
//! | [`GroupedGemm::wgrad`] | `dw = dyᵀ x` | `dw` `[N, K]` |
//!
//! Tokens can be gathered as they are read ([`Operand::gather`]), and [`Swiglu`] can follow the product.
//!
//! Under 16-bit tokens, forward and dgrad read MXFP4, NVFP4 or FP8 weights as a checkpoint [stores](StoredWeights) them.
//! All three passes also take two inputs in NVFP4 or in MXFP8.
//!
//! Sums are F32. Identical calls give identical bits, but a token's bits can change with the rest of its batch. There
//! is no alignment rule, no workspace but for NVFP4 or MXFP8 tokens, and in 16 bits no transposed copy. [`GroupedGemm::plan`] says which kernel
//! a call gets, and why.
//!
//! The `cutlass` feature adds CUTLASS as a second back end, which `GroupedGemm::cutlass` selects.
//!
//! ```no_run
//! use fusewire_grouped_gemm::*;
//!
//! let stream = open_gpu(0)?.default_stream();
//! let bf16 = |rows, cols| DeviceTensor::zeros(&stream, Shape::new(DType::BF16, rows, cols));
//! let experts = Groups::from_sizes(&stream, &[130, 0, 65])?;
//! let (x, weights, mut y) = (bf16(195, 2048)?, bf16(3 * 1536, 2048)?, bf16(195, 1536)?);
//! GroupedGemm::forward(x.view(), weights.view()).groups(&experts).run(&stream, y.view_mut())?;
//! # Ok::<(), Error>(())
//! ```

mod bind;
mod catalogue;
mod check;
mod codes;
mod config;
mod cutlass;
mod expansion;
mod first_release;
mod gemm;
mod launch;
mod operand;
mod pair;
mod plan;
mod planner;
pub mod reference;
mod schedule;
mod swiglu;
mod variant;
mod widen;

#[doc(hidden)]
pub use catalogue::catalogue;
pub use config::{Backend, Config, Pass, Problem};
#[doc(hidden)]
pub use cutlass::instance::Instance as CutlassInstance;
#[cfg(feature = "cutlass")]
pub use cutlass::workspace::{cutlass_workspace, cutlass_workspace_len};
#[doc(hidden)]
pub use first_release::first_release_successors;
pub use fusewire_core::types::*;
pub use fusewire_core::{
    Activation, Clamp, Device, Direction, Grouping, LAYOUT_FORMAT, Layout, Nonlinearity, Part, Quantized,
    Scaling, StoredWeights, WeightFormat,
};
pub use gemm::GroupedGemm;
pub use operand::{Operand, Output};
pub use plan::Plan;
pub use swiglu::Swiglu;
pub use widen::expansion_workspace_len;
