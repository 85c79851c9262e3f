//! `saved` and the workspace while a pass runs, and views of the activations in them.

use std::ops::Range;

use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::kernel::Call;
use fusewire_core::{
    Buffer, BufferMut, Direction, Part, Quantized, Result, Shape, Shaped, Tensor, TensorMut, ensure,
};
use fusewire_grouped_gemm::Operand;

use crate::Quantization;
use crate::memory::{Activation, Extents, Form, Home, Memory, Purpose, Sizes, padded_len};

/// `saved`, as each pass has it.
pub(crate) enum Saved<'a> {
    Written(BufferMut<'a, u8>),
    Read(Buffer<'a, u8>),
}

/// Activations overlay each other, so a pass must use them in the order of [`memory`](crate::memory)'s table.
pub(crate) struct Buffers<'a> {
    extents: Extents,
    /// The places with the backward pass's casts in its epilogue, and without.
    memories: [Memory; 2],
    fuses_casts: bool,
    saved: u64,
    workspace: u64,
    writes_saved: bool,
    /// It keeps both buffers bound.
    call: Call<'a>,
}

impl<'a> Buffers<'a> {
    pub fn bind(
        stream: &'a CudaStream,
        extents: Extents,
        sizes: &Sizes,
        purpose: Purpose,
        saved: Saved<'a>,
        workspace: BufferMut<'a, u8>,
    ) -> Result<Self> {
        let (mut call, writes_saved) = (Call::new(stream)?, matches!(saved, Saved::Written(_)));
        let saved = match saved {
            Saved::Written(saved) => (saved.len(), call.write_buffer("saved", saved, 0)?),
            Saved::Read(saved) => (saved.len(), call.read_buffer("saved", saved, 0)?),
        };
        let workspace = (workspace.len(), call.write_buffer("workspace", workspace, 0)?);
        let memories = sizes.memories(purpose);
        let saved = check("saved", saved, Memory::longest(&memories, Home::Saved))?;
        let workspace = check("workspace", workspace, Memory::longest(&memories, Home::Workspace))?;
        Ok(Self { extents, memories, fuses_casts: true, saved, workspace, writes_saved, call })
    }

    /// Has the backward pass's casts run as kernels of their own. That moves the activations, so it comes before any step.
    pub fn separate_casts(&mut self) {
        self.fuses_casts = false;
    }

    pub fn fuses_casts(&self) -> bool {
        self.fuses_casts
    }

    /// That of this pass.
    pub fn quantization(&self) -> Quantization {
        self.extents.quantizations[usize::from(!self.writes_saved)]
    }

    pub fn is_fp8(&self) -> bool {
        self.quantization() == Quantization::Fp8
    }

    /// This pass's room for rows that last one step.
    pub fn wide(&self) -> Activation {
        if self.writes_saved { Activation::Wide } else { Activation::WideAgain }
    }

    /// All of that room, as the workspace of a product.
    pub fn wide_bytes(&self) -> Result<BufferMut<'_, u8>> {
        let (start, len) = (self.start(self.wide(), None).1, self.extents.len(self.wide(), None)?);
        // SAFETY: as for any output.
        Ok(unsafe { BufferMut::from_raw(start, len) })
    }

    /// Binds the states of both stochastic roundings for the pass, and returns each.
    pub fn split_states(&mut self, both: Buffer<'a, u64>) -> Result<[Buffer<'a, u64>; 2]> {
        let first = self.call.read_buffer("state", both, 4)?;
        // SAFETY: each is a half of what was bound, and the steps that hold them end with this call.
        Ok([first, first + 16].map(|start| unsafe { Buffer::from_raw(start, 2) }))
    }

    /// Whether there is room for an activation in 16 bits.
    pub fn has(&self, activation: Activation) -> bool {
        self.memory().place(activation, None).is_some()
    }

    /// Whether an activation is kept for the backward pass.
    pub fn saves(&self, activation: Activation) -> bool {
        self.start(activation, None).0 == Home::Saved
    }

    /// [`Extents::dgate_parts`].
    pub fn dgate_parts(&self) -> [Range<usize>; 2] {
        self.extents.dgate_parts()
    }

    pub fn read(&self, activation: Activation) -> Result<Tensor<'_>> {
        self.input(activation, None, 0, self.extents.shape(activation))
    }

    pub fn write(&self, activation: Activation) -> Result<TensorMut<'_>> {
        self.output(activation, None, 0, self.extents.shape(activation))
    }

    /// Some columns of an activation.
    pub fn write_columns(&self, activation: Activation, cols: Range<usize>) -> Result<TensorMut<'_>> {
        let (shape, (home, start)) = (self.extents.shape(activation), self.start(activation, None));
        assert!(
            home == Home::Workspace && cols.end <= shape.cols,
            "the columns are those of a scratch tensor"
        );
        let first = start + shape.dtype.bytes(cols.start) as u64;
        // SAFETY: as for any output, since the columns lie inside it.
        unsafe { TensorMut::from_raw(first, Shape { cols: cols.len(), ..shape }, shape.cols) }
    }

    pub fn write_codes(
        &self,
        activation: Activation,
        directions: &[Direction],
    ) -> Result<Quantized<TensorMut<'_>>> {
        self.codes(activation, directions, |form, skip, shape| self.output(activation, form, skip, shape))
    }

    /// What a product reads of an activation: these directions of its codes, if the pass casts.
    pub fn operand(&self, activation: Activation, directions: &[Direction]) -> Result<Operand<'_>> {
        if !self.quantization().casts_tokens() {
            return self.read(activation).map(Operand::from);
        }
        self.codes(activation, directions, |form, skip, shape| self.input(activation, form, skip, shape))
            .map(Operand::from)
    }

    fn codes<T: Shaped>(
        &self,
        activation: Activation,
        directions: &[Direction],
        view: impl Fn(Form, usize, Shape) -> Result<T>,
    ) -> Result<Quantized<T>> {
        let layout = self.extents.layout(activation)?;
        directions.iter().try_fold(Quantized::new(layout), |codes, &direction| {
            let mut skip = 0;
            let mut next =
                |shape: Shape| view(Some(direction), skip, shape).inspect(|_| skip += padded_len(shape));
            let part = Part::new(next(layout.data_shape(direction))?)
                .with_scale_inv(next(layout.scale_shape(direction))?);
            let amax = layout.amax_shape().map(next).transpose()?;
            codes.with(direction, amax.into_iter().fold(part, Part::with_amax))
        })
    }

    /// The `shape` that starts `skip` bytes into a tensor's place.
    fn input(&self, activation: Activation, form: Form, skip: usize, shape: Shape) -> Result<Tensor<'_>> {
        let (_, start) = self.start(activation, form);
        // SAFETY: the place was sized for the shape, and its buffer holds it and is bound while the view lasts.
        unsafe { Tensor::from_raw(start + skip as u64, shape, shape.cols) }
    }

    fn output(&self, activation: Activation, form: Form, skip: usize, shape: Shape) -> Result<TensorMut<'_>> {
        let (home, start) = self.start(activation, form);
        assert!(self.writes_saved || home == Home::Workspace, "the backward pass only reads `saved`");
        // SAFETY: as for an input, and the buffer is bound for writing. The arguments of one call are live together, so
        // their places are disjoint.
        unsafe { TensorMut::from_raw(start + skip as u64, shape, shape.cols) }
    }

    fn memory(&self) -> &Memory {
        &self.memories[usize::from(!self.fuses_casts)]
    }

    fn start(&self, activation: Activation, form: Form) -> (Home, u64) {
        let place = self.memory().place(activation, form).expect("a pass uses only what its table lists");
        let buffer = match place.home() {
            Home::Saved => self.saved,
            Home::Workspace => self.workspace,
        };
        (place.home(), buffer + place.offset as u64)
    }
}

/// Returns the start, which is not rounded up, so that the bytes mean the same wherever they are moved.
pub(crate) fn check(argument: &'static str, (len, start): (usize, u64), needed: usize) -> Result<u64> {
    ensure!(len >= needed, Shape, argument, "has {len} bytes, but the layer's {argument}_len is {needed}");
    ensure!(start.is_multiple_of(16), Memory, argument, "starts at {start:#x}, but needs a multiple of 16");
    Ok(start)
}
