//! Giving a value to the rows that no group covers.

use bytemuck::{Pod, Zeroable};
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::kernel::{Block, Call, GroupsRecord, Kernel, Matrix, Program};
use fusewire_core::{Groups, Result, Shaped, TensorMut, embed, mirror};

const WARPS: u32 = 8;
/// Enough to fill memory at full speed, and few enough to cost nothing where no row is spare.
const BLOCKS_PER_MULTIPROCESSOR: usize = 2;

/// Fills the rows of `out` that are outside every group with zero bytes.
///
/// Other operations leave spare rows as they are. This is for a caller whose next step reads whole buffers.
pub fn zero_spare_rows(stream: &CudaStream, groups: &Groups, out: TensorMut<'_>) -> Result<()> {
    let (shape, mut call) = (out.shape(), Call::new(stream)?);
    let params = Params {
        groups: call.groups(groups, shape.rows)?,
        out: call.write("out", out)?,
        row_bytes: shape.row_bytes() as u64,
    };
    let most = BLOCKS_PER_MULTIPROCESSOR * call.device().multiprocessors;
    let blocks = shape.rows.div_ceil(WARPS as usize).min(most);
    // SAFETY: the kernel clamps the groups to the rows of `out`, and writes only the others.
    unsafe { call.launch(call.load(ZeroSpare)?, blocks as u64, &params) }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Params {
    groups: GroupsRecord,
    out: Matrix,
    row_bytes: u64,
}

mirror!(Params { groups, out, row_bytes });

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ZeroSpare;

impl Kernel for ZeroSpare {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<ZeroSpare> = Program::new(embed!("padding" / "zero_spare.cu"), &[]);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    fn block(&self) -> Block {
        Block::of(32 * WARPS)
    }
}
