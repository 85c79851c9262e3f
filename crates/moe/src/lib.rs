//! A mixture-of-experts layer, forward and backward, in BF16, F16, block-scaled FP8, MXFP8 or NVFP4, or on the
//! quantized weights of a checkpoint.
//!
//! | Operation | What it does |
//! |---|---|
//! | [`Router`] | Turns logits into each token's ids and gates |
//! | [`Routing`] | Sorts the tokens' choices by expert, in a stable order |
//! | [`dispatch`] | Copies each token to the rows of its experts |
//! | [`Combine`] | Adds up each token's rows, weighted by its gates |
//! | [`Experts`] | Describes the experts: their weights, biases and activation |
//! | [`Layer`] | Runs the experts: `y[t] = Σ gate · down(activation(up(x[t])))` |
//! | [`Inference`] | Serves them, to batches of any size |
//! | [`Gradients`] | Says which gradients the backward pass computes |
//! | [`Exchange`] | Packs tokens for the ranks that have their experts, and sums what comes back |
//! | [`quantize_weights`] | Prepares a weight stack for FP8, MXFP8 or NVFP4 |
//!
//! The host never sees the routing, so a whole step fits in one CUDA graph that follows it.
//!
//! ```no_run
//! use fusewire_moe::*;
//!
//! let stream = open_gpu(0)?.default_stream();
//! let (tokens, top_k, experts, hidden, inner) = (4096, 2, 8, 1024, 512);
//! let bf16 = |rows, cols| DeviceTensor::zeros(&stream, Shape::new(DType::BF16, rows, cols));
//! let (up, down) = (bf16(experts * 2 * inner, hidden)?, bf16(experts * hidden, inner)?);
//! let (x, mut y) = (bf16(tokens, hidden)?, bf16(tokens, hidden)?);
//! let (ids, gates) = (stream.clone_htod(&[3, 5].repeat(tokens))?, stream.clone_htod(&[0.5f32; 8192])?);
//!
//! let mut routing = Routing::new(&stream, tokens, top_k, experts)?;
//! routing.update(&stream, &ids, &gates)?;
//! let layer = Layer::new(&routing, up.view(), down.view())?;
//! let (mut saved, mut workspace) = (layer.saved(&stream)?, layer.workspace(&stream)?);
//! layer.forward(&stream, x.view(), y.view_mut(), &mut saved, &mut workspace)?;
//! # Ok::<(), Error>(())
//! ```

mod backward;
mod bias_grads;
mod buffers;
mod checks;
mod choice_rows;
mod choices;
mod codes;
mod config;
mod exchange;
mod experts;
mod fp8;
mod gate_grads;
mod gates;
mod gradients;
mod inference;
mod layer;
mod memory;
mod products;
mod quantization;
mod recipe;
pub mod reference;
mod router;
mod router_output;
mod routing;
mod steps;

pub use choices::{Combine, dispatch};
#[doc(hidden)]
pub use codes::dispatch_codes;
pub use config::{ExpertsConfig, GateUp, Quantization};
pub use exchange::Exchange;
pub use experts::{Experts, ExpertsBase};
pub use fp8::weights_layout;
use fusewire_core::jit::{Arch, Unit};
use fusewire_core::kernel::Coverage;
pub use fusewire_core::types::*;
pub use fusewire_core::{
    Activation, Clamp, Direction, Grouping, LAYOUT_FORMAT, Layout, Nonlinearity, Part, Quantized, Scaling,
    StoredWeights, WeightFormat,
};
pub use fusewire_grouped_gemm::{GroupedGemm, Operand};
pub use gradients::{Gradients, WeightsMut};
pub use inference::{Inference, InferencePlan};
pub use layer::Layer;
pub use quantization::quantize_weights;
pub use recipe::Recipe;
pub use router::Router;
pub use routing::{ExpertId, Routing};

/// The variants of this crate's own kernels.
#[doc(hidden)]
pub fn catalogue(arch: Arch, coverage: Coverage) -> Vec<Unit> {
    let (route, gate_grads) = (coverage.select([routing::Route]), coverage.select([gate_grads::GateGrads]));
    [
        route,
        gate_grads,
        choices::catalogue(coverage),
        codes::catalogue(coverage),
        bias_grads::catalogue(coverage),
        router::catalogue(coverage),
        exchange::catalogue(coverage),
        inference::catalogue(arch, coverage),
    ]
    .concat()
}
