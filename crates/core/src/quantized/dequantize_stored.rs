//! From a checkpoint's codes and scales back to F32, F16 or BF16.

use bytemuck::{Pod, Zeroable};
use cudarc::driver::CudaStream;

use crate::jit::Unit;
use crate::kernel::{Block, Call, Coverage, Kernel, Matrix, Program, StoredRecord};
use crate::{
    DType, Result, Shape, Shaped, StoredWeights, Tensor, TensorMut, constants, embed, mirror, variants,
};

const THREADS: usize = 256;

impl StoredWeights<Tensor<'_>> {
    /// Writes the weights to `out`, which is F32, F16 or BF16: each code times its scale, and then times the scale of its
    /// matrix. Products need no such copy.
    pub fn dequantize_into(&self, stream: &CudaStream, out: TensorMut<'_>) -> Result<()> {
        let (shape, output) = (self.shape(), out.shape().dtype);
        out.shape().must_hold("out", DType::WIDE)?;
        out.shape().must_be("out", Shape { dtype: output, ..shape })?;
        let mut call = Call::new(stream)?;
        let params = Params {
            weights: call.read_stored("weights", self, self.matrices())?,
            out: call.write("out", out)?,
        };
        let dtypes = [shape.dtype, self.scales().shape().dtype];
        let function = call.load(Variant { dtypes, output, aligned: params.out.has_whole_lines() })?;
        // SAFETY: the scales were checked against the codes, whose extents `out` has.
        unsafe {
            call.launch(function, (shape.rows * shape.cols.div_ceil(8)).div_ceil(THREADS) as u64, &params)
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    weights: StoredRecord,
    out: Matrix,
}

mirror!(Params { weights, out });

#[derive(Clone, Copy, PartialEq, Eq)]
struct Variant {
    /// Of the codes and of the scales.
    dtypes: [DType; 2],
    output: DType,
    aligned: bool,
}

impl Kernel for Variant {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Variant> = Program::new(embed!("common" / "dequantize_stored.cu"), &[]);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        constants!(
            INPUT = self.dtypes[0],
            SCALE = self.dtypes[1],
            OUTPUT = self.output,
            ALIGNED = self.aligned
        )
    }

    fn is_default(&self) -> bool {
        self.dtypes[0] == DType::E2M1 && self.output == DType::BF16 && self.aligned
    }

    fn block(&self) -> Block {
        Block::of(THREADS as u32)
    }
}

pub(super) fn catalogue(coverage: Coverage) -> Vec<Unit> {
    use DType::{BF16, E2M1, E4M3, E5M2, E8M0, F32};
    coverage.select(variants!(Variant {
        dtypes: &[[E4M3, F32], [E5M2, BF16], [E2M1, E4M3], [E2M1, E8M0]],
        output: DType::WIDE,
        aligned: &[false, true],
    }))
}
