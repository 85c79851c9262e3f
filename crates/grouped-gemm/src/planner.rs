//! Chooses a product's plan: a pure function of its shapes, its alignment and the device.

use fusewire_core::jit::Arch;
use fusewire_core::{DType, Device};

use crate::config::{Backend, Config, Pass, Problem};
use crate::expansion::Expansion;
use crate::plan::{Choice, Epilogue, Obstacle, Plan};
use crate::schedule;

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
