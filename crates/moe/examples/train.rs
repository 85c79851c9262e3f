//! Trains a small layer to imitate another, in BF16, FP8, MXFP8 and NVFP4, and prints the loss curves.
//!
//! The loss and the optimizer are on the host, to keep the example short. The router is a fixed random draw.

use std::sync::Arc;

use fusewire_moe::cudarc::driver::CudaStream;
use fusewire_moe::*;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

const TOKENS: usize = 1024;
const TOP_K: usize = 2;
const EXPERTS: usize = 4;
const HIDDEN: usize = 128;
const INNER: usize = 128;
const STEPS: usize = 301;

const OF_TOKENS: Shape = Shape::new(DType::BF16, TOKENS, HIDDEN);
const STACKS: [Shape; 2] =
    [Shape::new(DType::BF16, EXPERTS * 2 * INNER, HIDDEN), Shape::new(DType::BF16, EXPERTS * HIDDEN, INNER)];

/// Sets the options of a layer.
type Options = for<'a> fn(Layer<'a>) -> Layer<'a>;

/// The columns of the table.
const WAYS: [(&str, Quantization, Options); 6] = [
    ("BF16", Quantization::None, |layer| layer),
    ("Blockwise", Quantization::Fp8, |layer| layer.recipe(Recipe::Blockwise)),
    ("TiledWgrad", Quantization::Fp8, |layer| layer.recipe(Recipe::TiledWgrad)),
    ("MXFP8", Quantization::Mxfp8, |layer| layer),
    ("NVFP4", Quantization::Nvfp4, |layer| layer),
    ("NVFP4, no RHT", Quantization::Nvfp4, |layer| layer.rht(None)),
];

/// F32 master weights under Adam.
struct Parameter {
    shape: Shape,
    values: Vec<f32>,
    moments: Vec<[f32; 2]>,
}

impl Parameter {
    fn new(shape: Shape, rng: &mut SmallRng) -> Self {
        let values = uniform(shape, (shape.cols as f32).powf(-0.5), rng);
        Self { shape, moments: vec![[0.0; 2]; values.len()], values }
    }

    fn update(&mut self, gradient: &HostTensor, step: usize) {
        let [fade, square_fade] = [0.9f32, 0.99].map(|decay| 1.0 - decay.powi(step as i32 + 1));
        for ((value, [mean, square]), gradient) in
            self.values.iter_mut().zip(&mut self.moments).zip(gradient.values())
        {
            *mean += 0.1 * (gradient - *mean);
            *square += 0.01 * (gradient * gradient - *square);
            *value -= 0.01 * (*mean / fade) / ((*square / square_fade).sqrt() + 1e-8);
        }
    }
}

/// Values with a mean of 0 and this standard deviation.
fn uniform(shape: Shape, deviation: f32, rng: &mut SmallRng) -> Vec<f32> {
    (0..shape.rows * shape.cols).map(|_| deviation * 3f32.sqrt() * rng.random_range(-1.0..1.0)).collect()
}

fn upload(stream: &Arc<CudaStream>, shape: Shape, values: &[f32]) -> Result<DeviceTensor> {
    DeviceTensor::upload(stream, &HostTensor::from_fn(shape, |row, col| values[row * shape.cols + col]))
}

/// Returns the mean squared error before each step.
fn train(stream: &Arc<CudaStream>, quantization: Quantization, options: Options) -> Result<Vec<f32>> {
    let mut rng = SmallRng::seed_from_u64(0);
    let [teacher, mut student] = [(); 2].map(|()| STACKS.map(|shape| Parameter::new(shape, &mut rng)));
    let on_device = |weights: &Parameter| upload(stream, weights.shape, &weights.values);
    let teacher = [on_device(&teacher[0])?, on_device(&teacher[1])?];

    let codes = |shape: Shape| {
        Quantized::zeros(stream, quantization.weights_layout(shape, EXPERTS)?, Direction::BOTH)
    };
    let mut codes =
        if quantization == Quantization::None { None } else { Some([codes(STACKS[0])?, codes(STACKS[1])?]) };
    let zeros = |shape: Shape| DeviceTensor::zeros(stream, shape);
    let [mut y, mut dx, mut dup, mut ddown] =
        [zeros(OF_TOKENS)?, zeros(OF_TOKENS)?, zeros(STACKS[0])?, zeros(STACKS[1])?];
    let mut dgates = stream.alloc_zeros::<f32>(TOKENS * TOP_K)?;
    let mut routing = Routing::new(stream, TOKENS, TOP_K, EXPERTS)?;

    let mut losses = Vec::new();
    for step in 0..STEPS {
        let x = upload(stream, OF_TOKENS, &uniform(OF_TOKENS, 1.0, &mut rng))?;
        let ids: Vec<i32> = (0..TOKENS * TOP_K).map(|_| rng.random_range(0..EXPERTS as i32)).collect();
        let gates: Vec<f32> = ids.iter().map(|_| rng.random()).collect();
        routing.update(stream, &stream.clone_htod(&ids)?, &stream.clone_htod(&gates)?)?;

        let layer = Layer::new(&routing, teacher[0].view(), teacher[1].view())?;
        layer.forward(
            stream,
            x.view(),
            y.view_mut(),
            &mut layer.saved(stream)?,
            &mut layer.workspace(stream)?,
        )?;
        let target = y.download(stream)?;

        let [up, down] = [on_device(&student[0])?, on_device(&student[1])?];
        let layer = if let Some([up_codes, down_codes]) = &mut codes {
            quantize_weights(stream, up.view(), up_codes.view_mut())?;
            quantize_weights(stream, down.view(), down_codes.view_mut())?;
            Layer::new(&routing, up_codes.view(), down_codes.view())?
        } else {
            Layer::new(&routing, up.view(), down.view())?
        };
        // Only NVFP4 reads these seeds and offsets.
        let state = stream.clone_htod(&[1, step as u64, 2, step as u64])?;
        let layer = options(layer).stochastic(&state);
        let (mut saved, mut workspace) = (layer.saved(stream)?, layer.workspace(stream)?);
        layer.forward(stream, x.view(), y.view_mut(), &mut saved, &mut workspace)?;

        let errors: Vec<f32> =
            y.download(stream)?.values().zip(target.values()).map(|(y, target)| y - target).collect();
        losses.push(errors.iter().map(|error| error * error).sum::<f32>() / errors.len() as f32);
        let dy = upload(stream, OF_TOKENS, &errors)?;
        let gradients = Gradients::new(dx.view_mut(), &mut dgates, dup.view_mut(), ddown.view_mut());
        layer.backward(stream, x.view(), dy.view(), gradients, &saved, &mut workspace)?;
        student[0].update(&dup.download(stream)?, step);
        student[1].update(&ddown.download(stream)?, step);
    }
    Ok(losses)
}

fn main() -> anyhow::Result<()> {
    let stream = open_gpu(0)?.default_stream();
    let curves = WAYS.iter().map(|&(_, quantization, options)| train(&stream, quantization, options));
    let curves: Vec<Vec<f32>> = curves.collect::<Result<_>>()?;
    println!("step{}", WAYS.map(|(name, ..)| format!("{name:>15}")).concat());
    for step in (0..STEPS).step_by(25) {
        println!("{step:4}{}", String::from_iter(curves.iter().map(|curve| format!("{:15.5}", curve[step]))));
    }
    Ok(())
}
