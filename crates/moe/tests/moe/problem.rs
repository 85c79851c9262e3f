//! The inputs of one step, and the same on guarded buffers.

use std::sync::Arc;

use fusewire_moe::cudarc::driver::{CudaSlice, CudaStream};
use fusewire_moe::*;
use fusewire_testkit::compare::{self, Judge};
use fusewire_testkit::*;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

#[derive(Clone)]
pub struct Problem {
    pub top_k: usize,
    pub experts: usize,
    pub ids: Vec<i32>,
    pub gates: Vec<f32>,
    pub x: HostTensor,
    pub dy: HostTensor,
    pub up: HostTensor,
    pub down: HostTensor,
}

/// Skewed towards the low experts, with some choices on other GPUs. With three or more, one expert has no tokens.
pub fn random_ids(pairs: usize, experts: usize, seed: u64) -> Vec<i32> {
    let mut rng = SmallRng::seed_from_u64(seed);
    let idle = if experts > 2 { rng.random_range(0..experts as i32) } else { -1 };
    let ids = (0..pairs).map(|_| (rng.random::<f64>().powi(2) * 1.2 * experts as f64) as i32);
    ids.map(|id| if id == idle || id >= experts as i32 { -1 } else { id }).collect()
}

impl Problem {
    pub fn new(
        dtype: DType,
        tokens: usize,
        top_k: usize,
        experts: usize,
        hidden: usize,
        inner: usize,
    ) -> Self {
        let stack = |rows: usize, cols: usize, seed| {
            let values = normal(Shape::new(DType::F32, experts * rows, cols), seed);
            HostTensor::from_fn(Shape { dtype, ..values.shape() }, |r, c| {
                values.get(r, c) / (cols as f32).sqrt()
            })
        };
        let mut rng = SmallRng::seed_from_u64(1);
        Self {
            top_k,
            experts,
            ids: random_ids(tokens * top_k, experts, 0),
            gates: (0..tokens * top_k).map(|_| rng.random_range(0.2..1.0)).collect(),
            x: normal(Shape::new(dtype, tokens, hidden), 2),
            dy: normal(Shape::new(dtype, tokens, hidden), 3),
            up: stack(2 * inner, hidden, 4),
            down: stack(hidden, inner, 5),
        }
    }

    /// The FP64 results, in the order of [`NAMES`].
    pub fn exact(&self) -> [Vec<f64>; 5] {
        let routing = reference::Routing::new(&self.ids, &self.gates, self.top_k, self.experts).unwrap();
        let step = reference::Step::new(&routing, &self.up, &self.down, &self.x, &self.dy).unwrap();
        [step.y, step.dx, step.dgates, step.dup, step.ddown]
    }
}

pub const NAMES: [&str; 5] = ["y", "dx", "dgates", "dup", "ddown"];

/// Holds results, in the order of [`NAMES`], against those that are wanted.
pub fn judge(results: &[HostTensor; 5], wanted: &[Vec<f64>; 5], bound: f64, case: &str) {
    let errors = [0, 1, 2, 3, 4].map(|i| compare::rows_within(&results[i], &wanted[i], bound));
    println!("{case}: {errors:.4?}");
    errors
        .into_iter()
        .zip(NAMES)
        .for_each(|(error, name)| error.map(drop).in_case(format!("{name} of {case}")));
}

/// A problem on the device. Outputs, `saved` and the workspace start as poison.
pub struct Buffers {
    pub stream: Arc<CudaStream>,
    pub ids: CudaSlice<i32>,
    gates: CudaSlice<f32>,
    pub routing: Routing,
    /// `x`, `dy`, `up` and `down`.
    inputs: [Guarded; 4],
    quantized: Option<[GuardedQuantized; 2]>,
    /// In the order of [`NAMES`].
    pub outputs: [Guarded; 5],
    /// If there is one, the gradient of `up` is deferred.
    pub dproduct: Option<Guarded>,
    /// Which of `dx`, `dgates`, `dup` and `ddown` are asked for, if they are asked for one by one.
    pub asked: Option<[bool; 4]>,
    pub recipe: Recipe,
    frozen: bool,
    /// `saved` and the workspace.
    bytes: [Guarded; 2],
    /// As much as the workspace.
    poison: Guarded,
}

fn layer<'a>(
    routing: &'a Routing,
    inputs: &'a [Guarded; 4],
    quantized: &'a Option<[GuardedQuantized; 2]>,
) -> Layer<'a> {
    match quantized {
        Some([up, down]) => Layer::new(routing, up.view(), down.view()).unwrap(),
        None => Layer::new(routing, inputs[2].view(), inputs[3].view()).unwrap(),
    }
}

impl Buffers {
    pub fn new(problem: &Problem, fp8: bool, placement: Placement) -> Self {
        Self::with_frozen(problem, fp8, placement, false)
    }

    pub fn with_frozen(problem: &Problem, fp8: bool, placement: Placement, frozen: bool) -> Self {
        let (stream, Problem { top_k, experts, x, dy, up, down, .. }) = (gpu(), problem);
        let inputs = [x, dy, up, down].map(|tensor| Guarded::new(&stream, tensor, placement));
        let quantize = |stack: &Guarded| {
            let layout = weights_layout(stack.view().shape(), *experts).unwrap();
            let mut out =
                GuardedQuantized::new(&stream, &poisoned_quantized(layout, Direction::BOTH), placement);
            quantize_weights(&stream, stack.view(), out.view_mut()).unwrap();
            out
        };
        let quantized = fp8.then(|| [quantize(&inputs[2]), quantize(&inputs[3])]);
        let routing = Routing::new(&stream, x.shape().rows, *top_k, *experts).unwrap();
        let layer = layer(&routing, &inputs, &quantized).frozen(frozen);
        let bytes = [layer.saved_len(), layer.workspace_len()].map(|len| Guarded::bytes(&stream, len));
        let poison = Guarded::bytes(&stream, layer.workspace_len());
        let output = |like: &HostTensor| Guarded::poisoned(&stream, like.shape(), placement);
        let dgates = Guarded::floats(&stream, &vec![f32::NAN; problem.ids.len()]);
        let outputs = [output(x), output(x), dgates, output(up), output(down)];
        let (ids, gates) =
            (stream.clone_htod(&problem.ids).unwrap(), stream.clone_htod(&problem.gates).unwrap());
        Self {
            stream,
            ids,
            gates,
            routing,
            inputs,
            quantized,
            outputs,
            dproduct: None,
            asked: None,
            recipe: Recipe::default(),
            frozen,
            bytes,
            poison,
        }
    }

    /// Enqueues the routing and both passes. The workspace is poisoned between the passes.
    pub fn step(&mut self, accumulate: bool) -> Result<()> {
        let Self {
            stream,
            routing,
            inputs,
            outputs: [y, dx, dgates, dup, ddown],
            bytes: [saved, workspace],
            ..
        } = self;
        routing.update(stream, &self.ids, &self.gates)?;
        let (layer, [x, dy, ..]) =
            (layer(routing, inputs, &self.quantized).frozen(self.frozen).recipe(self.recipe), &*inputs);
        layer.forward(stream, x.view(), y.view_mut(), &mut saved.bytes_mut(), &mut workspace.bytes_mut())?;
        stream.memcpy_dtod(&self.poison.bytes_view(), &mut workspace.bytes_mut())?;
        let gradients =
            match (self.asked, &mut self.dproduct) {
                (Some(asked), _) => {
                    let askers = [Gradients::dx, Gradients::dgates, Gradients::dup, Gradients::ddown];
                    let all = askers.into_iter().zip([dx, dgates, dup, ddown]).zip(asked);
                    all.fold(Gradients::none(), |gradients, ((ask, out), is_asked)| {
                        if is_asked { ask(gradients, out.view_mut()) } else { gradients }
                    })
                }
                (None, Some(dproduct)) => {
                    Gradients::deferring_up(dx.view_mut(), dgates, dproduct.view_mut(), ddown.view_mut())
                }
                (None, None) => Gradients::new(dx.view_mut(), dgates, dup.view_mut(), ddown.view_mut()),
            };
        let (gradients, saved) = (gradients.accumulate(accumulate), saved.bytes_view());
        layer.backward(stream, x.view(), dy.view(), gradients, &saved, &mut workspace.bytes_mut())?;
        let Some(dproduct) = &self.dproduct else { return Ok(()) };
        layer.up_wgrad(x.view(), dproduct.view()).accumulate(accumulate).run(stream, dup.view_mut())
    }

    /// The outputs, after checking every guard.
    pub fn results(&self) -> [HostTensor; 5] {
        self.bytes.iter().for_each(|bytes| drop(bytes.download()));
        self.outputs.each_ref().map(Guarded::download)
    }
}
