//! The gradients of the experts' biases, and what the down projection's bias adds to those of the gates.

use bytemuck::{Pod, Zeroable};
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::jit::Unit;
use fusewire_core::kernel::{Block, Call, Coverage, GroupsRecord, Kernel, Matrix, Program};
use fusewire_core::{DType, Result, Shape, Shaped, Tensor, TensorMut, constants, embed, mirror, variants};

use crate::Routing;
use crate::gates::{self, WideMatrix};

const THREADS: u32 = 256;
/// The columns that one block takes, and that one of the gates' parts covers.
pub(crate) const STRIP: usize = 64;

/// One pass over the gradient of a product that has a bias.
pub(crate) struct BiasGrads<'a> {
    summands: Tensor<'a>,
    are_tokens: bool,
    dgate_parts: Option<(Tensor<'a>, TensorMut<'a>)>,
}

impl<'a> BiasGrads<'a> {
    /// From the gradient of the first product, which has a row for each choice.
    pub fn of_up(dproduct: Tensor<'a>) -> Self {
        Self { summands: dproduct, are_tokens: false, dgate_parts: None }
    }

    /// From `dy`, which has a row for each token. With a bias and its `dgate_parts`, it also writes the product of each
    /// choice's token with its expert's bias, in parts.
    pub fn of_down(dy: Tensor<'a>, dgate_parts: Option<(Tensor<'a>, TensorMut<'a>)>) -> Self {
        Self { summands: dy, are_tokens: true, dgate_parts }
    }

    /// Enqueues it, unless there is nothing to write.
    pub fn run(
        self,
        stream: &'a CudaStream,
        routing: &'a Routing,
        out: Option<TensorMut<'a>>,
        accumulate: bool,
    ) -> Result<()> {
        if out.is_none() && self.dgate_parts.is_none() {
            return Ok(());
        }
        let (mut call, Shape { dtype, cols, .. }) = (Call::new(stream)?, self.summands.shape());
        let (rows, experts, strips) =
            (routing.choice_rows().len(), routing.groups().count(), cols.div_ceil(STRIP));
        let like_bias = |name, shape: Shape| shape.must_be(name, Shape::new(shape.dtype, experts, cols));
        let mut params = Params {
            summands: call.read("summands", self.summands)?,
            groups: call.groups(routing.groups(), rows)?,
            accumulate: accumulate.into(),
            ..Params::zeroed()
        };
        if self.are_tokens {
            params.row_tokens = call.read_buffer("routing", routing.row_tokens().into(), rows)?;
            params.row_gates = call.read_buffer("routing", routing.row_gates().into(), rows)?;
        }
        if let Some(out) = out {
            like_bias("out", out.shape())?;
            params.out = WideMatrix::new(out.shape().dtype, call.write("out", out)?);
        }
        if let Some((bias, parts)) = self.dgate_parts {
            like_bias("bias", bias.shape())?;
            parts.shape().must_be("parts", Shape::new(DType::F32, rows, strips))?;
            params.bias = WideMatrix::new(bias.shape().dtype, call.read("bias", bias)?);
            params.dgate_parts = call.write("parts", parts)?;
        }
        let kernel = call.load(Config { dtype, aligned: params.summands.has_whole_lines() })?;
        // SAFETY: the bias and the outputs have the shapes that the blocks cover, and the kernel keeps rows below the
        // routing's and below those of the summands.
        unsafe { call.launch(kernel, (experts * strips) as u64, &params) }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    summands: Matrix,
    groups: GroupsRecord,
    row_tokens: u64,
    row_gates: u64,
    out: WideMatrix,
    bias: WideMatrix,
    dgate_parts: Matrix,
    accumulate: u64,
}

mirror!(Params { summands, groups, row_tokens, row_gates, out, bias, dgate_parts, accumulate });

#[derive(Clone, Copy, PartialEq, Eq)]
struct Config {
    dtype: DType,
    aligned: bool,
}

impl Kernel for Config {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Config> = Program::new(embed!("moe" / "bias_grads.cu"), &[gates::HEADER]);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        constants!(TYPE = self.dtype, ALIGNED = self.aligned)
    }

    fn is_default(&self) -> bool {
        self.dtype == DType::BF16
    }

    fn block(&self) -> Block {
        Block::of(THREADS)
    }
}

pub(crate) fn catalogue(coverage: Coverage) -> Vec<Unit> {
    coverage.select(variants!(Config { dtype: &[DType::F16, DType::BF16], aligned: &[false, true] }))
}
