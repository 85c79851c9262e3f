//! The rows of a routing's choices, as kernels see them.

use bytemuck::{Pod, Zeroable};
use fusewire_core::jit::File;
use fusewire_core::kernel::Call;
use fusewire_core::{Result, embed, mirror};

use crate::Routing;

pub(crate) const HEADER: File = embed!("moe" / "choice_rows.cuh");

/// `ChoiceRows` in `choice_rows.cuh`. A kernel gets no row from it that the routing does not have.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ChoiceRows {
    rows: u64,
    fault: u64,
    count: u32,
    top_k: u32,
}

mirror!(ChoiceRows { rows, fault, count, top_k });

impl ChoiceRows {
    /// Rows at the bound address `rows`, among `count`, with no flag to raise.
    pub fn unflagged(rows: u64, count: usize, top_k: usize) -> Self {
        Self { rows, fault: 0, count: count as u32, top_k: top_k as u32 }
    }

    pub fn bind<'a>(call: &mut Call<'a>, routing: &'a Routing) -> Result<Self> {
        let count = routing.choice_rows().len();
        Ok(Self {
            rows: call.read_buffer("routing", routing.choice_rows().into(), count)?,
            fault: call.groups(routing.groups(), count)?.fault,
            count: count as u32,
            top_k: routing.top_k() as u32,
        })
    }
}
