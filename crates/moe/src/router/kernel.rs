//! The variants of `router.cu`, and their parameter.

use bytemuck::{Pod, Zeroable};
use fusewire_core::jit::{File, Unit};
use fusewire_core::kernel::{Block, Coverage, Kernel, Matrix, Program};
use fusewire_core::{DType, Shape, constants, embed, mirror, variants};

use super::Router;
use crate::gates::{self, Gates};

/// The tokens of a block.
pub(super) const WARPS: usize = 4;

/// `Router` in `router_scores.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RouterRecord {
    scoring: u32,
    top_k: u32,
    renormalizes: u32,
    groups: u32,
    kept_groups: u32,
    scale: f32,
}

impl From<&Router> for RouterRecord {
    fn from(router: &Router) -> Self {
        let (groups, kept) = router.group_limit.unwrap_or_default();
        Self {
            scoring: router.scoring as u32,
            top_k: router.top_k as u32,
            renormalizes: router.renormalize.into(),
            groups: groups as u32,
            kept_groups: kept as u32,
            scale: router.scale,
        }
    }
}

/// `Ids` in `router_scores.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Ids {
    data: u64,
    bytes: u64,
}

impl Ids {
    pub fn new<I>(address: u64) -> Self {
        Self { data: address, bytes: size_of::<I>() as u64 }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Params {
    pub router: RouterRecord,
    pub logits: Matrix,
    pub dlogits: Matrix,
    pub ids: Ids,
    pub gates: Gates,
    pub bias: u64,
    pub mean_scores: u64,
    pub counts: u64,
    pub parts: u64,
    pub part_count: u64,
}

mirror!(RouterRecord { scoring, top_k, renormalizes, groups, kept_groups, scale });
mirror!(Ids { data, bytes });
mirror!(Params { router, logits, dlogits, ids, gates, bias, mean_scores, counts, parts, part_count });

/// `Step` in `router.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Forward,
    Backward,
    BalanceParts,
    BalanceTotals,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Variant {
    step: Step,
    dtype: DType,
    per_lane: usize,
}

impl Variant {
    /// It reads no logits, so one serves all.
    pub const TOTALS: Self = Self { step: Step::BalanceTotals, dtype: DType::F32, per_lane: 4 };

    pub fn new(step: Step, logits: Shape) -> Self {
        Self { step, dtype: logits.dtype, per_lane: logits.cols.div_ceil(32).next_power_of_two().max(4) }
    }
}

impl Kernel for Variant {
    type Params = Params;

    const TUNED: bool = true;

    fn program() -> &'static Program<Self> {
        const HEADERS: &[File] =
            &[gates::HEADER, embed!("moe" / "router_scores.cuh"), embed!("moe" / "router_select.cuh")];
        static PROGRAM: Program<Variant> = Program::new(embed!("moe" / "router.cu"), HEADERS);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        constants!(STEP = format!("Step::{:?}", self.step), TYPE = self.dtype, PER_LANE = self.per_lane)
    }

    fn is_default(&self) -> bool {
        self.dtype != DType::F16 && self.per_lane <= 8
    }

    fn block(&self) -> Block {
        Block::of(32 * WARPS as u32)
    }
}

pub(crate) fn catalogue(coverage: Coverage) -> Vec<Unit> {
    let steps = [Step::BalanceParts, Step::Backward, Step::Forward];
    let of_logits = variants!(Variant { step: &steps, dtype: DType::WIDE, per_lane: &[32, 16, 8, 4] });
    coverage.select([Variant::TOTALS].into_iter().chain(of_logits))
}
