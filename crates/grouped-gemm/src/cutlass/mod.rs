//! The CUTLASS back end. Only the list of its instances exists without the feature.

pub mod instance;
#[cfg(feature = "cutlass")]
pub mod launch;
#[cfg(feature = "cutlass")]
mod linked;
#[cfg(feature = "cutlass")]
pub mod workspace;
