//! Serves one expert layer of a model from its safetensors folder, and holds the result against FP64.
//!
//! ```sh
//! cargo run --release --package fusewire-moe --example serve -- FOLDER [LAYER]
//! ```
//!
//! With no GPU it says so, and runs the CPU reference alone. `docs/checkpoints.md` lists what it can open.

pub(crate) mod block;
pub(crate) mod folder;
mod weights;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fusewire_moe::cudarc::driver::CudaStream;
use fusewire_moe::reference::{Expert, TokenRouter};
use fusewire_moe::*;
use fusewire_testkit::compare::{FP8_LAYER_ERROR, LAYER_ERROR, rows_within};

use self::block::{Block, Tensors};
use self::folder::Folder;
use self::weights::Weights;

/// Every batch starts with the same tokens, of which the reference computes so many.
const CHECKED_TOKENS: usize = 2;

/// Stand-ins for hidden states, of about unit variance. F16 and BF16 both hold them exactly.
fn hidden_states(dtype: DType, tokens: usize, hidden: usize) -> HostTensor {
    let value = |index: usize| (index * index % 1009 % 113) as f32 / 32.0 - 1.75;
    HostTensor::from_fn(Shape::new(dtype, tokens, hidden), |token, col| value(token * hidden + col))
}

/// The first tokens' outputs in FP64. It reads only the experts that they choose.
pub(crate) fn on_the_cpu(block: &Block<'_>) -> Result<Vec<f64>> {
    let hidden = block.router_weights.shape().cols;
    let (x, mut y) = (hidden_states(DType::F32, CHECKED_TOKENS, hidden), vec![0.0; CHECKED_TOKENS * hidden]);
    for (token, sums) in y.chunks_mut(hidden).enumerate() {
        let logits: Vec<f32> = (0..block.count()).map(|expert| block.logit(&x, token, expert)).collect();
        let choices = TokenRouter::new(block.router, &logits, block.selection_bias.as_deref())?;
        let input: Vec<f64> = x.rows(token..token + 1).values().map(f64::from).collect();
        for (&id, gate) in choices.ids().iter().zip(choices.gates()) {
            let Tensors { weights, biases, form } = block.load(id..id + 1)?;
            let values = weights.map(Weights::into_values);
            let expert =
                Expert::of(&form.describe(values.each_ref(), biases.as_ref().map(<[_; 2]>::each_ref)))?;
            sums.iter_mut().zip(expert.forward(&input, gate)?).for_each(|(sum, part)| *sum += part);
        }
        println!("token {token} chooses {:?}; y starts {:.5?}", choices.ids(), &sums[..hidden.min(4)]);
    }
    Ok(y)
}

pub(crate) fn on_the_gpu(
    stream: &Arc<CudaStream>,
    block: &Block<'_>,
    batches: &[usize],
    exact: &[f64],
) -> Result<()> {
    // Once, as the server starts.
    let (count, top_k) = (block.count(), block.router.top_k());
    let Tensors { weights: [up, down], biases, form } = block.load(0..count)?;
    let upload = |host: &HostTensor| DeviceTensor::upload(stream, host);
    let weights = [up.upload(stream)?, down.upload(stream)?];
    let biases = biases.map(|[up, down]| anyhow::Ok([upload(&up)?, upload(&down)?])).transpose()?;
    let selection_bias = block.selection_bias.as_ref().map(|bias| stream.clone_htod(bias)).transpose()?;

    let bias_views = biases.as_ref().map(|biases| biases.each_ref().map(DeviceTensor::view));
    let experts = form.describe(weights.each_ref().map(Weights::operand), bias_views);
    let ExpertsConfig { dtype, hidden, quantization, .. } = experts.config(count)?;
    let inference = Inference::new(experts, count, top_k, batches.iter().copied().max().unwrap_or(0))?;
    let mut workspace = inference.workspace(stream)?;
    inference.warm_up(stream)?;

    for &tokens in batches {
        let x = hidden_states(dtype, tokens, hidden);
        let logits = HostTensor::from_fn(Shape::new(DType::F32, tokens, count), |t, e| block.logit(&x, t, e));
        let (mut y, x, logits) = (DeviceTensor::zeros(stream, x.shape())?, upload(&x)?, upload(&logits)?);
        let mut ids = stream.alloc_zeros::<i32>(tokens * top_k)?;
        let mut gates = DeviceTensor::zeros(stream, Shape::new(DType::F32, tokens, top_k))?;

        // For each batch.
        let bias = selection_bias.as_ref().map(Buffer::from);
        block.router.forward(stream, logits.view(), bias, &mut ids, gates.view_mut())?;
        inference.run(stream, x.view(), &ids, gates.view(), y.view_mut(), &mut workspace)?;

        let checked = tokens.min(CHECKED_TOKENS);
        let bound = if quantization == Quantization::Fp8 { FP8_LAYER_ERROR } else { LAYER_ERROR };
        let error = rows_within(&y.download(stream)?.rows(0..checked), &exact[..checked * hidden], bound);
        let error = error.map_err(anyhow::Error::msg)?;
        println!("{tokens:4} tokens: error {error:.4} by {}", inference.plan(stream, tokens)?);
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    ensure!((1..=2).contains(&arguments.len()), "usage: serve FOLDER [LAYER]");
    let layer = arguments.get(1).map_or(Ok(0), |layer| layer.to_string_lossy().parse());
    let folder = Folder::open(Path::new(&arguments[0]))?;
    let block = Block::open(&folder, layer.context("LAYER must be a whole number")?)?;

    let exact = on_the_cpu(&block)?;
    match open_gpu(0) {
        Ok(context) => on_the_gpu(&context.default_stream(), &block, &[1, 16, 512], &exact)?,
        Err(error) => println!("only the CPU reference ran: {error}"),
    }
    Ok(())
}
