//! The gates and their gradients, as kernels see them.

use bytemuck::{Pod, Zeroable};
use fusewire_core::jit::File;
use fusewire_core::kernel::Matrix;
use fusewire_core::{DType, embed, mirror};

pub(crate) const HEADER: File = embed!("moe" / "gates.cuh");

/// `Gates` in `gates.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Gates {
    matrix: Matrix,
    dtype: u64,
}

mirror!(Gates { matrix, dtype });

impl Gates {
    /// `dtype` has passed [`checks::gates`](crate::checks::gates).
    pub fn new(dtype: DType, matrix: Matrix) -> Self {
        let dtype = match dtype {
            DType::F32 => 0,
            DType::F16 => 1,
            _ => 2,
        };
        Self { matrix, dtype }
    }
}
