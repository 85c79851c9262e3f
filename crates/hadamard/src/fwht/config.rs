//! The variants of `fwht.cu`, and its parameter.

use bytemuck::{Pod, Zeroable};
use fusewire_core::jit::{Arch, Unit};
use fusewire_core::kernel::{Block, Coverage, Kernel, Matrix, Program};
use fusewire_core::{DType, constants, embed, mirror, variants};

use super::{Factors, factors};

/// The values that a thread holds.
const PER_THREAD: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Params {
    pub x: Matrix,
    pub out: Matrix,
    pub signs: u64,
    pub scale: f32,
    pub ahead: u32,
}

mirror!(Params { x, out, signs, scale, ahead });

/// `Access` in `slab.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Flat,
    Lines,
    Elements,
}

impl Access {
    /// The fastest way that suits both matrices.
    pub fn of(matrices: [&Matrix; 2], dtype: DType) -> Self {
        let is_flat = |matrix: &Matrix| {
            let len = u64::from(matrix.rows) * u64::from(matrix.cols);
            matrix.pitch == dtype.bytes(matrix.cols as usize) as u64
                && matrix.address.is_multiple_of(16)
                && len.is_multiple_of(8)
        };
        if matrices.into_iter().all(is_flat) {
            Self::Flat
        } else if matrices.into_iter().all(Matrix::has_whole_lines) {
            Self::Lines
        } else {
            Self::Elements
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Config {
    pub dtype: DType,
    pub access: Access,
    pub factors: Factors,
    pub signed: bool,
    pub inverse: bool,
    pub arch: Arch,
}

impl Config {
    /// The elements of one block: whole runs, whole warps, and at least three of those.
    pub fn slab(&self) -> usize {
        let size = self.factors.size();
        let odd = size >> size.trailing_zeros();
        size.max(if odd == 1 { 8192 } else { odd * 32 * PER_THREAD })
    }

    /// A slab passes through shared memory in halves if its F32 values would take more than 64 KiB, and in halves
    /// of that where the GPU has too little.
    fn passes(&self) -> usize {
        let passes = self.slab().div_ceil(16 << 10);
        if self.shared_bytes(passes) <= self.arch.shared_bytes() { passes } else { 2 * passes }
    }

    /// `Exchange` pads each 32 words with at most 4, and each plane with under 48.
    fn shared_bytes(&self, passes: usize) -> usize {
        4 * (self.slab() / passes * 9 / 8 + 96)
    }

    /// The blocks on one SM. A thread needs about 96 registers, and more where it holds values between passes.
    pub fn resident_blocks(&self) -> usize {
        let registers = if self.passes() > 1 || self.access == Access::Elements { 128 } else { 96 };
        (64 << 10) / (registers * self.slab() / PER_THREAD)
    }
}

impl Kernel for Config {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Config> = Program::new(embed!("hadamard" / "fwht.cu"), crate::HEADERS);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        let signs = match (self.signed, self.inverse) {
            (false, _) => "None",
            (true, false) => "Before",
            (true, true) => "After",
        };
        constants!(
            ELEMENT = self.dtype,
            ACCESS = format!("Access::{:?}", self.access),
            RUN_BITS = self.factors.bits,
            ORDER = self.factors.matrix.order(),
            MATRIX = self.factors.matrix.constant(self.inverse),
            SIGNS = format!("Signs::{signs}"),
            PASSES = self.passes(),
            RESIDENT = self.resident_blocks(),
        )
    }

    /// The plain transform of contiguous BF16 rows.
    fn is_default(&self) -> bool {
        self.dtype == DType::BF16 && self.access == Access::Flat && !self.signed && !self.inverse
    }

    fn block(&self) -> Block {
        let threads = (self.slab() / PER_THREAD) as u32;
        Block { shared_bytes: self.shared_bytes(self.passes()) as u32, ..Block::of(threads) }
    }
}

pub(crate) fn catalogue(arch: Arch, coverage: Coverage) -> Vec<Unit> {
    let sizes = (2..=super::MAX_SIZE).filter(|size| match coverage {
        // One size for each shape of the rounds.
        Coverage::Sources | Coverage::Pairs => {
            [2, 128, 2048, 16384, 32768, 12, 20, 640, 28672].contains(size)
        }
        Coverage::Default => {
            size.is_power_of_two() && *size >= 64 || size.is_multiple_of(1024) && *size <= 8192
        }
        Coverage::Full => true,
    });
    let factors: Vec<Factors> = sizes.filter_map(|size| factors(size, None).ok()).collect();
    let (accesses, flags) = ([Access::Elements, Access::Lines, Access::Flat], [false, true]);
    coverage.select(variants!(Config {
        factors: &factors,
        dtype: DType::WIDE,
        access: &accesses,
        signed: &flags,
        inverse: &flags,
        arch: &[arch]
    }))
}
