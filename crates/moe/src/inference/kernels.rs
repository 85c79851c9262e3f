//! The variants of decode's two kernels, and their parameters.

use bytemuck::{Pod, Zeroable};
use fusewire_core::jit::{Arch, File, Unit};
use fusewire_core::kernel::{
    Block, ClampRecord, Coverage, Kernel, Matrix, Program, StoredScalesRecord, TensorMap, activation_name,
};
use fusewire_core::reference::ScaleRule;
use fusewire_core::{Activation, DType, constants, embed, mirror, variants};

use crate::gates;
use crate::router_output::{self, RouterOutput};

/// What a block can sort: see `decode/schedule.cuh`.
pub(super) const MOST_PAIRS: usize = 1024;
pub(super) const MOST_EXPERTS: usize = 512;
pub(super) const MOST_TILE_ROWS: usize = 64;

/// The most shared memory that a block takes. It leaves an SM what the blocks of the combine need to wait there.
const ROOM: usize = 225 << 10;

/// The blocks of the combine, where a thread has eight columns of a token.
pub(super) const COMBINE_THREADS: usize = 128;

const HEADERS: &[File] = &[
    gates::HEADER,
    embed!("moe" / "decode/epilogue.cuh"),
    embed!("moe" / "decode/mainloop_expand.cuh"),
    embed!("moe" / "decode/mainloops.cuh"),
    embed!("moe" / "decode/params.cuh"),
    embed!("moe" / "decode/producers.cuh"),
    embed!("moe" / "decode/schedule.cuh"),
    embed!("moe" / "decode/shared_storage.cuh"),
    router_output::HEADER,
];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct DecodeParams {
    pub maps: [TensorMap; 2],
    pub scales: [StoredScalesRecord; 2],
    pub router: RouterOutput,
    pub input: Matrix,
    pub out: Matrix,
    pub bias: Matrix,
    pub clamp: ClampRecord,
    pub rule: ScaleRule,
    pub lines: u32,
    pub second_top: u32,
    pub is_ragged: u32,
    pub in_flight: u32,
    pub unused: [u32; 8],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct CombineParams {
    pub router: RouterOutput,
    pub rows: Matrix,
    pub out: Matrix,
    pub bias: Matrix,
}

mirror!(DecodeParams {
    maps,
    scales,
    router,
    input,
    out,
    bias,
    clamp,
    rule,
    lines,
    second_top,
    is_ragged,
    in_flight,
    unused
});
mirror!(CombineParams { router, rows, out, bias });

/// `Projection` in `decode/params.cuh`. Those with an activation have its `Nonlinearity::function`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Projection {
    Down,
    Ungated(Option<Activation>),
    Halves(Option<Activation>),
    Interleaved(Option<Activation>),
}

/// `Method` in `decode/params.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    Direct,
    Cast,
    CastByLines,
    Expand,
    Permute,
}

/// How the weights of a projection are stored, and multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Format {
    pub codes: DType,
    pub scales: Option<DType>,
    pub transposed: bool,
    pub method: Method,
}

impl Format {
    /// Whether tiles this high leave registers for more warps. NVFP4's scales need more of them than MXFP4's.
    fn has_wide_tiles(&self, tile_rows: usize) -> bool {
        let most_rows = if self.scales == Some(DType::E4M3) { 32 } else { 48 };
        self.codes == DType::E2M1 && tile_rows <= most_rows
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Decode {
    pub projection: Projection,
    pub dtype: DType,
    pub format: Format,
    pub bias: Option<DType>,
    pub tile_rows: usize,
    /// Those of the weights that each of the two consumers has.
    pub lines: usize,
}

impl Decode {
    /// The blocks' tiles in one expert, for an output of `cols`.
    pub fn column_tiles(&self, cols: usize) -> usize {
        let is_gated = matches!(self.projection, Projection::Halves(_) | Projection::Interleaved(_));
        cols.div_ceil(if is_gated { self.lines } else { 2 * self.lines })
    }

    /// Four-bit weights take longer to expand than to load, so an idle SM is lost time. They get the width of tiles that
    /// shares `experts` best among the `multiprocessors`.
    pub fn fitted(self, experts: usize, cols: usize, multiprocessors: usize) -> Self {
        // A tile's gather and its epilogue cost about as much as this many more lines.
        let overhead = self.tile_rows / 2;
        let cost = |kernel: Self| {
            (experts * kernel.column_tiles(cols)).div_ceil(multiprocessors) * (kernel.lines + overhead)
        };
        let wide = Self { lines: 96, ..self };
        if self.format.has_wide_tiles(self.tile_rows) && cost(wide) < cost(self) { wide } else { self }
    }

    fn casts(&self) -> bool {
        matches!(self.format.method, Method::Cast | Method::CastByLines)
    }

    fn stages(&self) -> usize {
        (2..=12).rev().find(|&stages| self.shared_bytes(stages) <= ROOM).unwrap_or(2)
    }

    /// `SharedStorage` in `decode/shared_storage.cuh`.
    fn shared_bytes(&self, stages: usize) -> usize {
        let Format { codes, scales, .. } = self.format;
        let (boxes, slab) = (2 * self.lines, self.tile_rows * TensorMap::BOX_BYTES);
        let stage = boxes * TensorMap::BOX_BYTES + if self.casts() { slab } else { 16 / codes.bits() * slab };
        let window = match (codes, scales) {
            (DType::E2M1, Some(DType::E8M0)) => 16,
            (DType::E2M1, _) => 32,
            _ => 4,
        };
        let scale_stage = scales.map_or(0, |_| boxes * window + 4 * self.tile_rows);
        let schedule = 2 * MOST_PAIRS + 6 * MOST_EXPERTS + 24;
        let product = (self.tile_rows * (2 * boxes + 16)).max(8 * MOST_EXPERTS);
        (stages * (stage + scale_stage + 16) + product + schedule).next_multiple_of(1024)
    }
}

fn type_or_absent(dtype: Option<DType>) -> String {
    dtype.map_or("Absent".into(), |dtype| dtype.to_string())
}

impl Kernel for Decode {
    type Params = DecodeParams;

    const TUNED: bool = true;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Decode> = Program::new(embed!("moe" / "decode.cu"), HEADERS);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        let (projection, activation) = match self.projection {
            Projection::Down => ("Down", "Absent".into()),
            Projection::Ungated(function) => ("Ungated", activation_name(function)),
            Projection::Halves(function) => ("Halves", activation_name(function)),
            Projection::Interleaved(function) => ("Interleaved", activation_name(function)),
        };
        constants!(
            PROJECTION = format!("Projection::{projection}"),
            ACTIVATION = activation,
            BIAS = type_or_absent(self.bias),
            TYPE = self.dtype,
            WEIGHT_TYPE = self.format.codes,
            SCALE_TYPE = type_or_absent(self.format.scales),
            TRANSPOSED = self.format.transposed,
            METHOD = format!("Method::{:?}", self.format.method),
            BLOCK_M = self.tile_rows,
            LINES = self.lines,
            STAGES = self.stages(),
        )
    }

    /// SwiGLU in halves, on BF16 or on FP8 with F32 scales, where batches need not be invariant.
    fn is_default(&self) -> bool {
        let Format { codes, scales, transposed, .. } = self.format;
        matches!(self.projection, Projection::Down | Projection::Halves(Some(Activation::Silu)))
            && matches!((codes, scales), (DType::BF16, None) | (DType::E4M3, Some(DType::F32)))
            && (self.dtype, self.bias, transposed) == (DType::BF16, None, false)
            && !self.casts()
    }

    fn block(&self) -> Block {
        Block {
            shared_bytes: self.shared_bytes(self.stages()) as u32,
            ..Block::of(32 * (self.lines as u32 / 8 + if self.casts() { 6 } else { 4 }))
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct DecodeCombine {
    pub dtype: DType,
    pub bias: Option<DType>,
}

impl Kernel for DecodeCombine {
    type Params = CombineParams;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<DecodeCombine> = Program::new(embed!("moe" / "decode_combine.cu"), HEADERS);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        constants!(TYPE = self.dtype, BIAS = type_or_absent(self.bias))
    }

    fn is_default(&self) -> bool {
        (self.dtype, self.bias) == (DType::BF16, None)
    }

    fn block(&self) -> Block {
        Block::of(COMBINE_THREADS as u32)
    }
}

/// The variants that `arch` can have. A few activations and types of scales stand for the rest.
pub(crate) fn catalogue(arch: Arch, coverage: Coverage) -> Vec<Unit> {
    use DType::{BF16, E2M1, E4M3, E8M0, F16, F32};
    if arch != Arch::HOPPER {
        return Vec::new();
    }
    let scaled = |codes, scales, method| Format { codes, scales: Some(scales), transposed: false, method };
    let direct = |codes, transposed| Format { codes, scales: None, transposed, method: Method::Direct };
    let formats = [
        scaled(E2M1, E4M3, Method::Expand),
        scaled(E2M1, E4M3, Method::Permute),
        scaled(E2M1, E8M0, Method::Expand),
        scaled(E2M1, E8M0, Method::Permute),
        scaled(E4M3, BF16, Method::CastByLines),
        scaled(E4M3, F32, Method::Expand),
        scaled(E4M3, F32, Method::Cast),
        direct(F16, true),
        direct(BF16, false),
    ];
    let projections = [
        (Projection::Ungated(Some(Activation::SquaredRelu)), Some(F32)),
        (Projection::Interleaved(None), Some(BF16)),
        (Projection::Halves(Some(Activation::Silu)), None),
        (Projection::Down, None),
    ];
    let mut decode = Vec::new();
    for (turn, format) in formats.into_iter().enumerate() {
        let dtype = if format.codes == F16 { F16 } else { BF16 };
        let heights = if format.method == Method::Permute { &[16][..] } else { &[64, 48, 32, 16] };
        for (index, &tile_rows) in heights.iter().enumerate() {
            let lines = if format.has_wide_tiles(tile_rows) && tile_rows % 32 != 0 { 96 } else { 64 };
            // Hardly two variants have the same shared memory, so pairs of values would leave none out.
            let own = if coverage == Coverage::Pairs {
                &projections[(turn + index) % 4..][..1]
            } else {
                &projections
            };
            decode.extend(own.iter().map(|&(projection, bias)| Decode {
                projection,
                dtype,
                format,
                bias,
                tile_rows,
                lines,
            }));
        }
    }
    let combine = variants!(DecodeCombine { dtype: &[F16, BF16], bias: &[Some(F32), Some(BF16), None] });
    [coverage.select(decode), coverage.select(combine)].concat()
}
