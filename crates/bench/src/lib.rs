//! Fusewire's workloads. The `bench` and `demo` programs and the criterion benchmarks all run these jobs.

pub mod foreign;
pub mod host;
pub mod jobs;
pub mod timing;
pub mod workloads;
