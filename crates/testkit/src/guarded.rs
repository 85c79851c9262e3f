//! Device tensors with poison around them and between their rows.

use std::sync::Arc;

use fusewire_core::cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop,
};
use fusewire_core::{
    Buffer, BufferMut, DType, Direction, HostTensor, Layout, Quantized, Shape, Shaped, Tensor, TensorMut,
};

use crate::data::{POISON, poison};

const GUARD: usize = 1024;

/// How a tensor lies in its buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Dense, at an aligned address.
    Dense,
    /// Aligned rows with gaps between them.
    Strided,
    /// Starting at element 1, with a gap of 3 elements.
    Shifted,
    /// Dense, starting at element 1. It differs from `Shifted` only to a kernel that joins rows.
    Offset,
}

impl Placement {
    /// Those that every family is run on.
    pub const ALL: [Self; 3] = [Self::Dense, Self::Strided, Self::Shifted];
}

/// A device tensor that notices writes outside itself. Reads outside it meet NaN.
#[derive(Debug)]
pub struct Guarded {
    bytes: CudaSlice<u8>,
    shape: Shape,
    start: usize,
    pitch: usize,
}

impl Guarded {
    /// Uploads `host`.
    pub fn new(stream: &Arc<CudaStream>, host: &HostTensor, placement: Placement) -> Self {
        let shape = host.shape();
        let (row, element) = (shape.row_bytes(), shape.dtype.bytes(1));
        let (start, pitch) = match placement {
            Placement::Dense => (GUARD, row),
            Placement::Strided => (GUARD + 16, row.next_multiple_of(16) + 48),
            Placement::Shifted => (GUARD + element, row + 3 * element),
            Placement::Offset => (GUARD + element, row),
        };
        let mut image = vec![POISON; start + shape.rows * pitch + GUARD];
        for index in 0..shape.rows {
            image[start + index * pitch..][..row].copy_from_slice(host.row_bytes(index..index + 1));
        }
        Self { bytes: stream.clone_htod(&image).unwrap(), shape, start, pitch }
    }

    /// An output that is poison inside too.
    pub fn poisoned(stream: &Arc<CudaStream>, shape: Shape, placement: Placement) -> Self {
        Self::new(stream, &poison(shape), placement)
    }

    /// A row of F32 values, to be used as a [`Buffer`].
    pub fn floats(stream: &Arc<CudaStream>, values: &[f32]) -> Self {
        Self::new(stream, &HostTensor::from_slice(values, 1, values.len()).unwrap(), Placement::Strided)
    }

    /// A workspace of `len` bytes of poison, 16 bytes past an aligned address.
    pub fn bytes(stream: &Arc<CudaStream>, len: usize) -> Self {
        Self::poisoned(stream, Shape::new(DType::E4M3, 1, len), Placement::Strided)
    }

    /// The bytes of its first row.
    pub fn bytes_view(&self) -> CudaView<'_, u8> {
        self.bytes.slice(self.start..self.start + self.shape.row_bytes())
    }

    /// The same, to be written.
    pub fn bytes_mut(&mut self) -> CudaViewMut<'_, u8> {
        self.bytes.slice_mut(self.start..self.start + self.shape.row_bytes())
    }

    /// Lends it as an input.
    pub fn view(&self) -> Tensor<'_> {
        Tensor::from_buffer(Buffer::<f32>::from(self), self.shape, self.stride()).unwrap()
    }

    /// Lends it as an output.
    pub fn view_mut(&mut self) -> TensorMut<'_> {
        let (shape, stride) = (self.shape, self.stride());
        TensorMut::from_buffer(BufferMut::<f32>::from(self), shape, stride).unwrap()
    }

    /// Its contents, after checking that everything around them is still poison.
    pub fn download(&self) -> HostTensor {
        let mut image = self.bytes.stream().clone_dtoh(&self.bytes).unwrap();
        self.bytes.stream().synchronize().unwrap();
        let mut host = HostTensor::zeros(self.shape);
        for index in 0..self.shape.rows {
            let row = &mut image[self.start + index * self.pitch..][..self.shape.row_bytes()];
            host.row_bytes_mut(index..index + 1).copy_from_slice(row);
            row.fill(POISON);
        }
        if let Some(byte) = image.iter().position(|&byte| byte != POISON) {
            let offset = byte as isize - self.start as isize;
            panic!("byte {offset} was written, outside {} with a pitch of {}", self.shape, self.pitch);
        }
        host
    }

    /// Its values, row after row.
    pub fn values(&self) -> Vec<f32> {
        self.download().values().collect()
    }

    fn stride(&self) -> usize {
        self.pitch * 8 / self.shape.dtype.bits()
    }
}

impl DeviceSlice<f32> for Guarded {
    fn len(&self) -> usize {
        (self.shape.rows.saturating_sub(1) * self.pitch + self.shape.row_bytes()).div_ceil(4)
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.bytes.stream()
    }
}

impl DevicePtr<f32> for Guarded {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        let (address, guard) = self.bytes.device_ptr(stream);
        (address + self.start as u64, guard)
    }
}

impl DevicePtrMut<f32> for Guarded {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        let (address, guard) = self.bytes.device_ptr_mut(stream);
        (address + self.start as u64, guard)
    }
}

/// A quantized tensor of [`Guarded`] buffers.
#[derive(Debug)]
pub struct GuardedQuantized {
    layout: Layout,
    directions: Vec<Direction>,
    /// In the order that [`Quantized::from_fn`] asks for them.
    buffers: Vec<Guarded>,
}

impl GuardedQuantized {
    /// Uploads `host`. The placement is that of the data; scales are always dense.
    pub fn new(stream: &Arc<CudaStream>, host: &Quantized<HostTensor>, placement: Placement) -> Self {
        let (mut directions, mut buffers) = (Vec::new(), Vec::new());
        for &direction in Direction::BOTH {
            let Some(part) = host.part(direction) else { continue };
            directions.push(direction);
            buffers.push(Guarded::new(stream, &part.data, placement));
            buffers.extend(
                part.scale_inv
                    .iter()
                    .chain(&part.amax)
                    .map(|small| Guarded::new(stream, small, Placement::Dense)),
            );
        }
        Self { layout: host.layout(), directions, buffers }
    }

    /// Lends it as an input.
    pub fn view(&self) -> Quantized<Tensor<'_>> {
        assemble(self.layout, &self.directions, self.buffers.iter().map(Guarded::view))
    }

    /// Lends it as an output.
    pub fn view_mut(&mut self) -> Quantized<TensorMut<'_>> {
        assemble(self.layout, &self.directions, self.buffers.iter_mut().map(Guarded::view_mut))
    }

    /// Its contents, after checking the guards.
    pub fn download(&self) -> Quantized<HostTensor> {
        assemble(self.layout, &self.directions, self.buffers.iter().map(Guarded::download))
    }
}

fn assemble<T: Shaped>(
    layout: Layout,
    directions: &[Direction],
    mut buffers: impl Iterator<Item = T>,
) -> Quantized<T> {
    Quantized::from_fn(layout, directions, |_| Ok(buffers.next().unwrap())).unwrap()
}
