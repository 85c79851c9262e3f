//! Where the codes and scales of a quantized tensor are stored. The device twin is `quantized.cuh`.

use std::fmt;
use std::ops::Range;

use crate::groups::group_ranges;
use crate::kernel::{ScalesRecord, TILE};
use crate::{DType, MAX_EXTENT, Result, Shape, ensure, padded_capacity};

/// The version of the storage format that [`Layout`] describes. Keep it with any tensor that you store.
pub const LAYOUT_FORMAT: u32 = 1;

/// Which elements share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scaling {
    /// One F32 scale for the tensor, or for each group of it.
    PerTensor,
    /// One F32 scale for 128 elements of a line.
    Block1x128,
    /// One F32 scale for a tile of 128 x 128 elements.
    Block128x128,
    /// One E8M0 scale for 32 elements of a line. Columnwise data is not transposed.
    Mxfp8,
    /// [`Mxfp8`](Self::Mxfp8) with its scales in the order that block-scaled GEMMs read.
    Mxfp8Swizzled,
    /// For E2M1 data: one E4M3 scale for 16 elements of a line, under one F32 amax for each group and direction.
    Nvfp4,
    /// [`Nvfp4`](Self::Nvfp4) with its scales in the order that block-scaled GEMMs read.
    Nvfp4Swizzled,
}

impl Scaling {
    /// Every scheme for FP8 data.
    pub const FP8: &[Self] =
        &[Self::PerTensor, Self::Block1x128, Self::Block128x128, Self::Mxfp8, Self::Mxfp8Swizzled];

    /// Every scheme for E2M1 data.
    pub const NVFP4: &[Self] = &[Self::Nvfp4, Self::Nvfp4Swizzled];

    /// Whether the scales are NVFP4's, in either order.
    pub const fn is_nvfp4(self) -> bool {
        matches!(self, Self::Nvfp4 | Self::Nvfp4Swizzled)
    }

    /// Whether the scales are MXFP8's, in either order.
    pub const fn is_mxfp8(self) -> bool {
        matches!(self, Self::Mxfp8 | Self::Mxfp8Swizzled)
    }

    /// The lines that a block spans, and its length along them.
    const fn block(self) -> (usize, usize) {
        match self {
            Self::PerTensor => (MAX_EXTENT + 1, MAX_EXTENT + 1),
            Self::Block1x128 => (1, 128),
            Self::Block128x128 => (128, 128),
            Self::Mxfp8 | Self::Mxfp8Swizzled => (1, 32),
            Self::Nvfp4 | Self::Nvfp4Swizzled => (1, 16),
        }
    }

    /// The value of the kernels' `SCALING` constant.
    #[doc(hidden)]
    pub fn constant(self) -> String {
        format!("Scaling::{self:?}")
    }
}

/// The lines of a matrix along which its blocks run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// Along rows: the operand of a product that sums over columns.
    Rowwise,
    /// Along columns: the operand of a product that sums over rows.
    Columnwise,
}

impl Direction {
    /// Rowwise and columnwise.
    pub const BOTH: &[Self] = &[Self::Rowwise, Self::Columnwise];
}

/// How the rows of a quantized tensor are divided. No block and no scale spans two groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Grouping {
    /// It is one tensor.
    Whole,
    /// It is this many tensors of one height, such as the weights of all experts.
    Stacked(usize),
    /// It is this many [`Groups`](crate::Groups), such as routed tokens.
    Routed(usize),
}

/// All that decides the shapes of a quantized tensor's buffers and the place of everything in them.
/// `docs/layouts.md` has the formulas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    shape: Shape,
    scaling: Scaling,
    grouping: Grouping,
    padded_rows: usize,
}

/// The elements that share one scale, as a CPU reference walks them.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct ScaleBlock {
    pub group: usize,
    /// Rows of the source. Those from `real_rows.end` on are the zeros that end a group's columnwise data.
    pub rows: Range<usize>,
    pub real_rows: Range<usize>,
    pub cols: Range<usize>,
    /// The row and column of the scale.
    pub scale: (usize, usize),
    /// Added to a source row to give its place in the data.
    shift: isize,
    transposed: bool,
}

impl ScaleBlock {
    /// The source's row and column of each element, with the zeros that end a group.
    pub fn elements(&self) -> impl Iterator<Item = (usize, usize)> {
        self.rows.clone().flat_map(|row| self.cols.clone().map(move |col| (row, col)))
    }

    /// The row and column of the code of the source's element `[row, col]`.
    #[inline]
    pub fn place(&self, row: usize, col: usize) -> (usize, usize) {
        let row = row.wrapping_add_signed(self.shift);
        if self.transposed { (col, row) } else { (row, col) }
    }
}

impl Layout {
    /// One tensor with codes of `shape.dtype`. NVFP4 needs E2M1 and the others FP8, but a per-tensor scale also
    /// goes with F32, F16 and BF16.
    pub fn new(shape: Shape, scaling: Scaling) -> Result<Self> {
        Self::grouped(shape, scaling, Grouping::Whole)
    }

    /// Like [`new`](Self::new), for a buffer of several groups.
    pub fn grouped(shape: Shape, scaling: Scaling, grouping: Grouping) -> Result<Self> {
        let rows = shape.within_limits("layout")?.rows;
        if scaling != Scaling::PerTensor || !DType::WIDE.contains(&shape.dtype) {
            shape.must_hold("layout", if scaling.is_nvfp4() { &[DType::E2M1] } else { DType::FP8 })?;
        }
        if let Grouping::Stacked(count) | Grouping::Routed(count) = grouping {
            ensure!(
                count < MAX_EXTENT,
                Limit,
                "grouping",
                "has {count} groups, but the limit is {MAX_EXTENT}"
            );
        }
        let padded_rows = match grouping {
            // A Hadamard transform fills the last block of a column.
            Grouping::Whole if scaling.is_nvfp4() => rows.next_multiple_of(16),
            Grouping::Whole => rows,
            Grouping::Routed(count) => padded_capacity(rows, count, TILE)?,
            Grouping::Stacked(count) => {
                ensure!(
                    rows.is_multiple_of(count),
                    Shape,
                    "grouping",
                    "stacks {count} tensors in {rows} rows"
                );
                count * rows.checked_div(count).unwrap_or(0).next_multiple_of(TILE)
            }
        };
        Shape { rows: padded_rows, ..shape }.within_limits("padded layout")?;
        Ok(Self { shape, scaling, grouping, padded_rows })
    }

    /// The type of the codes, and the extents of the matrix that they stand for.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// Which elements share a scale.
    pub fn scaling(&self) -> Scaling {
        self.scaling
    }

    /// How the rows are divided.
    pub fn grouping(&self) -> Grouping {
        self.grouping
    }

    /// The number of groups; 1 for a whole tensor.
    pub fn group_count(&self) -> usize {
        match self.grouping {
            Grouping::Whole => 1,
            Grouping::Stacked(count) | Grouping::Routed(count) => count,
        }
    }

    /// The length of a column in columnwise data. Groups start at multiples of 128 in it and end in zeros, and
    /// there is room for the worst routing. A whole NVFP4 tensor is padded to a multiple of 16.
    pub fn padded_rows(&self) -> usize {
        self.padded_rows
    }

    /// The shape of the codes.
    pub fn data_shape(&self, direction: Direction) -> Shape {
        let padded = Shape { rows: self.padded_rows, ..self.shape };
        match direction {
            Direction::Rowwise => self.shape,
            Direction::Columnwise if self.scaling.is_mxfp8() => padded,
            Direction::Columnwise => padded.transposed(),
        }
    }

    /// The shape of the scales, with their padding.
    pub fn scale_shape(&self, direction: Direction) -> Shape {
        let ScalesRecord { padded_lines, padded_blocks, .. } = self.scales(direction);
        let dtype = match self.scaling {
            Scaling::Mxfp8 | Scaling::Mxfp8Swizzled => DType::E8M0,
            Scaling::Nvfp4 | Scaling::Nvfp4Swizzled => DType::E4M3,
            Scaling::PerTensor | Scaling::Block1x128 | Scaling::Block128x128 => DType::F32,
        };
        let by_line = Shape::new(dtype, padded_lines as usize, padded_blocks as usize);
        if self.is_block_major(direction) { by_line.transposed() } else { by_line }
    }

    /// The shape of one direction's amaxes, which only NVFP4 has.
    pub fn amax_shape(&self) -> Option<Shape> {
        self.scaling.is_nvfp4().then(|| Shape::new(DType::F32, 1, self.group_count()))
    }

    /// The extents of the scales, with no address yet.
    pub(crate) fn scales(&self, direction: Direction) -> ScalesRecord {
        let (height, length) = self.scaling.block();
        let (lines, along) = match direction {
            Direction::Rowwise if height > 1 => (self.padded_rows, self.shape.cols),
            Direction::Rowwise => (self.shape.rows, self.shape.cols),
            Direction::Columnwise => (self.shape.cols, self.padded_rows),
        };
        let (lines, blocks) = (lines.div_ceil(height) as u32, along.div_ceil(length) as u32);
        let (lines, blocks, line_multiple, block_multiple) = match self.scaling {
            Scaling::PerTensor => (1, self.group_count() as u32, 1, 1),
            Scaling::Block1x128 => (lines, blocks, 4, 1),
            Scaling::Block128x128 => (lines, blocks, 1, 4),
            Scaling::Mxfp8 | Scaling::Mxfp8Swizzled | Scaling::Nvfp4 | Scaling::Nvfp4Swizzled => {
                (lines, blocks, 128, 4)
            }
        };
        let padded_lines = lines.next_multiple_of(line_multiple);
        ScalesRecord {
            address: 0,
            lines,
            blocks,
            padded_lines,
            padded_blocks: blocks.next_multiple_of(block_multiple),
        }
    }

    pub(super) fn is_block_major(&self, direction: Direction) -> bool {
        use Scaling::*;
        match self.scaling {
            Block1x128 => true,
            Mxfp8 => direction == Direction::Columnwise,
            PerTensor | Block128x128 | Mxfp8Swizzled | Nvfp4 | Nvfp4Swizzled => false,
        }
    }

    /// The row and column of the scale of `block` in `line`.
    pub(super) fn scale_place(&self, direction: Direction, line: usize, block: usize) -> (usize, usize) {
        if let Scaling::Mxfp8Swizzled | Scaling::Nvfp4Swizzled = self.scaling {
            let width = self.scales(direction).padded_blocks as usize;
            let atom = line / 128 * (width / 4) + block / 4;
            let index = 512 * atom + 16 * (line % 32) + 4 * (line % 128 / 32) + block % 4;
            return (index / width, index % width);
        }
        if self.is_block_major(direction) { (block, line) } else { (line, block) }
    }

    /// The row and column of every scale that is only padding.
    #[doc(hidden)]
    pub fn scale_padding(&self, direction: Direction) -> impl Iterator<Item = (usize, usize)> {
        let ScalesRecord { lines, blocks, padded_lines, padded_blocks, .. } = self.scales(direction);
        let all = (0..padded_lines).flat_map(move |line| (0..padded_blocks).map(move |block| (line, block)));
        all.filter(move |&(line, block)| line >= lines || block >= blocks)
            .map(move |(line, block)| self.scale_place(direction, line as usize, block as usize))
    }

    /// The rows of each group. `sizes` is the routing, which exactly the routed layouts have.
    #[doc(hidden)]
    pub fn group_rows(&self, sizes: Option<&[usize]>) -> Result<Vec<Range<usize>>> {
        self.check_routing("sizes", sizes.map(<[usize]>::len))?;
        let even = vec![self.shape.rows.checked_div(self.group_count()).unwrap_or(0); self.group_count()];
        group_ranges(sizes.unwrap_or(&even), self.shape.rows)
    }

    /// Refuses a routing of `count` groups, or the lack of one, that the layout was not made for.
    #[doc(hidden)]
    pub fn check_routing(&self, argument: &'static str, count: Option<usize>) -> Result<()> {
        let grouping = self.grouping;
        match count {
            Some(count) => ensure!(
                grouping == Grouping::Routed(count),
                Shape,
                argument,
                "has {count} groups, but the layout is {grouping:?} and not Routed({count})"
            ),
            None => ensure!(
                !matches!(grouping, Grouping::Routed(_)),
                Value,
                argument,
                "is missing for a {grouping:?} layout"
            ),
        }
        Ok(())
    }

    /// Every block that holds data, group by group.
    #[doc(hidden)]
    pub fn blocks(&self, direction: Direction, sizes: Option<&[usize]>) -> Result<Vec<ScaleBlock>> {
        let columnwise = direction == Direction::Columnwise;
        let (height, length) = self.scaling.block();
        let (row_step, col_step) = if columnwise { (length, height) } else { (height, length) };
        let (mut blocks, mut padded_start) = (Vec::new(), 0);
        for (group, real) in self.group_rows(sizes)?.into_iter().enumerate() {
            let padded_len = real.len().next_multiple_of(TILE).min(self.padded_rows);
            let len = if columnwise { padded_len } else { real.len() };
            for row in (0..len).step_by(row_step) {
                for col in (0..self.shape.cols).step_by(col_step) {
                    let (line, block) = match direction {
                        _ if self.scaling == Scaling::PerTensor => (0, group),
                        Direction::Rowwise if height > 1 => ((padded_start + row) / height, col / length),
                        Direction::Rowwise => (real.start + row, col / length),
                        Direction::Columnwise => (col / height, (padded_start + row) / length),
                    };
                    let rows = real.start + row..real.start + len.min(row + row_step);
                    blocks.push(ScaleBlock {
                        group,
                        real_rows: rows.start.min(real.end)..rows.end.min(real.end),
                        rows,
                        cols: col..self.shape.cols.min(col + col_step),
                        scale: self.scale_place(direction, line, block),
                        shift: if columnwise { padded_start as isize - real.start as isize } else { 0 },
                        transposed: columnwise && !self.scaling.is_mxfp8(),
                    });
                }
            }
            padded_start += padded_len;
        }
        Ok(blocks)
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} with {:?} scales", self.shape, self.scaling)?;
        match self.grouping {
            Grouping::Whole => Ok(()),
            Grouping::Stacked(count) => write!(f, ", in a stack of {count}"),
            Grouping::Routed(count) => write!(f, ", in {count} routed groups"),
        }
    }
}
