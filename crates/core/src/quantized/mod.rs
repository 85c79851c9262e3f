//! Quantized tensors: what a cast writes and a GEMM reads.

mod dequantize;
mod dequantize_stored;
mod layout;
mod swizzle;
mod tiling;

use std::sync::Arc;

use cudarc::driver::CudaStream;

pub use dequantize::{Dequantize, PreparedDequantize, dequantize, dequantize_as_stored};
pub use layout::{Direction, Grouping, LAYOUT_FORMAT, Layout, ScaleBlock, Scaling};
pub use swizzle::{reference, swizzle_scales, unswizzle_scales};

use crate::jit::Unit;
use crate::kernel::{Call, Coverage, Matrix, QuantizedRecord, ScalesRecord, Side};
use crate::{
    DeviceTensor, Error, HostTensor, Result, Rule, Shape, Shaped, Tensor, TensorMut, View, ViewMut, ensure,
};

/// The buffers of one direction of a quantized tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Part<T> {
    /// The codes.
    pub data: T,
    /// What a code is multiplied by to give its value. Only a per-tensor scale may be left out.
    pub scale_inv: Option<T>,
    /// NVFP4's amaxes, which its scales are relative to.
    pub amax: Option<T>,
}

impl<T> Part<T> {
    /// Codes with no scale, which is 1.
    pub fn new(data: T) -> Self {
        Self { data, scale_inv: None, amax: None }
    }

    /// Adds the scales. They may not have a row stride.
    pub fn with_scale_inv(self, scale_inv: T) -> Self {
        Self { scale_inv: Some(scale_inv), ..self }
    }

    /// Adds NVFP4's amaxes.
    pub fn with_amax(self, amax: T) -> Self {
        Self { amax: Some(amax), ..self }
    }

    fn as_ref(&self) -> Part<&T> {
        Part { data: &self.data, scale_inv: self.scale_inv.as_ref(), amax: self.amax.as_ref() }
    }

    fn as_mut(&mut self) -> Part<&mut T> {
        Part { data: &mut self.data, scale_inv: self.scale_inv.as_mut(), amax: self.amax.as_mut() }
    }

    fn map<U>(self, mut convert: impl FnMut(T) -> U) -> Part<U> {
        Part {
            data: convert(self.data),
            scale_inv: self.scale_inv.map(&mut convert),
            amax: self.amax.map(convert),
        }
    }

    fn try_map<U>(self, convert: impl FnMut(T) -> Result<U>) -> Result<Part<U>> {
        let Part { data, scale_inv, amax } = self.map(convert);
        Ok(Part { data: data?, scale_inv: scale_inv.transpose()?, amax: amax.transpose()? })
    }
}

/// A quantized matrix, stored rowwise, columnwise or both.
///
/// `T` is what holds its buffers: [`TensorMut`] for an output, [`Tensor`] for an input, [`DeviceTensor`] to own
/// them, or [`HostTensor`] for the CPU references.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantized<T> {
    layout: Layout,
    parts: [Option<Part<T>>; 2],
}

impl<T: Shaped> Quantized<T> {
    /// A tensor with no buffers yet.
    pub fn new(layout: Layout) -> Self {
        Self { layout, parts: [None, None] }
    }

    /// Adds the buffers of one direction, in the shapes that the layout gives.
    pub fn with(mut self, direction: Direction, part: Part<T>) -> Result<Self> {
        let (layout, scaling) = (self.layout, self.layout.scaling());
        part.data.shape().must_be("data", layout.data_shape(direction))?;
        match &part.scale_inv {
            Some(scales) => scales.shape().must_be("scale_inv", layout.scale_shape(direction))?,
            None => ensure!(
                scaling == Scaling::PerTensor,
                Value,
                "scale_inv",
                "is missing, but {scaling:?} needs it"
            ),
        }
        match (&part.amax, layout.amax_shape()) {
            (Some(amax), Some(wanted)) => amax.shape().must_be("amax", wanted)?,
            (amax, wanted) => ensure!(
                amax.is_none() && wanted.is_none(),
                Value,
                "amax",
                "goes with NVFP4 and nothing else, but this is {scaling:?}"
            ),
        }
        self.parts[direction as usize] = Some(part);
        Ok(self)
    }

    /// A tensor whose buffers for `directions` come from `make`, which is given their shapes.
    pub fn from_fn(
        layout: Layout,
        directions: &[Direction],
        mut make: impl FnMut(Shape) -> Result<T>,
    ) -> Result<Self> {
        directions.iter().try_fold(Self::new(layout), |tensor, &direction| {
            let (data, scale_inv) = (layout.data_shape(direction), Some(layout.scale_shape(direction)));
            tensor.with(direction, Part { data, scale_inv, amax: layout.amax_shape() }.try_map(&mut make)?)
        })
    }

    /// Its layout.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The buffers of one direction, if it has them.
    pub fn part(&self, direction: Direction) -> Option<&Part<T>> {
        self.parts[direction as usize].as_ref()
    }

    /// Like [`part`](Self::part), for a direction that the operation on `argument` cannot do without.
    #[doc(hidden)]
    pub fn required(&self, argument: &'static str, direction: Direction) -> Result<&Part<T>> {
        let missing = || Error::invalid(argument, Rule::Value, format!("has no {direction:?} data"));
        self.part(direction).ok_or_else(missing)
    }

    /// The same tensor with every buffer passed through `convert`, which must keep its shape.
    pub fn try_map<'a, U: Shaped>(
        &'a self,
        mut convert: impl FnMut(&'a T) -> Result<U>,
    ) -> Result<Quantized<U>> {
        Direction::BOTH.iter().try_fold(Quantized::new(self.layout), |tensor, &direction| {
            let Some(part) = self.part(direction) else { return Ok(tensor) };
            tensor.with(direction, part.as_ref().try_map(&mut convert)?)
        })
    }
}

impl<T: View> Quantized<T> {
    /// Lends it as an input.
    pub fn view<'a>(&'a self) -> Quantized<Tensor<'a>> {
        let lend = |part: &'a Part<T>| part.as_ref().map(T::view);
        Quantized { layout: self.layout, parts: self.parts.each_ref().map(|part| part.as_ref().map(lend)) }
    }
}

impl<T: ViewMut> Quantized<T> {
    /// Lends it as an output.
    pub fn view_mut<'a>(&'a mut self) -> Quantized<TensorMut<'a>> {
        let lend = |part: &'a mut Part<T>| part.as_mut().map(T::view_mut);
        Quantized { layout: self.layout, parts: self.parts.each_mut().map(|part| part.as_mut().map(lend)) }
    }
}

impl Quantized<HostTensor> {
    /// For the CPU references, which write elements and keep the shapes.
    #[doc(hidden)]
    pub fn part_mut(&mut self, direction: Direction) -> Option<&mut Part<HostTensor>> {
        self.parts[direction as usize].as_mut()
    }
}

impl Quantized<DeviceTensor> {
    /// Allocates the buffers for `directions`.
    pub fn zeros(stream: &Arc<CudaStream>, layout: Layout, directions: &[Direction]) -> Result<Self> {
        Self::from_fn(layout, directions, |shape| DeviceTensor::zeros(stream, shape))
    }

    /// Copies it to the host, once the work on `stream` is done.
    pub fn download(&self, stream: &Arc<CudaStream>) -> Result<Quantized<HostTensor>> {
        self.try_map(|tensor| tensor.download(stream))
    }
}

impl<'a> Call<'a> {
    /// Binds one direction of a quantized input.
    pub fn read_side(
        &mut self,
        argument: &'static str,
        tensor: &Quantized<Tensor<'a>>,
        direction: Direction,
    ) -> Result<Side> {
        let part = tensor.required(argument, direction)?;
        side(&tensor.layout, direction, part.try_map(|buffer| self.read(argument, buffer))?)
    }

    /// Binds a quantized output.
    pub fn write_quantized(
        &mut self,
        argument: &'static str,
        tensor: Quantized<TensorMut<'a>>,
    ) -> Result<QuantizedRecord> {
        let mut record = QuantizedRecord::default();
        for (&direction, part) in Direction::BOTH.iter().zip(tensor.parts) {
            let Some(part) = part else { continue };
            record.sides[direction as usize] =
                side(&tensor.layout, direction, part.try_map(|buffer| self.write(argument, buffer))?)?;
        }
        Ok(record)
    }
}

fn side(layout: &Layout, direction: Direction, Part { data, scale_inv, amax }: Part<Matrix>) -> Result<Side> {
    let scales = scale_inv.map_or(Ok(layout.scales(direction)), |scales| {
        scales_record("scale_inv", layout, direction, scales)
    })?;
    Ok(Side { data, scales, amax: amax.map_or(0, |amax| amax.address) })
}

fn scales_record(
    argument: &'static str,
    layout: &Layout,
    direction: Direction,
    scales: Matrix,
) -> Result<ScalesRecord> {
    let (pitch, dense) = (scales.pitch, layout.scale_shape(direction).row_bytes() as u64);
    ensure!(pitch == dense, Shape, argument, "has rows {pitch} bytes apart, but must be dense: {dense}");
    Ok(ScalesRecord { address: scales.address, ..layout.scales(direction) })
}

pub(crate) fn catalogue(coverage: Coverage) -> Vec<Unit> {
    [dequantize::catalogue(coverage), dequantize_stored::catalogue(coverage), swizzle::catalogue(coverage)]
        .concat()
}
