//! SwiGLU and its gradient on a product: in the epilogue where the Hopper kernel can, else in a kernel of its own.

use bytemuck::{Pod, Zeroable};
use fusewire_core::jit::Unit;
use fusewire_core::kernel::{
    Block, Call, ClampRecord, Coverage, Function, GroupsRecord, Kernel, Matrix, Program, activation_name,
};
use fusewire_core::{
    Activation, Buffer, DType, Nonlinearity, Result, Shape, Shaped, Tensor, TensorMut, constants, embed,
    ensure, mirror, variants,
};

use crate::Pass;
use crate::variant::{self, Product};

/// The gated unit `silu(a) * b` of an expert, or another [activation](Self::nonlinearity), for [`GroupedGemm::swiglu`](crate::GroupedGemm::swiglu).
///
/// `a` and `b`, the gate and up projections, are the left and the right half of `saved`, which is BF16 or F16 like the output. The arithmetic is F32
/// and starts from the product as rounded to that type.
#[derive(Debug)]
#[must_use]
pub struct Swiglu<'a> {
    saved: Saved<'a>,
    scales: Option<Buffer<'a, f32>>,
    scale_grads: Option<TensorMut<'a>>,
    nonlinearity: Nonlinearity,
    interleaved: bool,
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
        Self::new(Saved::Written(saved))
    }

    /// For the dgrad of the next product, which gives the units' gradient `[M, K]`. That is not stored: the output
    /// `[M, 2K]` gets the gradient of `saved`.
    pub fn backward(saved: Tensor<'a>) -> Self {
        Self::new(Saved::Read(saved))
    }

    fn new(saved: Saved<'a>) -> Self {
        Self {
            saved,
            scales: None,
            scale_grads: None,
            nonlinearity: Nonlinearity::SWIGLU,
            interleaved: false,
        }
    }

    /// Another activation. A [plain](Nonlinearity::Plain) one has no `b`, so it has a unit for every column of `saved`.
    /// Give it in both directions.
    pub fn nonlinearity(self, nonlinearity: impl Into<Nonlinearity>) -> Self {
        Self { nonlinearity: nonlinearity.into(), ..self }
    }

    /// Says that `a` and `b` take turns in the columns of `saved` and of its gradient, `a` first. Give it in both directions.
    pub fn interleaved(self, on: bool) -> Self {
        Self { interleaved: on, ..self }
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
        let units = units_of(saved, self.nonlinearity, self.interleaved)?;
        if let Some(parts) = &self.scale_grads {
            ensure!(pass == Pass::Dgrad, Value, "row_scale_grads", "belongs to Swiglu::backward");
            let wanted = Shape::new(DType::F32, units.rows, units.cols.div_ceil(Self::BLOCK));
            parts.shape().must_be("row_scale_grads", wanted)?;
        }
        let (product, wanted) = if pass == Pass::Forward { (saved, units) } else { (units, saved) };
        out.must_be("out", wanted).map(|()| product)
    }

    pub(crate) fn form(&self) -> Form {
        let gate_up = match (self.nonlinearity.is_gated(), self.interleaved) {
            (false, _) => GateUp::None,
            (true, false) => GateUp::Halves,
            (true, true) => GateUp::Interleaved,
        };
        Form { function: self.nonlinearity.function(), gate_up }
    }

    /// Where the forward pass's product goes.
    pub(crate) fn product(&mut self) -> Option<&mut TensorMut<'a>> {
        if let Saved::Written(saved) = &mut self.saved { Some(saved) } else { None }
    }

    /// Returns its record, and where a product that is not fused goes.
    pub(crate) fn bind(self, call: &mut Call<'a>, out: Matrix) -> Result<(SwigluRecord, Matrix)> {
        let (inputs, clamp) = (self.form().inputs(), self.nonlinearity.clamp_record());
        let (saved, product) = match self.saved {
            Saved::Written(saved) => call.write("saved", saved).map(|saved| (saved, saved))?,
            Saved::Read(saved) => (call.read("saved", saved)?, Matrix { cols: out.cols / inputs, ..out }),
        };
        let scale_grads = self.scale_grads.map(|parts| call.write("row_scale_grads", parts)).transpose()?;
        let scales =
            self.scales.map_or(Ok(0), |all| call.read_buffer("row_scales", all, out.rows as usize))?;
        Ok((
            SwigluRecord { saved, out, scale_grads: scale_grads.unwrap_or_default(), scales, clamp },
            product,
        ))
    }
}

/// The shape of the units that come of `saved`.
pub(crate) fn units_of(saved: Shape, nonlinearity: Nonlinearity, interleaved: bool) -> Result<Shape> {
    saved.must_hold("saved", &[DType::BF16, DType::F16])?;
    nonlinearity.check()?;
    if !nonlinearity.is_gated() {
        ensure!(!interleaved, Value, "interleaved", "is on, but {nonlinearity:?} has no gate");
        return Ok(saved);
    }
    ensure!(saved.cols.is_multiple_of(2), Shape, "saved", "is {saved}, but needs two equal halves");
    Ok(Shape { cols: saved.cols / 2, ..saved })
}

/// `GateUp` in `swiglu.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GateUp {
    None,
    Halves,
    Interleaved,
}

/// What a kernel's variant has of a [`Swiglu`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Form {
    /// [`Nonlinearity::function`].
    pub function: Option<Activation>,
    pub gate_up: GateUp,
}

impl Form {
    /// Kernels that apply no activation have this one too.
    pub const SWIGLU: Self = Self { function: Some(Activation::Silu), gate_up: GateUp::Halves };

    /// Those that stand for all others in the catalogue.
    pub const SAMPLES: [Self; 2] = [
        Self { function: None, gate_up: GateUp::Interleaved },
        Self { function: Some(Activation::GeluErf), gate_up: GateUp::None },
    ];

    /// The columns of `saved` for each unit.
    pub fn inputs(self) -> u32 {
        if self.gate_up == GateUp::None { 1 } else { 2 }
    }

    pub fn constants(self) -> Vec<(&'static str, String)> {
        constants!(
            ACTIVATION = activation_name(self.function),
            GATE_UP = format!("GateUp::{:?}", self.gate_up)
        )
    }
}

/// `Swiglu` in `swiglu.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SwigluRecord {
    saved: Matrix,
    out: Matrix,
    scale_grads: Matrix,
    scales: u64,
    clamp: ClampRecord,
}

impl SwigluRecord {
    /// Whether its units come in aligned runs of `units`.
    pub fn has_runs_of(&self, units: usize, form: Form) -> bool {
        self.saved.is_aligned(16)
            && self.out.is_aligned(16)
            && (self.saved.cols as usize).is_multiple_of(form.inputs() as usize * units)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    swiglu: SwigluRecord,
    groups: GroupsRecord,
}

mirror!(SwigluRecord { saved, out, scale_grads, scales, clamp });
mirror!(Params { swiglu, groups });

/// The kernel of its own, loaded and ready to follow a product.
pub(crate) struct SwigluPass(Function<Config>, Params);

impl SwigluPass {
    pub fn new(call: &Call<'_>, product: Product, of_gemm: &variant::Params) -> Result<Self> {
        let variant::Params { swiglu, groups, .. } = *of_gemm;
        let config = Config {
            dtype: product.dtypes[2],
            form: product.form,
            backward: product.pass == Pass::Dgrad,
            aligned: swiglu.has_runs_of(8, product.form),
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
    form: Form,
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
        let own = constants!(TYPE = self.dtype, BACKWARD = self.backward, ALIGNED = self.aligned);
        [own, self.form.constants()].concat()
    }

    fn is_default(&self) -> bool {
        self.dtype == DType::BF16 && self.form == Form::SWIGLU
    }

    fn block(&self) -> Block {
        Block::of(THREADS)
    }
}

pub(crate) fn catalogue(coverage: Coverage) -> Vec<Unit> {
    let (dtypes, flags) = ([DType::F16, DType::BF16], [false, true]);
    let forms = [&Form::SAMPLES[..], &[Form::SWIGLU]].concat();
    coverage.select(variants!(Config { form: &forms, dtype: &dtypes, backward: &flags, aligned: &flags }))
}
