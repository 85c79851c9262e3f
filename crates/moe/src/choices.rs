//! From the tokens to the rows of their experts, and back.

use bytemuck::{Pod, Zeroable};
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::jit::Unit;
use fusewire_core::kernel::{Block, Call, Coverage, GroupsRecord, Kernel, Matrix, Program};
use fusewire_core::{DType, Result, Shape, Shaped, Tensor, TensorMut, constants, embed, mirror, variants};

use crate::choice_rows::{self, ChoiceRows};
use crate::{Routing, checks};

const THREADS: u32 = 256;

/// Copies each token of `x` to its rows of `out`. Both are F32, F16 or BF16, and the spare rows are not written.
pub fn dispatch(stream: &CudaStream, x: Tensor<'_>, routing: &Routing, out: TensorMut<'_>) -> Result<()> {
    let (shape, mut call) = (x.shape(), Call::new(stream)?);
    checks::dispatch(shape, out.shape(), routing.tokens(), routing.top_k())?;
    let matrices = [call.read("x", x)?, call.write("out", out)?];
    // SAFETY: the two have the routing's rows and the same columns.
    unsafe { launch(call, routing, shape.dtype, matrices, Way::Dispatch, None) }
}

/// Gives each token the sum of its rows, each times its gate.
///
/// The sum is F32, in the order of the token's choices, and is rounded once. A token with no expert here gets zeros.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Combine<'a> {
    routing: &'a Routing,
    y: Tensor<'a>,
    gated: bool,
    bias: Option<Tensor<'a>>,
}

impl<'a> Combine<'a> {
    /// `y` is F32, F16 or BF16, with the rows of `routing`. The spare ones are not read.
    pub fn new(y: Tensor<'a>, routing: &'a Routing) -> Self {
        Self { routing, y, gated: true, bias: None }
    }

    /// Whether the gates are applied, which is the default. Without them, this is the gradient of [`dispatch`].
    pub fn gated(self, on: bool) -> Self {
        Self { gated: on, ..self }
    }

    /// Follows each row with its expert's row of `bias`, times its gate, whether or not the sum is [`gated`](Self::gated).
    pub(crate) fn bias(self, bias: Option<Tensor<'a>>) -> Self {
        Self { bias, ..self }
    }

    /// Enqueues it. `out` has a row for each token, and the type and columns of `y`.
    pub fn run(self, stream: &CudaStream, out: TensorMut<'_>) -> Result<()> {
        let (Self { routing, y, gated, bias }, mut call) = (self, Call::new(stream)?);
        let wanted = checks::rows(y.shape(), routing.tokens(), routing.top_k())?;
        checks::shape("out", out.shape(), wanted, "like y, with a row for each token")?;
        let matrices = [call.write("out", out)?, call.read("y", y)?];
        // SAFETY: the two have the routing's rows and the same columns.
        unsafe {
            launch(
                call,
                routing,
                y.shape().dtype,
                matrices,
                if gated { Way::GatedSum } else { Way::Sum },
                bias,
            )
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Dispatch,
    Sum,
    GatedSum,
}

/// # Safety
/// The matrices must be bound to `call`, hold `dtype` in the same columns, and have the routing's tokens and rows.
unsafe fn launch<'a>(
    mut call: Call<'a>,
    routing: &'a Routing,
    dtype: DType,
    [tokens, routed]: [Matrix; 2],
    way: Way,
    bias: Option<Tensor<'a>>,
) -> Result<()> {
    let bind_bias = |bias| ExpertBias::bind(&mut call, routing, bias, tokens.cols as usize);
    let (bias_type, bias) =
        (bias.map(|bias| bias.shape().dtype), bias.map(bind_bias).transpose()?.unwrap_or_default());
    let row_gates =
        if way == Way::GatedSum { call.read_buffer("routing", routing.row_gates().into(), 0)? } else { 0 };
    let params =
        Params { row_gates, bias, ..Params::new(tokens, ChoiceRows::bind(&mut call, routing)?, routed) };
    // SAFETY: the caller's promise. The gates and the bias are the routing's.
    unsafe { params.launch(&call, way != Way::Dispatch, dtype, bias_type) }
}

/// [`dispatch`] for any rows.
///
/// # Safety
/// All must be bound to `call`. The matrices hold `dtype` in the same columns, and `rows` has those of each token among
/// the rows of `routed`.
pub(crate) unsafe fn scatter(
    call: &Call<'_>,
    dtype: DType,
    tokens: Matrix,
    rows: ChoiceRows,
    routed: Matrix,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { Params::new(tokens, rows, routed).launch(call, false, dtype, None) }
}

/// A [`Combine`] with no gates, for any rows.
///
/// # Safety
/// As for [`scatter`].
pub(crate) unsafe fn sum(
    call: &Call<'_>,
    dtype: DType,
    tokens: Matrix,
    rows: ChoiceRows,
    routed: Matrix,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { Params::new(tokens, rows, routed).launch(call, true, dtype, None) }
}

/// `ExpertBias` in `choices.cu`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct ExpertBias {
    biases: Matrix,
    experts: GroupsRecord,
    row_gates: u64,
}

mirror!(ExpertBias { biases, experts, row_gates });

impl ExpertBias {
    fn bind<'a>(call: &mut Call<'a>, routing: &'a Routing, bias: Tensor<'a>, cols: usize) -> Result<Self> {
        let (shape, rows) = (bias.shape(), routing.choice_rows().len());
        shape.must_be("bias", Shape::new(shape.dtype, routing.groups().count(), cols))?;
        Ok(Self {
            biases: call.read("bias", bias)?,
            experts: call.groups(routing.groups(), rows)?,
            row_gates: call.read_buffer("routing", routing.row_gates().into(), rows)?,
        })
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    tokens: Matrix,
    routed: Matrix,
    rows: ChoiceRows,
    row_gates: u64,
    lines: u32,
    unused: u32,
    bias: ExpertBias,
}

mirror!(Params { tokens, routed, rows, row_gates, lines, unused, bias });

impl Params {
    fn new(tokens: Matrix, rows: ChoiceRows, routed: Matrix) -> Self {
        Self { tokens, routed, rows, lines: tokens.cols.div_ceil(8), ..Self::zeroed() }
    }

    /// # Safety
    /// As for [`scatter`].
    unsafe fn launch(
        &self,
        call: &Call<'_>,
        combines: bool,
        dtype: DType,
        bias: Option<DType>,
    ) -> Result<()> {
        let Self { tokens, routed, lines, .. } = *self;
        let aligned = [tokens, routed, self.bias.biases].iter().all(|matrix| matrix.is_aligned(16))
            && tokens.cols.is_multiple_of(8);
        let blocks = (u64::from(tokens.rows) * u64::from(lines)).div_ceil(THREADS.into());
        // SAFETY: the kernel checks each row against their number.
        unsafe { call.launch(call.load(Config { combines, dtype, bias, aligned })?, blocks, self) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Config {
    combines: bool,
    dtype: DType,
    bias: Option<DType>,
    aligned: bool,
}

impl Kernel for Config {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Config> = Program::new(embed!("moe" / "choices.cu"), &[choice_rows::HEADER]);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        let bias = self.bias.map_or("NoBias".into(), |dtype| dtype.to_string());
        constants!(COMBINE = self.combines, TYPE = self.dtype, ALIGNED = self.aligned, BIAS = bias)
    }

    fn is_default(&self) -> bool {
        self.dtype == DType::BF16 && self.bias.is_none()
    }

    fn block(&self) -> Block {
        Block::of(THREADS)
    }
}

pub(crate) fn catalogue(coverage: Coverage) -> Vec<Unit> {
    let all = variants!(Config {
        bias: &[Some(DType::F32), Some(DType::BF16), None],
        combines: &[false, true],
        dtype: DType::WIDE,
        aligned: &[false, true]
    });
    coverage.select(all.into_iter().filter(|config| config.combines || config.bias.is_none()))
}
