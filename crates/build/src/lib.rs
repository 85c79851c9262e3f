//! Drives nvcc for Fusewire's build scripts and for `cargo xtask`, so that both use the same flags and budgets.
//! The Fusewire crates pin its exact version; applications have no need of it, and any release may change it.
//!
//! ```no_run
//! use fusewire_build::{Cutlass, Job, Nvcc, Output};
//!
//! let (nvcc, cutlass) = (Nvcc::find()?, Cutlass::find("third_party/cutlass".as_ref())?);
//! let job = Job { cutlass: Some(&cutlass), ..Job::new("kernels", "gemm.cu", "sm_90a", Output::Object) };
//! let compiled = nvcc.compile(&job)?;
//! println!("{} registers, after {:.1} s", compiled.usage.registers, compiled.seconds);
//! std::fs::write("gemm.o", compiled.code)?;
//! nvcc.link("gemm", &["gemm.o".into()])?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod cutlass;
mod error;
mod includes;
mod job;
mod nvcc;
mod process;
mod store;
mod usage;

pub use cutlass::Cutlass;
pub use error::{Error, Result};
pub use includes::Includes;
pub use job::{Job, Output};
pub use nvcc::{Compiled, Nvcc};
pub use process::{default_jobs, in_parallel};
pub use store::Store;
pub use usage::Usage;

/// The environment variables that this crate reads, for a build script's `rerun-if-env-changed`.
pub const VARIABLES: &[&str] = &["NVCC", "CUDA_HOME", "CUDA_PATH", "CUTLASS_DIR"];

/// The value of a variable that is set and not empty.
fn variable(name: &str) -> Option<std::ffi::OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}
