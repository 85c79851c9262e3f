//! Number formats, descriptors and the JIT.

mod descriptors;
mod formats;
mod jit;
