//! From a checked product to its launches.

use bytemuck::Zeroable;
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::kernel::{Call, ColumnSums, GroupsRecord, Summands, TILE};
use fusewire_core::{Error, Groups, Result, Scaling, Shape, Shaped};

use crate::check::Extents;
use crate::config::{Backend, Config, Pass, Problem, TILE_COLS};
use crate::operand::{Bound, Described, Output, Role};
use crate::swiglu::SwigluPass;
use crate::variant::{Exit, Hopper, Params, Portable, Product, Storage};
use crate::{GroupedGemm, Swiglu};

impl<'a> GroupedGemm<'a, '_> {
    pub(crate) fn launch(self, stream: &'a CudaStream, out: Output<'a, '_>, extents: Extents) -> Result<()> {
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
        let problem =
            Problem::new(self.pass, dtypes[0], groups, expected, n, k).gathered(self.r.is_gathered());
        let config = self.config.unwrap_or_else(|| Config::choose(&problem, &device));
        config.check(dtypes[0], &device)?;

        let ([r_role, c_role], out_role) = self.roles(groups);
        let of_swiglu = Shape::new(dtypes[2], rows, if self.pass == Pass::Forward { n } else { k });
        let filled: &dyn Described = if self.swiglu.is_some() { &of_swiglu } else { &out };
        let tiles = most_tiles(filled, out_role, groups);
        let whole_chunks =
            (0..filled.listed().unwrap_or(1)).all(|index| filled.shape(index).cols.is_multiple_of(8));
        let r = self.r.bind(&mut call, r_role.0, r_role.1, r_role.2)?;
        let c = self.c.bind(&mut call, c_role.0, c_role.1, c_role.2)?;
        let out = out.bind(&mut call, "out", out_role)?;
        let (swiglu, out) =
            match self.swiglu.map(|swiglu| swiglu.bind(&mut call, out.record.side.data)).transpose()? {
                Some((swiglu, product)) => (Some(swiglu), Bound::buffer(product, out_role)),
                None => (None, out),
            };
        let saved = self.gelu.map(|saved| saved.bind(&mut call, "saved", out_role)).transpose()?;
        let listed = GroupsRecord { count: groups as u32, ..GroupsRecord::default() };
        let params = Params {
            r: r.record,
            c: c.record,
            out: out.record,
            saved: saved.map(|saved| saved.record).unwrap_or_default(),
            bias: self.bias.map(|bias| call.read("bias", bias)).transpose()?.unwrap_or_default(),
            swiglu: swiglu.unwrap_or_default(),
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

        let aligned = r.aligned && c.aligned;
        let on_hopper = config.backend == Backend::Hopper && aligned;
        #[cfg(feature = "cutlass")]
        let on_hopper = on_hopper && self.cutlass.is_none();
        let whole_blocks = swiglu.is_some_and(|swiglu| swiglu.has_runs_of(Swiglu::BLOCK));
        let exit = product.exit(on_hopper && out.aligned && whole_chunks, whole_blocks);
        let unfused = swiglu.filter(|_| exit != Exit::Swiglu);
        let unfused = unfused
            .map(|swiglu| SwigluPass::new(&call, self.pass, dtypes[2], swiglu, params.groups))
            .transpose()?;

        // SAFETY: the extents of all operands agree, all are bound to the call, and the kernels clamp the groups and
        // the indices to the buffers.
        unsafe {
            match () {
                #[cfg(feature = "cutlass")]
                () if let Some(cutlass) = self.cutlass => {
                    crate::cutlass::launch::check(self.config, extents, whole_chunks)?;
                    let operands = [(r_role.0, r), (c_role.0, c), ("out", out)];
                    cutlass.launch(stream, &mut call, product, operands, params.groups)?;
                }
                () if on_hopper => launch_hopper(&call, product, (config, exit), [r, c, out], tiles, params)?,
                () => call.launch(call.load(Portable { product, aligned })?, tiles, &params)?,
            }
            unfused.map_or(Ok(()), |swiglu| swiglu.launch(&call))?;
            dbias.map_or(Ok(()), |dbias| dbias.launch(&call))
        }
    }
}

/// The 128 x 128 tiles that the output can have, whatever the routing.
fn most_tiles(out: &dyn Described, role: Role, groups: usize) -> u64 {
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

/// # Safety
/// `params` must be bound to `call` and suit `product`.
unsafe fn launch_hopper(
    call: &Call<'_>,
    product: Product,
    (config, exit): (Config, Exit),
    [r, c, out]: [Bound; 3],
    tiles: u64,
    mut params: Params,
) -> Result<()> {
    let (groups, wgrad) = (params.groups.count as usize, product.pass == Pass::Wgrad);
    params.r_map = r.map(product.dtypes[0], groups, wgrad)?;
    params.c_map = c.map(product.dtypes[1], groups, wgrad)?;
    if exit != Exit::Slices {
        params.out_map = out.map(product.dtypes[2], groups, false)?;
    }
    let function = call.load(Hopper::new(product, config, exit, call.device()))?;
    let clusters = (call.device().multiprocessors.min(Hopper::MOST_BLOCKS) / config.cluster).max(1) as u64;
    // SAFETY: the descriptors cover the buffers that the caller vouches for.
    unsafe { call.launch(function, clusters.min(2 * tiles) * config.cluster as u64, &params) }
}
