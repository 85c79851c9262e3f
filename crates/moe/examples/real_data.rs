//! Prints the error of every recipe on a real layer, as `crates/bench/peers/granite.py` exports it.
//!
//! An error is the norm of the difference from FP64, over the norm of that result. The FP64 step has the model's own BF16
//! weights, so the error of a recipe includes what quantizing them loses.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use fusewire_hadamard::{Mxfp4Cast, Nvfp4Cast};
use fusewire_moe::cudarc::driver::CudaStream;
use fusewire_moe::*;
use fusewire_testkit::Fixture;

const RESULTS: [&str; 5] = ["y", "dx", "dgates", "dup", "ddown"];

/// A layer's step on the device, and its results in FP64.
struct Problem {
    stream: Arc<CudaStream>,
    routing: Routing,
    x: DeviceTensor,
    dy: DeviceTensor,
    /// Up and down, on the host.
    weights: [HostTensor; 2],
    exact: [Vec<f64>; 5],
}

impl Problem {
    fn load(folder: &Path) -> Result<Self> {
        let open = |name: &str| {
            let path = folder.join(name);
            Fixture::open(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        let (model, step) = (open("model.safetensors")?, open("step.safetensors")?);
        let [x, dy, ids, gates] = ["x", "dy", "ids", "gates"].map(|name| step.tensor(name));
        let [up, down] = ["input", "output"]
            .map(|side| model.tensor(&format!("{}.{side}_linear.weight", step.fact("layer"))));
        let (ids, experts): (Vec<i32>, _) =
            (ids.values().map(|id| id as i32).collect(), down.shape().rows / x.shape().cols);

        let stream = open_gpu(0)?.default_stream();
        let upload = |host: &HostTensor| DeviceTensor::upload(&stream, host);
        let mut routing = Routing::new(&stream, x.shape().rows, gates.shape().cols, experts)?;
        routing.update_from(&stream, &stream.clone_htod(&ids)?, upload(&gates)?.view())?;

        let sorted = reference::Routing::from_router(&ids, &gates, experts)?;
        println!("{} tokens; rows of each expert: {:?}", x.shape().rows, sorted.sizes);
        let exact = reference::Step::new(&sorted, &up, &down, &x, &dy)?;
        let exact = [exact.y, exact.dx, exact.dgates, exact.dup, exact.ddown];
        Ok(Self { x: upload(&x)?, dy: upload(&dy)?, stream, routing, weights: [up, down], exact })
    }

    fn experts(&self) -> usize {
        self.routing.groups().count()
    }

    /// Runs `layer`, and prints a row of the table.
    fn report(&self, name: &str, layer: Layer<'_>) -> Result<()> {
        let Self { stream, x, dy, weights: [up, down], .. } = self;
        let dgates = Shape::new(DType::F32, self.routing.tokens(), self.routing.top_k());
        let zeros = |shape: Shape| DeviceTensor::zeros(stream, shape);
        let mut results =
            [zeros(x.shape())?, zeros(x.shape())?, zeros(dgates)?, zeros(up.shape())?, zeros(down.shape())?];
        let [y, dx, dgates, dup, ddown] = results.each_mut().map(DeviceTensor::view_mut);

        let (mut saved, mut workspace) = (layer.saved(stream)?, layer.workspace(stream)?);
        layer.forward(stream, x.view(), y, &mut saved, &mut workspace)?;
        let gradients = Gradients::none().dx(dx).dgates(dgates).dup(dup).ddown(ddown);
        layer.backward(stream, x.view(), dy.view(), gradients, &saved, &mut workspace)?;

        print!("{name:36}");
        for (result, exact) in results.iter().zip(&self.exact) {
            print!("{:8.4}", relative_error(&result.download(stream)?, exact));
        }
        println!();
        Ok(())
    }
}

fn relative_error(got: &HostTensor, exact: &[f64]) -> f64 {
    let error: f64 = got.values().zip(exact).map(|(got, exact)| (f64::from(got) - exact).powi(2)).sum();
    (error / exact.iter().map(|exact| exact * exact).sum::<f64>()).sqrt()
}

fn report_recipes(problem: &Problem) -> Result<()> {
    let Problem { stream, routing, weights: [up, down], .. } = problem;
    let (up, down) = (DeviceTensor::upload(stream, up)?, DeviceTensor::upload(stream, down)?);
    problem.report("BF16", Layer::new(routing, up.view(), down.view())?)?;

    let quantize = |stack: &DeviceTensor| {
        let mut codes =
            Quantized::zeros(stream, weights_layout(stack.shape(), problem.experts())?, Direction::BOTH)?;
        quantize_weights(stream, stack.view(), codes.view_mut()).map(|()| codes)
    };
    let (up, down) = (quantize(&up)?, quantize(&down)?);
    let layer = Layer::new(routing, up.view(), down.view())?;
    [Recipe::Blockwise, Recipe::TiledWgrad]
        .into_iter()
        .try_for_each(|recipe| problem.report(&format!("FP8, {recipe:?}"), layer.recipe(recipe)))
}

fn report_narrow_formats(problem: &Problem) -> Result<()> {
    let Problem { stream, routing, weights: [up, down], .. } = problem;
    let stacks = [DeviceTensor::upload(stream, up)?, DeviceTensor::upload(stream, down)?];
    let layout = |quantization: Quantization, stack: &DeviceTensor| {
        quantization.weights_layout(stack.shape(), problem.experts())
    };
    let quantize = |quantization: Quantization| {
        stacks.each_ref().map(|stack| {
            let mut codes = Quantized::zeros(stream, layout(quantization, stack)?, Direction::BOTH)?;
            quantize_weights(stream, stack.view(), codes.view_mut()).map(|()| codes)
        })
    };

    let [up, down] = quantize(Quantization::Nvfp4);
    let (up, down, state) = (up?, down?, stream.clone_htod(&[1, 0, 2, 0])?);
    let layer = Layer::new(routing, up.view(), down.view())?;
    problem.report("NVFP4", layer.stochastic(&state))?;
    problem.report("NVFP4, no RHT", layer.stochastic(&state).rht(None))?;
    problem.report("NVFP4, rounded to nearest", layer)?;

    let [up, down] = quantize(Quantization::Mxfp8);
    problem.report("MXFP8", Layer::new(routing, up?.view(), down?.view())?)?;

    let [up, down] = stacks.each_ref().map(|stack| Mxfp4Cast::new(stack.view()).into_weights(stream));
    problem.report("MXFP4 weights", Layer::new(routing, up?.view(), down?.view())?)?;

    let [up, down] = stacks.each_ref().map(|stack| {
        let mut codes = Quantized::zeros(stream, layout(Quantization::Nvfp4, stack)?, &[Direction::Rowwise])?;
        Nvfp4Cast::new(stack.view()).run(stream, codes.view_mut()).map(|()| codes)
    });
    let (up, down) = (up?, down?);
    problem.report(
        "NVFP4 weights",
        Layer::with_experts(routing, Experts::new(up.view(), down.view()).weights_only(true))?,
    )
}

fn main() -> Result<()> {
    let folder: PathBuf = std::env::args_os().nth(1).context("usage: real_data FOLDER")?.into();
    let problem = Problem::load(&folder)?;
    println!("{:36}{}", "", RESULTS.map(|name| format!("{name:>8}")).concat());
    report_recipes(&problem)?;
    report_narrow_formats(&problem)
}
