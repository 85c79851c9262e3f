//! Delayed scaling: next step's scales from a history of amaxes.

use bytemuck::{Pod, Zeroable};
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::jit::Unit;
use fusewire_core::kernel::{Block, Call, Coverage, Kernel, Matrix, Program};
use fusewire_core::{Buffer, BufferMut, DType, Result, Shape, Shaped, TensorMut, embed, ensure, mirror};

/// Updates the amax histories and scales of any number of tensors in one launch.
///
/// The history is an F32 matrix with a column for each tensor. Casts [merge](crate::Cast::merge_amax) into row 0.
/// An update drops row 1, which is the oldest, moves the later rows up, puts row 0 last and zeroes it.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct DelayedScaling {
    dtype: DType,
    margin: f32,
    pub(crate) most_recent: bool,
}

impl DelayedScaling {
    /// Scales that bring the largest amax in the history to the top of `dtype`, which is E4M3 or E5M2.
    pub const fn new(dtype: DType) -> Self {
        Self { dtype, margin: 0.0, most_recent: false }
    }

    /// Leaves `margin` powers of two of headroom.
    pub const fn margin(self, margin: f32) -> Self {
        Self { margin, ..self }
    }

    /// Goes by the newest amax and not by the largest.
    pub const fn most_recent(self) -> Self {
        Self { most_recent: true, ..self }
    }

    /// Enqueues the update. A tensor whose amax is zero or not finite keeps its scale.
    pub fn run<'a>(
        self,
        stream: &'a CudaStream,
        history: TensorMut<'a>,
        scale: impl Into<BufferMut<'a, f32>>,
    ) -> Result<()> {
        self.launch(stream, None, history, scale.into())
    }

    /// Like [`run`](Self::run), with amaxes that were reduced over ranks. One that is not zero takes the place of
    /// row 0. A tensor whose newest amax is still zero was not used, and keeps both its history and its scale.
    pub fn run_reduced<'a>(
        self,
        stream: &'a CudaStream,
        reduced: impl Into<Buffer<'a, f32>>,
        history: TensorMut<'a>,
        scale: impl Into<BufferMut<'a, f32>>,
    ) -> Result<()> {
        self.launch(stream, Some(reduced.into()), history, scale.into())
    }

    /// Checks the options, and returns the value that an amax is scaled to.
    pub(crate) fn top(self, history: Shape) -> Result<f32> {
        let Self { dtype, margin, .. } = self;
        ensure!(DType::FP8.contains(&dtype), DType, "dtype", "is {dtype}, but must be E4M3 or E5M2");
        ensure!(margin.abs() <= 100.0, Value, "margin", "is {margin}, but must be from -100 to 100");
        history.must_hold("history", &[DType::F32])?;
        ensure!(history.rows > 0, Shape, "history", "is {history}, but needs a row for the newest amax");
        Ok(dtype.largest() * (-margin).exp2())
    }

    fn launch<'a>(
        self,
        stream: &'a CudaStream,
        reduced: Option<Buffer<'a, f32>>,
        history: TensorMut<'a>,
        scale: BufferMut<'a, f32>,
    ) -> Result<()> {
        let (top, tensors) = (self.top(history.shape())?, history.shape().cols);
        let mut call = Call::new(stream)?;
        let params = Params {
            history: call.write("history", history)?,
            scale: call.write_buffer("scale", scale, tensors)?,
            reduced: reduced.map_or(Ok(0), |amax| call.read_buffer("reduced", amax, tensors))?,
            top,
            most_recent: self.most_recent.into(),
        };
        // SAFETY: a block touches one column of the history, and one entry of each buffer.
        unsafe { call.launch(call.load(Config)?, tensors as u64, &params) }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    history: Matrix,
    scale: u64,
    reduced: u64,
    top: f32,
    most_recent: u32,
}

mirror!(Params { history, scale, reduced, top, most_recent });

#[derive(Clone, Copy, PartialEq, Eq)]
struct Config;

impl Kernel for Config {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Config> = Program::new(embed!("transpose" / "update_scales.cu"), &[]);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    fn block(&self) -> Block {
        Block::of(256)
    }
}

pub(crate) fn catalogue(coverage: Coverage) -> Vec<Unit> {
    coverage.select([Config])
}
