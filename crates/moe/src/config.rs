//! The sizes and the form of a layer's experts, apart from their weights.

use fusewire_core::{DType, MAX_EXTENT, Nonlinearity, Result, Shape, ensure};

use crate::memory::{Extents, Home, Purpose, Sizes};

/// What [`Experts`](crate::Experts) are, as plain data. It is all that the sizes of a layer's buffers depend on, beside
/// the number of choices.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ExpertsConfig {
    /// The number of experts.
    pub count: usize,
    /// The columns of a token.
    pub hidden: usize,
    /// The units of an expert.
    #[doc(alias = "intermediate_size")]
    pub inner: usize,
    /// The type of the tokens, and of the weights unless they are quantized.
    pub dtype: DType,
    /// How the weights are quantized.
    pub quantization: Quantization,
    /// Whether they are a [checkpoint's](crate::StoredWeights). Those have no transposed codes, so the backward pass keeps
    /// its gradients in 16 bits.
    pub stored: bool,
    /// What lies between the two products.
    pub nonlinearity: Nonlinearity,
    /// Where the gate and up projections are, if the nonlinearity is gated.
    pub gate_up: GateUp,
    /// Whether each matrix is `[in, out]`, and not `[out, in]`.
    pub transposed: bool,
    /// Whether the first product has a bias.
    pub up_bias: bool,
    /// Whether the second product has a bias.
    pub down_bias: bool,
}

/// How the weights of [`Experts`](crate::Experts) are quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantization {
    /// They are in the tokens' type.
    None,
    /// FP8, as [`quantize_weights`](crate::quantize_weights) writes them or as a [checkpoint](crate::StoredWeights)
    /// stores them.
    Fp8,
    /// The tokens and their gradients keep their 16 bits, and the weights are expanded on their way to the tensor cores.
    /// That is how a checkpoint's MXFP4, NVFP4 or transposed FP8 is read, and any codes with
    /// [`weights_only`](crate::ExpertsBase::weights_only).
    #[doc(alias("W4A16", "W8A16"))]
    WeightsOnly,
    /// Both inputs of every product are MXFP8.
    Mxfp8,
    /// Both inputs of every product are NVFP4, by Transformer Engine's recipe. The weights have 16x16 blocks, both inputs of
    /// wgrad pass through a [Hadamard transform](crate::Layer::rht), and gradients may be rounded
    /// [stochastically](crate::Layer::stochastic).
    Nvfp4,
}

/// Where the gate and up projections of gated experts are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GateUp {
    /// In one matrix, with the gate's features first.
    Halves,
    /// In one matrix, a feature of each in turn, the gate's first.
    Interleaved,
    /// In two matrices.
    Separate,
}

impl ExpertsConfig {
    /// SwiGLU experts with no biases, whose weights are `[out, in]` and not quantized. Set the fields that differ.
    pub const fn new(count: usize, hidden: usize, inner: usize, dtype: DType) -> Self {
        Self {
            count,
            hidden,
            inner,
            dtype,
            quantization: Quantization::None,
            stored: false,
            nonlinearity: Nonlinearity::SWIGLU,
            gate_up: GateUp::Halves,
            transposed: false,
            up_bias: false,
            down_bias: false,
        }
    }

    /// The columns of the first product: `inner`, or twice that with a gate.
    pub const fn width(&self) -> usize {
        if self.nonlinearity.is_gated() { 2 * self.inner } else { self.inner }
    }

    /// The shape of `up` as a stack, in the tokens' type. Where the gate projection is apart, it has this shape too.
    pub const fn up_shape(&self) -> Shape {
        self.stack(if self.is_separate() { self.inner } else { self.width() }, self.hidden)
    }

    /// The shape of `down` as a stack, in the tokens' type.
    pub const fn down_shape(&self) -> Shape {
        self.stack(self.hidden, self.inner)
    }

    /// [`Layer::saved_len`](crate::Layer::saved_len), for `choices` that are the tokens times their `top_k`.
    pub fn saved_len(&self, choices: usize, frozen: bool) -> Result<usize> {
        self.buffer_len(Home::Saved, choices, Purpose::of_training(frozen))
    }

    /// [`Layer::workspace_len`](crate::Layer::workspace_len), likewise.
    pub fn workspace_len(&self, choices: usize, frozen: bool) -> Result<usize> {
        self.buffer_len(Home::Workspace, choices, Purpose::of_training(frozen))
    }

    pub(crate) const fn is_separate(&self) -> bool {
        self.nonlinearity.is_gated() && matches!(self.gate_up, GateUp::Separate)
    }

    pub(crate) const fn is_interleaved(&self) -> bool {
        self.nonlinearity.is_gated() && matches!(self.gate_up, GateUp::Interleaved)
    }

    const fn stack(&self, out_features: usize, in_features: usize) -> Shape {
        let (rows, cols) =
            if self.transposed { (in_features, out_features) } else { (out_features, in_features) };
        Shape::new(self.dtype, self.count.saturating_mul(rows), cols)
    }

    pub(crate) fn buffer_len(&self, home: Home, choices: usize, purpose: Purpose) -> Result<usize> {
        for (name, extent) in
            [("choices", choices), ("count", self.count), ("hidden", self.hidden), ("inner", self.inner)]
        {
            ensure!(extent <= MAX_EXTENT, Limit, name, "is {extent}, but the limit is {MAX_EXTENT}");
        }
        Ok(Sizes::new(&Extents::new(self, choices))?.len(purpose, home))
    }
}
