//! The variants of the two kernels, and the parameter that they share.

use bytemuck::{Pod, Zeroable};
use fusewire_core::jit::File;
use fusewire_core::kernel::{
    Block, GroupsRecord, Kernel, Matrix, Program, Side, StoredScalesRecord, TensorMap,
};
use fusewire_core::{DType, Device, constants, embed, mirror};

use crate::codes::CodesRecord;
use crate::config::{BLOCK_N, BOX, Config, Pass, SPARE_BYTES};
use crate::expansion::Expansion;
use crate::plan::{Choice, Epilogue, Plan};
use crate::schedule;
use crate::swiglu::{Form, SwigluRecord};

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
    pub fn is_default(&self) -> bool {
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
    embed!("grouped-gemm" / "hopper/epilogue_borrowing.cuh"),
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
