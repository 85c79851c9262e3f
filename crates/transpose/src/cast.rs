//! The fused cast: its options, and the checks of its tensors.

use bytemuck::Zeroable;
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::kernel::{Call, Matrix, Tiling, Work};
use fusewire_core::{
    Buffer, BufferMut, DType, Direction, Grouping, Groups, List, Quantized, Result, Shape, Shaped, Tensor,
    TensorMut, ensure,
};

use crate::Nonlinearity;
use crate::config::{Config, Fusion, Params, Source};
use crate::dbias::Dbias;
use crate::gating::Gating;
use crate::scale::{ScaleOptions, ScaleSource};

/// Quantizes F32, F16 or BF16 data in one read, with whatever is fused into it.
///
/// The output decides the element type, the [`Scaling`](crate::Scaling) and the directions. The *values* are the
/// input after any gather and nonlinearity, in F32. Amaxes and bias gradients are taken from them, before scaling.
///
/// Per-tensor scales and amaxes are buffers with an entry for each group or listed tensor. An empty group or
/// tensor gets no `scale_inv`. A rowwise-only copy to F32, F16 or BF16 has no scale: it ignores a given one and
/// writes no `scale_inv`.
#[derive(Debug)]
#[must_use]
pub struct Cast<'a, X = Tensor<'a>> {
    x: X,
    scales: ScaleOptions<'a>,
    fused: Fused<'a>,
}

/// The options that a list does not have.
#[derive(Debug, Default)]
struct Fused<'a> {
    nonlinearity: Option<Nonlinearity>,
    dy: Option<Tensor<'a>>,
    gating: Gating<'a>,
    groups: Option<&'a Groups>,
    gather: Option<Buffer<'a, i32>>,
    dbias: Option<Dbias<'a>>,
}

impl<'a, X> Cast<'a, X> {
    /// Multiplies by these per-tensor scales. The default is 1.
    pub fn scale(mut self, scale: impl Into<Buffer<'a, f32>>) -> Self {
        self.scales.source = ScaleSource::Given(scale.into());
        self
    }

    /// Takes the scales that bring these amaxes to the top of the format. They may come from
    /// an earlier call with no directions, reduced over ranks.
    pub fn scale_from_amax(mut self, amax: impl Into<Buffer<'a, f32>>) -> Self {
        self.scales.source = ScaleSource::FromAmax(amax.into());
        self
    }

    /// Overwrites `amax` in a first pass over the input, then scales as [`scale_from_amax`](Self::scale_from_amax).
    pub fn current_scaling(mut self, amax: impl Into<BufferMut<'a, f32>>) -> Self {
        self.scales.source = ScaleSource::Current(amax.into());
        self
    }

    /// Raises `amax` to the largest magnitude among the values, skipping NaN.
    pub fn merge_amax(mut self, amax: impl Into<BufferMut<'a, f32>>) -> Self {
        (self.scales.amax, self.scales.reset_amax) = (Some(amax.into()), false);
        self
    }

    /// Like [`merge_amax`](Self::merge_amax), but starts from zero.
    pub fn amax(mut self, amax: impl Into<BufferMut<'a, f32>>) -> Self {
        (self.scales.amax, self.scales.reset_amax) = (Some(amax.into()), true);
        self
    }

    /// Where a scale comes from an amax, treats the amax as at least `epsilon`. The default is 0.
    pub fn epsilon(mut self, epsilon: f32) -> Self {
        self.scales.epsilon = epsilon;
        self
    }

    /// Where a scale comes from an amax, rounds it down to a power of two. The default is on for blocks and off
    /// for tensors.
    pub fn power_of_two(mut self, on: bool) -> Self {
        self.scales.power_of_two = Some(on);
        self
    }

    /// Lets an overflow show: no value that shares a scale with an infinity is finite once it is dequantized or
    /// multiplied. The default is off, as in Transformer Engine, where an infinity saturates to the largest code.
    ///
    /// The scale must come from an amax. MXFP8 needs no option, since its infinities dequantize to infinity.
    pub fn propagate_infinity(mut self, on: bool) -> Self {
        self.scales.propagate_infinity = on;
        self
    }

    /// Writes nothing at all if `noop` holds exactly 1.0 when the cast runs.
    pub fn skip_if(mut self, noop: impl Into<Buffer<'a, f32>>) -> Self {
        self.scales.noop = Some(noop.into());
        self
    }
}

impl<'a> Cast<'a> {
    /// A cast of one buffer.
    pub fn new(x: Tensor<'a>) -> Self {
        Self { x, scales: ScaleOptions::default(), fused: Fused::default() }
    }

    /// Casts `nonlinearity(x)`.
    pub fn forward(mut self, nonlinearity: impl Into<Nonlinearity>) -> Self {
        (self.fused.nonlinearity, self.fused.dy) = (Some(nonlinearity.into()), None);
        self
    }

    /// Casts the gradient of `x`, given the gradient `dy` of `nonlinearity(x)`.
    pub fn backward(mut self, nonlinearity: impl Into<Nonlinearity>, dy: Tensor<'a>) -> Self {
        (self.fused.nonlinearity, self.fused.dy) = (Some(nonlinearity.into()), Some(dy));
        self
    }

    /// Says that a gated input is not two halves, but `run` columns of `a` and `run` columns of `b` in turn. Its
    /// gradient has the same order. A `run` of 1 or a multiple of 8 is fast.
    pub fn interleaved(mut self, run: usize) -> Self {
        self.fused.gating.run = Some(run);
        self
    }

    /// Multiplies the gated units of output row `m` by `scales[m]`, such as a router's gate. Give it in both directions.
    pub fn row_scales(mut self, scales: impl Into<Buffer<'a, f32>>) -> Self {
        self.fused.gating.row_scales = Some(scales.into());
        self
    }

    /// Backward only: overwrites `parts`, whose rows add up to the gradients of the row scales. It is F32, with a
    /// column for every 128 columns of `x` or fewer.
    pub fn row_scale_grads(mut self, parts: TensorMut<'a>) -> Self {
        self.fused.gating.row_scale_grads = Some(parts);
        self
    }

    /// The routing of a [`Routed`](Grouping::Routed) output.
    pub fn groups(mut self, groups: &'a Groups) -> Self {
        self.fused.groups = Some(groups);
        self
    }

    /// Takes row `m` of the output from row `rows[m]` of `x` and `dy`. It needs [`groups`](Self::groups): an
    /// index that is out of range gives a row of zeros and raises their flag.
    pub fn gather(mut self, rows: impl Into<Buffer<'a, i32>>) -> Self {
        self.fused.gather = Some(rows.into());
        self
    }

    /// Overwrites row `g` of `dbias` with the column sums of the values of group `g`. It is F32, F16 or BF16.
    /// `workspace` has at least [`dbias_workspace_len`](crate::dbias_workspace_len) elements.
    pub fn dbias(mut self, dbias: TensorMut<'a>, workspace: impl Into<BufferMut<'a, f32>>) -> Self {
        self.fused.dbias = Some(Dbias { out: dbias, workspace: workspace.into() });
        self
    }

    /// Enqueues the cast. If `out` has neither direction, only the amax and the bias gradient are written.
    pub fn run(self, stream: &CudaStream, out: Quantized<TensorMut<'_>>) -> Result<()> {
        let (Self { x, scales, fused }, layout) = (self, out.layout());
        fused.check(x.shape(), layout.shape())?;
        let source = match (fused.groups, fused.gather) {
            (None, _) => Source::Equal,
            (Some(_), None) => Source::Routed,
            (Some(_), Some(_)) => Source::Gathered,
        };
        let mut config = config(x.shape().dtype, &out, source);
        config.fusion =
            Fusion::of(fused.nonlinearity, fused.dy.is_some(), fused.gating.first_option().is_some());
        let has_regular_lines = fused.gating.has_regular_lines();
        config.dbias = fused.dbias.is_some();

        let mut call = Call::new(stream)?;
        let mut params = Params {
            tiling: Tiling::of_layout(&mut call, &layout, fused.groups)?,
            gating: fused.gating.bind(&mut call, x.shape(), layout.shape().rows)?,
            x: call.read("x", x)?,
            dy: fused.dy.map_or(Ok(Matrix::default()), |dy| call.read("dy", dy))?,
            out: call.write_quantized("out", out)?,
            gather: fused
                .gather
                .map_or(Ok(0), |rows| call.read_buffer("gather", rows, layout.shape().rows))?,
            clamp: fused.nonlinearity.map(Nonlinearity::clamp_record).unwrap_or_default(),
            ..Params::zeroed()
        };
        // Each half of a gated input must have whole lines of its own, and then it is as wide as the output or `dy`.
        config.aligned = params.x.has_whole_lines()
            && params.dy.has_whole_lines()
            && layout.shape().cols.is_multiple_of(8)
            && has_regular_lines;
        let finish = fused.dbias.map(|dbias| dbias.bind(&mut call, &mut params, scales.noop)).transpose()?;
        let blocks = params.tiling.blocks(call.device());
        // SAFETY: the inputs were checked against the layout, which the output and the tiling follow.
        unsafe {
            scales.launch(&mut call, config, blocks, params)?;
            finish.map_or(Ok(()), |finish| finish.launch(&call))
        }
    }
}

impl Fused<'_> {
    fn check(&self, x: Shape, out: Shape) -> Result<()> {
        x.must_hold("x", DType::WIDE)?;
        let activated = self.nonlinearity.map_or(Ok(x), |f| f.output_shape(x))?;
        self.dy.map_or(Ok(()), |dy| dy.shape().must_be("dy", activated))?;
        self.gating.check(self.nonlinearity, self.dy.is_some(), x, out.rows)?;
        let gathers = self.gather.is_some();
        ensure!(
            !gathers || self.groups.is_some(),
            Value,
            "gather",
            "needs groups, whose flag reports a bad index"
        );
        let values = if self.dy.is_some() { x } else { activated };
        out.must_be("out", Shape::new(out.dtype, if gathers { out.rows } else { x.rows }, values.cols))
    }
}

impl<'a> Cast<'a, &'a List<Tensor<'a>>> {
    /// A cast of separate tensors of one element type, in one launch.
    pub fn list(x: &'a List<Tensor<'a>>) -> Self {
        Self { x, scales: ScaleOptions::default(), fused: Fused::default() }
    }

    /// Enqueues the cast. The outputs are whole tensors with one element type, scaling and set of directions.
    pub fn run(self, stream: &CudaStream, out: &mut List<Quantized<TensorMut<'_>>>) -> Result<()> {
        let (count, outputs) = (self.x.items().len(), out.items().len());
        ensure!(outputs == count, Shape, "out", "has {outputs} tensors, but x has {count}");
        let (mut shared, mut tiles) = (None, 0);
        for (index, (x, out)) in self.x.items().iter().zip(out.items()).enumerate() {
            let (x, layout) = (x.shape(), out.layout());
            let own = config(x.dtype, out, Source::List);
            let fits = layout.shape() == Shape { dtype: layout.shape().dtype, ..x }
                && layout.grouping() == Grouping::Whole;
            ensure!(
                fits,
                Shape,
                "out",
                "tensor {index} is {}, {:?}, but x is {x}, Whole",
                layout.shape(),
                layout.grouping()
            );
            ensure!(
                own == *shared.get_or_insert(own),
                Value,
                "out",
                "tensor {index} differs from the first in types, scaling or directions"
            );
            tiles += Tiling::whole(x.rows, x.cols).tiles();
        }
        let Some(config) = shared else { return Ok(()) };
        self.x.items()[0].shape().must_hold("x", DType::WIDE)?;

        let mut call = Call::new(stream)?;
        let (inputs, outputs) = (call.read_list("x", self.x)?, call.write_list("out", out)?);
        let mut params = Params { x_list: inputs.address, out_list: outputs.address, ..Params::zeroed() };
        (params.tiling.groups.count, params.tiling.row_tiles) = (count as u32, tiles as u32);
        let blocks = Work::exactly(tiles, count as u32).blocks(call.device());
        let aligned = inputs.records.iter().all(|x| x.rows == 0 || x.has_whole_lines());
        // SAFETY: both tables have `count` records, and each output has the extents of its input.
        unsafe { self.scales.launch(&mut call, Config { aligned, ..config }, blocks, params) }
    }
}

/// The config of a cast with nothing fused.
fn config(input: DType, out: &Quantized<TensorMut<'_>>, source: Source) -> Config {
    Config {
        input,
        output: out.layout().shape().dtype,
        fusion: Fusion::None,
        scaling: out.layout().scaling(),
        rowwise: out.part(Direction::Rowwise).is_some(),
        columnwise: out.part(Direction::Columnwise).is_some(),
        dbias: false,
        source,
        aligned: false,
    }
}
