//! The variants of the two kernels, and the parameter that they share.

use bytemuck::{Pod, Zeroable};
use fusewire_core::jit::{Arch, File, Unit};
use fusewire_core::kernel::{
    Block, Coverage, GroupsRecord, Kernel, Matrix, Program, Side, StoredScalesRecord, TensorMap,
};
use fusewire_core::{DType, Device, Direction, constants, embed, mirror, variants};

use crate::codes::CodesRecord;
use crate::config::{BLOCK_N, BOX, Config, Pass, Problem, SPARE_BYTES};
use crate::expansion::{Expansion, Format};
use crate::plan::{Choice, Epilogue, Obstacle, Plan, Request};
use crate::schedule;
use crate::swiglu::{self, Form, SwigluRecord};

/// `Operand` in `operand.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct OperandRecord {
    pub side: Side,
    pub slab: u64,
    pub list: u64,
    pub maps: u64,
    pub list_stride: u32,
    pub maps_stride: u32,
    pub scaling: u32,
    pub axis: u32,
    pub stored: StoredScalesRecord,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Params {
    pub a_map: TensorMap,
    pub b_map: TensorMap,
    pub out_map: TensorMap,
    pub second_b_map: TensorMap,
    pub second_b_maps: u64,
    pub a: OperandRecord,
    pub b: OperandRecord,
    pub out: OperandRecord,
    pub saved: OperandRecord,
    pub bias: Matrix,
    pub swiglu: SwigluRecord,
    pub codes: CodesRecord,
    pub groups: GroupsRecord,
    pub out_features: u32,
    pub in_features: u32,
    pub raster_swizzle: u32,
    pub rotates_k: u32,
    pub most_tiles: u32,
    pub takes_turns: u32,
}

mirror!(OperandRecord { side, slab, list, maps, list_stride, maps_stride, scaling, axis, stored });
mirror!(Params {
    a_map,
    b_map,
    out_map,
    second_b_map,
    second_b_maps,
    a,
    b,
    out,
    saved,
    bias,
    swiglu,
    codes,
    groups,
    out_features,
    in_features,
    raster_swizzle,
    rotates_k,
    most_tiles,
    takes_turns
});

/// `Storage` in `operand.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Storage {
    Packed,
    Padded,
    Stacked,
    Listed,
    Gathered,
}

/// What is computed, whichever kernel does it. A and B are the operands that give the output its rows and its
/// columns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Product {
    pub pass: Pass,
    /// Of A, B and the output.
    pub dtypes: [DType; 3],
    pub storages: [Storage; 3],
    pub b_line_scales: bool,
    /// The type of B's scales, if it is a checkpoint's weights.
    pub b_scales: Option<DType>,
    pub expansion: Option<Expansion>,
    pub bias: Option<DType>,
    pub gelu: bool,
    pub accumulate: bool,
    /// Whether B is weights whose major order is not the pass's own.
    pub transposed: bool,
    /// Whether B is two tensors.
    pub b_paired: bool,
    /// Of the SwiGLU.
    pub form: Form,
}

impl Product {
    pub fn is_fp8(&self) -> bool {
        self.dtypes[0].bits() == 8
    }

    /// BF16, or E4M3 with the usual blocks, in one buffer of groups, to BF16, with no bias, GELU or accumulation. In
    /// wgrad only `x` may be gathered.
    fn is_default(&self) -> bool {
        let wgrad = self.pass == Pass::Wgrad;
        let fp8 = self.dtypes == [DType::E4M3, DType::E4M3, DType::BF16] && self.b_line_scales == wgrad;
        (fp8 || self.dtypes == [DType::BF16; 3])
            && !self.storages.contains(&Storage::Listed)
            && (self.b_scales, self.expansion) == (None, None)
            && !(wgrad && self.storages[0] == Storage::Gathered)
            && (self.bias, self.gelu, self.accumulate) == (None, false, false)
            && (self.transposed, self.b_paired, self.form) == (false, false, Form::SWIGLU)
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        let [a, b, out] = self.storages.map(|storage| format!("Storage::{storage:?}"));
        constants!(
            PASS = format!("Pass::{:?}", self.pass),
            A_TYPE = self.dtypes[0],
            B_TYPE = self.dtypes[1],
            OUT_TYPE = self.dtypes[2],
            A_STORAGE = a,
            B_STORAGE = b,
            OUT_STORAGE = out,
            B_LINE_SCALES = self.b_line_scales,
            B_SCALES = self.b_scales.map_or("NotStored".into(), |dtype| dtype.to_string()),
            EXPANSION = self.expansion.map_or("Expansion::None".into(), Expansion::name),
            BIAS = self.bias.map_or("NoBias".into(), |dtype| dtype.to_string()),
            GELU = self.gelu,
            ACCUMULATE = self.accumulate,
            TRANSPOSED = self.transposed,
        )
    }
}

const HEADERS: &[File] = &[
    embed!("grouped-gemm" / "bias.cuh"),
    embed!("grouped-gemm" / "block_scales.cuh"),
    embed!("grouped-gemm" / "direct_store.cuh"),
    embed!("grouped-gemm" / "expansion.cuh"),
    embed!("grouped-gemm" / "hopper/code_reader.cuh"),
    embed!("grouped-gemm" / "hopper/code_storage.cuh"),
    embed!("grouped-gemm" / "hopper/consumer.cuh"),
    embed!("grouped-gemm" / "hopper/epilogue.cuh"),
    embed!("grouped-gemm" / "hopper/epilogue_accumulate.cuh"),
    embed!("grouped-gemm" / "hopper/epilogue_codes.cuh"),
    embed!("grouped-gemm" / "hopper/epilogue_codes_backward.cuh"),
    embed!("grouped-gemm" / "hopper/epilogue_codes_forward.cuh"),
    embed!("grouped-gemm" / "hopper/epilogue_f32.cuh"),
    embed!("grouped-gemm" / "hopper/epilogue_swiglu.cuh"),
    embed!("grouped-gemm" / "hopper/load_codes.cuh"),
    embed!("grouped-gemm" / "hopper/load_gather.cuh"),
    embed!("grouped-gemm" / "hopper/load_pair.cuh"),
    embed!("grouped-gemm" / "hopper/load_saved.cuh"),
    embed!("grouped-gemm" / "hopper/load_scales.cuh"),
    embed!("grouped-gemm" / "hopper/load_tma.cuh"),
    embed!("grouped-gemm" / "hopper/load_unaligned.cuh"),
    embed!("grouped-gemm" / "hopper/mainloop.cuh"),
    embed!("grouped-gemm" / "hopper/mainloop_expand.cuh"),
    embed!("grouped-gemm" / "hopper/mainloop_fp8.cuh"),
    embed!("grouped-gemm" / "hopper/promotion.cuh"),
    embed!("grouped-gemm" / "hopper/round_robin.cuh"),
    embed!("grouped-gemm" / "hopper/scheduler.cuh"),
    embed!("grouped-gemm" / "hopper/shared_storage.cuh"),
    embed!("grouped-gemm" / "hopper/split_k.cuh"),
    embed!("grouped-gemm" / "hopper/stage_reader.cuh"),
    embed!("grouped-gemm" / "hopper/tile.cuh"),
    embed!("grouped-gemm" / "hopper/tile_queue.cuh"),
    embed!("grouped-gemm" / "hopper/tma_view.cuh"),
    embed!("grouped-gemm" / "operand.cuh"),
    embed!("grouped-gemm" / "portable/epilogue.cuh"),
    embed!("grouped-gemm" / "portable/load_codes.cuh"),
    embed!("grouped-gemm" / "portable/loaders.cuh"),
    embed!("grouped-gemm" / "portable/mainloop.cuh"),
    embed!("grouped-gemm" / "portable/promotion.cuh"),
    embed!("grouped-gemm" / "portable/readers.cuh"),
    embed!("grouped-gemm" / "portable/scheduler.cuh"),
    embed!("grouped-gemm" / "portable/tile.cuh"),
    embed!("grouped-gemm" / "problem.cuh"),
    embed!("grouped-gemm" / "realign.cuh"),
    embed!("grouped-gemm" / "scale_view.cuh"),
    embed!("grouped-gemm" / "source.cuh"),
    embed!("grouped-gemm" / "swiglu.cuh"),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Hopper {
    product: Product,
    config: Config,
    epilogue: Epilogue,
    epilogue_stages: usize,
    realigns: bool,
    splits_k: bool,
}

impl Hopper {
    /// `ClusterLoads::MOST_CLUSTERS` in `hopper/scheduler.cuh`, in blocks.
    pub const MOST_BLOCKS: usize = 160;

    /// The kernel of `plan`, if that is for Hopper.
    pub fn of(product: Product, plan: &Plan, device: &Device) -> Option<Self> {
        let Choice::Hopper(config, epilogue) = plan.kernel else { return None };
        let fuses = !matches!(epilogue, Epilogue::DirectStore | Epilogue::TmaStore);
        let product = Product { form: if fuses { product.form } else { Form::SWIGLU }, ..product };
        // The band is a parameter and no constant.
        let (config, realigns, splits_k) = (Config { band: 0, ..config }, plan.realigns, plan.slices > 1);
        let kernel = Self { product, config, epilogue, epilogue_stages: 1, realigns, splits_k };
        let mut device = *device;
        device.shared_bytes -= kernel.trailing_bytes();
        let epilogue_stages = match product.expansion {
            Some(expansion) => expansion.epilogue_stages(config, &device),
            None => config.epilogue_stages(product.b_line_scales, &device),
        };
        let least = match epilogue {
            Epilogue::TmaStore => config.least_epilogue_stages(product.dtypes[2], product.accumulate),
            _ => 1,
        };
        Some(Self { epilogue_stages: epilogue_stages.unwrap_or(1).max(least), ..kernel })
    }

    /// What follows `SharedStorage`.
    fn trailing_bytes(&self) -> usize {
        match self {
            Self { realigns: true, config, .. } => config.spare_bytes(),
            Self { splits_k: true, config, .. } => schedule::inbox_bytes(*config),
            _ => 0,
        }
    }
}

impl Kernel for Hopper {
    type Params = Params;

    const TUNED: bool = true;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Hopper> = Program::new(embed!("grouped-gemm" / "hopper_gemm.cu"), HEADERS);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        let Self { config, epilogue, epilogue_stages, .. } = self;
        let own = constants!(
            BLOCK_M = config.tile_rows,
            STAGES = config.stages,
            EPILOGUE = format!("Epilogue::{epilogue:?}"),
            EPILOGUE_STAGES = epilogue_stages,
            B_PAIRED = self.product.b_paired,
            REALIGNS = self.realigns,
            SPLITS_K = self.splits_k,
        );
        [self.product.constants(), own, self.product.form.constants()].concat()
    }

    fn is_default(&self) -> bool {
        self.product.is_default()
    }

    fn block(&self) -> Block {
        let Self { product, config, epilogue_stages, realigns, .. } = *self;
        let storage = match product.expansion {
            Some(expansion) => expansion.shared_bytes(config, epilogue_stages),
            None => config.shared_bytes(product.b_line_scales, epilogue_stages),
        };
        Block {
            threads: if realigns { 512 } else { 384 },
            shared_bytes: (storage + self.trailing_bytes()) as u32,
            cluster: config.cluster as u32,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Portable {
    pub product: Product,
    pub aligned: bool,
}

impl Kernel for Portable {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Portable> =
            Program::new(embed!("grouped-gemm" / "portable_gemm.cu"), HEADERS);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        [self.product.constants(), constants!(ALIGNED = self.aligned)].concat()
    }

    fn is_default(&self) -> bool {
        self.product.is_default()
    }

    fn block(&self) -> Block {
        let spares = if self.aligned { 0 } else { (BLOCK_N * SPARE_BYTES).next_multiple_of(1024) };
        let shared_bytes = Config::PORTABLE.for_loads(!self.aligned).stages * 2 * (2 * BOX + spares);
        Block {
            shared_bytes: shared_bytes as u32,
            ..Block::of(if self.product.is_fp8() { 256 } else { 128 })
        }
    }
}

/// Every product that the checks let through, with the bias in the output's type. Stored weights join in with the
/// plainest product only.
fn products() -> Vec<Product> {
    use DType::{BF16, E4M3, E5M2, F16, F32};
    use Storage::{Gathered, Listed, Packed, Padded, Stacked};

    let fp8 = [[E4M3, E4M3], [E5M2, E4M3], [E4M3, E5M2], [E5M2, E5M2]];
    let fp8 = fp8.into_iter().flat_map(|[a, b]| [[a, b, F32], [a, b, F16], [a, b, BF16]]);
    let dtypes: Vec<[DType; 3]> =
        fp8.chain([[F16, F16, F32], [F16; 3], [BF16, BF16, F32], [BF16; 3]]).collect();
    let of_pass = |pass: Pass, fp8: bool| {
        let one_buffer: &[Storage] = match (fp8, pass) {
            (false, _) => &[Gathered, Packed],
            (true, Pass::Wgrad) => &[Padded],
            (true, _) => &[Packed],
        };
        let mut tokens = vec![[Listed; 2]];
        for &first in one_buffer {
            let seconds = if pass == Pass::Wgrad { one_buffer } else { &[Packed] };
            tokens.extend(seconds.iter().map(|&second| [first, second]));
        }
        let with = |[a, b]: [Storage; 2], weights: Storage| {
            if pass == Pass::Wgrad { [a, b, weights] } else { [a, weights, b] }
        };
        tokens
            .into_iter()
            .flat_map(move |tokens| [Listed, Stacked].map(|weights| with(tokens, weights)))
            .collect::<Vec<_>>()
    };
    let flags = [true, false];
    let mut all = Vec::new();
    for pass in [Pass::Wgrad, Pass::Dgrad, Pass::Forward] {
        all.extend(variants!(Product {
            pass: &[pass],
            dtypes: &dtypes,
            storages: &of_pass(pass, dtypes[0].bits() == 8),
            b_line_scales: &flags,
            b_scales: &[None],
            expansion: &[None],
            bias: &[Some(dtypes[2]), None],
            gelu: &flags,
            accumulate: &flags,
            transposed: &[false],
            b_paired: &[false],
            form: &[Form::SWIGLU],
        }));
    }
    all.retain(|p| {
        let epilogue =
            if p.pass == Pass::Forward { !(p.gelu && p.accumulate) } else { !p.gelu && p.bias.is_none() };
        epilogue && (p.is_fp8() || !p.b_line_scales)
    });
    let plain = all.iter().filter(|p| p.pass == Pass::Forward && p.is_fp8() && p.is_default());
    let stored = plain.flat_map(|&plain| {
        [(F32, Stacked, false), (BF16, Listed, true)].map(|(scales, weights, b_line_scales)| Product {
            storages: [Packed, weights, Packed],
            b_line_scales,
            b_scales: Some(scales),
            ..plain
        })
    });
    stored.chain(all.iter().copied()).collect()
}

/// A forward product and a dgrad for each way in which experts differ from plain SwiGLU. Those ways are independent of
/// all other options, so they are not combined with them.
fn of_other_experts(products: &[Product]) -> Vec<Product> {
    let is_plain = |p: &&Product| {
        p.is_default() && !p.is_fp8() && p.storages == [Storage::Packed, Storage::Stacked, Storage::Packed]
    };
    let [interleaved, ungated] = Form::SAMPLES;
    let others = |&plain: &Product| {
        [
            Product { form: interleaved, transposed: true, ..plain },
            Product { form: ungated, ..plain },
            Product { b_paired: true, ..plain },
        ]
    };
    products.iter().filter(is_plain).filter(|p| p.pass != Pass::Wgrad).flat_map(others).collect()
}

/// The variants that write FP8: SwiGLU at every height, and the other forms at the highest.
fn quantizing(products: &[Product]) -> Vec<Hopper> {
    let plain = |p: &&Product| p.is_fp8() && p.is_default() && p.pass != Pass::Wgrad;
    let heights = [1, 64, 96, 1024].map(|tokens| (Form::SWIGLU, tokens));
    let mut all = Vec::new();
    for &product in products.iter().filter(plain) {
        for (form, tokens) in Form::SAMPLES.map(|form| (form, 1024)).into_iter().chain(heights) {
            let problem = Problem::new(product.pass, DType::E4M3, 128, 128 * tokens, 4096, 4096);
            let request =
                Request { swiglu: Some(true), quantizes: true, ..Request::plain(problem, Device::H100) };
            all.extend(Hopper::of(Product { form, ..product }, &request.plan(), &Device::H100));
        }
    }
    all.dedup();
    all
}

/// A product for each way to read codes and their scales, with the tokens of a group. The two on a checkpoint's NVFP4 get
/// the SwiGLU epilogues.
fn expanding(products: &[Product]) -> Vec<(Product, usize)> {
    use DType::{BF16, E2M1, E4M3, E8M0, F32};
    use Direction::{Columnwise, Rowwise};
    use Format::{Fp8, Mxfp4, Mxfp8, Nvfp4};

    let ways = [
        (Pass::Forward, Mxfp4, Rowwise, Some(E8M0), 1024),
        (Pass::Forward, Nvfp4, Rowwise, Some(E4M3), 1),
        (Pass::Dgrad, Nvfp4, Rowwise, Some(E4M3), 1),
        (Pass::Dgrad, Fp8, Rowwise, Some(F32), 1),
        (Pass::Wgrad, Mxfp8, Columnwise, None, 1024),
        (Pass::Wgrad, Nvfp4, Columnwise, None, 1024),
    ];
    let product = |(pass, format, direction, b_scales, tokens)| {
        let plain = products.iter().find(|p| p.pass == pass && p.is_fp8() && p.is_default())?;
        let expansion = Some(Expansion { format, pass, along_rows: pass == Pass::Forward, direction });
        let dtypes = [BF16, if matches!(format, Mxfp4 | Nvfp4) { E2M1 } else { E4M3 }, BF16];
        Some((Product { dtypes, b_line_scales: false, b_scales, expansion, ..*plain }, tokens))
    };
    ways.into_iter().filter_map(product).collect()
}

/// A problem that is split along K, with one tile of `rows`.
fn one_deep_tile(pass: Pass, dtype: DType, rows: usize) -> Problem {
    const DEEP: usize = 1 << 16;
    match pass {
        Pass::Forward => Problem::new(pass, dtype, 1, rows, BLOCK_N, DEEP),
        Pass::Dgrad => Problem::new(pass, dtype, 1, rows, DEEP, BLOCK_N),
        Pass::Wgrad => Problem::new(pass, dtype, 1, DEEP, rows, BLOCK_N),
    }
}

/// The variants of this crate's kernels that `arch` can have.
pub fn catalogue(arch: Arch, coverage: Coverage) -> Vec<Unit> {
    let products = products();
    let mut portable = variants!(Portable { product: &products, aligned: &[false, true] });
    let mut hopper = Vec::new();
    for &product in &products {
        let Product { pass, dtypes, storages, b_line_scales, gelu, accumulate, .. } = product;
        let first = hopper.len();
        let swiglus: &[_] = if storages[2] == Storage::Packed { &[Some(true), None] } else { &[None] };
        for (&swiglu, tokens) in
            swiglus.iter().flat_map(|swiglu| [1, 64, 96, 1024].map(|tokens| (swiglu, tokens)))
        {
            let problem = Problem::new(pass, dtypes[0], 128, 128 * tokens, 4096, 4096);
            let plain = Request::plain(problem.gathered(storages[0] == Storage::Gathered), Device::H100);
            let request = Request { b_line_scales, output: dtypes[2], gelu, accumulate, swiglu, ..plain };
            let unaligned = Request { loads: Some(Obstacle::Unaligned("x")), ..request };
            let few_tiles =
                Request { problem: one_deep_tile(pass, dtypes[0], tokens), swiglu: None, ..request };
            for plan in [unaligned, few_tiles, request].map(|request| request.plan()) {
                let kernel = Hopper::of(product, &plan, &Device::H100).filter(|_| !plan.separate_swiglu);
                if let Some(kernel) = kernel.filter(|kernel| !hopper[first..].contains(kernel)) {
                    hopper.push(kernel);
                }
            }
        }
    }
    let large = Problem::new(Pass::Forward, DType::BF16, 1, 4096, 4096, 4096);
    let fused = Request { swiglu: Some(true), ..Request::plain(large, Device::H100) }.plan();
    let others = of_other_experts(&products).into_iter();
    hopper.splice(..0, others.filter_map(|product| Hopper::of(product, &fused, &Device::H100)));
    hopper.splice(..0, quantizing(&products));
    for (product, tokens) in expanding(&products) {
        let problem = Problem::new(product.pass, DType::BF16, 128, 128 * tokens, 4096, 4096);
        let swiglu = (product.b_scales == Some(DType::E4M3)).then_some(true);
        let request =
            Request { expansion: product.expansion, swiglu, ..Request::plain(problem, Device::H100) };
        hopper.splice(..0, Hopper::of(product, &request.plan(), &Device::H100));
        portable.insert(0, Portable { product, aligned: true });
    }
    match arch {
        Arch::HOPPER => {
            [swiglu::catalogue(coverage), coverage.select(portable), coverage.select(hopper)].concat()
        }
        _ if arch.capability() >= 80 => [swiglu::catalogue(coverage), coverage.select(portable)].concat(),
        _ => Vec::new(),
    }
}
