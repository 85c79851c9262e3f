//! What Fusewire's tests and benchmarks share: guarded device buffers, seeded data, comparisons, the Transformer
//! Engine fixture, and the inputs that are known to break kernels.
//!
//! Tests that need a GPU live in modules named `gpu`, and those that need only a compiler in modules named `nvrtc` or
//! `nvcc`. All are `#[ignore]`d, and `cargo xtask test` runs whichever the machine can.

pub mod cases;
mod catalogue;
pub mod compare;
mod data;
mod device;
mod fixture;
mod guarded;
mod stored;

pub use catalogue::{compile_catalogue, is_full_run, with_field_assertions};
pub use data::{block_of, normal, poison, poisoned_quantized, random_bytes, seeded};
pub use device::{
    allocated_bytes, capture, device_normal, device_normal_of, device_repeating, download_block, gpu,
    kernels_in, tracked_gpu,
};
pub use fixture::Fixture;
pub use guarded::{Guarded, GuardedQuantized, Placement};
pub use stored::{GuardedStored, quantize_stored};
