//! What the first release stored: quantized tensors, built kernels and a recording.

mod built_kernels;
mod layouts;
mod recorded_program;
