//! The plain transpose.

use bytemuck::Zeroable;
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::kernel::{Call, Tiling};
use fusewire_core::{
    Buffer, BufferMut, DType, Direction, Result, Scaling, Shape, Shaped, Tensor, TensorMut, ensure,
};

use crate::config::{Config, Fusion, Params, Source};
use crate::dbias::Dbias;
use crate::scale::{ScaleOptions, ScaleSource};

/// Transposes a matrix of any whole-byte type. Bits are moved unchanged.
#[derive(Debug)]
#[must_use]
pub struct Transpose<'a> {
    x: Tensor<'a>,
    options: ScaleOptions<'a>,
    dbias: Option<Dbias<'a>>,
}

impl<'a> Transpose<'a> {
    /// A transpose of `x`.
    pub fn new(x: Tensor<'a>) -> Self {
        Self { x, options: ScaleOptions::default(), dbias: None }
    }

    /// Also sums the columns of an FP8 `x`, as [`Cast::dbias`](crate::Cast::dbias) does. The workspace is that of
    /// `Layout::new(x.shape(), Scaling::PerTensor)`.
    pub fn dbias(self, dbias: TensorMut<'a>, workspace: impl Into<BufferMut<'a, f32>>) -> Self {
        Self { dbias: Some(Dbias { out: dbias, workspace: workspace.into() }), ..self }
    }

    /// What a code is multiplied by before it enters the bias gradient. The default is 1.
    pub fn scale_inv(mut self, scale_inv: impl Into<Buffer<'a, f32>>) -> Self {
        self.options.source = ScaleSource::Given(scale_inv.into());
        self
    }

    /// Writes nothing at all if `noop` holds exactly 1.0 when the transpose runs.
    pub fn skip_if(mut self, noop: impl Into<Buffer<'a, f32>>) -> Self {
        self.options.noop = Some(noop.into());
        self
    }

    /// Enqueues the transpose.
    pub fn run(self, stream: &CudaStream, out: TensorMut<'_>) -> Result<()> {
        let shape = self.x.shape();
        check(shape, out.shape())?;
        if self.dbias.is_some() {
            shape.must_hold("x", DType::FP8)?;
        }
        let mut call = Call::new(stream)?;
        let mut params = Params {
            tiling: Tiling::whole(shape.rows, shape.cols),
            x: call.read("x", self.x)?,
            ..Params::zeroed()
        };
        params.out.sides[Direction::Columnwise as usize].data = call.write("out", out)?;
        // Only the width matters where nothing is decoded.
        let dtype = match shape.dtype.bits() {
            _ if self.dbias.is_some() => shape.dtype,
            8 => DType::E4M3,
            16 => DType::BF16,
            _ => DType::F32,
        };
        let config = Config {
            input: dtype,
            output: dtype,
            fusion: Fusion::Move,
            scaling: Scaling::PerTensor,
            rowwise: false,
            columnwise: true,
            dbias: self.dbias.is_some(),
            source: Source::Equal,
            aligned: params.x.has_whole_lines(),
        };
        let finish =
            self.dbias.map(|dbias| dbias.bind(&mut call, &mut params, self.options.noop)).transpose()?;
        // SAFETY: the tiling is that of `x`, and `out` has its transposed shape.
        unsafe {
            self.options.launch(&mut call, config, params.tiling.tiles(), params)?;
            finish.map_or(Ok(()), |finish| finish.launch(&call))
        }
    }
}

pub(crate) fn check(x: Shape, out: Shape) -> Result<()> {
    ensure!(x.dtype.bits() >= 8, DType, "x", "is {x}, but only whole bytes can be transposed");
    out.must_be("out", x.transposed())
}
