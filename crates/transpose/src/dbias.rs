//! The bias gradient of a cast: column sums for each row of tiles, and a second kernel that adds them up.

use std::sync::Arc;

use fusewire_core::cudarc::driver::{CudaSlice, CudaStream};
use fusewire_core::kernel::{Call, ColumnSums, Matrix, Summands, Tiling};
use fusewire_core::{Buffer, BufferMut, DType, Layout, Result, Shape, TensorMut};

use crate::config::Params;

/// The F32 elements of workspace that a bias gradient needs, for an output with this layout.
pub fn dbias_workspace_len(layout: &Layout) -> usize {
    len(&Tiling::whole(layout.padded_rows(), layout.shape().cols))
}

/// Allocates [`dbias_workspace_len`] elements. A workspace carries nothing from one call to the next.
pub fn dbias_workspace(stream: &Arc<CudaStream>, layout: &Layout) -> Result<CudaSlice<f32>> {
    Ok(stream.alloc_zeros(dbias_workspace_len(layout).max(1))?)
}

fn len(tiling: &Tiling) -> usize {
    tiling.row_tiles as usize * tiling.cols as usize
}

#[derive(Debug)]
pub(crate) struct Dbias<'a> {
    pub out: TensorMut<'a>,
    pub workspace: BufferMut<'a, f32>,
}

impl<'a> Dbias<'a> {
    /// Points `cast`, whose tiling is set, at the workspace. Returns the launch that finishes its partial sums.
    pub fn bind(
        self,
        call: &mut Call<'a>,
        cast: &mut Params,
        noop: Option<Buffer<'a, f32>>,
    ) -> Result<ColumnSums> {
        let Tiling { groups, row_tiles, cols, .. } = cast.tiling;
        cast.partial_sums = call.write_buffer("workspace", self.workspace, len(&cast.tiling))?;
        let sums = Matrix { address: cast.partial_sums, pitch: 4 * u64::from(cols), rows: row_tiles, cols };
        let summands =
            if groups.offsets == 0 { Summands::Equal(sums) } else { Summands::RoutedTiles(sums, groups) };
        let noop = noop.map_or(Ok(0), |flag| call.read_buffer("noop", flag, 1))?;
        ColumnSums::new(
            call,
            summands,
            Shape::new(DType::F32, groups.count as usize, cols as usize),
            self.out,
            noop,
        )
    }
}
