//! A cudarc slice whose memory may be another's to free.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, CudaViewMut};

use crate::BufferMut;

/// The memory of a descriptor that can be made from raw parts, such as [`Groups`](crate::Groups).
#[derive(Debug)]
pub struct Held<T> {
    slice: ManuallyDrop<CudaSlice<T>>,
    is_foreign: bool,
}

impl<T> Held<T> {
    /// Uses `len` elements that it will not free. This makes no driver call unless cudarc tracks events.
    ///
    /// # Safety
    /// They must stay readable and writable in the stream's context for as long as they are in use.
    pub unsafe fn foreign(stream: &Arc<CudaStream>, address: u64, len: usize) -> Self {
        // SAFETY: the caller vouches for the memory, and the drop keeps cudarc from freeing it.
        let slice = unsafe { stream.upgrade_device_ptr(address, len) };
        Self { slice: ManuallyDrop::new(slice), is_foreign: true }
    }

    /// Lends it to cudarc, to be written.
    pub fn as_view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.slice.as_view_mut()
    }

    /// Lends it as an output.
    pub fn buffer_mut(&mut self) -> BufferMut<'_, T> {
        BufferMut::from(&mut *self.slice)
    }
}

impl<T> From<CudaSlice<T>> for Held<T> {
    fn from(slice: CudaSlice<T>) -> Self {
        Self { slice: ManuallyDrop::new(slice), is_foreign: false }
    }
}

impl<T> Deref for Held<T> {
    type Target = CudaSlice<T>;

    fn deref(&self) -> &CudaSlice<T> {
        &self.slice
    }
}

impl<T> Drop for Held<T> {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let slice = unsafe { ManuallyDrop::take(&mut self.slice) };
        if self.is_foreign {
            slice.leak();
        }
    }
}
