//! Arguments as kernels see them. Each record has a twin under `kernels/common/`.

use bytemuck::{Pod, Zeroable};

use crate::mirror;

/// `Matrix` in `base.cuh`. The default stands for an argument that is absent.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Matrix {
    /// The address of the first element.
    pub address: u64,
    /// Bytes from one row to the next.
    pub pitch: u64,
    /// Its rows.
    pub rows: u32,
    /// Elements in a row.
    pub cols: u32,
}

mirror!(Matrix { address as data, pitch, rows, cols });

impl Matrix {
    /// Whether every row starts at a multiple of `bytes`, which is a power of two.
    pub fn is_aligned(&self, bytes: u64) -> bool {
        (self.address | self.pitch) & (bytes - 1) == 0
    }
}

/// `Groups` in `groups.cuh`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct GroupsRecord {
    /// The address of `count + 1` offsets.
    pub offsets: u64,
    /// The address of the sticky flag.
    pub fault: u64,
    /// The number of groups.
    pub count: u32,
    /// The rows of the buffer, to which the offsets are clamped.
    pub rows: u32,
}

mirror!(GroupsRecord { offsets, fault, count, rows });

/// `Scales` in `quantized.cuh`: one scale per line and block, padded in both.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ScalesRecord {
    /// The address of the first scale, or 0.
    pub address: u64,
    /// Lines that have scales.
    pub lines: u32,
    /// Blocks along a line.
    pub blocks: u32,
    /// Lines with the padding.
    pub padded_lines: u32,
    /// Blocks with the padding.
    pub padded_blocks: u32,
}

mirror!(ScalesRecord { address as data, lines, blocks, padded_lines, padded_blocks });

/// `Side` in `quantized.cuh`: one direction of a quantized tensor.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Side {
    /// The codes.
    pub data: Matrix,
    /// What they are multiplied by.
    pub scales: ScalesRecord,
    /// The address of NVFP4's amaxes.
    pub amax: u64,
}

mirror!(Side { data, scales, amax });

/// `Quantized` in `quantized.cuh`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct QuantizedRecord {
    /// Rowwise, then columnwise.
    pub sides: [Side; 2],
}

mirror!(QuantizedRecord { sides });

/// A list as a launch sees it.
#[derive(Clone, Copy, Debug)]
pub struct Table<'a, R> {
    /// The device address of the records.
    pub address: u64,
    /// On Hopper, the address of a descriptor for each matrix of each record. It is blank where
    /// [`TensorMap::can_describe`](super::TensorMap::can_describe) is false.
    pub maps: u64,
    /// The records' copy on the host.
    pub records: &'a [R],
}
