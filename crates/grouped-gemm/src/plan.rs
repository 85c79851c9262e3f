//! Which kernels compute a product, and why. `planner.rs` chooses them.

use std::fmt;

use fusewire_core::jit::Arch;

use crate::config::Config;

/// What a product will launch, from [`GroupedGemm::plan`](crate::GroupedGemm::plan). It prints as the kernel, its
/// tiles, its epilogue, and what kept it from a faster one.
///
/// ```
/// use fusewire_grouped_gemm::{DType, Device, Pass, Plan, Problem};
///
/// let plan = Plan::of(&Problem::new(Pass::Forward, DType::BF16, 64, 65536, 4096, 4096), &Device::H100);
/// assert_eq!(plan.to_string(), "Hopper 256x128, cluster 2, 4 stages, band 12; TMA store");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub(crate) kernel: Choice,
    /// Whether SwiGLU follows as a kernel of its own.
    pub(crate) separate_swiglu: bool,
    /// Whether the inputs are loaded as in `realign.cuh`.
    pub(crate) realigns: bool,
    /// The slices that K is cut into.
    pub(crate) slices: usize,
    pub(crate) obstacle: Option<Obstacle>,
}

/// The kernel that multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Choice {
    Nothing,
    Hopper(Config, Epilogue),
    Portable(Config),
    Cutlass,
    /// A product for each of a pair of weights, with a plan of its own.
    Halves,
}

/// `Epilogue` in `hopper/tile.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Epilogue {
    DirectStore,
    TmaStore,
    Swiglu,
    SwigluCodes,
}

/// What keeps a product from a faster kernel or epilogue. The names are those of arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Obstacle {
    Arch(Arch),
    Requested,
    Empty(&'static str),
    Unaligned(&'static str),
    PartialGather(&'static str),
    NoDescriptorFence,
    DescriptorRefused(&'static str),
    PartialChunks,
    NoRoomForBoxes,
    Gelu,
    Fp8Swiglu,
    PartialSwiglu,
    TransposedCodes,
    CodesFromLines,
}

impl Plan {
    /// For a call with no groups.
    pub(crate) const NOTHING: Self =
        Self { kernel: Choice::Nothing, separate_swiglu: false, realigns: false, slices: 1, obstacle: None };

    /// The kernel that runs, and its tiles. There is none where CUTLASS is selected, where nothing is launched, or where
    /// each of two weight tensors has a product of its own. A product that is given this config does not split K.
    pub fn config(&self) -> Option<Config> {
        match self.kernel {
            Choice::Hopper(config, _) | Choice::Portable(config) => Some(config),
            Choice::Nothing | Choice::Cutlass | Choice::Halves => None,
        }
    }

    /// Whether the epilogue writes the [FP8 output](crate::Output::Quantized) that is asked for. If not, the plan says why,
    /// and running it is an error: take a BF16 output, and cast that.
    pub fn can_quantize(&self) -> bool {
        matches!(self.kernel, Choice::Hopper(_, Epilogue::SwigluCodes))
    }

    /// Whether the portable kernel stands in for the Hopper kernel, unasked and slower. The first such
    /// launch for each reason logs a warning through `tracing`.
    pub fn is_fallback(&self) -> bool {
        use Obstacle::{Arch, Empty, Requested};
        matches!(self.kernel, Choice::Portable(_))
            && !matches!(self.obstacle, Some(Arch(_) | Requested | Empty(_)))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kernel {
            Choice::Nothing => write!(f, "no launch"),
            Choice::Cutlass => write!(f, "CUTLASS"),
            Choice::Halves => write!(f, "a product for each half of the weights"),
            Choice::Portable(config) => write!(f, "{config}"),
            Choice::Hopper(config, Epilogue::DirectStore) => write!(f, "{config}; direct store"),
            Choice::Hopper(config, Epilogue::TmaStore) => write!(f, "{config}; TMA store"),
            Choice::Hopper(config, Epilogue::Swiglu) => write!(f, "{config}; SwiGLU in the epilogue"),
            Choice::Hopper(config, Epilogue::SwigluCodes) => {
                write!(f, "{config}; SwiGLU and cast in the epilogue")
            }
        }?;
        if self.slices > 1 {
            write!(f, "; K in {} slices", self.slices)?;
        }
        if self.separate_swiglu {
            write!(f, "; SwiGLU as a second kernel")?;
        }
        if self.realigns {
            write!(f, "; realigning loads")?;
        }
        self.obstacle.map_or(Ok(()), |obstacle| write!(f, ", because {obstacle}"))
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Arch(arch) => write!(f, "the Hopper kernel needs sm_90a, and this is {arch}"),
            Self::Requested => write!(f, "the config asks for it"),
            Self::Empty(name) => write!(f, "{name} is empty"),
            Self::Unaligned(name) => write!(f, "the rows of {name} do not start at multiples of 16 bytes"),
            Self::PartialGather(name) => write!(f, "the gathered rows of {name} are no multiple of 16 bytes"),
            Self::NoDescriptorFence => write!(f, "the Hopper kernel needs NVRTC 12.3 or later for lists"),
            Self::DescriptorRefused(name) => write!(f, "the driver refused a TMA descriptor for {name}"),
            Self::PartialChunks => write!(f, "the columns of out are no multiple of 8"),
            Self::NoRoomForBoxes => write!(f, "the config's stages leave too little shared memory"),
            Self::Gelu => write!(f, "gelu is on"),
            Self::Fp8Swiglu => write!(f, "only 16-bit products and FP8 outputs fuse it"),
            Self::CodesFromLines => write!(f, "an FP8 output needs FP8 weights whose rows share scales"),
            Self::TransposedCodes => write!(f, "the quantized weights are transposed"),
            Self::PartialSwiglu => write!(
                f,
                "its units are no multiple of 64 (128 for FP8 gradients), or its rows are unaligned"
            ),
        }
    }
}
