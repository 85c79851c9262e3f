//! What a family crate needs to describe, load and launch its kernels.
//!
//! An operation checks its shapes, opens a [`Call`], binds its arguments to get their addresses, picks a
//! [`Kernel`] variant, loads it and launches it.

mod call;
mod chunk;
mod clear;
pub(crate) mod column_sums;
mod coverage;
mod dependent;
mod device;
mod lookup;
mod parallel;
mod program;
mod records;
mod scope;
mod tiling;
mod tma;

pub use call::{Call, warm_up};
pub use chunk::Chunking;
pub use clear::Clear;
pub use column_sums::{ColumnSums, Summands};
pub use coverage::{Coverage, cover_pairs};
pub use dependent::with_dependent_launches;
pub use device::Device;
pub use lookup::Work;
pub use parallel::warm_up_in_parallel;
pub use program::{Block, Function, Kernel, Program};
pub use records::{GroupsRecord, Matrix, QuantizedRecord, ScalesRecord, Side, Table};
pub use tiling::{TILE, TILE_THREADS, Tiling};
pub use tma::TensorMap;

pub use crate::groups::group_ranges;
pub use crate::mirror::{Field, Mirror};
pub use crate::nonlinearity::{ClampRecord, activation_name};
pub use crate::quantized::PreparedDequantize;
pub use crate::stored::{StoredRecord, StoredScalesRecord};
