//! Sorting the tokens' choices by expert.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use fusewire_core::cudarc::driver::{CudaSlice, CudaStream};
use fusewire_core::kernel::{Block, Call, Kernel, Program};
use fusewire_core::{
    Buffer, DType, Groups, Held, MAX_EXTENT, Result, Shape, Shaped, Tensor, embed, ensure, mirror,
};

use crate::checks;
use crate::gates::{self, Gates};

/// The types that ids can have: `i32`, and `i64` as `torch.topk` gives them.
pub trait ExpertId: Copy + Into<i64> + sealed::Sealed + 'static {}

impl ExpertId for i32 {}
impl ExpertId for i64 {}

mod sealed {
    pub trait Sealed {}

    impl Sealed for i32 {}
    impl Sealed for i64 {}
}

/// Which rows of the experts' buffers belong to which token, on the device.
///
/// Each of a token's `top_k` choices becomes one row. Rows are ordered by expert, and within an expert by token and
/// choice. There are always `tokens * top_k` rows; those of choices that have no expert here are spare, and come last.
#[derive(Debug)]
pub struct Routing {
    tokens: usize,
    top_k: usize,
    groups: Groups,
    choice_rows: Held<i32>,
    row_tokens: Held<i32>,
    row_gates: Held<f32>,
}

impl Routing {
    /// The most experts on one GPU.
    pub const MAX_EXPERTS: usize = 1 << 16;

    /// Allocates a routing in which no token has an expert yet.
    pub fn new(stream: &Arc<CudaStream>, tokens: usize, top_k: usize, experts: usize) -> Result<Self> {
        let rows = check(tokens, top_k, experts)?;
        let nowhere = vec![-1; rows];
        Ok(Self {
            tokens,
            top_k,
            groups: Groups::from_sizes(stream, &vec![0; experts])?,
            choice_rows: stream.clone_htod(&nowhere)?.into(),
            row_tokens: stream.clone_htod(&nowhere)?.into(),
            row_gates: stream.alloc_zeros(rows)?.into(),
        })
    }

    /// Uses memory that cudarc does not own, and allocates nothing. `groups` has the experts' offsets, and `arrays` the
    /// addresses of [`choice_rows`](Self::choice_rows), [`row_tokens`](Self::row_tokens) and
    /// [`row_gates`](Self::row_gates). They hold an earlier routing, or anything until the first update.
    /// Kernels do not trust them: a row or a token that is out of range is skipped, and raises the flag.
    ///
    /// # Safety
    /// Each array has `tokens * top_k` elements of its own, which must stay readable and writable in the groups'
    /// context for as long as the routing is in use.
    pub unsafe fn from_raw_parts(
        groups: Groups,
        tokens: usize,
        top_k: usize,
        arrays: [u64; 3],
    ) -> Result<Self> {
        let (rows, stream) = (check(tokens, top_k, groups.count())?, groups.offsets().stream());
        // SAFETY: the caller's promise.
        let (choice_rows, row_tokens, row_gates) = unsafe {
            (
                Held::foreign(stream, arrays[0], rows),
                Held::foreign(stream, arrays[1], rows),
                Held::foreign(stream, arrays[2], rows),
            )
        };
        Ok(Self { tokens, top_k, groups, choice_rows, row_tokens, row_gates })
    }

    /// The bytes that [`from_raw`](Self::from_raw) takes, which are a multiple of 256.
    pub fn raw_len(tokens: usize, top_k: usize, experts: usize) -> Result<usize> {
        let rows = check(tokens, top_k, experts)?;
        Ok(3 * array_len(rows) + array_len(experts + 2))
    }

    /// [`from_raw_parts`](Self::from_raw_parts) with every part, and the flag, in one buffer. Its layout holds for one
    /// release.
    ///
    /// # Safety
    /// As there, for the [`raw_len`](Self::raw_len) bytes at `address`.
    pub unsafe fn from_raw(
        stream: &Arc<CudaStream>,
        address: u64,
        tokens: usize,
        top_k: usize,
        experts: usize,
    ) -> Result<Self> {
        let step = array_len(check(tokens, top_k, experts)?) as u64;
        let [arrays @ .., offsets] = [0, 1, 2, 3].map(|index| address + index * step);
        let fault = offsets + 4 * (experts as u64 + 1);
        // SAFETY: the parts are disjoint and end within `raw_len` bytes.
        unsafe {
            let groups = Groups::from_raw_parts(stream, offsets, experts + 1, fault)?;
            Self::from_raw_parts(groups, tokens, top_k, arrays)
        }
    }

    /// As [`Groups::expecting_rows`], for when most choices are usually on other GPUs.
    pub fn expecting_rows(self, rows: usize) -> Self {
        Self { groups: self.groups.expecting_rows(rows), ..self }
    }

    /// Enqueues the sort. `ids` and `gates` are dense `[tokens, top_k]`.
    ///
    /// An id of -1 means that the expert is not on this GPU, and the choice is left out; a batch that is short can be
    /// filled up with it. Any other id that is not an expert's is left out too, and raises the flag.
    pub fn update<'a>(
        &'a mut self,
        stream: &'a CudaStream,
        ids: impl Into<Buffer<'a, i32>>,
        gates: impl Into<Buffer<'a, f32>>,
    ) -> Result<()> {
        let (gates, Self { tokens, top_k, .. }) = (gates.into(), &*self);
        checks::choices("gates", gates.len(), *tokens, *top_k)?;
        let gates = Tensor::from_buffer(gates, Shape::new(DType::F32, *tokens, *top_k), *top_k)?;
        self.update_from(stream, ids, gates)
    }

    /// As [`update`](Self::update), from what a router gives: `i32` or `i64` ids, and `[tokens, top_k]` gates in F32,
    /// F16 or BF16. The sort converts them, so this is one launch too.
    pub fn update_from<'a, I: ExpertId>(
        &'a mut self,
        stream: &'a CudaStream,
        ids: impl Into<Buffer<'a, I>>,
        gates: Tensor<'a>,
    ) -> Result<()> {
        let (ids, pairs) = (ids.into(), self.tokens * self.top_k);
        checks::choices("ids", ids.len(), self.tokens, self.top_k)?;
        checks::gates("gates", gates.shape(), self.tokens, self.top_k)?;
        let mut call = Call::new(stream)?;
        let groups = call.write_groups(&mut self.groups)?;
        let params = Params {
            ids: call.read_buffer("ids", ids, pairs)?,
            gates: Gates::new(gates.shape().dtype, call.read("gates", gates)?),
            offsets: groups.offsets,
            fault: groups.fault,
            rows: call.write_buffer("routing", self.choice_rows.buffer_mut(), pairs)?,
            row_tokens: call.write_buffer("routing", self.row_tokens.buffer_mut(), pairs)?,
            row_gates: call.write_buffer("routing", self.row_gates.buffer_mut(), pairs)?,
            id_bytes: size_of::<I>() as u32,
            experts: groups.count,
        };
        // SAFETY: each block writes one offset, and the kernel keeps pairs and rows below `pairs`.
        unsafe { call.launch(call.load(Route)?, u64::from(groups.count) + 1, &params) }
    }

    /// The number of tokens.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// The choices of each token.
    pub fn top_k(&self) -> usize {
        self.top_k
    }

    /// The rows of each expert.
    pub fn groups(&self) -> &Groups {
        &self.groups
    }

    /// The row of each choice, as `[tokens, top_k]`, or -1 if it has no expert here.
    pub fn choice_rows(&self) -> &CudaSlice<i32> {
        &self.choice_rows
    }

    /// The token of each row, which is what a gather takes, or -1 for a spare row.
    pub fn row_tokens(&self) -> &CudaSlice<i32> {
        &self.row_tokens
    }

    /// The gate of each row, or 0 for a spare row.
    #[doc(alias = "routing_weights")]
    pub fn row_gates(&self) -> &CudaSlice<f32> {
        &self.row_gates
    }

    /// As [`Groups::take_fault`]. A bad id raises that flag too.
    pub fn take_fault(&mut self, stream: &Arc<CudaStream>) -> Result<bool> {
        self.groups.take_fault(stream)
    }
}

/// The room of `len` elements of four bytes.
fn array_len(len: usize) -> usize {
    (4 * len).next_multiple_of(256)
}

/// Returns the number of rows.
pub(crate) fn check(tokens: usize, top_k: usize, experts: usize) -> Result<usize> {
    let (rows, most) = (tokens.saturating_mul(top_k), Routing::MAX_EXPERTS);
    ensure!(top_k > 0, Value, "top_k", "is 0, but must be at least 1");
    ensure!(experts > 0, Value, "experts", "is 0, but must be at least 1");
    ensure!(experts <= most, Limit, "experts", "is {experts}, but the limit is {most}");
    ensure!(
        rows.max(top_k) <= MAX_EXTENT,
        Limit,
        "tokens",
        "are {tokens} with {top_k} choices each, but rows are limited to {MAX_EXTENT}"
    );
    Ok(rows)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Params {
    ids: u64,
    gates: Gates,
    offsets: u64,
    fault: u64,
    rows: u64,
    row_tokens: u64,
    row_gates: u64,
    id_bytes: u32,
    experts: u32,
}

mirror!(Params { ids, gates, offsets, fault, rows, row_tokens, row_gates, id_bytes, experts });

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Route;

impl Kernel for Route {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Route> = Program::new(embed!("moe" / "route.cu"), &[gates::HEADER]);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    fn block(&self) -> Block {
        Block::of(1024)
    }
}
