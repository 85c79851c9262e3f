//! Decode: a small batch in three launches, straight from the router's ids.

use bytemuck::Zeroable;
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::kernel::{Call, Function, Matrix, StoredScalesRecord, TensorMap};
use fusewire_core::reference::ScaleRule;
use fusewire_core::{DType, Direction, Result, Shape, Shaped, Tensor, ViewMut, WeightFormat};
use fusewire_grouped_gemm::Operand;

use super::kernels::{
    COMBINE_THREADS, CombineParams, Decode, DecodeCombine, DecodeParams, Format, MOST_PAIRS, Method,
    Projection,
};
use super::plan::{Load, Obstacle};
use super::{Batch, Inference};
use crate::memory::padded_len;
use crate::router_output::RouterOutput;
use crate::{ExpertId, ExpertsConfig, Quantization};

/// The units and the outputs of the experts, with a row for each pair. They lie in the workspace in this order.
fn activations(config: &ExpertsConfig, pairs: usize) -> [Shape; 2] {
    [config.inner, config.hidden].map(|cols| Shape::new(config.dtype, pairs, cols))
}

pub(super) fn workspace_len(config: &ExpertsConfig, pairs: usize) -> usize {
    activations(config, pairs.min(MOST_PAIRS)).into_iter().map(padded_len).sum()
}

/// A value, or what keeps the decode kernel from it.
type OrObstacle<T> = std::result::Result<T, Obstacle>;

/// One tensor of all experts' weights, as the kernel sees it.
#[derive(Clone, Copy)]
struct Stack {
    /// The first expert's.
    matrix: Matrix,
    scales: StoredScalesRecord,
    format: Format,
}

impl Stack {
    fn bind<'a>(
        call: &mut Call<'a>,
        name: &'static str,
        weights: Operand<'a>,
        inference: &Inference<'_>,
    ) -> Result<OrObstacle<Self>> {
        let ExpertsConfig { count, transposed, quantization, .. } = inference.config;
        let is_fp8 = quantization == Quantization::Fp8;
        let of_fp8 = |by_lines: bool| match (inference.batch_invariant, by_lines) {
            (false, _) => Method::Expand,
            (true, false) => Method::Cast,
            (true, true) => Method::CastByLines,
        };
        let scaled = |codes, scales, method| Format { codes, scales: Some(scales), transposed, method };
        let (all, scales, format) = match weights {
            Operand::Tensor(stack) => {
                let format =
                    Format { codes: stack.shape().dtype, scales: None, transposed, method: Method::Direct };
                (call.read(name, stack)?, StoredScalesRecord::default(), format)
            }
            Operand::Quantized(stack) if is_fp8 && !transposed => {
                let side = call.read_side(name, &stack, Direction::Rowwise)?;
                let scales = StoredScalesRecord {
                    address: side.scales.address,
                    line_stride: side.scales.padded_blocks,
                    matrix_lines: side.data.rows / count as u32,
                    group_matrices: 1,
                    format: WeightFormat::Fp8Block as u32,
                    ..StoredScalesRecord::default()
                };
                (side.data, scales, scaled(DType::E4M3, DType::F32, of_fp8(false)))
            }
            // The GEMM rounds expanded FP8 weights with their scales, and decode scales the sums.
            Operand::Stored(stack)
                if inference.batch_invariant && !is_fp8 && stack.shape().dtype.bits() == 8 =>
            {
                return Ok(Err(Obstacle::Form(name)));
            }
            Operand::Stored(stack) if !transposed => {
                let (record, codes) = (call.read_stored(name, &stack, count)?, stack.shape().dtype);
                let method =
                    if codes.bits() == 8 { of_fp8(!stack.shares_scales(count, 128)) } else { Method::Expand };
                (record.codes, record.scales, scaled(codes, stack.scales().shape().dtype, method))
            }
            _ => return Ok(Err(Obstacle::Form(name))),
        };
        // Scales are copied in aligned words, the first of which must not start before them.
        if !TensorMap::can_describe(&all) || !scales.address.is_multiple_of(16) {
            return Ok(Err(Obstacle::Unaligned(name)));
        }
        Ok(Ok(Self { matrix: Matrix { rows: all.rows / count as u32, ..all }, scales, format }))
    }

    fn map(&self, count: usize, box_rows: usize) -> Result<TensorMap> {
        let slab_bytes = u64::from(self.matrix.rows) * self.matrix.pitch;
        TensorMap::with_box_rows(&self.matrix, self.format.codes, count as u32, slab_bytes, box_rows)
    }

    fn lines(&self) -> u32 {
        if self.format.transposed { self.matrix.cols } else { self.matrix.rows }
    }
}

/// All weights and biases.
pub(super) struct Weights {
    gate_proj: Option<Stack>,
    up: Stack,
    down: Stack,
    up_bias: Option<(DType, Matrix)>,
    down_bias: Option<(DType, Matrix)>,
}

impl Weights {
    pub fn bind<'a>(call: &mut Call<'a>, inference: &Inference<'a>) -> Result<OrObstacle<Self>> {
        let experts = inference.experts;
        let mut stack = |name, weights| Stack::bind(call, name, weights, inference);
        let gate_proj = experts.gate_proj.map(|weights| stack("gate_proj", weights)).transpose()?;
        let (up, down) = (stack("up", experts.up)?, stack("down", experts.down)?);
        let mut bias = |name, bias: Option<Tensor<'a>>| {
            bias.map(|bias| call.read(name, bias).map(|matrix| (bias.shape().dtype, matrix))).transpose()
        };
        let (up_bias, down_bias) = (bias("up_bias", experts.up_bias)?, bias("down_bias", experts.down_bias)?);

        let all =
            || Self { gate_proj: gate_proj.transpose()?, up: up?, down: down?, up_bias, down_bias }.checked();
        Ok(all())
    }

    fn checked(self) -> OrObstacle<Self> {
        if self.gate_proj.is_some_and(|gate_proj| gate_proj.format != self.up.format) {
            return Err(Obstacle::Form("gate_proj"));
        }
        if self.down_bias.is_some_and(|(_, bias)| !bias.is_aligned(16)) {
            return Err(Obstacle::Unaligned("down_bias"));
        }
        Ok(self)
    }
}

/// Enqueues the batch. It returns false, having launched nothing, if the kernel cannot take these weights or tokens.
pub(super) fn run<I: ExpertId>(
    inference: &Inference<'_>,
    stream: &CudaStream,
    load: Load,
    batch: &mut Batch<'_, I>,
) -> Result<bool> {
    let (config, mut call) = (&inference.config, Call::new(stream)?);
    let Ok(mut weights) = Weights::bind(&mut call, inference)? else { return Ok(false) };
    let (x, y) = (call.read("x", batch.x)?, call.write("y", batch.y.view_mut())?);
    if !x.is_aligned(16) || !y.is_aligned(16) {
        return Ok(false);
    }
    let pairs = batch.ids.len();
    let router = RouterOutput::bind(&mut call, batch.ids, batch.gates, config.count)?;
    let [units, rows] = activations(config, pairs);
    let (units, rows) =
        (dense(batch.workspace, units), dense(batch.workspace + padded_len(units) as u64, rows));

    // Permuting costs instructions for every eight rows, so it pays only for the lowest tiles.
    if weights.up.format.codes == DType::E2M1 && load.tile_rows == 16 && !inference.batch_invariant {
        (weights.up.format.method, weights.down.format.method) = (Method::Permute, Method::Permute);
    }

    let multiprocessors = inference.sm_budget.clamp(1, call.device().multiprocessors);
    let projector = Projector { call: &call, config, router, load, multiprocessors };
    let up =
        projector.prepare(up_projection(config), weights.gate_proj, weights.up, weights.up_bias, x, units)?;
    let down = projector.prepare(Projection::Down, None, weights.down, None, units, rows)?;
    let (bias_type, bias) = weights.down_bias.unzip();
    let combine = call.load(DecodeCombine { dtype: config.dtype, bias: bias_type })?;
    let of_combine = CombineParams { router, rows, out: y, bias: bias.unwrap_or_default() };
    let combine_blocks = (y.rows as usize * config.hidden / 8).div_ceil(COMBINE_THREADS) as u64;

    // SAFETY: the shapes agree, all buffers are bound, and the workspace holds both activations. The kernels leave out
    // ids that are no expert's. The first waits for all earlier work before it releases the second, and the later two
    // touch nothing that these three write until they have waited themselves.
    unsafe {
        for (function, blocks, params) in [up, down] {
            call.launch(function, blocks, &params)?;
        }
        call.launch(combine, combine_blocks, &of_combine)?;
    }
    Ok(true)
}

fn dense(address: u64, shape: Shape) -> Matrix {
    Matrix { address, pitch: shape.row_bytes() as u64, rows: shape.rows as u32, cols: shape.cols as u32 }
}

fn up_projection(config: &ExpertsConfig) -> Projection {
    let function = config.nonlinearity.function();
    match (config.nonlinearity.is_gated(), config.is_interleaved()) {
        (false, _) => Projection::Ungated(function),
        (true, false) => Projection::Halves(function),
        (true, true) => Projection::Interleaved(function),
    }
}

/// What the two projections share.
struct Projector<'a> {
    call: &'a Call<'a>,
    config: &'a ExpertsConfig,
    router: RouterOutput,
    load: Load,
    multiprocessors: usize,
}

impl Projector<'_> {
    /// Loads the kernel of one, and returns it with its blocks and its parameter.
    fn prepare(
        &self,
        projection: Projection,
        gate_proj: Option<Stack>,
        weights: Stack,
        bias: Option<(DType, Matrix)>,
        input: Matrix,
        out: Matrix,
    ) -> Result<(Function<Decode>, u64, DecodeParams)> {
        let Self { call, config, router, load, multiprocessors } = *self;
        let (bias_type, bias) = bias.unzip();
        let (dtype, format, tile_rows) = (config.dtype, weights.format, load.tile_rows);
        let cols = out.cols as usize;
        let kernel =
            Decode { projection, dtype, format, bias: bias_type, tile_rows, lines: TensorMap::BOX_ROWS };
        let kernel = kernel.fitted(load.experts, cols, multiprocessors);
        let map = weights.map(config.count, kernel.lines)?;
        // Loads that are in flight together also land together. Four-bit consumers take as long as the stream, so they need
        // their stages in order, above all in a single wave.
        let in_flight = if load.experts * kernel.column_tiles(cols) <= multiprocessors { 2 } else { 4 };
        let params = DecodeParams {
            maps: [gate_proj.map_or(Ok(map), |gate_proj| gate_proj.map(config.count, kernel.lines))?, map],
            scales: [gate_proj.unwrap_or(weights).scales, weights.scales],
            router,
            input,
            out,
            bias: bias.unwrap_or_default(),
            clamp: config.nonlinearity.clamp_record(),
            rule: ScaleRule::new(0.0, true)?.propagate_infinity(true),
            lines: weights.lines(),
            second_top: gate_proj.map_or(0, |gate_proj| gate_proj.lines()),
            is_ragged: (!weights.matrix.is_aligned(256)).into(),
            in_flight,
            ..DecodeParams::zeroed()
        };
        let most_tiles = config.count.min(out.rows as usize) * kernel.column_tiles(cols);
        let blocks = most_tiles.min(multiprocessors);
        Ok((call.load(kernel)?, blocks as u64, params))
    }
}
