//! Zeroing the amaxes that a later kernel merges into. Unlike a memset, it can overlap its neighbours' launches
//! and honour the no-op flag.

use bytemuck::{Pod, Zeroable};

use super::{Block, Call, Function, Kernel, Program};
use crate::{Result, embed, mirror};

const THREADS: u32 = 128;

/// The kernel that zeroes F32 values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clear;

/// The parameter of [`Clear`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    values: [u64; 2],
    count: u64,
    noop: u64,
}

mirror!(Params { values, count, noop });

impl Kernel for Clear {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Clear> = Program::new(embed!("common" / "clear.cu"), &[]);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    fn block(&self) -> Block {
        Block::of(THREADS)
    }
}

impl Call<'_> {
    /// Zeroes `count` values at each of two addresses that is not 0, unless the flag at `noop` is set.
    ///
    /// # Safety
    /// The call must have bound the values, and the flag unless `noop` is 0.
    pub unsafe fn clear(
        &self,
        function: Function<Clear>,
        values: [u64; 2],
        count: usize,
        noop: u64,
    ) -> Result<()> {
        let params = Params { values, count: count as u64, noop };
        // SAFETY: the kernel touches only what the caller vouches for.
        unsafe { self.launch(function, params.count.div_ceil(THREADS.into()), &params) }
    }
}
