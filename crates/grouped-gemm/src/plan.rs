//! Which kernels compute a product, and why: a pure function of its shapes, its alignment and the device.

use std::fmt;

use fusewire_core::jit::Arch;
use fusewire_core::{DType, Device};

use crate::config::{Backend, Config, Pass, Problem};
use crate::expansion::Expansion;
use crate::schedule;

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

/// All that a plan depends on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub problem: Problem,
    pub device: Device,
    /// The caller's own, which has passed its check.
    pub config: Option<Config>,
    pub batch_invariant: bool,
    pub cutlass: bool,
    /// Why TMA cannot load the inputs, and why it cannot store the output.
    pub loads: Option<Obstacle>,
    pub stores: Option<Obstacle>,
    /// Whether the rows of the inputs are whole, aligned chunks of 16 bytes.
    pub whole_chunks: bool,
    /// Whether B is FP8 with a scale for every line.
    pub b_line_scales: bool,
    pub expansion: Option<Expansion>,
    pub output: DType,
    pub bias: bool,
    pub gelu: bool,
    pub accumulate: bool,
    /// If there is a SwiGLU, whether its units come in whole, aligned blocks.
    pub swiglu: Option<bool>,
    /// If the weights are a pair, whether each has whole boxes of features, and no scales.
    pub pair: Option<bool>,
    /// Whether its output is FP8.
    pub quantizes: bool,
}

impl Request {
    /// A product of aligned operands, with the usual scales in FP8, that overwrites a 16-bit output.
    pub fn plain(problem: Problem, device: Device) -> Self {
        Self {
            problem,
            device,
            config: None,
            batch_invariant: false,
            cutlass: false,
            loads: None,
            stores: None,
            whole_chunks: true,
            b_line_scales: problem.dtype.bits() == 8 && problem.pass == Pass::Wgrad,
            expansion: None,
            output: DType::BF16,
            bias: false,
            gelu: false,
            accumulate: false,
            swiglu: None,
            pair: None,
            quantizes: false,
        }
    }

    pub fn plan(&self) -> Plan {
        self.split_plan().unwrap_or_else(|| self.whole_plan())
    }

    /// The plan that splits K, if that pays.
    fn split_plan(&self) -> Option<Plan> {
        let has_fixed_order = self.config.is_some() || self.batch_invariant;
        let is_plain = self.loads.is_none() && self.swiglu.is_none() && self.expansion.is_none();
        if has_fixed_order || !is_plain || self.cutlass || self.device.arch != Arch::HOPPER {
            return None;
        }
        let slices = Some(schedule::slices(&self.problem, &self.device)).filter(|&slices| slices > 1)?;
        let kernel = Choice::Hopper(schedule::split_config(self.own_config()), Epilogue::DirectStore);
        (!self.must_halve(kernel) && !self.quantizes).then_some(Plan { kernel, slices, ..Plan::NOTHING })
    }

    fn whole_plan(&self) -> Plan {
        let (kernel, obstacle) = self.kernel();
        let kernel = if self.must_halve(kernel) { Choice::Halves } else { kernel };
        let is_fused = matches!(kernel, Choice::Hopper(_, Epilogue::Swiglu | Epilogue::SwigluCodes));
        if self.quantizes && !is_fused {
            return Plan { obstacle, ..Plan::NOTHING };
        }
        let realigns = match kernel {
            Choice::Hopper(..) => self.hopper_realigns(),
            Choice::Portable(_) => self.portable_realigns(),
            Choice::Nothing | Choice::Cutlass | Choice::Halves => false,
        };
        Plan { kernel, separate_swiglu: self.swiglu.is_some() && !is_fused, realigns, slices: 1, obstacle }
    }

    /// With a fourth warpgroup, the consumers have no registers to expand codes.
    fn hopper_realigns(&self) -> bool {
        self.is_unaligned() && self.expansion.is_none()
    }

    fn is_unaligned(&self) -> bool {
        matches!(self.loads, Some(Obstacle::Unaligned(_) | Obstacle::PartialGather(_)))
    }

    fn portable_realigns(&self) -> bool {
        self.is_unaligned() || !self.whole_chunks
    }

    fn kernel(&self) -> (Choice, Option<Obstacle>) {
        if self.cutlass {
            return (Choice::Cutlass, None);
        }
        let config = self.config.unwrap_or_else(|| self.own_config());
        let obstacle = match config.backend {
            Backend::Hopper if self.hopper_realigns() => {
                // With a fourth warpgroup, the consumers have no registers for a SwiGLU.
                let config = Config { tile_rows: config.tile_rows.min(self.most_realigned_rows()), ..config };
                let config = config.for_loads(true);
                let (epilogue, _) = Self { swiglu: None, ..*self }.epilogue(config);
                return (Choice::Hopper(config, epilogue), self.loads);
            }
            Backend::Hopper => self.loads,
            Backend::Portable if self.device.arch == Arch::HOPPER => Some(Obstacle::Requested),
            Backend::Portable => Some(Obstacle::Arch(self.device.arch)),
        };
        if obstacle.is_some() {
            let portable = Config { backend: Backend::Portable, ..config };
            return (Choice::Portable(portable.for_loads(self.portable_realigns())), obstacle);
        }
        let (epilogue, obstacle) = self.epilogue(config);
        let config = if epilogue == Epilogue::SwigluCodes { self.fit_for_codes(config) } else { config };
        (Choice::Hopper(config, epilogue), obstacle)
    }

    /// Beside a fourth warpgroup, the highest tiles have no registers for the scales of B's lines, or for results that
    /// wait in F32, as they do in all but the plain 16-bit store.
    fn most_realigned_rows(&self) -> usize {
        let is_plain = self.output != DType::F32 && !self.accumulate && !self.gelu && self.stores.is_none();
        if !is_plain || self.b_line_scales { 128 } else { 256 }
    }

    /// Only the Hopper kernel's TMA loader takes a pair, and only without scales.
    fn must_halve(&self, kernel: Choice) -> bool {
        let has_loader = matches!(kernel, Choice::Hopper(..)) && self.loads.is_none();
        self.pair.is_some_and(|has_boxes| !(has_boxes && has_loader))
    }

    /// The nearest config that can write codes. That takes two boxes for each consumer. Forward, a block of scales spans
    /// a cluster; backward, a tile holds whole blocks of 128 rows.
    fn fit_for_codes(&self, config: Config) -> Config {
        let config = match self.problem.pass {
            Pass::Forward => Config { cluster: 2, ..config },
            _ => Config { tile_rows: config.tile_rows.next_multiple_of(128), ..config },
        };
        let fits =
            |&stages: &usize| Config { stages, ..config }.epilogue_stages(false, &self.device) == Some(2);
        Config { stages: (2..=config.stages).rfind(fits).unwrap_or(2), ..config }
    }

    /// Beside the scales of every line of B, the highest tiles have room for their last stage or for a second
    /// buffer in the epilogue. Their mainloop is slow enough to need the buffer more.
    fn own_config(&self) -> Config {
        let config = match self.expansion {
            Some(expansion) => expansion.config(&self.problem, &self.device),
            None => Config::choose_up_to(self.most_tile_rows(), &self.problem, &self.device),
        };
        let is_cramped = self.b_line_scales && config.tile_rows == 256;
        let mut config = Config { stages: config.stages - usize::from(is_cramped), ..config };
        while config.stages > 2 && self.epilogue(config).1 == Some(Obstacle::NoRoomForBoxes) {
            config.stages -= 1;
        }
        config
    }

    /// The highest FP8 tiles apply a bias, and the scales of B's lines, in another order than the rest do.
    fn most_tile_rows(&self) -> usize {
        let is_fp8 = self.problem.dtype.bits() == 8;
        let next_highest = if self.hopper_realigns() { 128 } else { 192 };
        if self.batch_invariant && is_fp8 && (self.bias || self.b_line_scales) { next_highest } else { 256 }
    }

    /// Whether the epilogue has room for the boxes that TMA needs to store the output.
    fn has_room_for_boxes(&self, config: Config) -> bool {
        let boxes = config.least_epilogue_stages(self.output, self.accumulate);
        let bytes = match self.expansion {
            Some(expansion) => expansion.shared_bytes(config, boxes),
            None => config.shared_bytes(self.b_line_scales, boxes),
        };
        let spares = if self.hopper_realigns() { config.spare_bytes() } else { 0 };
        bytes + spares <= self.device.shared_bytes
    }

    fn epilogue(&self, config: Config) -> (Epilogue, Option<Obstacle>) {
        let obstacles = [
            self.gelu.then_some(Obstacle::Gelu),
            self.stores,
            (!self.has_room_for_boxes(config)).then_some(Obstacle::NoRoomForBoxes),
        ];
        if let Some(obstacle) = obstacles.into_iter().flatten().next() {
            return (Epilogue::DirectStore, Some(obstacle));
        }
        let is_fp8 = self.problem.dtype.bits() == 8;
        match self.swiglu {
            None => (Epilogue::TmaStore, None),
            // The 16-bit epilogues take only swapped tiles, and load their row scales into registers that FP8 lacks.
            Some(_) if is_fp8 && !self.quantizes => (Epilogue::TmaStore, Some(Obstacle::Fp8Swiglu)),
            // A box of MN-major codes has neighbouring columns, and not some of the gate's and some of up's.
            Some(_)
                if self.problem.pass == Pass::Forward
                    && self.expansion.is_some_and(|it| !it.is_k_major()) =>
            {
                (Epilogue::TmaStore, Some(Obstacle::TransposedCodes))
            }
            Some(false) => (Epilogue::TmaStore, Some(Obstacle::PartialSwiglu)),
            Some(true) if self.quantizes && is_fp8 && !self.b_line_scales => (Epilogue::SwigluCodes, None),
            Some(true) if self.quantizes => (Epilogue::TmaStore, Some(Obstacle::CodesFromLines)),
            Some(true) => (Epilogue::Swiglu, None),
        }
    }
}

impl Plan {
    /// For a call with no groups.
    pub(crate) const NOTHING: Self =
        Self { kernel: Choice::Nothing, separate_swiglu: false, realigns: false, slices: 1, obstacle: None };

    /// The plan for `problem` on dense buffers at aligned addresses, with a 16-bit output that it overwrites. It needs
    /// no GPU. The type is BF16, F16 or FP8, and FP8 has 1x128 scales for tokens and 128x128 for weights.
    pub fn of(problem: &Problem, device: &Device) -> Self {
        let Problem { pass, dtype, groups, rows, n, k, .. } = *problem;
        if groups == 0 {
            return Self::NOTHING;
        }
        // Columnwise FP8 has padded rows, so those never stand in the way.
        let is_fp8 = dtype.bits() == 8;
        let of_input = |name, (rows, cols): (usize, usize), is_padded: bool| match () {
            () if rows == 0 || cols == 0 => Some(Obstacle::Empty(name)),
            () => {
                (!is_padded && !cols.is_multiple_of(128 / dtype.bits())).then_some(Obstacle::Unaligned(name))
            }
        };
        let (a, b, out_cols) = match pass {
            Pass::Forward => (of_input("x", (rows, k), false), of_input("weights", (n, k), false), n),
            Pass::Dgrad => (of_input("dy", (rows, n), false), of_input("weights", (n, k), is_fp8), k),
            Pass::Wgrad => (of_input("dy", (rows, n), is_fp8), of_input("x", (rows, k), is_fp8), k),
        };
        let stores = (!out_cols.is_multiple_of(8)).then_some(Obstacle::Unaligned("out"));
        Request { loads: a.or(b), stores, ..Request::plain(*problem, *device) }.plan()
    }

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

#[cfg(test)]
mod tests {
    use super::*;

    fn request(dtype: DType) -> Request {
        Request::plain(Problem::new(Pass::Forward, dtype, 64, 1 << 16, 4096, 4096), Device::H100)
    }

    #[test]
    fn whatever_stops_the_loads_is_a_fallback_with_its_reason() {
        for obstacle in [Obstacle::NoDescriptorFence, Obstacle::DescriptorRefused("weights")] {
            let plan = Request { loads: Some(obstacle), swiglu: Some(true), ..request(DType::BF16) }.plan();
            assert_eq!(plan.config().unwrap().backend, Backend::Portable);
            assert!(plan.is_fallback() && plan.separate_swiglu, "{plan}");
            assert!(plan.to_string().ends_with(&format!("because {obstacle}")), "{plan}");
        }
    }

    #[test]
    fn unaligned_inputs_stay_with_the_hopper_kernel() {
        for obstacle in [Obstacle::Unaligned("x"), Obstacle::PartialGather("dy")] {
            let plan = Request { loads: Some(obstacle), swiglu: Some(true), ..request(DType::BF16) }.plan();
            assert_eq!(plan.config().unwrap().backend, Backend::Hopper);
            assert!(!plan.is_fallback() && plan.separate_swiglu, "{plan}");
            assert!(plan.to_string().ends_with(&format!("realigning loads, because {obstacle}")), "{plan}");
        }
    }

    #[test]
    fn a_batch_invariant_product_keeps_one_order_of_its_sums() {
        let invariant = Request { batch_invariant: true, bias: true, ..request(DType::E4M3) };
        let unaligned = Request { loads: Some(Obstacle::Unaligned("x")), ..invariant };
        assert_eq!(unaligned.plan().config().unwrap().tile_rows, 128);

        let problem = Problem::new(Pass::Forward, DType::E4M3, 1, 16, 2048, 7168);
        assert_eq!(Request { problem, ..invariant }.plan().slices, 1);
        assert!(Request { problem, batch_invariant: false, ..invariant }.plan().slices > 1);
    }

    #[test]
    fn the_portable_kernel_is_no_fallback_where_nothing_is_lost() {
        let (plain, mut ampere) = (request(DType::BF16), Device::H100);
        ampere.arch = Arch::sm(80);
        for request in [
            Request { device: ampere, loads: Some(Obstacle::Unaligned("x")), ..plain },
            Request { config: Some(Config::PORTABLE), ..plain },
            Request { loads: Some(Obstacle::Empty("x")), ..plain },
        ] {
            let plan = request.plan();
            assert!(matches!(plan.kernel, Choice::Portable(_)) && !plan.is_fallback(), "{plan}");
        }
    }

    #[test]
    fn a_plan_from_shapes_sees_what_dense_rows_rule_out() {
        let of = |pass, dtype, groups, n, k| {
            Plan::of(&Problem::new(pass, dtype, groups, 4096, n, k), &Device::H100)
        };
        assert_eq!(of(Pass::Forward, DType::BF16, 0, 64, 64).config(), None);
        assert!(of(Pass::Forward, DType::BF16, 8, 4096, 4100).realigns);
        assert!(of(Pass::Forward, DType::E4M3, 8, 4096, 4104).realigns);
        assert!(!of(Pass::Wgrad, DType::E4M3, 8, 4096, 4104).realigns);
        assert!(of(Pass::Forward, DType::BF16, 8, 4097, 4096).to_string().contains("direct store"));
    }

    #[test]
    fn each_epilogue_says_why_it_is_not_the_faster() {
        let (bf16, fp8) = (request(DType::BF16), request(DType::E4M3));
        let separate = "TMA store; SwiGLU as a second kernel, because";
        for (request, wanted) in [
            (Request { swiglu: Some(true), ..bf16 }, "SwiGLU in the epilogue"),
            (Request { swiglu: Some(false), ..bf16 }, &format!("{separate} its units")),
            (Request { swiglu: Some(true), ..fp8 }, &format!("{separate} only 16-bit")),
            (Request { gelu: true, ..bf16 }, "direct store, because gelu"),
            (Request { output: DType::F32, accumulate: true, ..fp8 }, "4 stages, band 16; TMA store"),
            (Request { accumulate: true, ..bf16 }, "3 stages, band 12; TMA store"),
            (
                Request { accumulate: true, config: bf16.plan().config(), ..bf16 },
                "direct store, because the config",
            ),
            (Request { stores: Some(Obstacle::PartialChunks), ..bf16 }, "direct store, because the columns"),
        ] {
            let plan = request.plan();
            assert!(plan.to_string().contains(wanted) && !plan.is_fallback(), "{plan}");
        }
    }
}
