//! From the tokens to the FP8 codes of their routed rows.

use bytemuck::{Pod, Zeroable};
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::jit::Unit;
use fusewire_core::kernel::{Block, Call, Coverage, Kernel, Matrix, Program, Side};
use fusewire_core::reference::ScaleRule;
use fusewire_core::{
    DType, Direction, Quantized, Result, Scaling, Shaped, Tensor, TensorMut, constants, embed, ensure,
    mirror, variants,
};

use crate::choice_rows::{self, ChoiceRows};
use crate::{Routing, checks, fp8};

const THREADS: u32 = 256;
/// The threads that share a block of 128 columns.
const TEAM: u64 = 16;

/// Casts the routed rows of `x`, which is BF16, to E4M3. Rowwise codes have 1x128 blocks.
///
/// All rows of a token have the same rowwise codes, so those are made once and scattered. Columnwise blocks span tokens
/// and need a gather, which then gives the rowwise codes too for no more than a scatter costs.
pub fn dispatch_codes(
    stream: &CudaStream,
    x: Tensor<'_>,
    routing: &Routing,
    out: Quantized<TensorMut<'_>>,
) -> Result<()> {
    x.shape().must_hold("x", &[DType::BF16])?;
    let rows = checks::tokens(x.shape(), routing.tokens(), routing.top_k())?;
    let scaling =
        if out.part(Direction::Rowwise).is_some() { Scaling::Block1x128 } else { out.layout().scaling() };
    let (layout, wanted) = (out.layout(), fp8::routed_layout(rows, scaling, routing.groups().count())?);
    ensure!(layout == wanted, Value, "out", "is {layout}, but must be {wanted}");
    if out.part(Direction::Columnwise).is_some() {
        return fp8::cast(x).groups(routing.groups()).gather(routing.row_tokens()).run(stream, out);
    }
    out.required("out", Direction::Rowwise)?;

    let mut call = Call::new(stream)?;
    let (tokens, out) =
        (call.read("x", x)?, call.write_quantized("out", out)?.sides[Direction::Rowwise as usize]);
    let rows = ChoiceRows::bind(&mut call, routing)?;
    // SAFETY: `out` has the tokens' columns and the routing's rows, with a scale for each block.
    unsafe { launch(&call, tokens, rows, out, Matrix::default()) }
}

/// The same cast for any rows, whose scales lie row by row.
///
/// # Safety
/// All must be bound to `call`. `codes` has the columns of the BF16 `tokens` and `scales` one for each block, and `rows` has
/// those of each token among theirs.
pub(crate) unsafe fn scatter_rows(
    call: &Call<'_>,
    tokens: Matrix,
    rows: ChoiceRows,
    codes: Matrix,
    scales: Matrix,
) -> Result<()> {
    let mut out = Side { data: codes, ..Side::zeroed() };
    (out.scales.blocks, out.scales.padded_blocks) = (scales.cols, scales.cols);
    // SAFETY: the caller's promise. `out` has no padding to fill.
    unsafe { launch(call, tokens, rows, out, scales) }
}

/// # Safety
/// As for [`scatter_rows`], with the scales in `out` unless there are `row_scales`.
unsafe fn launch(
    call: &Call<'_>,
    tokens: Matrix,
    rows: ChoiceRows,
    out: Side,
    row_scales: Matrix,
) -> Result<()> {
    let params =
        Params { tokens, out, row_scales, rows, rule: ScaleRule::new(0.0, true)?.propagate_infinity(true) };
    let aligned = tokens.has_whole_lines() && out.data.is_aligned(8);
    let teams = u64::from(tokens.rows) * u64::from(out.scales.blocks);
    // SAFETY: the kernel checks each row against their number.
    unsafe { call.launch(call.load(Config { aligned })?, (teams * TEAM).div_ceil(THREADS.into()), &params) }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    tokens: Matrix,
    out: Side,
    row_scales: Matrix,
    rows: ChoiceRows,
    rule: ScaleRule,
}

mirror!(Params { tokens, out, row_scales, rows, rule });

#[derive(Clone, Copy, PartialEq, Eq)]
struct Config {
    aligned: bool,
}

impl Kernel for Config {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Config> =
            Program::new(embed!("moe" / "dispatch_codes.cu"), &[choice_rows::HEADER]);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        constants!(ALIGNED = self.aligned)
    }

    fn block(&self) -> Block {
        Block::of(THREADS)
    }
}

pub(crate) fn catalogue(coverage: Coverage) -> Vec<Unit> {
    coverage.select(variants!(Config { aligned: &[false, true] }))
}
