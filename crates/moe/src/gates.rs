//! Gates, biases and their gradients, as kernels see them.

use bytemuck::{Pod, Zeroable};
use fusewire_core::jit::File;
use fusewire_core::kernel::Matrix;
use fusewire_core::{DType, embed, mirror};

pub(crate) const HEADER: File = embed!("moe" / "gates.cuh");

/// `Gates` in `gates.cuh`.
pub(crate) type Gates = WideMatrix;

/// `WideMatrix` in `gates.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct WideMatrix {
    matrix: Matrix,
    dtype: u64,
}

mirror!(WideMatrix { matrix, dtype });

impl WideMatrix {
    /// `dtype` is F32, F16 or BF16.
    pub fn new(dtype: DType, matrix: Matrix) -> Self {
        let dtype = match dtype {
            DType::F32 => 0,
            DType::F16 => 1,
            _ => 2,
        };
        Self { matrix, dtype }
    }
}
