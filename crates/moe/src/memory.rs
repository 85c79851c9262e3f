//! Where a layer's tensors lie in the two buffers that the caller gives it.

use std::marker::PhantomData;

use fusewire_core::kernel::Call;
use fusewire_core::{
    Buffer, BufferMut, DType, Direction, Grouping, Layout, Part, Quantized, Result, Scaling, Shape,
    TensorMut, ensure,
};
use fusewire_grouped_gemm::Swiglu;

/// What the tensors' sizes depend on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extents {
    pub rows: usize,
    pub experts: usize,
    pub hidden: usize,
    pub inner: usize,
    /// Of everything that is not FP8.
    pub dtype: DType,
    pub fp8: bool,
}

/// The FP8 form of some routed rows, if the layer has one.
pub(crate) type Codes<'a> = Option<Quantized<TensorMut<'a>>>;

/// The tensors of the forward pass. Those that the backward pass reads lie in `saved`.
pub(crate) struct Forward<'a> {
    pub x_codes: Codes<'a>,
    /// What enters the SwiGLU, and what leaves it.
    pub product: TensorMut<'a>,
    pub units: TensorMut<'a>,
    pub unit_codes: Codes<'a>,
    pub y_rows: TensorMut<'a>,
}

/// The tensors of the backward pass, which all lie in the workspace.
pub(crate) struct Backward<'a> {
    pub dy_codes: Codes<'a>,
    pub dproduct: TensorMut<'a>,
    pub dproduct_codes: Codes<'a>,
    pub dgate_parts: TensorMut<'a>,
    pub dx_rows: TensorMut<'a>,
}

impl Extents {
    /// Lays out the forward pass. FP8 saves only columnwise codes, which is what wgrad reads.
    pub fn forward<'a>(&self, saved: &mut Arena<'a>, workspace: &mut Arena<'a>) -> Result<Forward<'a>> {
        let mut codes = |cols: usize| {
            self.codes(cols, |direction, shape| match direction {
                Direction::Rowwise => workspace.take(shape),
                Direction::Columnwise => saved.take(shape),
            })
        };
        Ok(Forward {
            x_codes: codes(self.hidden)?,
            unit_codes: codes(self.inner)?,
            product: saved.take(self.shape(2 * self.inner))?,
            units: if self.fp8 { &mut *workspace } else { saved }.take(self.shape(self.inner))?,
            y_rows: workspace.take(self.shape(self.hidden))?,
        })
    }

    /// Lays out the backward pass.
    pub fn backward<'a>(&self, workspace: &mut Arena<'a>) -> Result<Backward<'a>> {
        Ok(Backward {
            dy_codes: self.codes(self.hidden, |_, shape| workspace.take(shape))?,
            dproduct: workspace.take(self.shape(2 * self.inner))?,
            dproduct_codes: self.codes(2 * self.inner, |_, shape| workspace.take(shape))?,
            dgate_parts: workspace.take(Shape::new(
                DType::F32,
                self.rows,
                self.inner.div_ceil(Swiglu::BLOCK),
            ))?,
            dx_rows: workspace.take(self.shape(self.hidden))?,
        })
    }

    /// The bytes of `saved` and of the workspace.
    pub fn lens(&self) -> Result<[usize; 2]> {
        let [mut saved, mut forward, mut backward] = <[Arena<'_>; 3]>::default();
        self.forward(&mut saved, &mut forward)?;
        self.backward(&mut backward)?;
        Ok([saved.used, forward.used.max(backward.used)])
    }

    fn shape(&self, cols: usize) -> Shape {
        Shape::new(self.dtype, self.rows, cols)
    }

    fn codes<'a>(
        &self,
        cols: usize,
        mut take: impl FnMut(Direction, Shape) -> Result<TensorMut<'a>>,
    ) -> Result<Codes<'a>> {
        if !self.fp8 {
            return Ok(None);
        }
        let shape = Shape::new(DType::E4M3, self.rows, cols);
        let layout = Layout::grouped(shape, Scaling::Block1x128, Grouping::Routed(self.experts))?;
        let codes = Direction::BOTH.iter().try_fold(Quantized::new(layout), |codes, &direction| {
            let data = Part::new(take(direction, layout.data_shape(direction))?);
            codes.with(direction, data.with_scale_inv(take(direction, layout.scale_shape(direction))?))
        });
        codes.map(Some)
    }
}

const ALIGNMENT: usize = 256;

/// Cuts a buffer into tensors. They may be used while the call that bound the buffer lasts.
#[derive(Clone, Default)]
pub(crate) struct Arena<'a> {
    start: u64,
    used: usize,
    buffer: PhantomData<&'a [u8]>,
}

impl<'a> Arena<'a> {
    /// `len` is one of [`Extents::lens`].
    pub fn written(
        call: &mut Call<'a>,
        argument: &'static str,
        buffer: BufferMut<'a, u8>,
        len: usize,
    ) -> Result<Self> {
        Self::at(argument, call.write_buffer(argument, buffer, len)?)
    }

    /// Likewise, for tensors that will only be read.
    pub fn read(
        call: &mut Call<'a>,
        argument: &'static str,
        buffer: Buffer<'a, u8>,
        len: usize,
    ) -> Result<Self> {
        Self::at(argument, call.read_buffer(argument, buffer, len)?)
    }

    /// The start is not rounded up, so that the bytes mean the same wherever they are moved.
    fn at(argument: &'static str, start: u64) -> Result<Self> {
        ensure!(
            start.is_multiple_of(16),
            Memory,
            argument,
            "starts at {start:#x}, but needs a multiple of 16"
        );
        Ok(Self { start, ..Self::default() })
    }

    fn take(&mut self, shape: Shape) -> Result<TensorMut<'a>> {
        // SAFETY: the buffer has the length that this same walk gives in `lens`, whose own tensors are never used.
        let tensor =
            unsafe { TensorMut::from_raw(self.start.wrapping_add(self.used as u64), shape, shape.cols) }?;
        self.used = self.used.saturating_add((shape.rows * shape.row_bytes()).next_multiple_of(ALIGNMENT));
        Ok(tensor)
    }
}
