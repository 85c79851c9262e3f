//! Number formats, descriptors, the JIT and built kernels.

mod built;
mod child;
mod descriptors;
mod formats;
mod jit;
