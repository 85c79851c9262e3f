//! The fast Walsh-Hadamard transform of rows.

mod config;
mod matrix;

pub(crate) use config::catalogue;
use config::{Access, Config, Params};
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::kernel::Call;
use fusewire_core::{Buffer, DType, Error, Result, Rule, Shape, Shaped, Tensor, TensorMut, ensure};
pub use matrix::HadamardMatrix;
use matrix::ORDERS;

const MAX_SIZE: usize = 32768;

/// Which Walsh-Hadamard transform is meant: `y = scale * H * (signs ⊙ x)` for every run of `size` elements in a row.
///
/// A size is 1, 12, 20, 28 or 40 times a power of two, from 2 to 32768. `H` is the Kronecker product of the
/// [small matrix](HadamardMatrix) of that order with Sylvester's matrix, so the small matrix acts on the slowest index.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct FwhtOptions {
    size: usize,
    scale: f32,
    matrix: Option<HadamardMatrix>,
    pub(crate) inverse: bool,
}

impl FwhtOptions {
    /// Runs of `size` elements, with a scale of 1. A row that has several is transformed block-diagonally.
    pub const fn new(size: usize) -> Self {
        Self { size, scale: 1.0, matrix: None, inverse: false }
    }

    /// Multiplies the result. `1 / sqrt(size)` keeps norms.
    pub const fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Another small matrix than the built-in one of the highest order that divides the size.
    pub const fn matrix(self, matrix: HadamardMatrix) -> Self {
        Self { matrix: Some(matrix), ..self }
    }

    /// The transform that undoes this one: `x = signs ⊙ (Hᵀ * y) / (scale * size)`.
    pub const fn inverse(self) -> Self {
        Self { inverse: !self.inverse, ..self }
    }

    /// Checks the options against `x`. Returns the size's factors, and what the sums are multiplied by.
    pub(crate) fn resolve(&self, x: Shape) -> Result<(Factors, f32)> {
        let Self { size, scale, .. } = *self;
        x.must_hold("x", DType::WIDE)?;
        let factors = factors(size, self.matrix)?;
        ensure!(x.cols.is_multiple_of(size), Shape, "x", "is {x}, but a row must be whole runs of {size}");
        let factor = if self.inverse { (1.0 / (f64::from(scale) * size as f64)) as f32 } else { scale };
        ensure!(
            factor.is_finite() && scale.is_finite(),
            Value,
            "scale",
            "is {scale}, which multiplies the sums by {factor}"
        );
        Ok((factors, factor))
    }
}

impl From<usize> for FwhtOptions {
    fn from(size: usize) -> Self {
        Self::new(size)
    }
}

/// A size, as a small matrix times a power of two.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Factors {
    pub matrix: HadamardMatrix,
    pub bits: u32,
}

impl Factors {
    pub fn size(&self) -> usize {
        self.matrix.order() << self.bits
    }
}

fn factors(size: usize, chosen: Option<HadamardMatrix>) -> Result<Factors> {
    let order_of = |size: usize| {
        let fits = |&order: &usize| {
            chosen.is_none_or(|matrix| matrix.order() == order)
                && size.is_multiple_of(order)
                && (size / order).is_power_of_two()
        };
        [1].into_iter().chain(ORDERS).find(fits).filter(|_| (2..=MAX_SIZE).contains(&size))
    };
    let Some(order) = order_of(size) else {
        let below = (2..size.min(MAX_SIZE + 1)).rev().find(|&size| order_of(size).is_some());
        let above = (size..=MAX_SIZE).find(|&size| order_of(size).is_some());
        let nearest: Vec<String> = below.iter().chain(&above).map(usize::to_string).collect();
        let orders = chosen.map_or("1, 12, 20, 28 or 40".into(), |matrix| matrix.order().to_string());
        let problem = format!(
            "is {size}, but must be {orders} times a power of two, from 2 to {MAX_SIZE}; try {}",
            nearest.join(" or ")
        );
        return Err(Error::invalid("size", if size > MAX_SIZE { Rule::Limit } else { Rule::Value }, problem));
    };
    let built_in = || if order == 1 { Ok(HadamardMatrix::ONE) } else { HadamardMatrix::built_in(order) };
    Ok(Factors { matrix: chosen.map_or_else(built_in, Ok)?, bits: (size / order).ilog2() })
}

/// The fast Walsh-Hadamard transform of F32, F16 or BF16 rows, with F32 sums and one rounding.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Fwht<'a> {
    x: Option<Tensor<'a>>,
    options: FwhtOptions,
    signs: Option<Buffer<'a, f32>>,
}

impl<'a> Fwht<'a> {
    /// The transform of `x`. A plain size will do for `options`.
    pub fn new(x: Tensor<'a>, options: impl Into<FwhtOptions>) -> Self {
        Self { x: Some(x), ..Self::in_place(options) }
    }

    /// The transform of the tensor that [`run`](Self::run) is given.
    pub fn in_place(options: impl Into<FwhtOptions>) -> Self {
        Self { x: None, options: options.into(), signs: None }
    }

    /// 1 or -1 for each column. They multiply the input, or the output of an inverse.
    pub fn signs(self, signs: impl Into<Buffer<'a, f32>>) -> Self {
        Self { signs: Some(signs.into()), ..self }
    }

    /// Enqueues the transform.
    pub fn run(self, stream: &CudaStream, out: TensorMut<'_>) -> Result<()> {
        let shape = self.x.map_or(out.shape(), |x| x.shape());
        let (factors, scale) = self.options.resolve(shape)?;
        out.shape().must_be("out", shape)?;
        let mut call = Call::new(stream)?;
        let out = call.write("out", out)?;
        let x = self.x.map_or(Ok(out), |x| call.read("x", x))?;
        let signs = self.signs.map_or(Ok(0), |signs| call.read_buffer("signs", signs, shape.cols))?;
        let access = Access::of([&x, &out], shape.dtype);
        let config = Config {
            dtype: shape.dtype,
            access,
            factors,
            signed: signs != 0,
            inverse: self.options.inverse,
            arch: call.device().arch,
        };
        let params = Params {
            x,
            out,
            signs,
            scale,
            ahead: (call.device().multiprocessors * config.resident_blocks()) as u32,
        };
        // SAFETY: both have one shape, and a block loads all its elements before it stores any.
        unsafe {
            call.launch(call.load(config)?, (shape.rows * shape.cols).div_ceil(config.slab()) as u64, &params)
        }
    }
}
