//! Moving MXFP8 and NVFP4 scales between their plain and their swizzled order.

use bytemuck::{Pod, Zeroable};
use cudarc::driver::CudaStream;

use super::{Direction, Layout, Scaling, scales_record};
use crate::jit::Unit;
use crate::kernel::{Block, Call, Coverage, Kernel, Program, ScalesRecord};
use crate::{Error, HostTensor, Result, Rule, Shaped, Tensor, TensorMut, constants, embed, mirror, variants};

/// The lines and the blocks of them that one thread block takes.
const STAGED: (u32, u32) = (128, 32);

/// Reorders `scale_inv`, the `direction` scales of an [`Mxfp8`](Scaling::Mxfp8) or [`Nvfp4`](Scaling::Nvfp4) tensor
/// with `layout`, into those of the same layout with swizzled scales. The codes and amaxes serve both. Padding becomes 0.
pub fn swizzle_scales(
    stream: &CudaStream,
    layout: &Layout,
    direction: Direction,
    scale_inv: Tensor<'_>,
    out: TensorMut<'_>,
) -> Result<()> {
    Reorder::new(layout, direction, true)?.launch(stream, scale_inv, out)
}

/// Undoes [`swizzle_scales`]. Here too `layout` describes the input, so its scaling is a swizzled one.
pub fn unswizzle_scales(
    stream: &CudaStream,
    layout: &Layout,
    direction: Direction,
    scale_inv: Tensor<'_>,
    out: TensorMut<'_>,
) -> Result<()> {
    Reorder::new(layout, direction, false)?.launch(stream, scale_inv, out)
}

/// The same operations on the CPU.
pub mod reference {
    use super::{Direction, HostTensor, Layout, Reorder, Result};

    /// [`swizzle_scales`](crate::swizzle_scales) on the CPU.
    pub fn swizzle_scales(
        layout: &Layout,
        direction: Direction,
        scale_inv: &HostTensor,
    ) -> Result<HostTensor> {
        Reorder::new(layout, direction, true)?.on_cpu(scale_inv)
    }

    /// [`unswizzle_scales`](crate::unswizzle_scales) on the CPU.
    pub fn unswizzle_scales(
        layout: &Layout,
        direction: Direction,
        scale_inv: &HostTensor,
    ) -> Result<HostTensor> {
        Reorder::new(layout, direction, false)?.on_cpu(scale_inv)
    }
}

struct Reorder {
    from: Layout,
    to: Layout,
    direction: Direction,
    swizzles: bool,
}

impl Reorder {
    fn new(layout: &Layout, direction: Direction, swizzles: bool) -> Result<Self> {
        let scaling = match (layout.scaling(), swizzles) {
            (Scaling::Mxfp8, true) => Scaling::Mxfp8Swizzled,
            (Scaling::Nvfp4, true) => Scaling::Nvfp4Swizzled,
            (Scaling::Mxfp8Swizzled, false) => Scaling::Mxfp8,
            (Scaling::Nvfp4Swizzled, false) => Scaling::Nvfp4,
            (other, _) => {
                let wanted = if swizzles { "Mxfp8 or Nvfp4" } else { "Mxfp8Swizzled or Nvfp4Swizzled" };
                return Err(Error::invalid(
                    "layout",
                    Rule::Value,
                    format!("is {other:?}, but must be {wanted}"),
                ));
            }
        };
        let to = Layout::grouped(layout.shape(), scaling, layout.grouping())?;
        Ok(Self { from: *layout, to, direction, swizzles })
    }

    fn launch(self, stream: &CudaStream, scale_inv: Tensor<'_>, out: TensorMut<'_>) -> Result<()> {
        let Self { from, to, direction, swizzles } = self;
        scale_inv.shape().must_be("scale_inv", from.scale_shape(direction))?;
        out.shape().must_be("out", to.scale_shape(direction))?;
        let mut call = Call::new(stream)?;
        let params = Params {
            source: scales_record("scale_inv", &from, direction, call.read("scale_inv", scale_inv)?)?,
            target: scales_record("out", &to, direction, call.write("out", out)?)?,
        };
        let block_major = from.is_block_major(direction) || to.is_block_major(direction);
        let function = call.load(Variant { swizzles, block_major })?;
        let ScalesRecord { padded_lines, padded_blocks, .. } = params.source;
        let blocks = u64::from(padded_lines / STAGED.0) * u64::from(padded_blocks.div_ceil(STAGED.1));
        // SAFETY: both buffers are dense and have the padded extents, whose lines are a multiple of 128.
        unsafe { call.launch(function, blocks, &params) }
    }

    fn on_cpu(self, scale_inv: &HostTensor) -> Result<HostTensor> {
        let Self { from, to, direction, .. } = self;
        scale_inv.shape().must_be("scale_inv", from.scale_shape(direction))?;
        let (mut out, extents) = (HostTensor::zeros(to.scale_shape(direction)), from.scales(direction));
        for line in 0..extents.lines as usize {
            for block in 0..extents.blocks as usize {
                let [source, target] = [from, to].map(|layout| layout.scale_place(direction, line, block));
                out.set_code(target.0, target.1, scale_inv.code(source.0, source.1));
            }
        }
        Ok(out)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    source: ScalesRecord,
    target: ScalesRecord,
}

mirror!(Params { source, target });

#[derive(Clone, Copy, PartialEq, Eq)]
struct Variant {
    swizzles: bool,
    block_major: bool,
}

impl Kernel for Variant {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Variant> = Program::new(embed!("common" / "swizzle.cu"), &[]);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        constants!(SWIZZLES = self.swizzles, BLOCK_MAJOR = self.block_major)
    }

    fn block(&self) -> Block {
        Block::of(256)
    }
}

pub(super) fn catalogue(coverage: Coverage) -> Vec<Unit> {
    coverage.select(variants!(Variant { swizzles: &[false, true], block_major: &[false, true] }))
}
