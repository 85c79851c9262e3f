//! The last step of the gates' gradients.

use bytemuck::{Pod, Zeroable};
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::kernel::{Block, Call, Kernel, Matrix, Program};
use fusewire_core::{DType, Result, Shape, Shaped, Tensor, TensorMut, embed, mirror};

use crate::choice_rows::{self, ChoiceRows};
use crate::gates::{self, Gates};
use crate::{Routing, checks};

const THREADS: u32 = 256;

/// Gives each choice the sum of its row of `parts`, or zero.
pub(crate) fn gate_grads(
    stream: &CudaStream,
    routing: &Routing,
    parts: Tensor<'_>,
    out: TensorMut<'_>,
) -> Result<()> {
    let (pairs, mut call) = (routing.choice_rows().len(), Call::new(stream)?);
    parts.shape().must_be("parts", Shape::new(DType::F32, pairs, parts.shape().cols))?;
    checks::gates("dgates", out.shape(), routing.tokens(), routing.top_k())?;
    let params = Params {
        parts: call.read("parts", parts)?,
        out: Gates::new(out.shape().dtype, call.write("dgates", out)?),
        rows: ChoiceRows::bind(&mut call, routing)?,
    };
    // SAFETY: `parts` has the routing's rows, and the kernel checks each against their number.
    unsafe { call.launch(call.load(GateGrads)?, (pairs as u64).div_ceil(THREADS.into()), &params) }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Params {
    parts: Matrix,
    out: Gates,
    rows: ChoiceRows,
}

mirror!(Params { parts, out, rows });

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct GateGrads;

impl Kernel for GateGrads {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<GateGrads> =
            Program::new(embed!("moe" / "gate_grads.cu"), &[choice_rows::HEADER, gates::HEADER]);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    fn block(&self) -> Block {
        Block::of(THREADS)
    }
}
