//! Number formats, descriptors, the JIT and built kernels.

mod built;
mod child;
mod dependent;
mod descriptors;
mod formats;
mod jit;
mod stored;
