//! Row groups whose sizes live on the device. The device twin is `groups.cuh`.

use std::{ops::Range, sync::Arc};

use cudarc::driver::{CudaSlice, CudaStream, CudaViewMut};

use crate::uses::{Uses, join};
use crate::{BufferMut, Held, MAX_EXTENT, Result, ensure};

/// Splits the rows of a buffer into consecutive groups, one per expert.
///
/// Group `g` is rows `offsets[g]..offsets[g + 1]`. The offsets are on the device and the host never reads them,
/// so a kernel may compute them, and a captured graph follows them when they change. Groups may be empty and
/// need no alignment. Rows outside every group are spare: they affect nothing and are never written.
///
/// Kernels do not trust the offsets. They raise each to the largest before it, clamp it to the buffer, and if
/// that changed any, set a flag that stays set until [`take_fault`](Self::take_fault).
#[derive(Debug)]
pub struct Groups {
    offsets: Held<i32>,
    pub(crate) fault: Held<u32>,
    expected_rows: Option<usize>,
}

impl Groups {
    /// Uploads groups of `sizes` rows, starting at row 0.
    pub fn from_sizes(stream: &Arc<CudaStream>, sizes: &[usize]) -> Result<Self> {
        Self::from_offsets(stream.clone_htod(&offsets_of(sizes)?)?)
    }

    /// Takes over offsets that are on the device already: one more than there are groups.
    pub fn from_offsets(offsets: CudaSlice<i32>) -> Result<Self> {
        let fault = offsets.stream().alloc_zeros(1)?;
        Self::new(offsets.into(), fault.into())
    }

    /// Uses `len` offsets that cudarc does not own.
    ///
    /// # Safety
    /// They must stay readable and writable in the stream's context for as long as the groups are in use.
    pub unsafe fn from_raw(stream: &Arc<CudaStream>, address: u64, len: usize) -> Result<Self> {
        // SAFETY: the caller's promise.
        Self::new(unsafe { Held::foreign(stream, address, len) }, stream.alloc_zeros(1)?.into())
    }

    /// As [`from_raw`](Self::from_raw), with the caller's own flag too, so that nothing is allocated. The flag is a
    /// `u32`, which kernels only ever set to 1: it needs a first value only if it will be read.
    ///
    /// # Safety
    /// The offsets and the flag must stay readable and writable in the stream's context for as long as the groups are
    /// in use.
    pub unsafe fn from_raw_parts(
        stream: &Arc<CudaStream>,
        offsets: u64,
        len: usize,
        fault: u64,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::new(Held::foreign(stream, offsets, len), Held::foreign(stream, fault, 1)) }
    }

    fn new(offsets: Held<i32>, fault: Held<u32>) -> Result<Self> {
        let len = offsets.len();
        ensure!(len > 0, Shape, "offsets", "is empty, but G groups need G + 1 offsets");
        ensure!(len <= MAX_EXTENT, Limit, "offsets", "has {len} entries, but the limit is {MAX_EXTENT}");
        Ok(Self { offsets, fault, expected_rows: None })
    }

    /// Says how many rows the groups usually cover in all, when that is far fewer than the buffer holds. It
    /// steers the choice of kernel and never changes a result's correctness.
    pub fn expecting_rows(self, rows: usize) -> Self {
        Self { expected_rows: Some(rows), ..self }
    }

    /// The hint given to [`expecting_rows`](Self::expecting_rows).
    pub fn expected_rows(&self) -> Option<usize> {
        self.expected_rows
    }

    /// The number of groups.
    pub fn count(&self) -> usize {
        self.offsets().len() - 1
    }

    /// The offsets.
    pub fn offsets(&self) -> &CudaSlice<i32> {
        &self.offsets
    }

    /// The offsets, for a copy or a kernel to overwrite.
    pub fn offsets_mut(&mut self) -> CudaViewMut<'_, i32> {
        self.offsets.as_view_mut()
    }

    pub(crate) fn offsets_and_fault(&mut self) -> (BufferMut<'_, i32>, &CudaSlice<u32>) {
        (self.offsets.buffer_mut(), &self.fault)
    }

    /// Replaces the offsets in place, so that a captured graph sees the new ones.
    pub fn set_sizes(&mut self, stream: &Arc<CudaStream>, sizes: &[usize]) -> Result<()> {
        let count = self.count();
        ensure!(
            sizes.len() == count,
            Shape,
            "sizes",
            "has {} entries, but there are {count} groups",
            sizes.len()
        );
        let _uses = Uses::of(stream, "groups", self.offsets().stream())?;
        Ok(stream.memcpy_htod(&offsets_of(sizes)?, &mut self.offsets_mut())?)
    }

    /// Waits for `stream`, returns whether a kernel met bad offsets or row indices, and clears the flag. With
    /// cudarc's event tracking on, it also waits for the kernels on other streams.
    pub fn take_fault(&mut self, stream: &Arc<CudaStream>) -> Result<bool> {
        // Kernels on any stream raise the flag through a shared borrow, and its home waits for each of them.
        if self.fault.context().is_event_tracking() {
            join(stream, self.fault.stream())?;
        }
        let raised = stream.clone_dtoh(&*self.fault)?;
        stream.memset_zeros(&mut self.fault.as_view_mut())?;
        stream.synchronize()?;
        Ok(raised[0] != 0)
    }
}

fn offsets_of(sizes: &[usize]) -> Result<Vec<i32>> {
    let ends = group_ranges(sizes, MAX_EXTENT)?.into_iter().map(|rows| rows.end as i32);
    Ok(std::iter::once(0).chain(ends).collect())
}

/// The rows of each group of `sizes`, which must fit in a buffer of `rows`.
pub fn group_ranges(sizes: &[usize], rows: usize) -> Result<Vec<Range<usize>>> {
    let total: u128 = sizes.iter().map(|&size| size as u128).sum();
    ensure!(total <= rows as u128, Shape, "sizes", "add up to {total} rows, but at most {rows} fit");
    let ranges = sizes.iter().scan(0, |end, size| {
        *end += size;
        Some(*end - size..*end)
    });
    Ok(ranges.collect())
}

/// The rows that `groups` groups of `rows` rows in all can take, whatever the routing, once each is padded to a
/// multiple of `multiple`.
pub fn padded_capacity(rows: usize, groups: usize, multiple: usize) -> Result<usize> {
    ensure!(multiple > 0, Value, "multiple", "is 0, but must be at least 1");
    ensure!(multiple <= MAX_EXTENT, Limit, "multiple", "is {multiple}, but the limit is {MAX_EXTENT}");
    // At worst, every group that has a row at all ends one row past a multiple.
    let (used, step) = (groups.min(rows) as u128, multiple as u128);
    let capacity = if used == 0 { 0 } else { (rows as u128 + used * (step - 1)) / step * step };
    ensure!(
        capacity <= MAX_EXTENT as u128,
        Limit,
        "groups",
        "can take {capacity} rows when {groups} of them pad {rows} rows to multiples of {multiple}, \
         but the limit is {MAX_EXTENT}"
    );
    Ok(capacity as usize)
}
