//! The MXFP4 cast on the CPU.

use fusewire_core::reference::{amax_or_nan, mxfp8_scale};
use fusewire_core::{DType, HostTensor, Result, Shaped, StoredWeights};

use crate::Mxfp4Cast;
use crate::mxfp4::BLOCK;

/// [`Mxfp4Cast`]. Its scales follow the rule of MXFP8.
pub fn mxfp4_cast(x: &HostTensor) -> Result<StoredWeights<HostTensor>> {
    let shape = x.shape();
    shape.must_hold("x", DType::WIDE)?;
    let [mut codes, mut scales] = Mxfp4Cast::output_shapes(shape).map(HostTensor::zeros);
    for row in 0..shape.rows {
        for block in 0..shape.cols.div_ceil(BLOCK) {
            let cols = block * BLOCK..shape.cols.min((block + 1) * BLOCK);
            let (code, multiplier) =
                mxfp8_scale(amax_or_nan(cols.clone().map(|col| x.get(row, col))), DType::E2M1);
            scales.set_code(row, block, code);
            cols.for_each(|col| codes.set(row, col, x.get(row, col) * multiplier));
        }
    }
    StoredWeights::mxfp4(codes, scales)
}
