//! Serving a layer: the forward pass alone, for any batch up to a capacity.

mod decode;
mod kernels;
mod plan;
mod prefill;

use std::sync::Arc;

use fusewire_core::cudarc::driver::{CudaSlice, CudaStream};
use fusewire_core::kernel::{Call, warm_up_in_parallel};
use fusewire_core::{Buffer, BufferMut, DType, Result, Shape, Shaped, Tensor, TensorMut, ensure};

pub(crate) use self::kernels::catalogue;
pub use self::plan::InferencePlan;
use self::plan::Path;
use crate::{ExpertId, Experts, ExpertsConfig, Quantization, checks, routing};

/// [`Experts`] that are served: from a batch of tokens and a router's choices to the output, with nothing saved.
///
/// It only borrows the weights, and making one costs no more than its checks. A call's time depends on its batch and not
/// on the capacity. Small batches take three launches on Hopper, and the others the kernels of a
/// [`Layer`](crate::Layer); [`plan`](Self::plan) says which.
///
/// ```no_run
/// use fusewire_moe::*;
///
/// let stream = open_gpu(0)?.default_stream();
/// let (count, top_k, hidden, inner) = (128, 8, 2048, 768);
/// let bf16 = |rows, cols| DeviceTensor::zeros(&stream, Shape::new(DType::BF16, rows, cols));
/// let (up, down) = (bf16(count * 2 * inner, hidden)?, bf16(count * hidden, inner)?);
/// let inference = Inference::new(Experts::new(up.view(), down.view()), count, top_k, 8192)?;
/// let mut workspace = inference.workspace(&stream)?;
/// inference.warm_up(&stream)?;
///
/// let (x, gates, mut y) = (bf16(1, hidden)?, bf16(1, top_k)?, bf16(1, hidden)?);
/// let ids = stream.clone_htod(&[35, 40, 97, 104, 112, 117, 124, 125])?;
/// inference.run(&stream, x.view(), &ids, gates.view(), y.view_mut(), &mut workspace)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Inference<'a> {
    experts: Experts<'a>,
    config: ExpertsConfig,
    top_k: usize,
    capacity: usize,
    workspace_len: usize,
    batch_invariant: bool,
    sm_budget: usize,
}

/// The arguments of a call, once their shapes are checked.
struct Batch<'a, I> {
    x: Tensor<'a>,
    ids: Buffer<'a, I>,
    gates: Tensor<'a>,
    y: TensorMut<'a>,
    /// The address of the workspace, which is bound for the length of the call.
    workspace: u64,
}

impl<'a> Inference<'a> {
    /// Serves `count` experts to batches of up to `capacity` tokens, each of which chooses `top_k`.
    pub fn new(experts: Experts<'a>, count: usize, top_k: usize, capacity: usize) -> Result<Self> {
        let pairs = routing::check(capacity, top_k, count)?;
        let config = experts.config(count)?;
        let workspace_len =
            prefill::workspace_len(&config, capacity, top_k)?.max(decode::workspace_len(&config, pairs));
        Ok(Self {
            experts,
            config,
            top_k,
            capacity,
            workspace_len,
            batch_invariant: false,
            sm_budget: usize::MAX,
        })
    }

    /// Gives a token's output the same bits alone and in any batch, on one kind of GPU.
    pub fn batch_invariant(self, on: bool) -> Self {
        Self { batch_invariant: on, ..self }
    }

    /// Keeps the two products to `sms` multiprocessors, as [`Layer::sm_budget`](crate::Layer::sm_budget) does.
    pub fn sm_budget(self, sms: usize) -> Self {
        Self { sm_budget: sms, ..self }
    }

    /// The bytes of a workspace that serves every batch up to the capacity. It may hold anything, and carries nothing
    /// from one call to the next, so the layers of a model can share one.
    pub fn workspace_len(&self) -> usize {
        self.workspace_len
    }

    /// Allocates [`workspace_len`](Self::workspace_len) bytes.
    pub fn workspace(&self, stream: &Arc<CudaStream>) -> Result<CudaSlice<u8>> {
        Ok(stream.alloc_zeros(self.workspace_len)?)
    }

    /// Compiles and loads, on all cores, every kernel that a batch up to the capacity can need, if the rows of its `x`
    /// and `y` start at multiples of 16 bytes. It launches nothing.
    pub fn warm_up(&self, stream: &Arc<CudaStream>) -> Result<()> {
        const NOWHERE: u64 = 1 << 20;
        let rehearse = |tokens: usize| {
            let (of_tokens, gates) = (self.shape_of(tokens), Shape::new(DType::F32, tokens, self.top_k));
            // SAFETY: launches are off, so nothing touches these addresses.
            unsafe {
                self.run(
                    stream,
                    Tensor::from_raw(NOWHERE, of_tokens, of_tokens.cols)?,
                    Buffer::<i32>::from_raw(NOWHERE, tokens * self.top_k),
                    Tensor::from_raw(NOWHERE, gates, gates.cols)?,
                    TensorMut::from_raw(NOWHERE, of_tokens, of_tokens.cols)?,
                    BufferMut::from_raw(NOWHERE, self.workspace_len),
                )
            }
        };
        warm_up_in_parallel(|| plan::typical_batches(self.capacity, self.top_k).try_for_each(rehearse))
    }

    /// Which way a batch of `tokens` goes, if the rows of its `x` and `y` start at multiples of 16 bytes.
    pub fn plan(&self, stream: &CudaStream, tokens: usize) -> Result<InferencePlan> {
        self.check_capacity("tokens", tokens)?;
        let mut call = Call::new(stream)?;
        let weights = decode::Weights::bind(&mut call, self)?;
        Ok(InferencePlan::new(self, tokens, call.device(), weights.err()))
    }

    /// Enqueues the layer. `x` and `y` are `[tokens, hidden]`. `ids` is dense `[tokens, top_k]`, and `gates` has that shape
    /// in F32, F16 or BF16. An id that is no expert's, such as -1, says that the expert is not on this GPU, and its choice
    /// is left out. The workspace starts at a multiple of 16 bytes.
    pub fn run<'b, I: ExpertId>(
        &self,
        stream: &'b Arc<CudaStream>,
        x: Tensor<'b>,
        ids: impl Into<Buffer<'b, I>>,
        gates: Tensor<'b>,
        y: TensorMut<'b>,
        workspace: impl Into<BufferMut<'b, u8>>,
    ) -> Result<()> {
        let (tokens, ids, workspace) = (x.shape().rows, ids.into(), workspace.into());
        self.check_capacity("x", tokens)?;
        ensure!(
            !(self.batch_invariant && self.config.quantization == Quantization::Nvfp4),
            Value,
            "batch_invariant",
            "is on, but NVFP4 activations have one scale for the whole batch: use weights_only"
        );
        checks::shape("x", x.shape(), self.shape_of(tokens), "tokens of the weights' hidden size")?;
        checks::shape("y", y.shape(), self.shape_of(tokens), "like x")?;
        checks::choices("ids", ids.len(), tokens, self.top_k)?;
        checks::gates("gates", gates.shape(), tokens, self.top_k)?;

        let mut call = Call::new(stream)?;
        let workspace = (workspace.len(), call.write_buffer("workspace", workspace, 0)?);
        let workspace = crate::buffers::check("workspace", workspace, self.workspace_len)?;
        let mut batch = Batch { x, ids, gates, y, workspace };
        match InferencePlan::new(self, tokens, call.device(), None).path {
            Path::Nothing => Ok(()),
            Path::Decode(load) if decode::run(self, stream, load, &mut batch)? => Ok(()),
            Path::Decode(_) | Path::General(_) => prefill::run(self, stream, batch),
        }
    }

    fn shape_of(&self, tokens: usize) -> Shape {
        Shape::new(self.config.dtype, tokens, self.config.hidden)
    }

    fn check_capacity(&self, argument: &'static str, tokens: usize) -> Result<()> {
        let capacity = self.capacity;
        ensure!(tokens <= capacity, Limit, argument, "has {tokens} tokens, but the capacity is {capacity}");
        Ok(())
    }
}
