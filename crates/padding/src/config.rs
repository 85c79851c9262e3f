//! The variants of `pad.cu`, and its parameter.

use bytemuck::{Pod, Zeroable};
use fusewire_core::jit::Unit;
use fusewire_core::kernel::{Block, Chunking, Coverage, GroupsRecord, Kernel, Matrix, Program};
use fusewire_core::{embed, mirror, variants};

/// The blocks of any variant for groups that fit on a multiprocessor.
pub(crate) const RESIDENT: u64 = 4;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Params {
    pub source: Matrix,
    pub target: Matrix,
    pub groups: GroupsRecord,
    pub padded_offsets: u64,
    pub sources: u64,
    pub targets: u64,
    pub tensors: u32,
    pub element_bits: u32,
    pub multiple: u32,
    /// A list's chunks, or the rows of the target that a routing can reach.
    pub extent: u32,
    pub is_flat: u64,
}

mirror!(Params {
    source,
    target,
    groups,
    padded_offsets,
    sources,
    targets,
    tensors,
    element_bits,
    multiple,
    extent,
    is_flat,
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Tensor,
    List,
    PadGroups,
    UnpadGroups,
}

/// How the target is cut into chunks. The device twin is `chunks.cuh`.
#[derive(Clone, Copy)]
pub(crate) struct Cut {
    pub chunking: Chunking,
    /// Whether pieces run on from one row into the next.
    pub is_flat: bool,
}

impl Cut {
    /// The cut for these matrices, each with the bytes of its rows. Those are the two sides of `runs` groups or tensors.
    pub fn of<'a>(
        matrices: impl IntoIterator<Item = (&'a Matrix, usize), IntoIter: Clone>,
        runs: u32,
    ) -> Self {
        // Flat chunks are larger than those of narrow rows, and a block meets the runs in its chunk one by one. So they
        // pay only if there is one for every multiprocessor, and runs are long.
        const LEAST_BYTES: u64 = 8 << 20;
        const LEAST_RUN_BYTES: u64 = 4 << 10;

        let mut matrices = matrices.into_iter();
        let chunking = Chunking::widest(matrices.clone());
        let is_large = || {
            let bytes: u64 =
                matrices.clone().map(|(matrix, bytes)| u64::from(matrix.rows) * bytes as u64).sum();
            bytes >= LEAST_BYTES.max(LEAST_RUN_BYTES * u64::from(runs))
        };
        let is_dense = |(matrix, bytes): (&Matrix, usize)| matrix.rows == 0 || matrix.pitch == bytes as u64;
        Self { chunking, is_flat: !chunking.is_aligned() && is_large() && matrices.all(is_dense) }
    }

    /// The chunks in `rows` rows of `row_bytes`.
    pub fn chunks(self, rows: u32, row_bytes: usize) -> u64 {
        if self.is_flat {
            self.chunking.flat_chunks(u64::from(rows) * row_bytes as u64)
        } else {
            self.chunking.chunks(rows, row_bytes)
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Config {
    pub mode: Mode,
    pub chunking: Chunking,
}

impl Kernel for Config {
    type Params = Params;

    const TUNED: bool = true;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Config> =
            Program::new(embed!("padding" / "pad.cu"), &[embed!("padding" / "chunks.cuh")]);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        [vec![("MODE", format!("Mode::{:?}", self.mode))], self.chunking.constants()].concat()
    }

    /// Rows in multiples of 16 bytes, of any type.
    fn is_default(&self) -> bool {
        Chunking::ALL.last() == Some(&self.chunking)
    }

    fn block(&self) -> Block {
        Chunking::BLOCK
    }
}

pub(crate) fn catalogue(coverage: Coverage) -> Vec<Unit> {
    let modes = [Mode::Tensor, Mode::List, Mode::UnpadGroups, Mode::PadGroups];
    coverage.select(variants!(Config { mode: &modes, chunking: Chunking::ALL }))
}
