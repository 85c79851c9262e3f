//! Element types, and their conversions on the CPU. The device twin is `formats.cuh`.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::{DeviceRepr, ValidAsZeroBits};
use half::{bf16, f16};

/// The number format of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// FP8 with 3 mantissa bits and no infinity.
    E4M3,
    /// FP8 with 2 mantissa bits.
    E5M2,
    /// FP4. Element `2i` of a row is the low half of byte `i`.
    E2M1,
    /// A power of two from 2<sup>-127</sup> to 2<sup>127</sup>, or NaN.
    E8M0,
}

impl DType {
    /// F32, F16 and BF16: the types that arithmetic starts from.
    pub const WIDE: &[Self] = &[Self::F32, Self::F16, Self::BF16];
    /// E4M3 and E5M2.
    pub const FP8: &[Self] = &[Self::E4M3, Self::E5M2];

    /// Bits per element.
    pub const fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::F16 | Self::BF16 => 16,
            Self::E4M3 | Self::E5M2 | Self::E8M0 => 8,
            Self::E2M1 => 4,
        }
    }

    /// The whole bytes that `count` elements take.
    pub const fn bytes(self, count: usize) -> usize {
        (count * self.bits()).div_ceil(8)
    }

    /// The largest finite value.
    pub fn largest(self) -> f32 {
        match self {
            Self::F32 => f32::MAX,
            Self::F16 => f16::MAX.to_f32(),
            Self::BF16 => bf16::MAX.to_f32(),
            Self::E4M3 => MINI_E4M3.largest,
            Self::E5M2 => MINI_E5M2.largest,
            Self::E2M1 => MINI_E2M1.largest,
            Self::E8M0 => self.decode(0xFE),
        }
    }

    /// The code of `value`, rounded to nearest with ties to even. The FP8 and FP4 formats saturate, and
    /// E2M1 turns NaN into 6. E8M0 rounds the magnitude upward.
    #[inline]
    pub fn encode(self, value: f32) -> u32 {
        match self {
            Self::F32 => value.to_bits(),
            Self::F16 => f16::from_f32(value).to_bits().into(),
            Self::BF16 => bf16::from_f32(value).to_bits().into(),
            Self::E4M3 => MINI_E4M3.encode(value),
            Self::E5M2 => MINI_E5M2.encode(value),
            Self::E2M1 => MINI_E2M1.encode(value),
            Self::E8M0 if value.is_nan() => 0xFF,
            Self::E8M0 if value.abs() <= self.decode(0) => 0,
            Self::E8M0 => value.abs().to_bits().div_ceil(1 << 23).min(0xFE),
        }
    }

    /// The value of the code in the low [`bits`](Self::bits) of `code`.
    #[inline]
    pub fn decode(self, code: u32) -> f32 {
        match (self, code as u8) {
            (Self::F32, _) => f32::from_bits(code),
            (Self::F16, _) => f16::from_bits(code as u16).to_f32(),
            (Self::BF16, _) => bf16::from_bits(code as u16).to_f32(),
            (Self::E4M3, 0x7F | 0xFF) | (Self::E8M0, 0xFF) => f32::NAN,
            (Self::E4M3, byte) => MINI_E4M3.decode(byte.into()),
            (Self::E5M2, byte) => f16::from_bits(u16::from(byte) << 8).to_f32(),
            (Self::E2M1, byte) => MINI_E2M1.decode(byte.into()),
            (Self::E8M0, 0) => f32::MIN_POSITIVE / 2.0,
            (Self::E8M0, byte) => f32::from_bits(u32::from(byte) << 23),
        }
    }

    /// `value` after a trip through this type.
    pub fn round(self, value: f32) -> f32 {
        self.decode(self.encode(value))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A saturating format with a sign bit, subnormals and a few mantissa bits.
struct Minifloat {
    sign: u32,
    mantissa_bits: i32,
    least_exponent: i32,
    largest: f32,
}

const MINI_E4M3: Minifloat = Minifloat { sign: 0x80, mantissa_bits: 3, least_exponent: -6, largest: 448.0 };
const MINI_E5M2: Minifloat =
    Minifloat { sign: 0x80, mantissa_bits: 2, least_exponent: -14, largest: 57344.0 };
const MINI_E2M1: Minifloat = Minifloat { sign: 0x8, mantissa_bits: 1, least_exponent: 0, largest: 6.0 };

impl Minifloat {
    /// The distance between neighbouring values in the `binade`-th binade. Subnormals belong to the first.
    fn step(&self, binade: i32) -> f32 {
        f32::from_bits(((127 + self.least_exponent + binade - self.mantissa_bits) as u32) << 23)
    }

    #[inline]
    fn encode(&self, value: f32) -> u32 {
        if value.is_nan() {
            return self.sign - 1;
        }
        let magnitude = value.abs().min(self.largest);
        let binade = ((magnitude.to_bits() >> 23) as i32 - 127 - self.least_exponent).max(0);
        let steps = (magnitude / self.step(binade)).round_ties_even() as u32;
        let sign = if value.is_sign_negative() { self.sign } else { 0 };
        sign | (((binade as u32) << self.mantissa_bits) + steps)
    }

    #[inline]
    fn decode(&self, code: u32) -> f32 {
        let unsigned = (code & (self.sign - 1)) as i32;
        let binade = ((unsigned >> self.mantissa_bits) - 1).max(0);
        let magnitude = (unsigned - (binade << self.mantissa_bits)) as f32 * self.step(binade);
        if code & self.sign == 0 { magnitude } else { -magnitude }
    }
}

/// A Rust type whose cudarc buffers can be described as tensors.
pub trait Element: Pod + DeviceRepr + ValidAsZeroBits + Send + Sync {
    /// The format of its bits.
    const DTYPE: DType;
}

impl Element for f32 {
    const DTYPE: DType = DType::F32;
}

impl Element for f16 {
    const DTYPE: DType = DType::F16;
}

impl Element for bf16 {
    const DTYPE: DType = DType::BF16;
}

macro_rules! byte_elements {
    ($($(#[$doc:meta])* $name:ident: $dtype:ident;)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(pub u8);

        // SAFETY: it is one byte, the same on host and device.
        unsafe impl DeviceRepr for $name {}
        // SAFETY: every byte is a code.
        unsafe impl ValidAsZeroBits for $name {}

        impl Element for $name {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

byte_elements! {
    /// The code of one [`DType::E4M3`] value.
    E4M3: E4M3;
    /// The code of one [`DType::E5M2`] value.
    E5M2: E5M2;
    /// The codes of two [`DType::E2M1`] values.
    E2M1x2: E2M1;
    /// The code of one [`DType::E8M0`] value.
    E8M0: E8M0;
}
