//! Inputs at unaligned addresses.

use anyhow::Result;
use fusewire_core::cudarc::driver::{CudaSlice, DevicePtr};
use fusewire_core::{Shaped, Tensor};

use super::{Input, Stream};

/// A copy of a matrix that starts some elements into its allocation.
pub struct Shifted {
    tensor: Tensor<'static>,
    _bytes: CudaSlice<u8>,
}

impl Shifted {
    pub fn pair(stream: &Stream, [first, second]: &[Input; 2], elements: usize) -> Result<[Self; 2]> {
        Ok([Self::new(stream, first, elements)?, Self::new(stream, second, elements)?])
    }

    fn new(stream: &Stream, input: &Input, elements: usize) -> Result<Self> {
        let (shape, offset) = (input.shape(), input.shape().dtype.bytes(elements));
        let mut bytes = stream.alloc_zeros::<u8>(offset + input.bytes().len())?;
        stream.memcpy_dtod(input.bytes(), &mut bytes.slice_mut(offset..))?;
        let address = bytes.device_ptr(stream).0 + offset as u64;
        // SAFETY: the allocation holds the matrix, and `view` lends it for no longer than that lives. A job has one stream.
        Ok(Self { tensor: unsafe { Tensor::from_raw(address, shape, shape.cols) }?, _bytes: bytes })
    }

    pub fn view(&self) -> Tensor<'_> {
        self.tensor
    }
}
