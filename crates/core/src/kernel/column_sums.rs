//! The kernel that sums each group's rows into a bias gradient.

use bytemuck::{Pod, Zeroable};

use super::{Block, Call, Coverage, Function, GroupsRecord, Kernel, Matrix, Program, Work};
use crate::jit::Unit;
use crate::{DType, Result, Shape, Shaped, TensorMut, constants, embed, mirror, variants};

/// The columns that one block sums.
const STRIP: u32 = 32;
/// The warps of a block.
const WARPS: u32 = 16;
/// Where groups have fewer rows than this on average, a block takes one for each of its warps.
const LOW_ROWS: u32 = 32;

/// The rows to be summed.
#[derive(Clone, Copy, Debug)]
pub enum Summands {
    /// Each group has an equal share of the matrix.
    Equal(Matrix),
    /// Each group has its routed rows of the matrix.
    Routed(Matrix, GroupsRecord),
    /// Each group has one row of the matrix for each row of tiles that its routed rows make.
    RoutedTiles(Matrix, GroupsRecord),
    /// Each group has a matrix in the table at this address.
    Listed(u64),
}

/// A sum that is bound and loaded.
pub struct ColumnSums {
    function: Function<Variant>,
    params: Params,
}

impl ColumnSums {
    /// Prepares to overwrite `dbias`, which must have `shape`'s extents: a row for each group. `shape.dtype` is the
    /// type of the summands, and `noop` the address of a flag or 0.
    pub fn new<'a>(
        call: &mut Call<'a>,
        summands: Summands,
        shape: Shape,
        dbias: TensorMut<'a>,
        noop: u64,
    ) -> Result<Self> {
        let output = dbias.shape().dtype;
        dbias.shape().must_hold("dbias", DType::WIDE)?;
        dbias.shape().must_be("dbias", Shape { dtype: output, ..shape })?;
        let blank = Params { out: call.write("dbias", dbias)?, noop, ..Params::zeroed() };
        let (summands, params) = match summands {
            Summands::Equal(x) => (Kind::Equal, Params { x, ..blank }),
            Summands::Routed(x, groups) => (Kind::Routed, Params { x, groups, ..blank }),
            Summands::RoutedTiles(x, groups) => (Kind::RoutedTiles, Params { x, groups, ..blank }),
            Summands::Listed(x_list) => (Kind::Listed, Params { x_list, ..blank }),
        };
        Ok(Self { function: call.load(Variant { input: shape.dtype, output, summands })?, params })
    }

    /// Enqueues it.
    ///
    /// # Safety
    /// `call` must be the one that it was made with, and must have bound every row of the summands.
    pub unsafe fn launch(self, call: &Call<'_>) -> Result<()> {
        let Params { x, x_list, groups, out, .. } = self.params;
        let in_batches = x_list == 0 && out.rows >= WARPS && x.rows / LOW_ROWS < out.rows;
        let batches = if in_batches { out.rows.div_ceil(WARPS) } else { out.rows };
        let units = u64::from(batches) * u64::from(out.cols.div_ceil(STRIP));
        let blocks = Work::exactly(units, groups.count).blocks(call.device());
        // SAFETY: the kernel covers `dbias` exactly, and the caller vouches for the summands.
        unsafe { call.launch(self.function, blocks, &self.params) }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    x: Matrix,
    x_list: u64,
    groups: GroupsRecord,
    noop: u64,
    out: Matrix,
}

mirror!(Params { x, x_list, groups, noop, out });

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Equal,
    Routed,
    RoutedTiles,
    Listed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Variant {
    input: DType,
    output: DType,
    summands: Kind,
}

impl Kernel for Variant {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Variant> = Program::new(embed!("common" / "column_sums.cu"), &[]);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        constants!(
            INPUT = self.input,
            OUTPUT = self.output,
            SUMMANDS = format!("Summands::{:?}", self.summands)
        )
    }

    fn is_default(&self) -> bool {
        self.input != DType::F16 && self.output != DType::F16
    }

    fn block(&self) -> Block {
        Block::of(WARPS * STRIP)
    }
}

pub(crate) fn catalogue(coverage: Coverage) -> Vec<Unit> {
    let kinds = [Kind::Equal, Kind::Listed, Kind::RoutedTiles, Kind::Routed];
    coverage.select(variants!(Variant { input: DType::WIDE, output: DType::WIDE, summands: &kinds }))
}
