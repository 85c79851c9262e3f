//! The one description of a layer's experts, which training, inference and the CPU reference all read.

use fusewire_core::{
    DType, Error, Grouping, HostTensor, Layout, Nonlinearity, Quantized, Result, Rule, Shape, Shaped,
    StoredWeights, Tensor, ensure,
};
use fusewire_grouped_gemm::Operand;

use crate::{ExpertsConfig, GateUp, Quantization, checks};

/// The weights, biases and activation of a layer's experts. Each expert computes
/// `down(nonlinearity(up(x) + up_bias)) + down_bias`.
///
/// Weights are read where they lie, as a stack with the experts' matrices on top of each other, or as a
/// [`List`](crate::List) of matrices. All are BF16, all F16, or all have one [`Quantization`]. The options are
/// those of [`ExpertsBase`].
///
/// ```no_run
/// use fusewire_moe::{Clamp, Experts, Nonlinearity, Tensor};
///
/// fn gpt_oss<'a>([up, down, up_bias, down_bias]: [Tensor<'a>; 4]) -> Experts<'a> {
///     Experts::new(up, down)
///         .nonlinearity(Nonlinearity::ClampedSwiglu(Clamp::new(7.0)))
///         .interleaved(true)
///         .transposed(true)
///         .up_bias(up_bias)
///         .down_bias(down_bias)
/// }
/// ```
pub type Experts<'a> = ExpertsBase<Operand<'a>, Tensor<'a>>;

/// Experts whose weights are `W` and whose biases are `B`: [`Experts`] on the GPU, or
/// [`reference::Experts`](crate::reference::Experts) on the CPU.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ExpertsBase<W, B> {
    pub(crate) up: W,
    pub(crate) gate_proj: Option<W>,
    pub(crate) down: W,
    pub(crate) up_bias: Option<B>,
    pub(crate) down_bias: Option<B>,
    pub(crate) nonlinearity: Nonlinearity,
    pub(crate) interleaved: bool,
    pub(crate) transposed: bool,
    weights_only: bool,
}

impl<W, B> ExpertsBase<W, B> {
    /// SwiGLU experts with no biases. An expert's `up` is `[2 * inner, hidden]`, with the rows of the gate projection
    /// above those of the up projection, and its `down` is `[hidden, inner]`.
    #[doc(alias("gate_up_proj", "down_proj"))]
    pub fn new(up: impl Into<W>, down: impl Into<W>) -> Self {
        Self {
            up: up.into(),
            gate_proj: None,
            down: down.into(),
            up_bias: None,
            down_bias: None,
            nonlinearity: Nonlinearity::SWIGLU,
            interleaved: false,
            transposed: false,
            weights_only: false,
        }
    }

    /// Another activation. A [plain](Nonlinearity::Plain) one has no gate projection, so `up` has `inner` features.
    pub fn nonlinearity(self, nonlinearity: impl Into<Nonlinearity>) -> Self {
        Self { nonlinearity: nonlinearity.into(), ..self }
    }

    /// The gate projection, as a tensor of its own. `up` is then the up projection alone, and has the same shape.
    pub fn gate_proj(self, weights: impl Into<W>) -> Self {
        Self { gate_proj: Some(weights.into()), ..self }
    }

    /// Says that the features of the gate and the up projection take turns in `up`, the gate's first.
    pub fn interleaved(self, on: bool) -> Self {
        Self { interleaved: on, ..self }
    }

    /// Says that every matrix is stored as `[in, out]`.
    pub fn transposed(self, on: bool) -> Self {
        Self { transposed: on, ..self }
    }

    /// Keeps the tokens and their gradients in BF16 under quantized weights, of which only the rowwise codes are then read.
    /// Any layout that a cast writes will do.
    pub fn weights_only(self, on: bool) -> Self {
        Self { weights_only: on, ..self }
    }

    /// A bias on the first product: F32, F16 or BF16, with a row for each expert and a column for each feature of `up`.
    /// The features of a [`gate_proj`](Self::gate_proj) come before those.
    pub fn up_bias(self, bias: B) -> Self {
        Self { up_bias: Some(bias), ..self }
    }

    /// A bias on the second product: `[experts, hidden]` in F32, F16 or BF16.
    pub fn down_bias(self, bias: B) -> Self {
        Self { down_bias: Some(bias), ..self }
    }

    /// `of_weights` gives the shape of some weights as a stack, and how they are quantized.
    fn checked(
        &self,
        count: usize,
        of_weights: impl Fn(&'static str, &W) -> Result<(Shape, Quantization)>,
        of_bias: impl Fn(&B) -> Shape,
    ) -> Result<ExpertsConfig> {
        let Self { nonlinearity, transposed, .. } = *self;
        let gate_up = self.gate_up()?;
        let ((up, quantization), (down, of_down)) =
            (of_weights("up", &self.up)?, of_weights("down", &self.down)?);
        let holds_both = nonlinearity.is_gated() && gate_up != GateUp::Separate;
        let (hidden, inner) = checks::stacks(up, down, count, holds_both, transposed)?;
        let is_like_up = |name, other: Quantization| {
            ensure!(
                other == quantization,
                Value,
                name,
                "has the quantization {other:?}, but up has {quantization:?}"
            );
            Ok(())
        };
        is_like_up("down", of_down)?;
        if let Some(gate_proj) = &self.gate_proj {
            let (gate_proj, of_gate_proj) = of_weights("gate_proj", gate_proj)?;
            checks::shape("gate_proj", gate_proj, up, "like up")?;
            is_like_up("gate_proj", of_gate_proj)?;
            let is_taken = !quantization.is_microscaled();
            ensure!(
                is_taken,
                Value,
                "gate_proj",
                "is given, but {quantization:?} needs it in one tensor with up"
            );
        }

        let dtype = if quantization == Quantization::None { up.dtype } else { DType::BF16 };
        let (up_bias, down_bias) = (self.up_bias.is_some(), self.down_bias.is_some());
        let config = ExpertsConfig {
            count,
            hidden,
            inner,
            dtype,
            quantization,
            stored: false,
            nonlinearity,
            gate_up,
            transposed,
            up_bias,
            down_bias,
        };
        let [up_bias, down_bias] = [&self.up_bias, &self.down_bias].map(|bias| bias.as_ref().map(&of_bias));
        up_bias.map_or(Ok(()), |bias| checks::up_bias("up_bias", bias, &config))?;
        down_bias.map_or(Ok(()), |bias| checks::down_bias("down_bias", bias, &config))?;
        Ok(config)
    }

    fn gate_up(&self) -> Result<GateUp> {
        let Self { nonlinearity, interleaved, .. } = *self;
        let (is_gated, is_separate) = (nonlinearity.is_gated(), self.gate_proj.is_some());
        nonlinearity.check()?;
        ensure!(is_gated || !is_separate, Value, "gate_proj", "is given, but {nonlinearity:?} has no gate");
        ensure!(is_gated || !interleaved, Value, "interleaved", "is on, but {nonlinearity:?} has no gate");
        ensure!(
            !(is_separate && interleaved),
            Value,
            "interleaved",
            "is on, but gate_proj is a tensor of its own"
        );
        Ok(match (is_separate, interleaved) {
            (true, _) => GateUp::Separate,
            (false, true) => GateUp::Interleaved,
            (false, false) => GateUp::Halves,
        })
    }
}

impl Experts<'_> {
    /// Checks that the weights and biases are those of `count` experts, and returns their sizes and form.
    pub fn config(&self, count: usize) -> Result<ExpertsConfig> {
        let mut all = [self.up, self.down].into_iter().chain(self.gate_proj);
        let stored = all.any(|weights| matches!(weights, Operand::Stored(_) | Operand::StoredList(_)));
        // FP8 tensor cores need the codes along K, and a checkpoint has only its own orientation.
        let weights_only = self.weights_only || stored && self.transposed;
        let as_stack = |name, weights: &Operand<'_>| as_stack(name, weights, count, weights_only);
        Ok(ExpertsConfig { stored, ..self.checked(count, as_stack, Shaped::shape)? })
    }
}

impl ExpertsBase<&HostTensor, &HostTensor> {
    /// Checks that the weights and biases are those of `count` experts, and returns their sizes and form.
    pub fn config(&self, count: usize) -> Result<ExpertsConfig> {
        self.checked(count, |_, stack| Ok((stack.shape(), Quantization::None)), |bias| bias.shape())
    }
}

/// The shape that the weights of `count` experts have as one stack, and how they are quantized.
fn as_stack(
    name: &'static str,
    weights: &Operand<'_>,
    count: usize,
    weights_only: bool,
) -> Result<(Shape, Quantization)> {
    let unquantized = |shape: Shape| {
        shape.must_hold(name, &[DType::BF16, DType::F16])?;
        Ok((shape, Quantization::None))
    };
    let of_cast = |layout: Layout, grouping: Grouping| match weights_only {
        true => Ok(Quantization::WeightsOnly),
        false => Quantization::of_weights(name, layout, grouping),
    };
    let of_stored = |weights: &StoredWeights<Tensor<'_>>, groups: usize| {
        let is_expanded = weights_only || weights.shape().dtype == DType::E2M1;
        weights
            .check_groups(name, groups)
            .map(|()| if is_expanded { Quantization::WeightsOnly } else { Quantization::Fp8 })
    };
    match weights {
        Operand::Tensor(stack) => unquantized(stack.shape()),
        Operand::List(list) => unquantized(stacked(name, list.items().iter().map(Shaped::shape), count)?),
        Operand::Quantized(stack) => {
            Ok((stack.layout().shape(), of_cast(stack.layout(), Grouping::Stacked(count))?))
        }
        Operand::QuantizedList(list) => {
            let shape = stacked(name, list.items().iter().map(|matrix| matrix.layout().shape()), count)?;
            let of_matrix = |_, matrix: &Quantized<_>| of_cast(matrix.layout(), Grouping::Whole);
            Ok((shape, list.items().iter().try_fold(Quantization::None, of_matrix)?))
        }
        Operand::Stored(stack) => Ok((stack.shape(), of_stored(stack, count)?)),
        Operand::StoredList(list) => {
            let shape = stacked(name, list.items().iter().map(StoredWeights::shape), count)?;
            Ok((shape, of_stored(&list.items()[0], 1)?))
        }
        _ => {
            Err(Error::invalid(name, Rule::Value, "must be a stack or a list of the experts' weights".into()))
        }
    }
}

/// The shape of a list's matrices on top of each other.
pub(crate) fn stacked(
    name: &'static str,
    mut matrices: impl ExactSizeIterator<Item = Shape>,
    count: usize,
) -> Result<Shape> {
    let len = matrices.len();
    ensure!(len == count, Shape, name, "is a list of {len}, but there are {count} experts");
    let first =
        matrices.next().ok_or_else(|| Error::invalid(name, Rule::Shape, "is an empty list".into()))?;
    for (index, shape) in (1..).zip(matrices) {
        ensure!(shape == first, Shape, name, "has {shape} for expert {index}, but {first} for the first");
    }
    Ok(Shape { rows: count * first.rows, ..first })
}
