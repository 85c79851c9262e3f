//! From codes and scales back to F32, F16 or BF16.

use bytemuck::{Pod, Zeroable};
use cudarc::driver::CudaStream;

use super::{Direction, Grouping, Layout, Quantized, Scaling};
use crate::jit::Unit;
use crate::kernel::{Block, Call, Coverage, Function, Kernel, Matrix, Program, Side, TILE_THREADS, Tiling};
use crate::{DType, Groups, HostTensor, Result, Shape, Shaped, Tensor, TensorMut, constants, embed, mirror};

/// Multiplies the codes of a quantized tensor by their scales.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Dequantize<'a> {
    x: Quantized<Tensor<'a>>,
    direction: Direction,
    groups: Option<&'a Groups>,
    as_stored: bool,
}

impl<'a> Dequantize<'a> {
    /// Reads the `direction` part of `x`.
    pub fn new(x: Quantized<Tensor<'a>>, direction: Direction) -> Self {
        Self { x, direction, groups: None, as_stored: false }
    }

    /// The routing of a [`Routed`](Grouping::Routed) tensor.
    pub fn groups(self, groups: &'a Groups) -> Self {
        Self { groups: Some(groups), ..self }
    }

    /// Gives the values the shape of the codes: columnwise data stays transposed and padded. Use it for data that
    /// went through a Hadamard transform, whose padding holds values too.
    pub fn as_stored(self) -> Self {
        Self { as_stored: true, ..self }
    }

    /// Writes the values to `out`, which is F32, F16 or BF16. By default it has the rows and columns of the
    /// matrix that was quantized, whatever the direction.
    pub fn run(self, stream: &CudaStream, out: TensorMut<'_>) -> Result<()> {
        let (layout, output) = (self.x.layout(), out.shape().dtype);
        check(if self.as_stored { layout.data_shape(self.direction) } else { layout.shape() }, out.shape())?;
        let mut call = Call::new(stream)?;
        let params = Params {
            tiling: Tiling::of_layout(&mut call, &layout, self.groups)?,
            x: call.read_side("x", &self.x, self.direction)?,
            out: call.write("out", out)?,
        };
        let variant = Variant::new(layout, self.direction, &params.x, output, self.as_stored);
        // SAFETY: `x` has the shapes of its layout, which the tiling and `out` have too.
        unsafe { PreparedDequantize { function: call.load(variant)?, params }.launch(&call) }
    }
}

/// A dequantization that is bound and loaded, as a step of another operation.
pub struct PreparedDequantize {
    function: Function<Variant>,
    params: Params,
}

impl PreparedDequantize {
    /// Prepares to write the codes of `x` times the scales of their blocks to `out`, as stored and in BF16. NVFP4's amax
    /// is left out.
    pub fn of_blocks<'a>(
        call: &mut Call<'a>,
        layout: Layout,
        direction: Direction,
        groups: Option<&'a Groups>,
        x: Side,
        out: Matrix,
    ) -> Result<Self> {
        let params =
            Params { tiling: Tiling::of_layout(call, &layout, groups)?, x: Side { amax: 0, ..x }, out };
        let as_stored = direction == Direction::Columnwise;
        Ok(Self { function: call.load(Variant::new(layout, direction, &x, DType::BF16, as_stored))?, params })
    }

    /// Enqueues it.
    ///
    /// # Safety
    /// `call` must be the one that it was made with. It must have bound the input and the output, in the layout's shapes.
    pub unsafe fn launch(self, call: &Call<'_>) -> Result<()> {
        // SAFETY: the caller's promise, and the tiling is the layout's.
        unsafe { call.launch(self.function, self.params.tiling.blocks(call.device()), &self.params) }
    }
}

const CODES: &[DType] = &[DType::E4M3, DType::E5M2, DType::E2M1];

fn check(x: Shape, out: Shape) -> Result<()> {
    x.must_hold("x", CODES)?;
    out.must_hold("out", DType::WIDE)?;
    out.must_be("out", Shape { dtype: out.dtype, ..x })
}

/// [`Dequantize`] on the CPU. `sizes` is the routing of a routed tensor; its spare rows come out as zeros.
pub fn dequantize(
    x: &Quantized<HostTensor>,
    direction: Direction,
    sizes: Option<&[usize]>,
    dtype: DType,
) -> Result<HostTensor> {
    let stored = dequantize_as_stored(x, direction, sizes, dtype)?;
    let mut out = HostTensor::zeros(Shape { dtype, ..x.layout().shape() });
    for block in x.layout().blocks(direction, sizes)? {
        for (row, col) in block.elements().filter(|(row, _)| block.real_rows.contains(row)) {
            let (at_row, at_col) = block.place(row, col);
            out.set_code(row, col, stored.code(at_row, at_col));
        }
    }
    Ok(out)
}

/// [`Dequantize::as_stored`] on the CPU.
pub fn dequantize_as_stored(
    x: &Quantized<HostTensor>,
    direction: Direction,
    sizes: Option<&[usize]>,
    dtype: DType,
) -> Result<HostTensor> {
    let part = x.required("x", direction)?;
    let mut out = HostTensor::zeros(Shape { dtype, ..part.data.shape() });
    check(part.data.shape(), out.shape())?;
    for block in x.layout().blocks(direction, sizes)? {
        let scale = part.scale_inv.as_ref().map_or(1.0, |scales| scales.get(block.scale.0, block.scale.1));
        let scale =
            part.amax.as_ref().map_or(scale, |amax| scale * amax.get(0, block.group) * (1.0 / 2688.0));
        for (row, col) in block.elements().map(|(row, col)| block.place(row, col)) {
            out.set(row, col, part.data.get(row, col) * scale);
        }
    }
    Ok(out)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    tiling: Tiling,
    x: Side,
    out: Matrix,
}

mirror!(Params { tiling, x, out });

#[derive(Clone, Copy, PartialEq, Eq)]
struct Variant {
    input: DType,
    output: DType,
    scaling: Scaling,
    columnwise: bool,
    as_stored: bool,
    routed: bool,
    aligned: bool,
}

impl Variant {
    fn new(layout: Layout, direction: Direction, x: &Side, output: DType, as_stored: bool) -> Self {
        Self {
            input: layout.shape().dtype,
            output,
            scaling: layout.scaling(),
            columnwise: direction == Direction::Columnwise,
            as_stored,
            routed: matches!(layout.grouping(), Grouping::Routed(_)),
            aligned: x.data.has_whole_lines(),
        }
    }
}

impl Kernel for Variant {
    type Params = Params;

    fn program() -> &'static Program<Self> {
        static PROGRAM: Program<Variant> = Program::new(embed!("common" / "dequantize.cu"), &[]);
        &PROGRAM
    }

    fn constants(&self) -> Vec<(&'static str, String)> {
        constants!(
            INPUT = self.input,
            OUTPUT = self.output,
            SCALING = self.scaling.constant(),
            COLUMNWISE = self.columnwise,
            AS_STORED = self.as_stored,
            ROUTED = self.routed,
            ALIGNED = self.aligned,
        )
    }

    fn is_default(&self) -> bool {
        // The demo checks its GEMMs against their inputs in F32.
        let feeds_gemm = matches!(self.scaling, Scaling::Block1x128 | Scaling::Block128x128);
        let has_output = self.output == DType::BF16 || self.output == DType::F32 && feeds_gemm;
        has_output && self.input != DType::E5M2 && self.aligned && !self.as_stored
    }

    fn block(&self) -> Block {
        Block::of(TILE_THREADS)
    }
}

pub(super) fn catalogue(coverage: Coverage) -> Vec<Unit> {
    let mut all = crate::variants!(Variant {
        output: DType::WIDE,
        scaling: &[Scaling::FP8, Scaling::NVFP4].concat(),
        input: CODES,
        as_stored: &[true, false],
        columnwise: &[false, true],
        routed: &[false, true],
        aligned: &[false, true],
    });
    all.retain(|variant| variant.scaling.is_nvfp4() == (variant.input == DType::E2M1));
    coverage.select(all)
}
