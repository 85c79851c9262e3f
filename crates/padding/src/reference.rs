//! The operations on the CPU. They need no CUDA, and are the specification of the kernels.

use fusewire_core::kernel::group_ranges;
use fusewire_core::{HostTensor, Result, Shaped};

use crate::grouped;
use crate::separate::{self, Resize};

/// [`pad`](crate::pad) on the CPU. A list is this for each of its tensors.
pub fn pad(x: &HostTensor, out: &mut HostTensor) -> Result<()> {
    separate::check(Resize::Pad, None, x.shape(), out.shape())?;
    let (rows, padded_rows) = (x.shape().rows, out.shape().rows);
    out.row_bytes_mut(0..rows).copy_from_slice(x.bytes());
    out.row_bytes_mut(rows..padded_rows).fill(0);
    Ok(())
}

/// [`unpad`](crate::unpad) on the CPU. A list is this for each of its tensors.
pub fn unpad(x: &HostTensor, out: &mut HostTensor) -> Result<()> {
    separate::check(Resize::Unpad, None, x.shape(), out.shape())?;
    let rows = out.shape().rows;
    out.row_bytes_mut(0..rows).copy_from_slice(x.row_bytes(0..rows));
    Ok(())
}

/// [`pad_groups`](crate::pad_groups) on the CPU. It returns the padded sizes.
pub fn pad_groups(
    x: &HostTensor,
    sizes: &[usize],
    multiple: usize,
    out: &mut HostTensor,
) -> Result<Vec<usize>> {
    grouped::check(x.shape(), sizes.len(), multiple, ("out", out.shape()))?;
    let (mut padded_sizes, mut start) = (Vec::new(), 0);
    for rows in group_ranges(sizes, x.shape().rows)? {
        let (end, padded_end) = (start + rows.len(), start + rows.len().next_multiple_of(multiple));
        out.row_bytes_mut(start..end).copy_from_slice(x.row_bytes(rows));
        out.row_bytes_mut(end..padded_end).fill(0);
        padded_sizes.push(padded_end - start);
        start = padded_end;
    }
    Ok(padded_sizes)
}

/// [`unpad_groups`](crate::unpad_groups) on the CPU.
pub fn unpad_groups(x: &HostTensor, sizes: &[usize], multiple: usize, out: &mut HostTensor) -> Result<()> {
    grouped::check(out.shape(), sizes.len(), multiple, ("x", x.shape()))?;
    let mut start = 0;
    for rows in group_ranges(sizes, out.shape().rows)? {
        let len = rows.len();
        out.row_bytes_mut(rows).copy_from_slice(x.row_bytes(start..start + len));
        start += len.next_multiple_of(multiple);
    }
    Ok(())
}

/// [`zero_spare_rows`](crate::zero_spare_rows) on the CPU.
pub fn zero_spare_rows(sizes: &[usize], out: &mut HostTensor) -> Result<()> {
    let rows = out.shape().rows;
    let end = group_ranges(sizes, rows)?.last().map_or(0, |group| group.end);
    out.row_bytes_mut(end..rows).fill(0);
    Ok(())
}
