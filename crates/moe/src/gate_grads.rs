//! The last step of the gates' gradients.

use bytemuck::{Pod, Zeroable};
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::kernel::{Block, Call, Kernel, Matrix, Program};
use fusewire_core::{BufferMut, DType, Result, Shape, Shaped, Tensor, embed, mirror};

use crate::Routing;

const THREADS: u32 = 256;

/// Gives each choice the sum of its row of `parts`, or zero.
pub(crate) fn gate_grads(
    stream: &CudaStream,
    routing: &Routing,
    parts: Tensor<'_>,
    out: BufferMut<'_, f32>,
) -> Result<()> {
    let (pairs, mut call) = (routing.choice_rows().len(), Call::new(stream)?);
    parts.shape().must_be("parts", Shape::new(DType::F32, pairs, parts.shape().cols))?;
    let params = Params {
        parts: call.read("parts", parts)?,
        rows: call.read_buffer("routing", routing.choice_rows().into(), pairs)?,
        out: call.write_buffer("dgates", out, pairs)?,
        pairs: pairs as u32,
        unused: 0,
    };
    // SAFETY: only the sort writes a routing's rows, and it keeps them inside `parts` or at -1.
    unsafe { call.launch(call.load(GateGrads)?, params.pairs.div_ceil(THREADS).into(), &params) }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Params {
    parts: Matrix,
    rows: u64,
    out: u64,
    pairs: u32,
    unused: u32,
}

mirror!(Params { parts, rows, out, pairs, unused });

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct GateGrads;

impl Kernel for GateGrads {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<GateGrads> = Program::new(embed!("moe" / "gate_grads.cu"), &[]);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    fn block(&self) -> Block {
        Block::of(THREADS)
    }
}
