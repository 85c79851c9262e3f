//! A router's ids and gates, as kernels see them.

use bytemuck::{Pod, Zeroable};
use fusewire_core::jit::File;
use fusewire_core::kernel::Call;
use fusewire_core::{Buffer, Result, Shaped, Tensor, embed, mirror};

use crate::ExpertId;
use crate::gates::Gates;

pub(crate) const HEADER: File = embed!("moe" / "router_output.cuh");

/// `RouterOutput` in `router_output.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RouterOutput {
    ids: u64,
    gates: Gates,
    id_bytes: u32,
    experts: u32,
}

mirror!(RouterOutput { ids, gates, id_bytes, experts });

impl RouterOutput {
    pub fn bind<'a, I: ExpertId>(
        call: &mut Call<'a>,
        ids: Buffer<'a, I>,
        gates: Tensor<'a>,
        experts: usize,
    ) -> Result<Self> {
        let shape = gates.shape();
        Ok(Self {
            ids: call.read_buffer("ids", ids, shape.rows * shape.cols)?,
            gates: Gates::new(shape.dtype, call.read("gates", gates)?),
            id_bytes: size_of::<I>() as u32,
            experts: experts as u32,
        })
    }
}
