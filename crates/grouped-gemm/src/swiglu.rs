//! SwiGLU and its gradient on a product: in the epilogue where the Hopper kernel can, else in a kernel of its own.

use bytemuck::{Pod, Zeroable};
use fusewire_core::jit::Unit;
use fusewire_core::kernel::{Block, Call, Coverage, Function, GroupsRecord, Kernel, Matrix, Program};
use fusewire_core::{
    Buffer, DType, Result, Shape, Shaped, Tensor, TensorMut, constants, embed, ensure, mirror, variants,
};

use crate::Pass;
use crate::variant::{self, Product};

/// The gated unit `silu(a) * b` of an expert, for [`GroupedGemm::swiglu`](crate::GroupedGemm::swiglu).
///
/// `a` and `b`, the gate and up projections, are the left and the right half of `saved`, which is BF16 or F16 like the output. The arithmetic is F32
/// and starts from the product as rounded to that type.
#[derive(Debug)]
#[must_use]
pub struct Swiglu<'a> {
    saved: Saved<'a>,
    scales: Option<Buffer<'a, f32>>,
    scale_grads: Option<TensorMut<'a>>,
}

#[derive(Debug)]
enum Saved<'a> {
    Written(TensorMut<'a>),
    Read(Tensor<'a>),
}

impl<'a> Swiglu<'a> {
    /// The units that one column of [`row_scale_grads`](Self::row_scale_grads) covers.
    pub const BLOCK: usize = 64;

    /// For the forward pass. The product goes to `saved` `[M, N]`, and the units to the output `[M, N / 2]`.
    pub fn forward(saved: TensorMut<'a>) -> Self {
        Self { saved: Saved::Written(saved), scales: None, scale_grads: None }
    }

    /// For the dgrad of the next product, which gives the units' gradient `[M, K]`. That is not stored: the output
    /// `[M, 2K]` gets the gradient of `saved`.
    pub fn backward(saved: Tensor<'a>) -> Self {
        Self { saved: Saved::Read(saved), scales: None, scale_grads: None }
    }

    /// Multiplies the units of row `m` by `scales[m]`, such as a router's gate. Give it in both directions.
    pub fn row_scales(self, scales: impl Into<Buffer<'a, f32>>) -> Self {
        Self { scales: Some(scales.into()), ..self }
    }

    /// Backward only: overwrites `parts`, whose rows add up to the gradients of the row scales. It is F32, with a
    /// column for every [`BLOCK`](Self::BLOCK) units or fewer.
    pub fn row_scale_grads(self, parts: TensorMut<'a>) -> Self {
        Self { scale_grads: Some(parts), ..self }
    }

    /// Checks it against the output of `pass`, and returns the shape of the product.
    pub(crate) fn check(&self, pass: Pass, out: Shape) -> Result<Shape> {
        let (saved, own_pass) = match &self.saved {
            Saved::Written(saved) => (saved.shape(), Pass::Forward),
            Saved::Read(saved) => (saved.shape(), Pass::Dgrad),
        };
        ensure!(pass == own_pass, Value, "swiglu", "is given to {pass:?}, but belongs to {own_pass:?}");
        let units = units_of(saved)?;
        if let Some(parts) = &self.scale_grads {
            ensure!(pass == Pass::Dgrad, Value, "row_scale_grads", "belongs to Swiglu::backward");
            let wanted = Shape::new(DType::F32, units.rows, units.cols.div_ceil(Self::BLOCK));
            parts.shape().must_be("row_scale_grads", wanted)?;
        }
        let (product, wanted) = if pass == Pass::Forward { (saved, units) } else { (units, saved) };
        out.must_be("out", wanted).map(|()| product)
    }

    /// Returns its record, and where a product that is not fused goes.
    pub(crate) fn bind(self, call: &mut Call<'a>, out: Matrix) -> Result<(SwigluRecord, Matrix)> {
        let (saved, product) = match self.saved {
            Saved::Written(saved) => call.write("saved", saved).map(|saved| (saved, saved))?,
            Saved::Read(saved) => (call.read("saved", saved)?, Matrix { cols: out.cols / 2, ..out }),
        };
        let scale_grads = self.scale_grads.map(|parts| call.write("row_scale_grads", parts)).transpose()?;
        let scales =
            self.scales.map_or(Ok(0), |all| call.read_buffer("row_scales", all, out.rows as usize))?;
        Ok((SwigluRecord { saved, out, scale_grads: scale_grads.unwrap_or_default(), scales }, product))
    }
}

/// The shape of the units that come of `saved`.
pub(crate) fn units_of(saved: Shape) -> Result<Shape> {
    saved.must_hold("saved", &[DType::BF16, DType::F16])?;
    ensure!(saved.cols.is_multiple_of(2), Shape, "saved", "is {saved}, but needs two equal halves");
    Ok(Shape { cols: saved.cols / 2, ..saved })
}

/// `Swiglu` in `swiglu.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SwigluRecord {
    saved: Matrix,
    out: Matrix,
    scale_grads: Matrix,
    scales: u64,
}

impl SwigluRecord {
    /// Whether its units come in aligned runs of `units`.
    pub fn has_runs_of(&self, units: usize) -> bool {
        self.saved.is_aligned(16)
            && self.out.is_aligned(16)
            && (self.saved.cols as usize).is_multiple_of(2 * units)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    swiglu: SwigluRecord,
    groups: GroupsRecord,
}

mirror!(SwigluRecord { saved, out, scale_grads, scales });
mirror!(Params { swiglu, groups });

/// The kernel of its own, loaded and ready to follow a product.
pub(crate) struct SwigluPass(Function<Config>, Params);

impl SwigluPass {
    pub fn new(call: &Call<'_>, product: Product, of_gemm: &variant::Params) -> Result<Self> {
        let variant::Params { swiglu, groups, .. } = *of_gemm;
        let config = Config {
            dtype: product.dtypes[2],
            backward: product.pass == Pass::Dgrad,
            aligned: swiglu.has_runs_of(8),
        };
        Ok(Self(call.load(config)?, Params { swiglu, groups }))
    }

    /// # Safety
    /// The record and the groups must be bound to `call`, and have the same rows.
    pub unsafe fn launch(self, call: &Call<'_>) -> Result<()> {
        let Self(function, params) = self;
        let blocks = u64::from(params.groups.rows.div_ceil(THREADS / 32));
        // SAFETY: the kernel keeps to the rows of the groups, which it clamps.
        unsafe { call.launch(function, blocks.min(16 * call.device().multiprocessors as u64), &params) }
    }
}

const THREADS: u32 = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Config {
    dtype: DType,
    backward: bool,
    aligned: bool,
}

impl Kernel for Config {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Config> =
            Program::new(embed!("grouped-gemm" / "swiglu.cu"), &[embed!("grouped-gemm" / "swiglu.cuh")]);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        constants!(TYPE = self.dtype, BACKWARD = self.backward, ALIGNED = self.aligned)
    }

    fn is_default(&self) -> bool {
        self.dtype == DType::BF16
    }

    fn block(&self) -> Block {
        Block::of(THREADS)
    }
}

pub(crate) fn catalogue(coverage: Coverage) -> Vec<Unit> {
    let (dtypes, flags) = ([DType::F16, DType::BF16], [false, true]);
    coverage.select(variants!(Config { dtype: &dtypes, backward: &flags, aligned: &flags }))
}
