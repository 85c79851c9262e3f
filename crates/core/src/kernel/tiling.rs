//! How a matrix or a buffer of groups is cut into tiles. The device twin is `tiling.cuh`.

use bytemuck::{Pod, Zeroable};

use super::{Device, GroupsRecord, Matrix, Work};
use crate::mirror;

/// The side of a tile, in elements.
pub const TILE: usize = 128;
/// The threads that share a tile, each with 8 x 8 elements.
pub const TILE_THREADS: u32 = 256;

/// `Tiling` in `tiling.cuh`. Tiles restart at each group, so none spans two.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Tiling {
    /// The routing. Where groups are equal, only its count and rows are set.
    pub groups: GroupsRecord,
    /// The rows of each group, where they are equal.
    pub group_rows: u32,
    /// The columns of the matrix.
    pub cols: u32,
    /// Rows of tiles, for the worst routing.
    pub row_tiles: u32,
    /// Columns of tiles.
    pub col_tiles: u32,
}

mirror!(Tiling { groups, group_rows, cols, row_tiles, col_tiles });

impl Tiling {
    /// The tiles of one `rows` x `cols` matrix.
    pub fn whole(rows: usize, cols: usize) -> Self {
        Self {
            groups: GroupsRecord { count: 1, rows: rows as u32, ..GroupsRecord::default() },
            group_rows: rows as u32,
            cols: cols as u32,
            row_tiles: rows.div_ceil(TILE) as u32,
            col_tiles: cols.div_ceil(TILE) as u32,
        }
    }

    /// The number of tiles, for the worst routing.
    pub fn tiles(&self) -> u64 {
        u64::from(self.row_tiles) * u64::from(self.col_tiles)
    }

    /// The size of the grid. Unless the groups are routed, each tile has a block.
    pub fn blocks(&self, device: &Device) -> u64 {
        if self.groups.offsets == 0 {
            return self.tiles();
        }
        let unpadded = Self::whole(self.groups.rows as usize, self.cols as usize).tiles();
        Work { groups: self.groups.count, unpadded, most: self.tiles() }.blocks(device)
    }
}

impl Matrix {
    /// Whether each thread of a tile can load the 8 elements that it has of a row as vectors.
    pub fn has_whole_lines(&self) -> bool {
        self.is_aligned(16) && self.cols.is_multiple_of(8)
    }
}
