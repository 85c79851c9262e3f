//! The MXFP4 cast, which makes weights in a checkpoint's layout.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::jit::Unit;
use fusewire_core::kernel::{Block, Call, Coverage, Kernel, Matrix, Program};
use fusewire_core::{
    DType, DeviceTensor, Result, Shape, Shaped, StoredWeights, Tensor, TensorMut, ViewMut, constants, embed,
    mirror, variants,
};

/// The elements of a row that share a scale.
pub(crate) const BLOCK: usize = 32;
const THREADS: usize = 256;

/// Casts F32, F16 or BF16 rows to MXFP4, as [`StoredWeights::mxfp4`] takes it.
///
/// A block's scale is the least power of two under which its largest magnitude is at most 6, so nothing saturates. A
/// block with a NaN gets a scale of NaN. A row may end in a short block. [`StoredWeights::dequantize_into`] is the
/// way back.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Mxfp4Cast<'a> {
    x: Tensor<'a>,
}

impl<'a> Mxfp4Cast<'a> {
    /// A cast of `x`. Rows are cast on their own, so it may be one expert or a stack.
    pub fn new(x: Tensor<'a>) -> Self {
        Self { x }
    }

    /// The shapes of the codes and of the scales of `x`.
    pub fn output_shapes(x: Shape) -> [Shape; 2] {
        [Shape { dtype: DType::E2M1, ..x }, Shape::new(DType::E8M0, x.rows, x.cols.div_ceil(BLOCK))]
    }

    /// Enqueues the cast.
    pub fn run(self, stream: &CudaStream, codes: TensorMut<'_>, scales: TensorMut<'_>) -> Result<()> {
        let (shape, wanted) = (self.x.shape(), Self::output_shapes(self.x.shape()));
        shape.must_hold("x", DType::WIDE)?;
        codes.shape().must_be("codes", wanted[0])?;
        scales.shape().must_be("scales", wanted[1])?;
        let mut call = Call::new(stream)?;
        let params = Params {
            x: call.read("x", self.x)?,
            codes: call.write("codes", codes)?,
            scales: call.write("scales", scales)?,
        };
        let aligned = params.x.has_whole_lines() && params.codes.is_aligned(4);
        let function = call.load(Config { input: shape.dtype, aligned })?;
        let blocks = (wanted[1].rows * wanted[1].cols).div_ceil(THREADS / 4);
        // SAFETY: the outputs have the shapes that go with `x`, and the kernel stays within those.
        unsafe { call.launch(function, blocks as u64, &params) }
    }

    /// Allocates the weights, and enqueues the cast into them.
    pub fn into_weights(self, stream: &Arc<CudaStream>) -> Result<StoredWeights<DeviceTensor>> {
        let [codes, scales] = Self::output_shapes(self.x.shape());
        let (mut codes, mut scales) =
            (DeviceTensor::zeros(stream, codes)?, DeviceTensor::zeros(stream, scales)?);
        self.run(stream, codes.view_mut(), scales.view_mut())?;
        StoredWeights::mxfp4(codes, scales)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    x: Matrix,
    codes: Matrix,
    scales: Matrix,
}

mirror!(Params { x, codes, scales });

#[derive(Clone, Copy, PartialEq, Eq)]
struct Config {
    input: DType,
    aligned: bool,
}

impl Kernel for Config {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Config> = Program::new(embed!("hadamard" / "mxfp4_cast.cu"), &[]);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        constants!(INPUT = self.input, ALIGNED = self.aligned)
    }

    fn is_default(&self) -> bool {
        self.input == DType::BF16 && self.aligned
    }

    fn block(&self) -> Block {
        Block::of(THREADS as u32)
    }
}

pub(crate) fn catalogue(coverage: Coverage) -> Vec<Unit> {
    coverage.select(variants!(Config { input: DType::WIDE, aligned: &[false, true] }))
}
