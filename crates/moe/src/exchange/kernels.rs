//! The exchange's own kernels, and their parameters. Tokens are moved by those of the layer.

use bytemuck::{Pod, Zeroable};
use fusewire_core::jit::Unit;
use fusewire_core::kernel::{Block, Coverage, Kernel, Matrix, Program};
use fusewire_core::{constants, embed, mirror, variants};

use crate::choice_rows::{self, ChoiceRows};
use crate::gates::{self, Gates};
use crate::router_output::{self, RouterOutput};

pub(super) const THREADS: u32 = 256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PlanParams {
    pub ids: u64,
    pub counts: u64,
    pub rows: u64,
    pub id_bytes: u32,
    pub tokens: u32,
    pub top_k: u32,
    pub experts_per_rank: u32,
    pub capacity: u32,
    pub unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct LabelParams {
    pub router: RouterOutput,
    pub rows: ChoiceRows,
    pub counts: u64,
    pub labels: Matrix,
    pub experts_per_rank: u32,
    pub capacity: u32,
    pub follows_tokens: u32,
    pub unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct UnpackParams {
    pub codes: Matrix,
    pub scales: Matrix,
    pub labels: Matrix,
    pub tokens: Matrix,
    pub gates: Gates,
    pub ids: u64,
    pub team: u32,
    pub unused: u32,
}

mirror!(PlanParams { ids, counts, rows, id_bytes, tokens, top_k, experts_per_rank, capacity, unused });
mirror!(LabelParams { router, rows, counts, labels, experts_per_rank, capacity, follows_tokens, unused });
mirror!(UnpackParams { codes, scales, labels, tokens, gates, ids, team, unused });

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Plan;

impl Kernel for Plan {
    type Params = PlanParams;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Plan> = Program::new(embed!("moe" / "exchange_plan.cu"), &[]);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    fn block(&self) -> Block {
        Block::of(1024)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Label;

impl Kernel for Label {
    type Params = LabelParams;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Label> = Program::new(
            embed!("moe" / "exchange_label.cu"),
            &[choice_rows::HEADER, gates::HEADER, router_output::HEADER],
        );
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    fn block(&self) -> Block {
        Block::of(THREADS)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Unpack {
    pub aligned: bool,
}

impl Unpack {
    /// The codes that a thread expands.
    pub const CODES: u32 = 32;
}

impl Kernel for Unpack {
    type Params = UnpackParams;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Unpack> =
            Program::new(embed!("moe" / "exchange_unpack.cu"), &[gates::HEADER]);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        constants!(ALIGNED = self.aligned)
    }

    fn block(&self) -> Block {
        Block::of(THREADS)
    }
}

pub(crate) fn catalogue(coverage: Coverage) -> Vec<Unit> {
    [
        coverage.select([Plan]),
        coverage.select([Label]),
        coverage.select(variants!(Unpack { aligned: &[false, true] })),
    ]
    .concat()
}
