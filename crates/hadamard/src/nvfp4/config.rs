//! The variants of `nvfp4_cast.cu`, and its parameter.

use bytemuck::{Pod, Zeroable};
use fusewire_core::jit::Unit;
use fusewire_core::kernel::{
    Block, Coverage, Kernel, Matrix, Program, QuantizedRecord, TILE_THREADS, Tiling,
};
use fusewire_core::{DType, Scaling, constants, embed, mirror, variants};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Params {
    pub tiling: Tiling,
    pub x: Matrix,
    pub out: QuantizedRecord,
    pub amax: [u64; 2],
    pub seed: u64,
    pub noop: u64,
    pub signs: u64,
}

mirror!(Params { tiling, x, out, amax, seed, noop, signs });

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Config {
    pub input: DType,
    /// Rowwise and columnwise.
    pub directions: [bool; 2],
    pub rht: bool,
    pub square: bool,
    pub stochastic: bool,
    pub scaling: Scaling,
    pub measure: bool,
    pub routed: bool,
    pub aligned: bool,
}

impl Config {
    /// The plain cast of `x` in both directions.
    pub fn new(input: DType, tiling: &Tiling, x: &Matrix) -> Self {
        let (routed, aligned, scaling) = (tiling.groups.offsets != 0, x.has_whole_lines(), Scaling::Nvfp4);
        Self {
            input,
            directions: [true; 2],
            rht: false,
            square: false,
            stochastic: false,
            scaling,
            measure: false,
            routed,
            aligned,
        }
    }

    /// The pass that only takes the amaxes of `directions`.
    pub fn amax_pass(self, directions: [bool; 2]) -> Self {
        Self { directions, square: false, stochastic: false, scaling: Scaling::Nvfp4, measure: true, ..self }
    }
}

impl Kernel for Config {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Config> = Program::new(embed!("hadamard" / "nvfp4_cast.cu"), crate::HEADERS);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        let is_light = self.aligned && self.input != DType::F32 && !self.stochastic;
        constants!(
            INPUT = self.input,
            ROWWISE = self.directions[0],
            COLUMNWISE = self.directions[1],
            RHT = self.rht,
            SQUARE = self.square,
            STOCHASTIC = self.stochastic,
            SCALING = self.scaling.constant(),
            MEASURE = self.measure,
            ROUTED = self.routed,
            ALIGNED = self.aligned,
            RESIDENT = if is_light { 3 } else { 2 },
        )
    }

    /// Aligned BF16, routed or not and with or without the RHT, with at most one other option.
    fn is_default(&self) -> bool {
        let options =
            [self.directions != [true; 2], self.square, self.stochastic, self.scaling != Scaling::Nvfp4];
        let chosen = options.into_iter().filter(|&chosen| chosen).count();
        self.input == DType::BF16 && self.aligned && chosen <= 1
    }

    fn block(&self) -> Block {
        Block::of(TILE_THREADS)
    }
}

pub(crate) fn catalogue(coverage: Coverage) -> Vec<Unit> {
    let flags = [false, true];
    let mut all = variants!(Config {
        measure: &[true, false],
        input: DType::WIDE,
        directions: &[[true, false], [false, true], [true, true]],
        rht: &flags,
        square: &flags,
        stochastic: &flags,
        scaling: Scaling::NVFP4,
        routed: &flags,
        aligned: &flags,
    });
    all.retain(|config| {
        !(config.rht && config.square) && (!config.measure || *config == config.amax_pass(config.directions))
    });
    coverage.select(all)
}
