//! The rules that turn a largest magnitude into a scale, on the CPU. The device twin is `scaling.cuh`.

use bytemuck::{Pod, Zeroable};

use crate::{DType, Result, ensure, mirror};

/// `ScaleRule` in `scaling.cuh`: the F32 scale that takes an amax to the top of a format.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ScaleRule {
    epsilon: f32,
    power_of_two: u16,
    propagates_infinity: u16,
}

mirror!(ScaleRule { epsilon, power_of_two, propagates_infinity });

impl ScaleRule {
    /// An amax counts as at least `epsilon`. With `power_of_two`, the scale is rounded down to one.
    pub fn new(epsilon: f32, power_of_two: bool) -> Result<Self> {
        ensure!(
            (0.0..f32::INFINITY).contains(&epsilon),
            Value,
            "epsilon",
            "is {epsilon}, but must be finite and at least 0"
        );
        Ok(Self { epsilon, power_of_two: power_of_two.into(), propagates_infinity: 0 })
    }

    /// An infinite amax gets a scale of 1, under which an infinity saturates to a finite code. With this on it gets 0,
    /// so the inverse that is stored is infinite, and no value under it is finite.
    pub fn propagate_infinity(self, on: bool) -> Self {
        Self { propagates_infinity: on.into(), ..self }
    }

    /// The scale into `dtype`. `cap` takes the place of one that overflows.
    pub fn scale(self, amax: f32, dtype: DType, cap: f32) -> f32 {
        let amax = if amax < self.epsilon { self.epsilon } else { amax };
        if amax == 0.0 || !amax.is_finite() {
            return if self.propagates_infinity != 0 && amax > 0.0 { 0.0 } else { 1.0 };
        }
        let scale = dtype.largest() / amax;
        let mask = if self.power_of_two != 0 { 0xFF80_0000 } else { u32::MAX };
        f32::from_bits(if scale.is_infinite() { cap } else { scale }.to_bits() & mask)
    }
}

/// MXFP8: the E8M0 code of a block's scale, and what the block's elements are multiplied by.
pub fn mxfp8_scale(amax: f32, dtype: DType) -> (u32, f32) {
    let code = DType::E8M0.encode(amax * (1.0 / dtype.largest()));
    (code, 1.0 / DType::E8M0.decode(code))
}

/// The largest magnitude, skipping NaN.
pub fn amax(values: impl Iterator<Item = f32>) -> f32 {
    values.fold(0.0, |amax, value| amax.max(value.abs()))
}

/// The largest magnitude, or NaN if there is one.
pub fn amax_or_nan(values: impl Iterator<Item = f32>) -> f32 {
    f32::from_bits(values.map(|value| value.abs().to_bits()).max().unwrap_or(0))
}
