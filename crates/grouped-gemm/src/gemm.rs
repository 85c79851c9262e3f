//! The grouped GEMM: its options, and the rules for combining them.

use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::{BufferMut, DType, Direction, Groups, Result, Shape, Shaped, Tensor, TensorMut, ensure};

use crate::Swiglu;
use crate::check::{self, Extents, Layer, Named};
use crate::config::{Config, Pass};
use crate::expansion::Expansion;
use crate::operand::{Described, Input, Operand, Output, Role};
use crate::pair::Features;
use crate::plan::Plan;

/// One matrix product for each group, in one launch.
///
/// Inputs are both BF16, both F16, both FP8, both MXFP8 or both NVFP4. In forward and dgrad, 16-bit tokens also go with any
/// quantized weights, whose rowwise part is then read. The output is F32 or of the tokens' type; from quantized tokens it
/// is F32, F16 or BF16. With lists for all three, each group has its own M, N and K. Spare rows are never read into a result or
/// written.
#[derive(Debug)]
#[must_use]
pub struct GroupedGemm<'a, 'list> {
    pub(crate) pass: Pass,
    /// The inputs that give the output its rows and its columns: see `operand.cuh`.
    pub(crate) a: Operand<'a>,
    pub(crate) b: Operand<'a>,
    pub(crate) groups: Option<&'a Groups>,
    pub(crate) transposed: bool,
    pub(crate) features: Features<'a>,
    pub(crate) accumulate: bool,
    pub(crate) bias: Option<Tensor<'a>>,
    pub(crate) gelu: Option<Output<'a, 'list>>,
    pub(crate) swiglu: Option<Swiglu<'a>>,
    pub(crate) dbias: Option<TensorMut<'a>>,
    pub(crate) config: Option<Config>,
    pub(crate) workspace: Option<BufferMut<'a, u8>>,
    pub(crate) batch_invariant: bool,
    pub(crate) sm_budget: usize,
    #[cfg(feature = "cutlass")]
    pub(crate) cutlass: Option<crate::cutlass::launch::Selected<'a>>,
}

impl<'a, 'list> GroupedGemm<'a, 'list> {
    /// `y = x wᵀ`. In FP8 it reads the rowwise part of both.
    pub fn forward(x: impl Into<Operand<'a>>, weights: impl Into<Operand<'a>>) -> Self {
        Self::new(Pass::Forward, x.into(), weights.into())
    }

    /// `dx = dy w`. In FP8 it reads the rowwise part of `dy` and the columnwise part of `weights`.
    pub fn dgrad(dy: impl Into<Operand<'a>>, weights: impl Into<Operand<'a>>) -> Self {
        Self::new(Pass::Dgrad, dy.into(), weights.into())
    }

    /// `dw = dyᵀ x`. In FP8 it reads the columnwise part of both. An empty group's gradient is zero.
    pub fn wgrad(dy: impl Into<Operand<'a>>, x: impl Into<Operand<'a>>) -> Self {
        Self::new(Pass::Wgrad, dy.into(), x.into())
    }

    fn new(pass: Pass, a: Operand<'a>, b: Operand<'a>) -> Self {
        Self {
            pass,
            a,
            b,
            groups: None,
            transposed: false,
            features: Features::All,
            accumulate: false,
            bias: None,
            gelu: None,
            swiglu: None,
            dbias: None,
            config: None,
            workspace: None,
            batch_invariant: false,
            sm_budget: usize::MAX,
            #[cfg(feature = "cutlass")]
            cutlass: None,
        }
    }

    /// Splits the tokens, where they are one buffer.
    pub fn groups(self, groups: &'a Groups) -> Self {
        Self { groups: Some(groups), ..self }
    }

    /// Says that each group's weights, or their gradient, are `[K, N]`. In FP8 the forward pass then reads their columnwise
    /// part, and dgrad their rowwise part.
    pub fn transposed(self, on: bool) -> Self {
        Self { transposed: on, ..self }
    }

    /// Adds the result to the output, in F32 with one rounding. On Hopper, a subnormal F32 sum may become zero.
    pub fn accumulate(self, on: bool) -> Self {
        Self { accumulate: on, ..self }
    }

    /// Forward only: adds row `g` of `bias` to every row of group `g`. It is F32, F16 or BF16, with N columns.
    pub fn bias(self, bias: Tensor<'a>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Forward only: writes `gelu(x wᵀ + bias)` to the output, and what entered the GELU to `saved`, which has the
    /// output's form, shape and type.
    pub fn gelu(self, saved: impl Into<Output<'a, 'list>>) -> Self {
        Self { gelu: Some(saved.into()), ..self }
    }

    /// Forward and dgrad: passes the product through `swiglu`, which changes the output's columns. The tokens are one
    /// buffer, and the output is overwritten.
    pub fn swiglu(self, swiglu: Swiglu<'a>) -> Self {
        Self { swiglu: Some(swiglu), ..self }
    }

    /// 16-bit wgrad only: overwrites row `g` of `dbias` with the column sums of group `g` of `dy`. It is F32, F16 or
    /// BF16, with N columns. `dy` is not gathered. In FP8, the cast of `dy` gives it from the unrounded values.
    pub fn dbias(self, dbias: TensorMut<'a>) -> Self {
        Self { dbias: Some(dbias), ..self }
    }

    /// Where the first input is expanded to 16 bits, if it is MXFP8 or NVFP4. It has at least
    /// [`expansion_workspace_len`](crate::expansion_workspace_len) bytes, at any address. Other products need none.
    pub fn workspace(self, workspace: impl Into<BufferMut<'a, u8>>) -> Self {
        Self { workspace: Some(workspace.into()), ..self }
    }

    /// Forward and dgrad: gives a row of the output the same bits whatever the other rows are, on one kind of GPU.
    pub fn batch_invariant(self, on: bool) -> Self {
        Self { batch_invariant: on, ..self }
    }

    /// Overrides [`Config::choose`].
    pub fn config(self, config: Config) -> Self {
        Self { config: Some(config), ..self }
    }

    /// Takes at most `sms` of the GPU's SMs, from 2, and leaves the rest to other kernels, such as NCCL's. The persistent
    /// kernels share out their tiles in advance, so without this, one block that finds its SM taken delays the whole
    /// product. The portable kernel needs no budget and ignores it, as do the short kernels before and after a product.
    #[doc(alias("num_sms", "sm_count", "sm_margin"))]
    pub fn sm_budget(self, sms: usize) -> Self {
        Self { sm_budget: sms, ..self }
    }

    /// Has CUTLASS compute the product. `workspace` has at least
    /// [`cutlass_workspace_len`](crate::cutlass_workspace_len) bytes, at any address.
    ///
    /// It takes BF16 and F16 on `sm_90a` and `sm_100a`, with an F32 output for wgrad only, and no gather, bias, GELU or config. Only
    /// wgrad may be transposed.
    /// Every row must start at a multiple of 16 bytes, and the output must have a multiple of 8 columns. Anything
    /// else is an error.
    #[cfg(feature = "cutlass")]
    pub fn cutlass(self, workspace: impl Into<BufferMut<'a, u8>>) -> Self {
        Self { cutlass: Some(crate::cutlass::launch::Selected(workspace.into())), ..self }
    }

    /// Enqueues the product.
    pub fn run<'o, 'l: 'o>(self, stream: &CudaStream, out: impl Into<Output<'o, 'l>>) -> Result<()> {
        match self.features {
            Features::Pair(second) => self.run_pair(second, stream, out.into()),
            _ => self.run_once(stream, out.into()),
        }
    }

    pub(crate) fn run_once(self, stream: &CudaStream, out: Output<'_, '_>) -> Result<()> {
        match self.check_with_output(&out)? {
            Extents { groups: 0, .. } => Ok(()),
            extents => self.bind(stream, out, extents)?.launch(stream),
        }
    }

    /// What [`run`](Self::run) would launch for the same arguments. It compiles and launches nothing.
    pub fn plan<'o, 'l: 'o>(self, stream: &CudaStream, out: impl Into<Output<'o, 'l>>) -> Result<Plan> {
        let out = out.into();
        match self.check_with_output(&out)? {
            Extents { groups: 0, .. } => Ok(Plan::NOTHING),
            extents => Ok(self.bind(stream, out, extents)?.plan()),
        }
    }

    pub(crate) fn expansion(&self) -> Option<Expansion> {
        Expansion::of(self.pass, self.transposed, &self.a, &self.b)
    }

    /// What A and B are to the pass, and the role of the output.
    pub(crate) fn roles(&self, groups: usize) -> ([Input; 2], Role) {
        use Direction::{Columnwise, Rowwise};
        let (tokens, weights) = (Role::Tokens, Role::Weights(groups));
        let [forward, backward] = match self.expansion() {
            Some(expansion) => [expansion.direction; 2],
            None if self.transposed => [Columnwise, Rowwise],
            None => [Rowwise, Columnwise],
        };
        let (inputs, out) = match self.pass {
            Pass::Forward => ([("x", tokens, Rowwise), ("weights", weights, forward)], tokens),
            Pass::Dgrad => ([("dy", tokens, Rowwise), ("weights", weights, backward)], tokens),
            Pass::Wgrad => ([("dy", tokens, Columnwise), ("x", tokens, Columnwise)], weights),
        };
        (inputs.map(|(name, role, direction)| Input { name, role, direction }), out)
    }

    pub(crate) fn check_with_output(&self, out: &Output<'_, '_>) -> Result<Extents> {
        let Some(swiglu) = &self.swiglu else { return self.check(out) };
        ensure!(out.listed().is_none(), Value, "swiglu", "needs one buffer, but out is a list");
        let extents = self.check(&swiglu.check(self.pass, out.shape(0))?)?;
        swiglu.check_codes(self.pass, out, extents.groups).map(|()| extents)
    }

    /// `out` is what the product itself would fill.
    fn check(&self, out: &dyn Described) -> Result<Extents> {
        let (pass, a, b) = (self.pass, &self.a, &self.b);
        let [x, w, y]: [Named<'_>; 3] = match pass {
            Pass::Forward => [("x", a), ("weights", b), ("out", out)],
            Pass::Dgrad => [("out", out), ("weights", b), ("dy", a)],
            Pass::Wgrad => [("x", b), ("out", out), ("dy", a)],
        };
        let half = self.check_features(y)?;
        let y = half.as_ref().map_or(y, |half| (y.0, half));
        let layer = Layer { x, w, y, transposed: self.transposed };
        ensure!(
            pass == Pass::Wgrad || !b.is_gathered(),
            Value,
            "weights",
            "are gathered, but only tokens can be"
        );
        let extents @ Extents { groups, n, .. } = layer.check(self.groups)?;
        ensure!(
            self.bias.is_none() || pass == Pass::Forward,
            Value,
            "bias",
            "is given to {pass:?}, but belongs to Forward"
        );
        ensure!(
            self.gelu.is_none() || pass == Pass::Forward,
            Value,
            "gelu",
            "is given to {pass:?}, but belongs to Forward"
        );
        ensure!(
            self.gelu.is_none() || !self.accumulate,
            Value,
            "gelu",
            "overwrites the output, but accumulate is on"
        );
        ensure!(
            self.swiglu.is_none() || self.gelu.is_none() && !self.accumulate,
            Value,
            "swiglu",
            "overwrites the output, but gelu or accumulate is on"
        );
        let sums_dy = pass == Pass::Wgrad && a.layout().is_none() && !a.is_gathered();
        ensure!(
            self.dbias.is_none() || sums_dy,
            Value,
            "dbias",
            "belongs to 16-bit Wgrad of a dy that is not gathered; in FP8, take it from the cast of dy"
        );
        ensure!(self.sm_budget >= 2, Value, "sm_budget", "is {}, but must be 2 or more", self.sm_budget);
        if groups == 0 {
            return Ok(extents);
        }

        let (inputs, _) = self.roles(groups);
        let check_types = |b| match self.expansion() {
            Some(expansion) => expansion.check([(inputs[0].name, a), b], out.shape(0), groups),
            None => check::types([(inputs[0].name, a), b], out.shape(0)),
        };
        check_types((inputs[1].name, b))?;
        for (input, operand) in inputs.into_iter().zip([a, b]) {
            check::layouts(input, operand, groups)?;
            check::stored(input, operand, groups)?;
        }
        if let Features::Pair(second) = &self.features {
            Layer { w: ("second_weights", second), ..layer }.check(self.groups)?;
            check_types(("second_weights", second))?;
        }
        if let Some(bias) = self.bias.map(|bias| bias.shape()) {
            bias.must_hold("bias", DType::WIDE)?;
            bias.must_be("bias", Shape::new(bias.dtype, groups, if half.is_some() { 2 * n } else { n }))?;
        }
        if let Some(dbias) = self.dbias.as_ref().map(Shaped::shape) {
            dbias.must_hold("dbias", DType::WIDE)?;
            dbias.must_be("dbias", Shape::new(dbias.dtype, groups, n))?;
        }
        if let Some(saved) = &self.gelu {
            ensure!(
                saved.listed() == out.listed(),
                Shape,
                "saved",
                "and out must both be one buffer, or lists of one length"
            );
            (0..out.listed().unwrap_or(1))
                .try_for_each(|index| saved.shape(index).must_be("saved", out.shape(index)))?;
        }
        Ok(extents)
    }
}
