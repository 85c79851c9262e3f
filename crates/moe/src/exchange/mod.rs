//! Both sides of the exchange between ranks that share out a layer's experts. The transport is the caller's.

mod kernels;
pub(crate) mod packet;

use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::kernel::{Call, Matrix};
use fusewire_core::{Buffer, BufferMut, DType, MAX_EXTENT, Result, Shaped, Tensor, TensorMut, ensure};

pub(crate) use self::kernels::catalogue;
use self::kernels::{Label, LabelParams, Plan, PlanParams, THREADS, Unpack, UnpackParams};
use crate::choice_rows::ChoiceRows;
use crate::gates::Gates;
use crate::router_output::RouterOutput;
use crate::{ExpertId, checks, choices, codes, routing};

/// Expert parallelism: how tokens travel to the ranks that have their experts, and how the outputs come back.
///
/// Rank `r` has the `r`-th equal share of the experts. A token becomes one packet for each rank that has any of its
/// experts, with its gates and its ids among that rank's.
///
/// | On the tokens' rank | Transport | On the experts' rank |
/// |---|---|---|
/// | [`plan`](Self::plan), [`pack`](Self::pack) | Packets → | [`unpack`](Self::unpack), then a layer, which sums its own experts |
/// | [`sum`](Self::sum) | ← A row of `y` for each packet | |
/// | [`spread`](Self::spread) | A row of `dy` for each → | The layer's backward pass |
/// | [`sum`](Self::sum), twice | ← Rows of `dx` and `dgates` | |
///
/// It is plain data, and all ranks have the same.
///
/// ```no_run
/// use fusewire_moe::*;
///
/// let stream = open_gpu(0)?.default_stream();
/// let (ranks, experts, top_k, hidden, tokens) = (8, 256, 8, 7168, 4096);
/// let exchange = Exchange::new(ranks, experts, top_k, hidden, DType::BF16)?;
/// let bf16 = |cols| DeviceTensor::zeros(&stream, Shape::new(DType::BF16, tokens, cols));
/// let (x, gates, ids) = (bf16(hidden)?, bf16(top_k)?, stream.alloc_zeros::<i32>(tokens * top_k)?);
///
/// let mut plan = stream.alloc_zeros(exchange.plan_len(tokens))?;
/// exchange.plan(&stream, &ids, &mut plan)?;
/// let counts: Vec<i32> = stream.clone_dtoh(&plan.slice(..ranks))?;
/// let mut packets = stream.alloc_zeros(counts.iter().sum::<i32>() as usize * exchange.packet_len())?;
/// exchange.pack(&stream, x.view(), &ids, gates.view(), &plan, &mut packets)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[doc(alias("all-to-all", "expert parallelism"))]
pub struct Exchange {
    pub(crate) ranks: usize,
    pub(crate) experts: usize,
    pub(crate) top_k: usize,
    pub(crate) hidden: usize,
    pub(crate) dtype: DType,
    pub(crate) fp8: bool,
    pub(crate) capacity: Option<usize>,
}

impl Exchange {
    /// The most choices of a token.
    pub const MAX_TOP_K: usize = 32;

    /// Tokens have `hidden` columns of `dtype`, which is F32, F16 or BF16, and choose `top_k` of all ranks' `experts`.
    pub fn new(ranks: usize, experts: usize, top_k: usize, hidden: usize, dtype: DType) -> Result<Self> {
        let (exchange, most) =
            (Self { ranks, experts, top_k, hidden, dtype, fp8: false, capacity: None }, Self::MAX_TOP_K);
        routing::check(0, top_k, experts)?;
        ensure!(
            experts.is_multiple_of(ranks),
            Value,
            "experts",
            "is {experts}, which {ranks} ranks cannot share evenly"
        );
        ensure!(top_k <= most, Limit, "top_k", "is {top_k}, but the limit is {most}");
        exchange.shape_of(0).within_limits("hidden")?.must_hold("dtype", DType::WIDE)?;
        Ok(exchange)
    }

    /// Sends BF16 tokens as E4M3 codes, with a power of two as the scale of every 128. An FP8 layer casts them just so, and
    /// its forward pass loses nothing by this.
    pub fn fp8(self) -> Result<Self> {
        self.shape_of(0).must_hold("dtype", &[DType::BF16]).map(|()| Self { fp8: true, ..self })
    }

    /// Gives every rank exactly this many packets, so that the host need not read the counts. Spare packets choose no
    /// expert. Where a count is above the capacity, the last tokens do not go to that rank.
    pub fn capacity(self, packets: usize) -> Result<Self> {
        let most = MAX_EXTENT / self.ranks;
        ensure!(
            (1..=most).contains(&packets),
            Limit,
            "capacity",
            "is {packets}, but must be from 1 to {most}"
        );
        Ok(Self { capacity: Some(packets), ..self })
    }

    /// The bytes of a packet, which are a multiple of 128. Its layout holds for one release.
    pub fn packet_len(&self) -> usize {
        self.packet().len
    }

    /// The elements of a plan.
    pub fn plan_len(&self, tokens: usize) -> usize {
        tokens.saturating_mul(self.top_k).saturating_add(self.ranks)
    }

    /// Enqueues the plan for dense `[tokens, top_k]` ids. An id that is no expert's leaves its choice out.
    ///
    /// The plan starts with the counts: for each rank, the tokens that have an expert there. Packets are in the order of the
    /// ranks, and for each in the order of the tokens. The rest of the plan has the packet of each choice that is its token's
    /// first on a rank, and -1 for any other.
    pub fn plan<'a, I: ExpertId>(
        &self,
        stream: &'a CudaStream,
        ids: impl Into<Buffer<'a, I>>,
        plan: impl Into<BufferMut<'a, i32>>,
    ) -> Result<()> {
        let (ids, plan, mut call) = (ids.into(), plan.into(), Call::new(stream)?);
        let tokens = self.tokens_of(ids.len())?;
        self.check_plan(plan.len(), tokens)?;
        let counts = call.write_buffer("plan", plan, 0)?;
        let params = PlanParams {
            ids: call.read_buffer("ids", ids, 0)?,
            counts,
            rows: counts + 4 * self.ranks as u64,
            id_bytes: size_of::<I>() as u32,
            tokens: tokens as u32,
            top_k: self.top_k as u32,
            experts_per_rank: (self.experts / self.ranks) as u32,
            capacity: self.capacity.unwrap_or(0) as u32,
            unused: 0,
        };
        let (function, blocks) = (call.load(Plan)?, self.ranks as u64);
        // SAFETY: the plan has an element for each block and each id, and those are all that the kernel writes.
        unsafe {
            if self.capacity.is_none() {
                call.launch(function, blocks, &PlanParams { rows: 0, ..params })?;
            }
            call.launch(function, blocks, &params)
        }
    }

    /// Enqueues the packing of `x`, with the `ids` that were planned and gates in F32, F16 or BF16.
    ///
    /// `packets` starts at a multiple of 16 bytes, and holds as many as the counts add up to, or the capacity for each rank.
    /// In a shorter buffer the last are left out.
    pub fn pack<'a, I: ExpertId>(
        &self,
        stream: &'a CudaStream,
        x: Tensor<'a>,
        ids: impl Into<Buffer<'a, I>>,
        gates: Tensor<'a>,
        plan: impl Into<Buffer<'a, i32>>,
        packets: impl Into<BufferMut<'a, u8>>,
    ) -> Result<()> {
        let (ids, plan, packets, mut call) = (ids.into(), plan.into(), packets.into(), Call::new(stream)?);
        let count = self.check_pack(x.shape(), ids.len(), gates.shape(), plan.len(), packets.len())?;
        let [values, scales, labels] = self.parts(aligned(call.write_buffer("packets", packets, 0)?)?, count);
        let (tokens, (counts, rows)) = (call.read("x", x)?, self.bind_plan(&mut call, plan, count)?);
        let params = LabelParams {
            router: RouterOutput::bind(&mut call, ids, gates, self.experts)?,
            rows,
            counts,
            labels,
            experts_per_rank: (self.experts / self.ranks) as u32,
            capacity: self.capacity.unwrap_or(0) as u32,
            follows_tokens: (tokens.rows > 0 && tokens.cols > 0).into(),
            unused: 0,
        };
        let (label, workers) =
            (call.load(Label)?, (ids.len() + self.capacity.map_or(0, |_| count)) * self.top_k);
        // SAFETY: the plan has a row for each choice of these tokens, and the kernels check each against the packets.
        // Where the labels do not wait, the launch before them has waited for all that they read.
        unsafe {
            match self.fp8 {
                true => codes::scatter_rows(&call, tokens, rows, values, scales)?,
                false => choices::scatter(&call, self.dtype, tokens, rows, values)?,
            }
            call.launch(label, workers.div_ceil(THREADS as usize) as u64, &params)
        }
    }

    /// Enqueues the unpacking of what has arrived. `ids` and `gates` get `[packets, top_k]`, with -1 and 0 for the choices on
    /// other ranks. Tokens that came in FP8 are expanded into `x`. Others need no copy, so there is no `x`, and a layer reads
    /// them [where they lie](Self::tokens_in).
    pub fn unpack<'a>(
        &self,
        stream: &'a CudaStream,
        packets: impl Into<Buffer<'a, u8>>,
        x: Option<TensorMut<'a>>,
        ids: impl Into<BufferMut<'a, i32>>,
        gates: TensorMut<'a>,
    ) -> Result<()> {
        let (packets, ids, mut call) = (packets.into(), ids.into(), Call::new(stream)?);
        let count = self.packets_in(packets.len())?;
        ensure!(x.is_some() == self.fp8, Value, "x", "must be given if the packets hold FP8, and only then");
        x.iter().try_for_each(|x| {
            checks::shape("x", x.shape(), self.shape_of(count), "a token for each packet")
        })?;
        checks::choices("ids", ids.len(), count, self.top_k)?;
        checks::gates("gates", gates.shape(), count, self.top_k)?;

        let [codes, scales, labels] = self.parts(aligned(call.read_buffer("packets", packets, 0)?)?, count);
        let tokens = x.map_or(Ok(Matrix::default()), |x| call.write("x", x))?;
        let params = UnpackParams {
            codes,
            scales,
            labels,
            tokens,
            gates: Gates::new(gates.shape().dtype, call.write("gates", gates)?),
            ids: call.write_buffer("ids", ids, 0)?,
            team: tokens.cols.div_ceil(Unpack::CODES).max(self.top_k as u32),
            unused: 0,
        };
        let function =
            call.load(Unpack { aligned: tokens.is_aligned(16) && tokens.cols.is_multiple_of(8) })?;
        // SAFETY: every output has a row for each packet.
        unsafe {
            call.launch(function, (count as u64 * u64::from(params.team)).div_ceil(THREADS.into()), &params)
        }
    }

    /// The tokens of packets that do not hold FP8, as a tensor with gaps between its rows.
    pub fn tokens_in<'a>(&self, packets: impl Into<Buffer<'a, u8>>) -> Result<Tensor<'a>> {
        let packets = packets.into();
        ensure!(!self.fp8, Value, "packets", "hold FP8, which unpack expands");
        let shape = self.shape_of(self.packets_in(packets.len())?);
        Tensor::from_buffer(packets, shape, self.packet_len() / self.dtype.bytes(1))
    }

    /// Enqueues the copy of each token's row of `dy` to the rows of its packets in `out`. Both are F32, F16 or BF16 of any
    /// width, and spare rows are not written.
    pub fn spread<'a>(
        &self,
        stream: &'a CudaStream,
        dy: Tensor<'a>,
        plan: impl Into<Buffer<'a, i32>>,
        out: TensorMut<'a>,
    ) -> Result<()> {
        let (plan, shape, mut call) = (plan.into(), out.shape(), Call::new(stream)?);
        self.check_move(("dy", dy.shape()), ("out", shape), plan.len())?;
        let (tokens, out, (_, rows)) =
            (call.read("dy", dy)?, call.write("out", out)?, self.bind_plan(&mut call, plan, shape.rows)?);
        // SAFETY: the two have the same columns, and the plan is that of these tokens and rows.
        unsafe { choices::scatter(&call, shape.dtype, tokens, rows, out) }
    }

    /// Enqueues the sum of the rows that came back for each token, which are F32, F16 or BF16 of any width. It is in F32, in
    /// the order of the token's choices, and is rounded once.
    pub fn sum<'a>(
        &self,
        stream: &'a CudaStream,
        y: Tensor<'a>,
        plan: impl Into<Buffer<'a, i32>>,
        out: TensorMut<'a>,
    ) -> Result<()> {
        let (plan, shape, mut call) = (plan.into(), y.shape(), Call::new(stream)?);
        self.check_move(("out", out.shape()), ("y", shape), plan.len())?;
        let (y, tokens, (_, rows)) =
            (call.read("y", y)?, call.write("out", out)?, self.bind_plan(&mut call, plan, shape.rows)?);
        // SAFETY: as in `spread`.
        unsafe { choices::sum(&call, shape.dtype, tokens, rows, y) }
    }

    /// The address of the counts, and the choices' rows among `packets`.
    fn bind_plan<'a>(
        &self,
        call: &mut Call<'a>,
        plan: Buffer<'a, i32>,
        packets: usize,
    ) -> Result<(u64, ChoiceRows)> {
        let counts = call.read_buffer("plan", plan, self.ranks)?;
        Ok((counts, ChoiceRows::unflagged(counts + 4 * self.ranks as u64, packets, self.top_k)))
    }
}

fn aligned(packets: u64) -> Result<u64> {
    ensure!(
        packets.is_multiple_of(16),
        Memory,
        "packets",
        "starts at {packets:#x}, but needs a multiple of 16"
    );
    Ok(packets)
}
