//! Choosing a kernel and its tiles: a pure function of the problem and the device.

use std::fmt;

use fusewire_core::jit::Arch;
use fusewire_core::kernel::TensorMap;
use fusewire_core::{DType, Device, Result, ensure};

/// The output columns of every tile.
pub(crate) const BLOCK_N: usize = 128;
/// What `Spares` in `realign.cuh` has for each row.
pub(crate) const SPARE_BYTES: usize = 18;
pub(crate) const BOX: usize = TensorMap::BOX_ROWS * TensorMap::BOX_BYTES;

/// Which product is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    /// `y = x wᵀ`.
    Forward,
    /// `dx = dy w`.
    Dgrad,
    /// `dw = dyᵀ x`.
    Wgrad,
}

/// What a [`Config`] depends on. The routing is not part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Problem {
    /// The pass.
    pub pass: Pass,
    /// The type of the inputs.
    pub dtype: DType,
    /// The number of groups.
    pub groups: usize,
    /// The tokens of all groups together: the rows of the buffer, or the groups' own hint.
    pub rows: usize,
    /// The rows of one group's weights; the most, where they differ.
    pub n: usize,
    /// Their columns; likewise.
    pub k: usize,
    /// Whether the first input is gathered. No choice depends on it today.
    pub gathered: bool,
}

impl Problem {
    /// A problem from its fields, in their order, with nothing gathered.
    pub const fn new(pass: Pass, dtype: DType, groups: usize, rows: usize, n: usize, k: usize) -> Self {
        Self { pass, dtype, groups, rows, n, k, gathered: false }
    }

    /// Says whether the first input is gathered.
    pub const fn gathered(self, gathered: bool) -> Self {
        Self { gathered, ..self }
    }

    /// M, N and K of the product of a group of the mean size.
    pub(crate) fn typical_product(&self) -> (usize, usize, usize) {
        let tokens = self.rows.div_ceil(self.groups.max(1));
        match self.pass {
            Pass::Forward => (tokens, self.n, self.k),
            Pass::Dgrad => (tokens, self.k, self.n),
            Pass::Wgrad => (self.n, self.k, tokens),
        }
    }
}

/// The kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// TMA and wgmma, persistent, for `sm_90a`. Where the rows of an input do not start at multiples of 16 bytes,
    /// it loads them by other means and with tiles of its own, and the [`Plan`](crate::Plan) says so. A product that
    /// expands its weights then takes the portable kernel.
    #[doc(alias = "sm90")]
    Hopper,
    /// `mma.sync`, for `sm_80` and later and any alignment.
    Portable,
}

/// How a product is computed. Every valid config is right for any routing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Config {
    /// The kernel. The portable one has fixed tiles, and uses only `band` of the fields below.
    pub backend: Backend,
    /// The most output rows in a tile: 64, 128, 192 or 256.
    #[doc(alias = "BLOCK_M")]
    pub tile_rows: usize,
    /// The blocks that share their loads of those rows: 1 or 2.
    pub cluster: usize,
    /// The k-blocks that shared memory holds, from 2.
    pub stages: usize,
    /// The rows of tiles that are walked together for the sake of L2, from 1 to 32.
    #[doc(alias("raster_swizzle", "GROUP_SIZE_M"))]
    pub band: usize,
}

impl Config {
    /// The portable kernel.
    pub const PORTABLE: Self =
        Self { backend: Backend::Portable, tile_rows: 128, cluster: 1, stages: 3, band: 16 };

    /// The config that a call starts from unless it is given another. Its [`Plan`](crate::Plan) has the one that runs.
    pub fn choose(problem: &Problem, device: &Device) -> Self {
        Self::choose_up_to(256, problem, device)
    }

    pub(crate) fn choose_up_to(most_tile_rows: usize, problem: &Problem, device: &Device) -> Self {
        if device.arch != Arch::HOPPER {
            return Self::PORTABLE;
        }
        let (rows, cols, k) = problem.typical_product();
        let fp8 = problem.dtype.bits() == 8;
        let col_tiles = cols.div_ceil(BLOCK_N);

        // Low tiles leave room for more stages, which is what streaming weights needs. Routed groups vary, so a
        // tile should hold twice the mean.
        let wanted = if problem.pass == Pass::Wgrad { rows } else { rows.saturating_mul(2) };
        let mut tile_rows = wanted.clamp(1, most_tile_rows).next_multiple_of(TensorMap::BOX_ROWS);
        let tiles = |tile_rows: usize| {
            rows.div_ceil(tile_rows).saturating_mul(col_tiles).saturating_mul(problem.groups)
        };
        while tile_rows > 128 && tiles(tile_rows) < device.multiprocessors {
            tile_rows -= TensorMap::BOX_ROWS;
        }

        // An odd column of tiles leaves one block of its cluster idle.
        let shares = tile_rows > 64;
        let cluster = if shares && (col_tiles.is_multiple_of(2) || col_tiles > 16) { 2 } else { 1 };
        // A band's rows are read again for every column, so they should stay in half of L2. Fewer than 8 would make
        // the tiles that run together a thin strip.
        let band = ((24 << 20) / problem.dtype.bytes(tile_rows).saturating_mul(k.max(1))).clamp(8, 16);
        let with_stages = |stages: usize| Self { backend: Backend::Hopper, tile_rows, cluster, stages, band };
        let most = (2..=12).rev().find(|&stages| with_stages(stages).epilogue_stages(fp8, device).is_some());
        with_stages(most.unwrap_or(2))
    }

    /// What runs in its place if the kernel `realigns` its inputs. That takes shared memory, and leaves no loads to share.
    pub(crate) fn for_loads(self, realigns: bool) -> Self {
        match self.backend {
            Backend::Portable => {
                Self { band: self.band, stages: if realigns { 2 } else { 3 }, ..Self::PORTABLE }
            }
            Backend::Hopper if !realigns => self,
            Backend::Hopper if self.tile_rows <= 128 => {
                Self { tile_rows: 128, cluster: 1, stages: 5, ..self }
            }
            Backend::Hopper => Self { tile_rows: 256, cluster: 1, stages: 3, ..self },
        }
    }

    /// `SharedStorage` in `hopper/shared_storage.cuh`, with `epilogue_stages` boxes for each consumer's results. `col_scales` is whether FP8 has a
    /// scale for every column.
    pub(crate) fn shared_bytes(&self, col_scales: bool, epilogue_stages: usize) -> usize {
        let stage = (BLOCK_N + self.tile_rows) * TensorMap::BOX_BYTES;
        let scale_stages = 512 / self.tile_rows;
        let of_cols = match (col_scales, self.tile_rows) {
            (false, _) => 4,
            (true, 256) => 4 * BLOCK_N,
            (true, _) => BLOCK_N,
        };
        let scales = scale_stages * (self.tile_rows + of_cols) * size_of::<f32>();
        let barriers_and_queue = 16 * (self.stages + scale_stages) + 176;
        let maxima = 16 + self.tile_rows * size_of::<u16>();
        (self.stages * stage + 2 * epilogue_stages * BOX + scales + barriers_and_queue + maxima)
            .next_multiple_of(1024)
    }

    /// What the Hopper kernel needs beside its stages to realign its inputs.
    pub(crate) fn spare_bytes(&self) -> usize {
        self.stages * (BLOCK_N + self.tile_rows) * SPARE_BYTES
    }

    /// Two where they fit, so that one is filled while the other is stored.
    pub(crate) fn epilogue_stages(&self, col_scales: bool, device: &Device) -> Option<usize> {
        [2, 1].into_iter().find(|&boxes| self.shared_bytes(col_scales, boxes) <= device.shared_bytes)
    }

    /// The fewest boxes with which a consumer can store `output` by TMA. A subtile of F32 fills two, and to add in 16
    /// bits, the whole of the old tile is loaded.
    pub(crate) fn least_epilogue_stages(&self, output: DType, accumulate: bool) -> usize {
        match output {
            DType::F32 => 2,
            _ if accumulate => self.tile_rows / TensorMap::BOX_ROWS,
            _ => 1,
        }
    }

    /// Refuses a config that cannot run `dtype` on `device`.
    pub fn check(&self, dtype: DType, device: &Device) -> Result<()> {
        let Self { backend, tile_rows, cluster, stages, band } = *self;
        ensure!((1..=32).contains(&band), Value, "config", "has a band of {band}, but must have 1 to 32");
        if backend == Backend::Portable {
            return Ok(());
        }
        ensure!(
            device.arch == Arch::HOPPER,
            Value,
            "config",
            "is for Hopper, but the device is {}",
            device.arch
        );
        let in_range = matches!((tile_rows, cluster, stages), (64 | 128 | 192 | 256, 1 | 2, 2..=64));
        ensure!(
            in_range,
            Value,
            "config",
            "is {self}, but needs 64, 128, 192 or 256 rows, a cluster of 1 or 2, and 2 or more stages"
        );
        let (needed, has) = (self.shared_bytes(dtype.bits() == 8, 1), device.shared_bytes);
        ensure!(
            needed <= has,
            Limit,
            "config",
            "is {self}, which needs {needed} bytes of shared memory, but a block has {has}"
        );
        Ok(())
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { backend, tile_rows, cluster, stages, band } = self;
        write!(f, "{backend:?} {tile_rows}x{BLOCK_N}, cluster {cluster}, {stages} stages, band {band}")
    }
}
