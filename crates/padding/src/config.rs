//! The variants of `pad.cu`, and its parameter.

use bytemuck::{Pod, Zeroable};
use fusewire_core::jit::Unit;
use fusewire_core::kernel::{Block, Chunking, Coverage, GroupsRecord, Kernel, Matrix, Program};
use fusewire_core::{embed, mirror, variants};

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
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Tensor,
    List,
    PadGroups,
    UnpadGroups,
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
        static PROGRAM: Program<Config> = Program::new(embed!("padding" / "pad.cu"), &[]);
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
