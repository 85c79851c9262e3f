//! Matrices that own their device memory, for callers who bring no buffers of their own.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, CudaViewMut};

use crate::uses::Uses;
use crate::{Buffer, BufferMut, HostTensor, Result, Shape, Shaped, Tensor, TensorMut, View, ViewMut};

/// A dense row-major matrix that owns its device memory.
#[derive(Debug)]
pub struct DeviceTensor {
    shape: Shape,
    bytes: CudaSlice<u8>,
}

impl DeviceTensor {
    /// Allocates a matrix of zero bytes.
    pub fn zeros(stream: &Arc<CudaStream>, shape: Shape) -> Result<Self> {
        let len = shape.within_limits("shape")?.rows * shape.row_bytes();
        Ok(Self { shape, bytes: if len == 0 { stream.null()? } else { stream.alloc_zeros(len)? } })
    }

    /// Copies a matrix to the device.
    pub fn upload(stream: &Arc<CudaStream>, host: &HostTensor) -> Result<Self> {
        let mut tensor = Self::zeros(stream, host.shape())?;
        stream.memcpy_htod(host.bytes(), &mut tensor.bytes)?;
        Ok(tensor)
    }

    /// Copies it to the host, once the work on `stream` is done.
    pub fn download(&self, stream: &Arc<CudaStream>) -> Result<HostTensor> {
        let _uses = Uses::of(stream, "tensor", self.bytes.stream())?;
        let bytes = stream.clone_dtoh(&self.bytes)?;
        stream.synchronize()?;
        HostTensor::from_bytes(self.shape, bytes)
    }

    /// Its memory, for use with cudarc.
    pub fn bytes(&self) -> &CudaSlice<u8> {
        &self.bytes
    }

    /// Its memory, for cudarc to write.
    pub fn bytes_mut(&mut self) -> CudaViewMut<'_, u8> {
        self.bytes.as_view_mut()
    }
}

impl Shaped for DeviceTensor {
    fn shape(&self) -> Shape {
        self.shape
    }
}

impl View for DeviceTensor {
    fn view(&self) -> Tensor<'_> {
        Tensor { memory: Buffer::from(&self.bytes).memory, shape: self.shape, pitch: self.shape.row_bytes() }
    }
}

impl ViewMut for DeviceTensor {
    fn view_mut(&mut self) -> TensorMut<'_> {
        let memory = BufferMut::from(&mut self.bytes).memory;
        TensorMut { memory, shape: self.shape, pitch: self.shape.row_bytes() }
    }
}
