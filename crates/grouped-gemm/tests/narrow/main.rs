//! Products on narrow codes: 16-bit tokens with four-bit or FP8 weights, and both operands in NVFP4 or in MXFP8.

mod case;
mod gpu;
