//! The amaxes before and after the random Hadamard transform.

use bytemuck::Zeroable;
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::kernel::{Call, Clear, Tiling};
use fusewire_core::{BufferMut, DType, Grouping, Groups, Layout, Result, Scaling, Shape, Shaped, Tensor};

use super::config::{Config, Params};
use crate::DEFAULT_SIGNS;

/// The largest magnitudes of a tensor and of the [`Rht`](crate::Rht) of its columns, from one read. NaN is skipped.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Amax<'a> {
    x: Tensor<'a>,
    groups: Option<&'a Groups>,
    signs: u16,
}

impl<'a> Amax<'a> {
    /// The amaxes of `x`, which is F32, F16 or BF16.
    pub fn new(x: Tensor<'a>) -> Self {
        Self { x, groups: None, signs: DEFAULT_SIGNS }
    }

    /// Gives each group its own amaxes. An empty group's are 0.
    pub fn groups(self, groups: &'a Groups) -> Self {
        Self { groups: Some(groups), ..self }
    }

    /// Other signs than [`DEFAULT_SIGNS`].
    pub fn signs(self, signs: u16) -> Self {
        Self { signs, ..self }
    }

    /// Overwrites an entry of `before` and of `after` for each group.
    pub fn run<'o>(
        self,
        stream: &CudaStream,
        before: impl Into<BufferMut<'o, f32>>,
        after: impl Into<BufferMut<'o, f32>>,
    ) -> Result<()> {
        let (shape, outputs) = (self.x.shape(), (before.into(), after.into()));
        shape.must_hold("x", DType::WIDE)?;
        let grouping = self.groups.map_or(Grouping::Whole, |groups| Grouping::Routed(groups.count()));
        let layout = Layout::grouped(Shape { dtype: DType::E2M1, ..shape }, Scaling::Nvfp4, grouping)?;
        let mut call = Call::new(stream)?;
        let params = Params {
            tiling: Tiling::of_layout(&mut call, &layout, self.groups)?,
            x: call.read("x", self.x)?,
            amax: [
                call.write_buffer("before", outputs.0, layout.group_count())?,
                call.write_buffer("after", outputs.1, layout.group_count())?,
            ],
            signs: self.signs.into(),
            ..Params::zeroed()
        };
        let config = Config { rht: true, ..Config::new(shape.dtype, &params.tiling, &params.x) };
        // SAFETY: the tiling is that of `x`, and both buffers have an entry for each group.
        unsafe { launch(&call, config.amax_pass([true; 2]), &params) }
    }
}

/// Clears and fills the amaxes of the directions of `config`.
///
/// # Safety
/// `params` must be bound to `call`, with those amaxes as outputs.
pub(super) unsafe fn launch(call: &Call<'_>, config: Config, params: &Params) -> Result<()> {
    let (clear, measure) = (call.load(Clear)?, call.load(config)?);
    let targets = [0, 1].map(|side| if config.directions[side] { params.amax[side] } else { 0 });
    // SAFETY: the caller's promise.
    unsafe {
        call.clear(clear, targets, params.tiling.groups.count as usize, params.noop)?;
        call.launch(measure, params.tiling.blocks(call.device()), params)
    }
}
