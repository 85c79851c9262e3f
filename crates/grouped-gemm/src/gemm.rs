//! The grouped GEMM: its options, and the way from them to a launch.

use bytemuck::Zeroable;
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::kernel::{Call, ColumnSums, GroupsRecord, Summands, TILE};
use fusewire_core::{
    DType, Direction, Error, Groups, Result, Scaling, Shape, Shaped, Tensor, TensorMut, ensure,
};

use crate::check::{self, Extents, Layer};
use crate::config::{Backend, Config, Pass, Problem, TILE_COLS};
use crate::operand::{Bound, Described, Operand, Output, Role};
use crate::variant::{Hopper, Params, Portable, Product, Storage};

/// One matrix product for each group, in one launch.
///
/// Inputs are both BF16, both F16 or both FP8. The output is F32 or of the inputs' type; from FP8 it is F32, F16 or
/// BF16. With lists for all three, each group has its own M, N and K. Spare rows are never read into a result or
/// written.
#[derive(Debug)]
#[must_use]
pub struct GroupedGemm<'a, 'list> {
    pass: Pass,
    /// The inputs that give the output its rows and its columns.
    r: Operand<'a>,
    c: Operand<'a>,
    groups: Option<&'a Groups>,
    accumulate: bool,
    bias: Option<Tensor<'a>>,
    gelu: Option<Output<'a, 'list>>,
    dbias: Option<TensorMut<'a>>,
    config: Option<Config>,
    #[cfg(feature = "cutlass")]
    cutlass: Option<crate::cutlass::launch::Selected<'a>>,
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

    fn new(pass: Pass, r: Operand<'a>, c: Operand<'a>) -> Self {
        Self {
            pass,
            r,
            c,
            groups: None,
            accumulate: false,
            bias: None,
            gelu: None,
            dbias: None,
            config: None,
            #[cfg(feature = "cutlass")]
            cutlass: None,
        }
    }

    /// Splits the tokens, where they are one buffer.
    pub fn groups(self, groups: &'a Groups) -> Self {
        Self { groups: Some(groups), ..self }
    }

    /// Adds the result to the output, in F32 with one rounding.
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

    /// 16-bit wgrad only: overwrites row `g` of `dbias` with the column sums of group `g` of `dy`. It is F32, F16 or
    /// BF16, with N columns. In FP8, the cast of `dy` gives it from the unrounded values.
    pub fn dbias(self, dbias: TensorMut<'a>) -> Self {
        Self { dbias: Some(dbias), ..self }
    }

    /// Overrides [`Config::choose`].
    pub fn config(self, config: Config) -> Self {
        Self { config: Some(config), ..self }
    }

    /// Has CUTLASS compute the product. `workspace` has at least
    /// [`cutlass_workspace_len`](crate::cutlass_workspace_len) bytes, at any address.
    ///
    /// It takes BF16 and F16 on `sm_90a` and `sm_100a`, with an F32 output for wgrad only, and no bias, GELU or config.
    /// Every row must start at a multiple of 16 bytes, and the output must have a multiple of 8 columns. Anything
    /// else is an error.
    #[cfg(feature = "cutlass")]
    pub fn cutlass(self, workspace: impl Into<fusewire_core::BufferMut<'a, u8>>) -> Self {
        Self { cutlass: Some(crate::cutlass::launch::Selected(workspace.into())), ..self }
    }

    /// Enqueues the product.
    pub fn run<'o, 'l: 'o>(self, stream: &CudaStream, out: impl Into<Output<'o, 'l>>) -> Result<()> {
        let out = out.into();
        let extents = self.check(&out)?;
        if extents.groups == 0 {
            return Ok(());
        }
        self.launch(stream, out, extents)
    }

    /// The name, role and FP8 direction of R and of C, and the role of the output.
    fn roles(&self, groups: usize) -> ([(&'static str, Role, Direction); 2], Role) {
        use Direction::{Columnwise, Rowwise};
        let (tokens, weights) = (Role::Tokens, Role::Weights(groups));
        match self.pass {
            Pass::Forward => ([("x", tokens, Rowwise), ("weights", weights, Rowwise)], tokens),
            Pass::Dgrad => ([("dy", tokens, Rowwise), ("weights", weights, Columnwise)], tokens),
            Pass::Wgrad => ([("dy", tokens, Columnwise), ("x", tokens, Columnwise)], weights),
        }
    }

    fn check(&self, out: &Output<'_, '_>) -> Result<Extents> {
        let (pass, r, c) = (self.pass, &self.r, &self.c);
        let layer = match pass {
            Pass::Forward => Layer { x: ("x", r), w: ("weights", c), y: ("out", out) },
            Pass::Dgrad => Layer { x: ("out", out), w: ("weights", c), y: ("dy", r) },
            Pass::Wgrad => Layer { x: ("x", c), w: ("out", out), y: ("dy", r) },
        };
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
        let sums_dy = pass == Pass::Wgrad && r.layout().is_none();
        ensure!(
            self.dbias.is_none() || sums_dy,
            Value,
            "dbias",
            "belongs to 16-bit Wgrad; in FP8, take it from the cast of dy"
        );
        if groups == 0 {
            return Ok(extents);
        }

        let (inputs, _) = self.roles(groups);
        check::types([(inputs[0].0, r), (inputs[1].0, c)], out.shape(0))?;
        for ((name, role, direction), operand) in inputs.into_iter().zip([r, c]) {
            check::layouts(name, operand, role, groups, direction)?;
        }
        if let Some(bias) = self.bias.map(|bias| bias.shape()) {
            bias.must_hold("bias", DType::WIDE)?;
            bias.must_be("bias", Shape::new(bias.dtype, groups, n))?;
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

    fn launch(self, stream: &'a CudaStream, out: Output<'a, '_>, extents: Extents) -> Result<()> {
        let mut call = Call::new(stream)?;
        let (Extents { groups, rows, n, k }, device) = (extents, *call.device());
        if device.arch.capability() < 80 {
            return Err(Error::Unsupported(format!(
                "the grouped GEMM needs sm_80 or later, but this is {}",
                device.arch
            )));
        }
        let dtypes = [self.r.shape(0).dtype, self.c.shape(0).dtype, out.shape(0).dtype];
        let expected = self.groups.and_then(Groups::expected_rows).map_or(rows, |hint| hint.min(rows));
        let chosen = || Config::choose(&Problem::new(self.pass, dtypes[0], groups, expected, n, k), &device);
        let config = self.config.unwrap_or_else(chosen);
        config.check(dtypes[0], &device)?;

        let ([r_role, c_role], out_role) = self.roles(groups);
        let tiles = most_tiles(&out, out_role, groups);
        let whole_chunks =
            (0..out.listed().unwrap_or(1)).all(|index| out.shape(index).cols.is_multiple_of(8));
        let r = self.r.bind(&mut call, r_role.0, r_role.1, r_role.2)?;
        let c = self.c.bind(&mut call, c_role.0, c_role.1, c_role.2)?;
        let out = out.bind(&mut call, "out", out_role)?;
        let saved = self.gelu.map(|saved| saved.bind(&mut call, "saved", out_role)).transpose()?;
        let listed = GroupsRecord { count: groups as u32, ..GroupsRecord::default() };
        let params = Params {
            r: r.record,
            c: c.record,
            out: out.record,
            saved: saved.map(|saved| saved.record).unwrap_or_default(),
            bias: self.bias.map(|bias| call.read("bias", bias)).transpose()?.unwrap_or_default(),
            groups: self.groups.map_or(Ok(listed), |groups| call.groups(groups, rows))?,
            n: n as u32,
            k: k as u32,
            band: config.band as u32,
            ..Params::zeroed()
        };
        let product = Product {
            pass: self.pass,
            dtypes,
            storages: [r.storage, c.storage, out.storage],
            c_line_scales: self.c.layout().is_some_and(|layout| layout.scaling() == Scaling::Block1x128),
            bias: self.bias.map(|bias| bias.shape().dtype),
            gelu: saved.is_some(),
            accumulate: self.accumulate,
        };
        let dy = if r.storage == Storage::Listed {
            Summands::Listed(r.record.list)
        } else {
            Summands::Routed(r.record.side.data, params.groups)
        };
        let dbias = self
            .dbias
            .map(|dbias| ColumnSums::new(&mut call, dy, Shape::new(dtypes[0], groups, n), dbias, 0))
            .transpose()?;

        #[cfg(feature = "cutlass")]
        if let Some(cutlass) = self.cutlass {
            crate::cutlass::launch::check(self.config, extents, whole_chunks)?;
            let operands = [(r_role.0, r), (c_role.0, c), ("out", out)];
            // SAFETY: the extents agree and have passed the check, and operands and groups are bound to the call.
            return unsafe {
                cutlass.launch(stream, &mut call, product, operands, params.groups)?;
                dbias.map_or(Ok(()), |dbias| dbias.launch(&call))
            };
        }

        let aligned = r.aligned && c.aligned;
        // SAFETY: the extents of all operands agree, and the kernels clamp the groups to the buffers.
        unsafe {
            if config.backend == Backend::Hopper && aligned {
                let box_exit = product.suits_box_exit() && out.aligned && whole_chunks;
                launch_hopper(&call, product, config, [r, c], box_exit.then_some(out), tiles, params)?;
            } else {
                call.launch(call.load(Portable { product, aligned })?, tiles, &params)?;
            }
            dbias.map_or(Ok(()), |dbias| dbias.launch(&call))
        }
    }
}

/// The 128 x 128 tiles that the output can have, whatever the routing.
fn most_tiles(out: &Output<'_, '_>, role: Role, groups: usize) -> u64 {
    let tiles = |index: usize| {
        let Shape { rows, cols, .. } = out.shape(index);
        let row_tiles = match (out.listed(), role) {
            (Some(_), _) => rows.div_ceil(TILE),
            (None, Role::Tokens) => (rows + groups.min(rows) * (TILE - 1)) / TILE,
            (None, Role::Weights(_)) => groups * (rows / groups).div_ceil(TILE),
        };
        (row_tiles * cols.div_ceil(TILE_COLS)) as u64
    };
    (0..out.listed().unwrap_or(1)).map(tiles).sum()
}

/// `boxed_out` is the output, if it is stored through TMA.
///
/// # Safety
/// `params` must be bound to `call` and suit `product`.
unsafe fn launch_hopper(
    call: &Call<'_>,
    product: Product,
    config: Config,
    [r, c]: [Bound; 2],
    boxed_out: Option<Bound>,
    tiles: u64,
    mut params: Params,
) -> Result<()> {
    let (groups, wgrad) = (params.groups.count as usize, product.pass == Pass::Wgrad);
    params.r_map = r.map(product.dtypes[0], groups, wgrad)?;
    params.c_map = c.map(product.dtypes[1], groups, wgrad)?;
    if let Some(out) = boxed_out {
        params.out_map = out.map(product.dtypes[2], groups, false)?;
    }
    let function = call.load(Hopper::new(product, config, boxed_out.is_some(), call.device()))?;
    let clusters = (call.device().multiprocessors.min(Hopper::MOST_BLOCKS) / config.cluster).max(1) as u64;
    // SAFETY: the descriptors cover the buffers that the caller vouches for.
    unsafe { call.launch(function, clusters.min(2 * tiles) * config.cluster as u64, &params) }
}
