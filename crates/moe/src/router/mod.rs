//! From a router's logits to the ids and gates of each token's experts.

mod kernel;
mod reference;

use bytemuck::Zeroable;
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::kernel::Call;
use fusewire_core::{Buffer, BufferMut, DType, Result, Shape, Shaped, Tensor, TensorMut, ensure};
pub(crate) use kernel::catalogue;
use kernel::{Ids, Params, Step, Variant, WARPS};
pub use reference::TokenRouter;

use crate::gates::Gates;
use crate::{ExpertId, checks, routing};

/// `Scoring` in `router_scores.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Scoring {
    Softmax,
    Sigmoid,
}

/// How a model chooses experts from its logits, which are `[tokens, experts]` in F32, F16 or BF16.
///
/// | Model | Router |
/// |---|---|
/// | Qwen3 | `Router::softmax(top_k).renormalize(norm_topk_prob)` |
/// | Mixtral | `Router::softmax(top_k).renormalize(true)` |
/// | gpt-oss, granite | `Router::softmax_after_top_k(top_k)` |
/// | DeepSeek V3 | `Router::sigmoid(8).renormalize(true).scale(2.5).group_limit(8, 4)`, with a bias |
///
/// A token's choices come best first, and ties go to the lower id. A NaN counts as best, so it shows in the gates, and
/// the ids are always distinct experts. Arithmetic is in F32, and no token's results depend on the rest of its batch.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Router {
    scoring: Scoring,
    top_k: usize,
    renormalize: bool,
    scale: f32,
    /// How many groups there are, and how many are kept.
    group_limit: Option<(usize, usize)>,
}

impl Router {
    /// The most experts to choose from.
    pub const MAX_EXPERTS: usize = 1024;
    /// The most choices of a token, and the most groups.
    pub const MAX_TOP_K: usize = 32;
    /// The most blocks that share the tokens in [`balance`](Self::balance).
    const BALANCE_PARTS: usize = 256;

    /// Scores are the softmax of a token's logits, and the gates are the `top_k` best scores.
    pub fn softmax(top_k: usize) -> Self {
        Self { scoring: Scoring::Softmax, top_k, renormalize: false, scale: 1.0, group_limit: None }
    }

    /// The gates are the softmax of the `top_k` best logits. That is [`softmax`](Self::softmax), renormalized.
    pub fn softmax_after_top_k(top_k: usize) -> Self {
        Self::softmax(top_k).renormalize(true)
    }

    /// Scores are the sigmoid of each logit, and the gates are the `top_k` best scores.
    pub fn sigmoid(top_k: usize) -> Self {
        Self { scoring: Scoring::Sigmoid, ..Self::softmax(top_k) }
    }

    /// Divides a token's gates by their sum.
    pub fn renormalize(self, on: bool) -> Self {
        Self { renormalize: on, ..self }
    }

    /// Multiplies the gates, last of all.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Cuts the experts into `groups` equal runs, and chooses only from the `kept` whose two best biased scores add up
    /// to the most.
    pub fn group_limit(self, groups: usize, kept: usize) -> Self {
        Self { group_limit: Some((groups, kept)), ..self }
    }

    /// The choices of each token.
    pub fn top_k(&self) -> usize {
        self.top_k
    }

    /// Enqueues the choice, in one launch. `ids` is dense `[tokens, top_k]`, and `gates` has that shape in F32, F16 or
    /// BF16. `bias` has an element for each expert. It is added to the scores for the choice, and not to the gates.
    pub fn forward<'a, I: ExpertId>(
        &self,
        stream: &'a CudaStream,
        logits: Tensor<'a>,
        bias: Option<Buffer<'a, f32>>,
        ids: impl Into<BufferMut<'a, I>>,
        gates: TensorMut<'a>,
    ) -> Result<()> {
        let (ids, shape) = (ids.into(), logits.shape());
        self.check(shape, ids.len())?;
        checks::gates("gates", gates.shape(), shape.rows, self.top_k)?;
        bias.map_or(Ok(()), |bias| each_expert("bias", bias.len(), shape.cols))?;
        let mut call = Call::new(stream)?;
        let params = Params {
            ids: Ids::new::<I>(call.write_buffer("ids", ids, 0)?),
            gates: Gates::new(gates.shape().dtype, call.write("gates", gates)?),
            bias: bias.map_or(Ok(0), |bias| call.read_buffer("bias", bias, 0))?,
            ..self.params(&mut call, logits)?
        };
        let kernel = call.load(Variant::new(Step::Forward, shape))?;
        // SAFETY: every buffer has the extents that the logits and `top_k` ask for.
        unsafe { call.launch(kernel, shape.rows.div_ceil(WARPS) as u64, &params) }
    }

    /// Enqueues the gradient of the logits, in one launch. `dlogits` has their shape and type, and is overwritten.
    /// `dmean_scores` is the gradient of what [`balance`](Self::balance) gives. An id that is no expert's is left out.
    pub fn backward<'a, I: ExpertId>(
        &self,
        stream: &'a CudaStream,
        logits: Tensor<'a>,
        ids: impl Into<Buffer<'a, I>>,
        dgates: Tensor<'a>,
        dmean_scores: Option<Buffer<'a, f32>>,
        dlogits: TensorMut<'a>,
    ) -> Result<()> {
        let (ids, shape) = (ids.into(), logits.shape());
        self.check(shape, ids.len())?;
        checks::gates("dgates", dgates.shape(), shape.rows, self.top_k)?;
        dmean_scores.map_or(Ok(()), |means| each_expert("dmean_scores", means.len(), shape.cols))?;
        checks::shape("dlogits", dlogits.shape(), shape, "like the logits")?;
        let mut call = Call::new(stream)?;
        let params = Params {
            dlogits: call.write("dlogits", dlogits)?,
            ids: Ids::new::<I>(call.read_buffer("ids", ids, 0)?),
            gates: Gates::new(dgates.shape().dtype, call.read("dgates", dgates)?),
            mean_scores: dmean_scores.map_or(Ok(0), |means| call.read_buffer("dmean_scores", means, 0))?,
            ..self.params(&mut call, logits)?
        };
        let kernel = call.load(Variant::new(Step::Backward, shape))?;
        // SAFETY: as in the forward pass, and the kernel checks each id.
        unsafe { call.launch(kernel, shape.rows.div_ceil(WARPS) as u64, &params) }
    }

    /// The elements that the workspace of [`balance`](Self::balance) needs, for any number of tokens.
    pub fn balance_workspace_len(experts: usize) -> usize {
        experts.saturating_mul(2 * Self::BALANCE_PARTS)
    }

    /// Enqueues what a balancing loss needs for each expert, in two launches: how often it was chosen, and the mean
    /// over all tokens of its score divided by the sum of the token's scores. The bits repeat from call to call.
    ///
    /// Switch Transformer's loss is `experts * Σ counts * mean_scores / tokens`.
    pub fn balance<'a, I: ExpertId>(
        &self,
        stream: &'a CudaStream,
        logits: Tensor<'a>,
        ids: impl Into<Buffer<'a, I>>,
        counts: impl Into<BufferMut<'a, i32>>,
        mean_scores: impl Into<BufferMut<'a, f32>>,
        workspace: impl Into<BufferMut<'a, f32>>,
    ) -> Result<()> {
        let (ids, counts, mean_scores, shape) =
            (ids.into(), counts.into(), mean_scores.into(), logits.shape());
        self.check(shape, ids.len())?;
        each_expert("counts", counts.len(), shape.cols)?;
        each_expert("mean_scores", mean_scores.len(), shape.cols)?;
        let mut call = Call::new(stream)?;
        let params = Params {
            ids: Ids::new::<I>(call.read_buffer("ids", ids, 0)?),
            mean_scores: call.write_buffer("mean_scores", mean_scores, 0)?,
            counts: call.write_buffer("counts", counts, 0)?,
            parts: call.write_buffer(
                "workspace",
                workspace.into(),
                Self::balance_workspace_len(shape.cols),
            )?,
            part_count: shape.rows.div_ceil(WARPS).min(Self::BALANCE_PARTS) as u64,
            ..self.params(&mut call, logits)?
        };
        let (parts, totals) =
            (call.load(Variant::new(Step::BalanceParts, shape))?, call.load(Variant::TOTALS)?);
        // SAFETY: as in the backward pass, and the workspace has two elements for each expert and block.
        unsafe {
            call.launch(parts, params.part_count, &params)?;
            call.launch(totals, shape.cols.div_ceil(WARPS) as u64, &params)
        }
    }

    /// What every step takes.
    fn params<'a>(&self, call: &mut Call<'a>, logits: Tensor<'a>) -> Result<Params> {
        Ok(Params { router: self.into(), logits: call.read("logits", logits)?, ..Params::zeroed() })
    }

    fn check(&self, logits: Shape, ids: usize) -> Result<()> {
        logits.must_hold("logits", DType::WIDE)?;
        self.check_experts(logits.cols)?;
        routing::check(logits.rows, self.top_k, logits.cols)?;
        checks::choices("ids", ids, logits.rows, self.top_k)
    }

    fn check_experts(&self, experts: usize) -> Result<()> {
        let (top_k, most_experts, most) = (self.top_k, Self::MAX_EXPERTS, Self::MAX_TOP_K);
        ensure!(
            experts <= most_experts,
            Limit,
            "logits",
            "has {experts} experts, but the limit is {most_experts}"
        );
        ensure!(
            (1..=experts).contains(&top_k),
            Value,
            "top_k",
            "is {top_k}, but there are {experts} experts"
        );
        ensure!(top_k <= most, Limit, "top_k", "is {top_k}, but the limit is {most}");
        let Some((groups, kept)) = self.group_limit else { return Ok(()) };
        ensure!(groups <= most, Limit, "group_limit", "has {groups} groups, but the limit is {most}");
        ensure!(
            experts.is_multiple_of(groups) && experts >= 2 * groups,
            Value,
            "group_limit",
            "has {groups} groups, but they must share {experts} experts evenly, at least two each"
        );
        let size = experts / groups;
        ensure!(
            kept <= groups && kept * size >= top_k,
            Value,
            "group_limit",
            "keeps {kept} of {groups} groups of {size} experts, but top_k is {top_k}"
        );
        Ok(())
    }
}

fn each_expert(argument: &'static str, len: usize, experts: usize) -> Result<()> {
    ensure!(len == experts, Shape, argument, "has {len} elements, but the logits have {experts} experts");
    Ok(())
}
