//! The 16-point random Hadamard transform.

use bytemuck::{Pod, Zeroable};
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::jit::Unit;
use fusewire_core::kernel::{Block, Call, Coverage, Kernel, Matrix, Program, TILE_THREADS, Tiling};
use fusewire_core::{
    DType, Direction, Result, Shape, Shaped, Tensor, TensorMut, constants, embed, ensure, mirror, variants,
};

/// Transformer Engine's signs. Bit `i` negates input `i` of every 16.
pub const DEFAULT_SIGNS: u16 = 0xD7E8;

/// The orthogonal transform `y[j] = 0.25 * sum(x[i] * sign[i] * (-1)^popcount(i & j))` of every 16 neighbours in
/// a row or column, in F32, F16 or BF16 with F32 sums.
///
/// The lines that were transformed are the rows of the result, so a columnwise result is transposed. A line whose
/// length is no multiple of 16 is extended with zeros.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Rht<'a> {
    x: Tensor<'a>,
    direction: Direction,
    signs: u16,
    inverse: bool,
}

impl<'a> Rht<'a> {
    /// The transform of the rows or the columns of `x`.
    pub fn new(x: Tensor<'a>, direction: Direction) -> Self {
        Self { x, direction, signs: DEFAULT_SIGNS, inverse: false }
    }

    /// The way back from the result `y` of a transform in `direction`. The output has the shape of the original.
    pub fn inverse(y: Tensor<'a>, direction: Direction) -> Self {
        Self { inverse: true, ..Self::new(y, direction) }
    }

    /// Other signs than [`DEFAULT_SIGNS`]. With 0 it is the plain Hadamard transform.
    pub fn signs(self, signs: u16) -> Self {
        Self { signs, ..self }
    }

    /// The shape of the transform of `x`.
    pub fn output_shape(x: Shape, direction: Direction) -> Shape {
        let lines = if direction == Direction::Rowwise { x } else { x.transposed() };
        Shape { cols: lines.cols.next_multiple_of(16), ..lines }
    }

    /// Enqueues the transform.
    pub fn run(self, stream: &CudaStream, out: TensorMut<'_>) -> Result<()> {
        let shape = self.x.shape();
        check(shape, out.shape(), self.direction, self.inverse)?;
        let mut call = Call::new(stream)?;
        let (tiling, signs) = (Tiling::whole(shape.rows, shape.cols), self.signs.into());
        let params = Params { tiling, x: call.read("x", self.x)?, out: call.write("out", out)?, signs };
        let function = call.load(Config {
            dtype: shape.dtype,
            transposed: self.direction == Direction::Columnwise,
            inverse: self.inverse,
            aligned: params.x.has_whole_lines(),
        })?;
        // SAFETY: the tiling is that of `x`, and stores are clipped to `out`.
        unsafe { call.launch(function, tiling.blocks(call.device()), &params) }
    }
}

pub(crate) fn check(x: Shape, out: Shape, direction: Direction, inverse: bool) -> Result<()> {
    x.must_hold("x", DType::WIDE)?;
    if !inverse {
        return out.must_be("out", Rht::output_shape(x, direction));
    }
    out.must_hold("out", &[x.dtype])?;
    let transformed = Rht::output_shape(out, direction);
    ensure!(
        transformed == x,
        Shape,
        "out",
        "is {out}, whose {direction:?} transform is {transformed} and not {x}"
    );
    Ok(())
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    tiling: Tiling,
    x: Matrix,
    out: Matrix,
    signs: u64,
}

mirror!(Params { tiling, x, out, signs });

#[derive(Clone, Copy, PartialEq, Eq)]
struct Config {
    dtype: DType,
    transposed: bool,
    inverse: bool,
    aligned: bool,
}

impl Kernel for Config {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Config> = Program::new(embed!("hadamard" / "rht.cu"), crate::HEADERS);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        constants!(
            ELEMENT = self.dtype,
            TRANSPOSED = self.transposed,
            INVERSE = self.inverse,
            ALIGNED = self.aligned,
            RESIDENT = if self.aligned && self.dtype != DType::F32 { 3 } else { 2 },
        )
    }

    fn is_default(&self) -> bool {
        self.dtype == DType::BF16
    }

    fn block(&self) -> Block {
        Block::of(TILE_THREADS)
    }
}

pub(crate) fn catalogue(coverage: Coverage) -> Vec<Unit> {
    let flags = [false, true];
    coverage.select(variants!(Config {
        dtype: DType::WIDE,
        transposed: &flags,
        inverse: &flags,
        aligned: &flags
    }))
}
