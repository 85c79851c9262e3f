//! Experts of any form with a step's inputs, and that step on the CPU and on guarded buffers.

use fusewire_moe::reference::Wanted;
use fusewire_moe::*;
use fusewire_testkit::*;

use crate::problem::Problem;

/// The results of a step. All but the first three are gradients of [`Form::parameters`].
pub const NAMES: [&str; 8] = ["y", "dx", "dgates", "dup", "dgate_proj", "ddown", "dup_bias", "ddown_bias"];

#[derive(Clone)]
pub struct Form {
    pub config: ExpertsConfig,
    /// The routing, `x` and `dy`.
    pub tokens: Problem,
    /// `up`, `gate_proj`, `down`, `up_bias` and `down_bias`, where the experts have them.
    pub parameters: [Option<HostTensor>; 5],
}

/// The same description, whatever holds the weights.
pub fn describe<W, B>(
    config: &ExpertsConfig,
    [up, gate_proj, down]: [Option<W>; 3],
    [up_bias, down_bias]: [Option<B>; 2],
) -> ExpertsBase<W, B> {
    let experts = ExpertsBase::new(up.unwrap(), down.unwrap())
        .nonlinearity(config.nonlinearity)
        .interleaved(config.gate_up == GateUp::Interleaved)
        .transposed(config.transposed);
    let experts = gate_proj.into_iter().fold(experts, ExpertsBase::gate_proj);
    let experts = up_bias.into_iter().fold(experts, ExpertsBase::up_bias);
    down_bias.into_iter().fold(experts, ExpertsBase::down_bias)
}

impl Form {
    /// Random weights, and biases of `bias_type`. With FP8, `x` and the weights have values that the cast keeps, so that it
    /// moves no product across a kink of the activation.
    pub fn random(config: ExpertsConfig, tokens: usize, top_k: usize, bias_type: DType) -> Self {
        let ExpertsConfig { count, hidden, inner, dtype, .. } = config;
        let grid = if config.quantization == Quantization::Fp8 { DType::E4M3 } else { dtype };
        let values = |shape: Shape, depth: usize, seed: u64| {
            let (values, scale) =
                (normal(Shape { dtype: grid, ..shape }, seed), 1 << (depth.max(1).ilog2() / 2));
            HostTensor::from_fn(shape, |row, col| values.get(row, col) / scale as f32)
        };
        let mut tokens = Problem::new(dtype, tokens, top_k, count, hidden, 0);
        tokens.x = values(tokens.x.shape(), 1, 2);
        let parameters = [
            Some(values(config.up_shape(), hidden, 4)),
            (config.gate_up == GateUp::Separate).then(|| values(config.up_shape(), hidden, 5)),
            Some(values(config.down_shape(), inner, 6)),
            config.up_bias.then(|| values(Shape::new(bias_type, count, config.width()), 4, 7)),
            config.down_bias.then(|| values(Shape::new(bias_type, count, hidden), 4, 8)),
        ];
        Self { config, tokens, parameters }
    }

    pub fn on_cpu(&self, wanted: Wanted) -> [Vec<f64>; 8] {
        let Problem { ids, gates, top_k, x, dy, .. } = &self.tokens;
        let routing = reference::Routing::new(ids, gates, *top_k, self.config.count).unwrap();
        let [up, gate_proj, down, up_bias, down_bias] = self.parameters.each_ref().map(Option::as_ref);
        let experts = describe(&self.config, [up, gate_proj, down], [up_bias, down_bias]);
        let reference::Step { y, dx, dgates, dup, dgate_proj, ddown, dup_bias, ddown_bias, .. } =
            reference::Step::with_experts(&routing, &experts, x, dy, wanted).unwrap();
        [y, dx, dgates, dup, dgate_proj, ddown, dup_bias, ddown_bias]
    }

    /// The results, after checking every guard. `dgates` is one row. Those that are not asked for stay poison.
    pub fn on_gpu(&self, run: Run) -> Result<[Option<HostTensor>; 8]> {
        let (stream, Problem { ids, gates, top_k, x, dy, .. }) = (gpu(), &self.tokens);
        let Run { placement, listed, asked, steps } = run;
        let (count, tokens) = (self.config.count, x.shape().rows);
        let upload = |tensor: &HostTensor| Guarded::new(&stream, tensor, placement);
        let poisoned = |tensor: &HostTensor| Guarded::poisoned(&stream, tensor.shape(), placement);
        let mut routing = Routing::new(&stream, tokens, *top_k, count)?;
        routing.update(&stream, &stream.clone_htod(ids)?, &stream.clone_htod(gates)?)?;

        // A stack is one piece, and a list has one for each expert.
        let pieces = |index: usize| -> Vec<HostTensor> {
            let Some(all) = &self.parameters[index] else { return Vec::new() };
            let pieces = if listed && index < 3 { count } else { 1 };
            let rows = all.shape().rows / pieces;
            (0..pieces).map(|piece| all.rows(piece * rows..(piece + 1) * rows)).collect()
        };
        let pieces = [0, 1, 2, 3, 4].map(pieces);
        let parameters = pieces.each_ref().map(|pieces| Vec::from_iter(pieces.iter().map(upload)));
        let mut dparameters = pieces.each_ref().map(|pieces| Vec::from_iter(pieces.iter().map(poisoned)));
        let [up, gate_proj, down, up_bias, down_bias] = &parameters;
        let quantize = |piece: &Guarded| {
            let shape = Shape { dtype: DType::E4M3, ..piece.view().shape() };
            let layout =
                if listed { Layout::new(shape, Scaling::Block128x128) } else { weights_layout(shape, count) };
            let mut codes = GuardedQuantized::new(
                &stream,
                &poisoned_quantized(layout.unwrap(), Direction::BOTH),
                placement,
            );
            quantize_weights(&stream, piece.view(), codes.view_mut()).unwrap();
            codes
        };
        let is_fp8 = self.config.quantization == Quantization::Fp8;
        let weights = [up, gate_proj, down];
        let codes = weights.map(|pieces| Vec::from_iter(pieces.iter().filter(|_| is_fp8).map(quantize)));
        let lists = weights.map(|pieces| List::new(&stream, pieces.iter().map(Guarded::view)).unwrap());
        let code_lists = codes
            .each_ref()
            .map(|pieces| List::new(&stream, pieces.iter().map(|codes| codes.view())).unwrap());
        let operand = |index: usize| {
            let first = weights[index].first()?;
            Some(match (listed, is_fp8) {
                (false, false) => Operand::from(first.view()),
                (false, true) => codes[index][0].view().into(),
                (true, false) => (&lists[index]).into(),
                (true, true) => (&code_lists[index]).into(),
            })
        };
        let biases = [up_bias, down_bias].map(|pieces| pieces.first().map(Guarded::view));
        let experts = describe(&self.config, [0, 1, 2].map(operand), biases);
        assert_eq!(experts.config(count)?, self.config);

        let (layer, choices) = (Layer::with_experts(&routing, experts)?, ids.len());
        let lens = [self.config.saved_len(choices, false)?, self.config.workspace_len(choices, false)?];
        assert_eq!([layer.saved_len(), layer.workspace_len()], lens);
        let [mut saved, mut workspace] = lens.map(|len| Guarded::bytes(&stream, len));
        let ([mut y, mut dx], [x, dy]) = ([x, dy].map(poisoned), [x, dy].map(upload));
        let mut dgates = Guarded::poisoned(&stream, Shape::new(DType::F32, tokens, *top_k), placement);
        layer.forward(&stream, x.view(), y.view_mut(), &mut saved.bytes_mut(), &mut workspace.bytes_mut())?;
        workspace.download();

        for step in 0..steps {
            let mut workspace = Guarded::bytes(&stream, lens[1]);
            let (dweights, dbiases) = dparameters.split_at_mut(3);
            let mut lists: Vec<List<TensorMut<'_>>> = Vec::new();
            let mut dweights: Vec<Option<WeightsMut<'_>>> = if listed {
                lists.extend(
                    dweights
                        .iter_mut()
                        .map(|pieces| List::new(&stream, pieces.iter_mut().map(Guarded::view_mut)).unwrap()),
                );
                lists.iter_mut().map(|list| (!list.items().is_empty()).then(|| list.into())).collect()
            } else {
                dweights
                    .iter_mut()
                    .map(|pieces| pieces.first_mut().map(|stack| stack.view_mut().into()))
                    .collect()
            };
            let mut gradients = Gradients::none().accumulate(step > 0);
            let askers = [Gradients::dup, Gradients::dgate_proj, Gradients::ddown];
            for (index, ask) in (3..).zip(askers) {
                gradients =
                    dweights[index - 3].take().filter(|_| asked[index]).into_iter().fold(gradients, ask);
            }
            let [dup_bias, ddown_bias] = dbiases else { unreachable!() };
            let tensors = [Some(&mut dx), Some(&mut dgates), dup_bias.first_mut(), ddown_bias.first_mut()];
            let askers = [Gradients::dx, Gradients::dgates, Gradients::dup_bias, Gradients::ddown_bias];
            for ((index, ask), out) in [1, 2, 6, 7].into_iter().zip(askers).zip(tensors) {
                gradients =
                    out.filter(|_| asked[index]).map(Guarded::view_mut).into_iter().fold(gradients, ask);
            }
            layer.backward(
                &stream,
                x.view(),
                dy.view(),
                gradients,
                &saved.bytes_view(),
                &mut workspace.bytes_mut(),
            )?;
            workspace.download();
        }

        saved.download();
        let joined = |pieces: &[Guarded], rows: usize, cols: usize| {
            let bytes = pieces.iter().flat_map(|piece| piece.download().bytes().to_vec()).collect();
            HostTensor::from_bytes(Shape::new(pieces[0].view().shape().dtype, rows, cols), bytes).unwrap()
        };
        let [dup, dgate_proj, ddown, dup_bias, ddown_bias] = [0, 1, 2, 3, 4].map(|index| {
            self.parameters[index]
                .as_ref()
                .map(|like| joined(&dparameters[index], like.shape().rows, like.shape().cols))
        });
        let dgates = Some(joined(&[dgates], 1, choices));
        Ok([Some(y.download()), Some(dx.download()), dgates, dup, dgate_proj, ddown, dup_bias, ddown_bias])
    }
}

/// How a step runs on the GPU.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub placement: Placement,
    /// Whether the weights and their gradients are lists.
    pub listed: bool,
    /// In the order of [`NAMES`].
    pub asked: [bool; 8],
    /// How often the backward pass runs. It accumulates from the second time on.
    pub steps: usize,
}

impl Run {
    pub const STACKED: Self = Self { placement: Placement::Dense, listed: false, asked: [true; 8], steps: 1 };
    pub const LISTED: Self = Self { listed: true, ..Self::STACKED };
}
