//! Exchanging the two leading dimensions of a tensor.

use bytemuck::{Pod, Zeroable};
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::jit::Unit;
use fusewire_core::kernel::{Block, Call, Chunking, Coverage, Kernel, Matrix, Program};
use fusewire_core::{Result, Shape, Shaped, Tensor, TensorMut, embed, ensure, mirror};

/// Turns `[outer, inner, C]` into `[inner, outer, C]`. Both are given as matrices of `outer * inner` rows.
pub fn swap_leading(stream: &CudaStream, x: Tensor<'_>, outer: usize, out: TensorMut<'_>) -> Result<()> {
    let (inner, row_bytes) = (check(x.shape(), outer, out.shape())?, x.shape().row_bytes());
    let mut call = Call::new(stream)?;
    let (source, target) = (call.read("x", x)?, call.write("out", out)?);
    let chunking = Chunking::widest([(&source, row_bytes), (&target, row_bytes)]);
    let (outer, inner, row_words) = (outer as u32, inner as u32, chunking.row_words(row_bytes));
    let (function, blocks) = (call.load(Config(chunking))?, chunking.chunks(target.rows, row_bytes));
    // SAFETY: the two have one shape, and the kernel permutes its rows.
    unsafe { call.launch(function, blocks, &Params { source, target, outer, inner, row_words, unused: 0 }) }
}

/// Returns the inner dimension.
pub(crate) fn check(x: Shape, outer: usize, out: Shape) -> Result<usize> {
    ensure!(
        x.rows.is_multiple_of(outer),
        Shape,
        "outer",
        "is {outer}, which does not divide the rows of {x}"
    );
    out.must_be("out", x)?;
    Ok(x.rows.checked_div(outer).unwrap_or(0))
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    source: Matrix,
    target: Matrix,
    outer: u32,
    inner: u32,
    row_words: u32,
    unused: u32,
}

mirror!(Params { source, target, outer, inner, row_words, unused });

#[derive(Clone, Copy, PartialEq, Eq)]
struct Config(Chunking);

impl Kernel for Config {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Config> = Program::new(embed!("transpose" / "swap_leading.cu"), &[]);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        self.0.constants()
    }

    fn block(&self) -> Block {
        Chunking::BLOCK
    }
}

pub(crate) fn catalogue(coverage: Coverage) -> Vec<Unit> {
    coverage.select(Chunking::ALL.iter().copied().map(Config))
}
