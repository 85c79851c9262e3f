//! SwiGLU and its gradient on a product: in the epilogue where the Hopper kernel can, else in a kernel of its own.

use bytemuck::{Pod, Zeroable};
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::jit::Unit;
use fusewire_core::kernel::{
    Block, Call, ClampRecord, Coverage, Function, GroupsRecord, Kernel, Matrix, Program, TILE,
    activation_name,
};
use fusewire_core::{
    Activation, Buffer, DType, Groups, Nonlinearity, Quantized, Result, Shape, Shaped, Tensor, TensorMut,
    constants, embed, ensure, mirror, variants,
};

use crate::codes::{self, Codes, CodesRecord};
use crate::operand::Role;
use crate::variant::{self, Product};
use crate::{Output, Pass};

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
    keeps_saved: bool,
    units: Option<TensorMut<'a>>,
    unit_codes: Option<Codes<'a>>,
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
            keeps_saved: true,
            units: None,
            unit_codes: None,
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

    /// Forward only: turn it off if no backward pass follows. `saved` is then written only if the [`Plan`](crate::Plan) has
    /// a second kernel, which reads it.
    pub fn keep_saved(self, on: bool) -> Self {
        Self { keeps_saved: on, ..self }
    }

    /// Backward only: also writes the forward pass's output again, bit for bit, so that it need not be kept for a wgrad.
    pub fn units(self, units: TensorMut<'a>) -> Self {
        Self { units: Some(units), ..self }
    }

    /// Takes the place of [`units`](Self::units) where the output is [FP8](Output::Quantized). The codes are columnwise
    /// alone, with 1x128 or 128x128 scales.
    pub fn unit_codes(self, codes: Quantized<TensorMut<'a>>) -> Self {
        Self { unit_codes: Some(codes), ..self }
    }

    /// Enqueues only what [`units`](Self::units) writes, with no product.
    #[doc(hidden)]
    pub fn run_units(self, stream: &'a CudaStream, groups: &'a Groups, units: TensorMut<'a>) -> Result<()> {
        let (mut call, saved, form) = (Call::new(stream)?, self.saved.shape(), self.form());
        units.shape().must_be("units", units_of(saved, self.nonlinearity, self.interleaved)?)?;
        let out = call.write("units", units)?;
        let params =
            Params { swiglu: self.record(&mut call, out)?, groups: call.groups(groups, saved.rows)? };
        // SAFETY: both are bound to the call, with the rows of `saved`.
        unsafe { SwigluPass::load(&call, saved.dtype, form, Pass::Forward, params)?.launch(&call) }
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
        ensure!(self.keeps_saved || pass == Pass::Forward, Value, "keep_saved", "belongs to Swiglu::forward");
        let (in_16_bits, in_fp8) =
            (self.units.as_ref().map(Shaped::shape), self.unit_codes.as_ref().map(codes::source_of));
        for (name, shape) in [("units", in_16_bits), ("unit_codes", in_fp8)] {
            let Some(shape) = shape else { continue };
            ensure!(pass == Pass::Dgrad, Value, name, "belongs to Swiglu::backward");
            shape.must_be(name, units)?;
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

    /// Checks what is FP8 among `out` and the units.
    pub(crate) fn check_codes(&self, pass: Pass, out: &Output<'_, '_>, groups: usize) -> Result<()> {
        let Output::Quantized(out) = out else {
            ensure!(
                self.unit_codes.is_none(),
                DType,
                "unit_codes",
                "is given, but out has 16 bits: use units"
            );
            return Ok(());
        };
        ensure!(self.units.is_none(), DType, "units", "is given, but out is FP8: use unit_codes");
        codes::check_out(out, pass, groups)?;
        self.unit_codes.as_ref().map_or(Ok(()), |units| codes::check_units(units, groups))
    }

    pub(crate) fn bind(mut self, call: &mut Call<'a>, out: Output<'a, '_>) -> Result<BoundSwiglu> {
        let (is_forward, inputs) = (matches!(self.saved, Saved::Written(_)), self.form().inputs());
        let (out, codes) = match out {
            Output::Quantized(out) => {
                (Matrix::default(), Some(CodesRecord::bind(call, out, self.unit_codes.take())?))
            }
            out => (out.bind(call, "out", Role::Tokens)?.record.side.data, None),
        };
        let record = self.record(call, out)?;
        let product = if is_forward || codes.is_some() {
            record.saved
        } else {
            Matrix { cols: out.cols / inputs, ..out }
        };
        Ok(BoundSwiglu { record, codes, product })
    }

    fn record(self, call: &mut Call<'a>, out: Matrix) -> Result<SwigluRecord> {
        let saved = match self.saved {
            Saved::Written(saved) => call.write("saved", saved)?,
            Saved::Read(saved) => call.read("saved", saved)?,
        };
        let mut if_wanted =
            |name, out: Option<_>| out.map_or(Ok(Matrix::default()), |out| call.write(name, out));
        Ok(SwigluRecord {
            saved,
            out,
            units_again: if_wanted("units", self.units)?,
            scale_grads: if_wanted("row_scale_grads", self.scale_grads)?,
            scales: self
                .scales
                .map_or(Ok(0), |all| call.read_buffer("row_scales", all, saved.rows as usize))?,
            clamp: self.nonlinearity.clamp_record(),
            keeps_product: self.keeps_saved.into(),
            unused: 0,
        })
    }
}

impl Saved<'_> {
    fn shape(&self) -> Shape {
        match self {
            Self::Written(saved) => saved.shape(),
            Self::Read(saved) => saved.shape(),
        }
    }
}

/// A [`Swiglu`] and its outputs, bound to a call.
#[derive(Clone, Copy)]
pub(crate) struct BoundSwiglu {
    pub record: SwigluRecord,
    pub codes: Option<CodesRecord>,
    /// Where a product that is not fused goes. With codes it is always fused, and the backward pass leaves this alone.
    pub product: Matrix,
}

impl BoundSwiglu {
    /// Whether its units come in the whole, aligned blocks that an epilogue takes. Backward, codes need blocks of 128.
    pub fn can_fuse(&self, pass: Pass, form: Form) -> bool {
        let block = if self.codes.is_some() && pass == Pass::Dgrad { TILE } else { Swiglu::BLOCK };
        self.record.has_runs_of(block, form) && self.codes.is_none_or(|codes| codes.is_aligned())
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
    pub saved: Matrix,
    out: Matrix,
    units_again: Matrix,
    scale_grads: Matrix,
    scales: u64,
    clamp: ClampRecord,
    keeps_product: u32,
    unused: u32,
}

impl SwigluRecord {
    /// Whether its units come in aligned runs of `units`.
    pub fn has_runs_of(&self, units: usize, form: Form) -> bool {
        [self.saved, self.out, self.units_again].iter().all(|matrix| matrix.is_aligned(16))
            && (self.saved.cols as usize).is_multiple_of(form.inputs() as usize * units)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    swiglu: SwigluRecord,
    groups: GroupsRecord,
}

mirror!(SwigluRecord { saved, out, units_again, scale_grads, scales, clamp, keeps_product, unused });
mirror!(Params { swiglu, groups });

/// The kernel of its own, loaded and ready to follow a product.
pub(crate) struct SwigluPass(Function<Config>, Params);

impl SwigluPass {
    pub fn new(call: &Call<'_>, product: Product, of_gemm: &variant::Params) -> Result<Self> {
        let variant::Params { swiglu, groups, .. } = *of_gemm;
        Self::load(call, product.dtypes[2], product.form, product.pass, Params { swiglu, groups })
    }

    fn load(call: &Call<'_>, dtype: DType, form: Form, pass: Pass, params: Params) -> Result<Self> {
        let config = Config {
            dtype,
            form,
            backward: pass == Pass::Dgrad,
            aligned: params.swiglu.has_runs_of(8, form),
        };
        Ok(Self(call.load(config)?, params))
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
