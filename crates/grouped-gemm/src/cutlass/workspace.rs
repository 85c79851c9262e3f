//! The workspace, which holds each group's extents, addresses and strides, and CUTLASS's TMA descriptors.

use std::sync::Arc;

use fusewire_core::cudarc::driver::{CudaSlice, CudaStream};
use fusewire_core::{Device, MAX_EXTENT, Result, ensure};

use super::linked;

/// The bytes of workspace that [`GroupedGemm::cutlass`](crate::GroupedGemm::cutlass) needs for up to `groups` groups,
/// whatever the pass, the types and the shapes. It is an error if CUTLASS was not built for `device`.
pub fn cutlass_workspace_len(device: &Device, groups: usize) -> Result<usize> {
    ensure!(groups < MAX_EXTENT, Limit, "groups", "are {groups}, but the limit is {MAX_EXTENT}");
    let each = linked::for_arch(device.arch)?
        .map(|linked| (linked.entry.workspace_bytes)(groups as u32, device.multiprocessors as u32));
    Ok(each.fold(0, u64::max) as usize)
}

/// Allocates [`cutlass_workspace_len`] bytes. A workspace carries nothing from one call to the next.
pub fn cutlass_workspace(stream: &Arc<CudaStream>, groups: usize) -> Result<CudaSlice<u8>> {
    Ok(stream.alloc_zeros(cutlass_workspace_len(&Device::of(stream.context())?, groups)?)?)
}
