//! A training step of an expert layer, and a step of each family that it does not use: checked and timed.

mod cpu;
mod gpu;

use anyhow::Result;
use clap::Parser;
use fusewire_bench::timing;

/// Runs an expert layer and the other families of kernels, checks each result and prints its speed.
#[derive(Parser)]
struct Arguments {
    /// Whose expert shapes to take
    #[arg(long, default_value = "qwen3", value_parser = ["qwen3", "mixtral", "deepseek"], ignore_case = true)]
    model: String,
    /// Fails where there is no GPU, and does not fall back to the CPU references
    #[arg(long)]
    require_gpu: bool,
}

fn main() -> Result<()> {
    let Arguments { model, require_gpu } = Arguments::parse();
    tracing_subscriber::fmt().with_writer(std::io::stderr).without_time().with_target(false).init();
    match timing::stream() {
        Ok(stream) => gpu::run(&stream, &model.to_lowercase()),
        Err(reason) if require_gpu => Err(reason),
        Err(reason) => {
            println!("No GPU: {reason}.\nRunning a small layer on the CPU references.\n");
            cpu::run()
        }
    }
}
