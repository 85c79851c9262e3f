//! Descriptors for Hopper's tensor memory accelerator (TMA).

use std::ptr;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys;

use super::{Matrix, Mirror};
use crate::{DType, Result};

/// `TensorMap` in `hopper.cuh`. The driver's own type changes its alignment between CUDA 12 and 13.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(128))]
pub struct TensorMap([u64; 16]);

impl Mirror for TensorMap {}

impl TensorMap {
    /// The rows of a box, which is what one copy moves.
    pub const BOX_ROWS: usize = 64;
    /// The bytes in one row of a box, which is also the width of its swizzle.
    pub const BOX_BYTES: usize = 128;

    /// Whether TMA can address `matrix`.
    pub fn can_describe(matrix: &Matrix) -> bool {
        matrix.is_aligned(16) && matrix.pitch < 1 << 40 && matrix.rows > 0 && matrix.cols > 0
    }

    /// Describes `matrix`. Outside it, a load gives zeros and a store does nothing.
    pub fn new(matrix: &Matrix, dtype: DType) -> Result<Self> {
        Self::stack(matrix, dtype, 1, matrix.pitch)
    }

    /// Describes `slabs` matrices like `matrix`, `slab_bytes` apart. That is a multiple of 16 below 2^40.
    pub fn stack(matrix: &Matrix, dtype: DType, slabs: u32, slab_bytes: u64) -> Result<Self> {
        Self::with_box_rows(matrix, dtype, slabs, slab_bytes, Self::BOX_ROWS)
    }

    /// Like [`stack`](Self::stack), for copies of `box_rows`. To TMA, two four-bit codes are one element.
    pub fn with_box_rows(
        matrix: &Matrix,
        dtype: DType,
        slabs: u32,
        slab_bytes: u64,
        box_rows: usize,
    ) -> Result<Self> {
        use sys::CUtensorMapDataType::{
            CU_TENSOR_MAP_DATA_TYPE_FLOAT32, CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
        };

        // Only a store that adds looks at more than the width.
        let element = match dtype.bits() {
            32 => CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
            16 => CU_TENSOR_MAP_DATA_TYPE_UINT16,
            _ => CU_TENSOR_MAP_DATA_TYPE_UINT8,
        };
        let cols = if dtype.bits() == 4 { matrix.cols.div_ceil(2) } else { matrix.cols };
        let extents: [u64; 3] = [cols.into(), matrix.rows.into(), slabs.into()];
        let box_extents: [u32; 3] = [(Self::BOX_BYTES / dtype.bytes(1)) as u32, box_rows as u32, 1];
        let mut map = Self::zeroed();
        // SAFETY: the map has the driver's size and alignment, and the arrays have the lengths of rank 3.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                ptr::from_mut(&mut map).cast(),
                element,
                3,
                matrix.address as *mut _,
                extents.as_ptr(),
                [matrix.pitch, slab_bytes].as_ptr(),
                box_extents.as_ptr(),
                [1, 1, 1].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .result()?;
        Ok(map)
    }
}
