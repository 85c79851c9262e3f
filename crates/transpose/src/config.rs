//! The variants of `cast.cu`, and its parameter.

use bytemuck::{Pod, Zeroable};
use fusewire_core::jit::Unit;
use fusewire_core::kernel::{
    Block, ClampRecord, Coverage, Kernel, Matrix, Program, QuantizedRecord, TILE_THREADS, Tiling,
    activation_name,
};
use fusewire_core::reference::ScaleRule;
use fusewire_core::{Activation, DType, Scaling, constants, embed, mirror, variants};

use crate::Nonlinearity;
use crate::gating::GatingRecord;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Params {
    pub tiling: Tiling,
    pub x: Matrix,
    pub dy: Matrix,
    pub out: QuantizedRecord,
    pub x_list: u64,
    pub out_list: u64,
    pub gather: u64,
    pub scale: u64,
    pub amax: u64,
    pub noop: u64,
    pub partial_sums: u64,
    pub rule: ScaleRule,
    pub clamp: ClampRecord,
    pub scale_is_amax: u64,
    pub gating: GatingRecord,
}

mirror!(Params {
    tiling,
    x,
    dy,
    out,
    x_list,
    out_list,
    gather,
    scale,
    amax,
    noop,
    partial_sums,
    rule,
    clamp,
    scale_is_amax,
    gating,
});

/// What happens between the load and the scaling. Where the activation is `None`, it is clamped SwiGLU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fusion {
    /// The bits are moved as they are.
    Move,
    None,
    Forward(Activation),
    Backward(Activation),
    GatedForward(Option<Activation>),
    GatedBackward(Option<Activation>),
    /// A gated unit that may be interleaved and have row scales.
    GeneralForward(Option<Activation>),
    GeneralBackward(Option<Activation>),
}

impl Fusion {
    pub fn of(nonlinearity: Option<Nonlinearity>, backward: bool, general: bool) -> Self {
        let gated = match (backward, general) {
            (false, false) => Self::GatedForward,
            (true, false) => Self::GatedBackward,
            (false, true) => Self::GeneralForward,
            (true, true) => Self::GeneralBackward,
        };
        match nonlinearity {
            None => Self::None,
            Some(Nonlinearity::Plain(activation)) if backward => Self::Backward(activation),
            Some(Nonlinearity::Plain(activation)) => Self::Forward(activation),
            Some(nonlinearity) => gated(nonlinearity.function()),
        }
    }

    /// Its name in the kernel, its activation, and the patches that it loads.
    fn describe(self) -> (&'static str, Option<Activation>, usize) {
        match self {
            Self::Move => ("Move", Some(Activation::Relu), 1),
            Self::None => ("None", Some(Activation::Relu), 1),
            Self::Forward(activation) => ("Forward", Some(activation), 1),
            Self::Backward(activation) => ("Backward", Some(activation), 2),
            Self::GatedForward(activation) => ("GatedForward", activation, 2),
            Self::GatedBackward(activation) => ("GatedBackward", activation, 3),
            Self::GeneralForward(activation) => ("GeneralForward", activation, 2),
            Self::GeneralBackward(activation) => ("GeneralBackward", activation, 3),
        }
    }
}

/// Where the kernel finds its groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Equal,
    Routed,
    Gathered,
    List,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Config {
    pub input: DType,
    pub output: DType,
    pub fusion: Fusion,
    pub scaling: Scaling,
    pub rowwise: bool,
    pub columnwise: bool,
    pub dbias: bool,
    pub source: Source,
    pub aligned: bool,
}

impl Config {
    /// The pass that only takes the amax of the same values.
    pub fn amax_pass(self) -> Self {
        Self { output: DType::E4M3, rowwise: false, columnwise: false, dbias: false, ..self }
    }

    /// Whether it is one of the BF16 casts of the default set, which go to E4M3 in both directions: every scaling and
    /// source with nothing fused, every fusion of one tensor but the general ones, and the fusions of an expert layer on groups.
    fn is_default_cast(&self) -> bool {
        const SILU: Option<Activation> = Some(Activation::Silu);
        let (whole, per_tensor) = (self.source == Source::Equal, self.scaling == Scaling::PerTensor);
        let of_experts = self.source == Source::Routed && (per_tensor || self.scaling == Scaling::Block1x128);
        match self.fusion {
            _ if !self.aligned => self.fusion == Fusion::None && whole && !self.dbias,
            Fusion::GeneralForward(_) | Fusion::GeneralBackward(_) => false,
            Fusion::None if !self.dbias => true,
            Fusion::None | Fusion::Backward(Activation::Gelu) => {
                whole && per_tensor || of_experts && self.dbias
            }
            Fusion::GatedForward(SILU) | Fusion::GatedBackward(SILU) if of_experts => !self.dbias,
            _ => whole && per_tensor && !self.dbias,
        }
    }

    /// The blocks that the compiler must fit on one SM: as many as leave a thread the registers for its data.
    fn resident_blocks(&self) -> usize {
        const REGISTERS: usize = (64 << 10) / TILE_THREADS as usize;
        let patch = |dtype: DType| 2 * dtype.bits();
        let (_, _, loads) = self.fusion.describe();
        // Unaligned elements arrive in a register each, and are packed after that.
        let loaded = loads * patch(if self.aligned { self.input } else { DType::F32 })
            + if self.aligned { 0 } else { 8 };
        // Values wait for their block's scale, while a given scale lets them go as they come.
        let held = match (self.scaling, self.fusion) {
            (Scaling::PerTensor, _) => {
                patch(self.output) + if self.output.bits() > 8 || self.dbias { 32 } else { 0 }
            }
            (Scaling::Block128x128, Fusion::None) if !self.dbias => patch(self.input),
            (_, Fusion::None) => patch(self.input) + 16,
            _ => patch(DType::F32) + 16,
        };
        let rest = if self.source == Source::Equal { 20 } else { 36 };
        // Row scales and their gradients are one for each line.
        let of_rows = if matches!(self.fusion, Fusion::GeneralForward(_) | Fusion::GeneralBackward(_)) {
            12
        } else {
            0
        };
        (REGISTERS / (loaded.max(held) + rest + of_rows)).max(1)
    }
}

impl Kernel for Config {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Config> = Program::new(
            embed!("transpose" / "cast.cu"),
            &[
                embed!("transpose" / "params.cuh"),
                embed!("transpose" / "fusion.cuh"),
                embed!("transpose" / "gates.cuh"),
                embed!("transpose" / "quantize.cuh"),
                embed!("transpose" / "seams.cuh"),
            ],
        );
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        let (fusion, activation, _) = self.fusion.describe();
        constants!(
            INPUT = self.input,
            OUTPUT = self.output,
            FUSION = format!("Fusion::{fusion}"),
            ACTIVATION = activation_name(activation),
            SCALING = self.scaling.constant(),
            ROWWISE = self.rowwise,
            COLUMNWISE = self.columnwise,
            DBIAS = self.dbias,
            SOURCE = format!("Source::{:?}", self.source),
            ALIGNED = self.aligned,
            RESIDENT = self.resident_blocks(),
        )
    }

    fn is_default(&self) -> bool {
        match (self.input, self.output, self.rowwise, self.columnwise) {
            (DType::BF16 | DType::E4M3, ..) if self.fusion == Fusion::Move => true,
            (DType::BF16, DType::E4M3, true, true) => self.is_default_cast(),
            // One direction is all that one pass of a GEMM reads.
            (DType::BF16, DType::E4M3, true, false) | (DType::BF16, DType::E4M3, false, true) => {
                let feeds_gemm = matches!(self.scaling, Scaling::Block1x128 | Scaling::Block128x128);
                let is_plain = self.fusion == Fusion::None && !self.dbias && self.aligned;
                feeds_gemm && is_plain && self.source != Source::List
            }
            // The amax pass of a cast with current scaling.
            (DType::BF16, DType::E4M3, false, false) => {
                !self.dbias
                    && [false, true].into_iter().any(|dbias| Self { dbias, ..*self }.is_default_cast())
            }
            _ => false,
        }
    }

    fn block(&self) -> Block {
        Block::of(TILE_THREADS)
    }
}

pub(crate) fn catalogue(coverage: Coverage) -> Vec<Unit> {
    let plain = Activation::ALL.iter().flat_map(|&f| [Fusion::Forward(f), Fusion::Backward(f)]);
    let gates = Activation::ALL.iter().copied().map(Some).chain([None]);
    let gated = gates.flat_map(|f| {
        [Fusion::GatedForward, Fusion::GatedBackward, Fusion::GeneralForward, Fusion::GeneralBackward]
            .map(|fusion| fusion(f))
    });
    let fusions: Vec<Fusion> = [Fusion::Move, Fusion::None].into_iter().chain(plain).chain(gated).collect();
    let (dtypes, flags) = ([DType::WIDE, DType::FP8].concat(), [false, true]);
    let mut all = variants!(Config {
        fusion: &fusions,
        source: &[Source::List, Source::Equal, Source::Gathered, Source::Routed],
        input: &dtypes,
        output: &dtypes,
        scaling: Scaling::FP8,
        rowwise: &flags,
        columnwise: &flags,
        dbias: &flags,
        aligned: &flags,
    });
    all.retain(|c| match (c.fusion, c.source) {
        (Fusion::Move, source) => {
            let plain = source == Source::Equal && c.scaling == Scaling::PerTensor && c.input == c.output;
            plain && !c.rowwise && c.columnwise && (!c.dbias || c.input.bits() == 8)
        }
        (fusion, Source::List) if fusion != Fusion::None || c.dbias => false,
        _ if !DType::WIDE.contains(&c.input) => false,
        _ if !c.rowwise && !c.columnwise => c.scaling == Scaling::PerTensor && c.output == DType::E4M3,
        _ => c.scaling == Scaling::PerTensor || c.output.bits() == 8,
    });
    coverage.select(all)
}
