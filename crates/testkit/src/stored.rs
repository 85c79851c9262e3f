//! Weights quantized as the makers of checkpoints do it, and their guarded copies on the device.

use std::ops::Range;
use std::sync::Arc;

use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::reference::amax;
use fusewire_core::{DType, HostTensor, Shape, Shaped, StoredWeights, Tensor, WeightFormat};

use crate::{Guarded, Placement};

/// Quantizes each of the `matrices` in `weights` on its own, with scales of `scale_type`. FP8 is E4M3.
pub fn quantize_stored(
    weights: &HostTensor,
    format: WeightFormat,
    matrices: usize,
    scale_type: DType,
) -> StoredWeights<HostTensor> {
    let Shape { rows, cols, .. } = weights.shape();
    let matrix_rows = rows / matrices;
    let (dtype, height, length) = match format {
        WeightFormat::Fp8Tensor => (DType::E4M3, matrix_rows, cols),
        WeightFormat::Fp8Row => (DType::E4M3, 1, cols),
        WeightFormat::Fp8Block => (DType::E4M3, 128, 128),
        WeightFormat::Mxfp4 => (DType::E2M1, 1, 32),
        WeightFormat::Nvfp4 => (DType::E2M1, 1, 16),
        _ => panic!("{format:?} has no quantizer"),
    };
    let mut codes = HostTensor::zeros(Shape::new(dtype, rows, cols));
    let mut scales = HostTensor::zeros(Shape::new(
        scale_type,
        matrices * matrix_rows.div_ceil(height),
        cols.div_ceil(length),
    ));
    let mut tensor_scales = HostTensor::from_fn(Shape::new(DType::F32, matrices, 1), |_, _| 1.0);
    let mut scale_row = 0;
    for (index, matrix) in pieces(0..rows, matrix_rows).enumerate() {
        if format == WeightFormat::Nvfp4 {
            let largest = dtype.largest() * scale_type.largest();
            tensor_scales.set(index, 0, amax(weights.rows(matrix.clone()).values()) / largest);
        }
        let tensor_scale = tensor_scales.get(index, 0);
        for band in pieces(matrix, height) {
            for (scale_col, block) in pieces(0..cols, length).enumerate() {
                let elements = || band.clone().flat_map(|row| block.clone().map(move |col| (row, col)));
                let amax = amax(elements().map(|(row, col)| weights.get(row, col)));
                scales.set(scale_row, scale_col, amax / dtype.largest() / tensor_scale);
                let scale = (scales.get(scale_row, scale_col) * tensor_scale).max(f32::MIN_POSITIVE);
                elements().for_each(|(row, col)| codes.set(row, col, weights.get(row, col) / scale));
            }
            scale_row += 1;
        }
    }
    assemble(format, matrices, codes, scales, Some(tensor_scales))
}

fn pieces(all: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    all.clone().step_by(length).map(move |start| start..all.end.min(start + length))
}

fn assemble<T: Shaped>(
    format: WeightFormat,
    matrices: usize,
    codes: T,
    scales: T,
    tensor_scales: Option<T>,
) -> StoredWeights<T> {
    match format {
        WeightFormat::Fp8Tensor => StoredWeights::fp8_tensors(codes, scales),
        WeightFormat::Fp8Row => StoredWeights::fp8_rows(codes, scales),
        WeightFormat::Fp8Block => StoredWeights::fp8_blocks(codes, scales, matrices),
        WeightFormat::Mxfp4 => StoredWeights::mxfp4(codes, scales),
        WeightFormat::Nvfp4 => StoredWeights::nvfp4(codes, scales, tensor_scales.unwrap()),
        _ => panic!("{format:?} has no constructor"),
    }
    .unwrap()
}

/// Stored weights in [`Guarded`] buffers.
#[derive(Debug)]
pub struct GuardedStored {
    format: WeightFormat,
    matrices: usize,
    codes: Guarded,
    scales: Guarded,
    tensor_scales: Option<Guarded>,
}

impl GuardedStored {
    /// Uploads `host`. The placement is that of the codes, and of scales that come in blocks.
    pub fn new(stream: &Arc<CudaStream>, host: &StoredWeights<HostTensor>, placement: Placement) -> Self {
        let is_flat = matches!(host.format(), WeightFormat::Fp8Tensor | WeightFormat::Fp8Row);
        Self {
            format: host.format(),
            matrices: host.matrices(),
            codes: Guarded::new(stream, host.codes(), placement),
            scales: Guarded::new(stream, host.scales(), if is_flat { Placement::Dense } else { placement }),
            tensor_scales: host.tensor_scales().map(|scales| Guarded::new(stream, scales, Placement::Dense)),
        }
    }

    /// Lends it as an input.
    pub fn view(&self) -> StoredWeights<Tensor<'_>> {
        let tensor_scales = self.tensor_scales.as_ref().map(Guarded::view);
        assemble(self.format, self.matrices, self.codes.view(), self.scales.view(), tensor_scales)
    }
}
