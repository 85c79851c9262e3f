//! One step of an expert layer through every family, checked and timed.

mod cpu;
mod gpu;

use anyhow::Result;
use clap::Parser;
use fusewire_bench::timing;

/// Takes routed tokens through every family of kernels, checks each result and prints its speed.
#[derive(Parser)]
struct Arguments {
    /// Fails where there is no GPU, and does not fall back to the CPU references
    #[arg(long)]
    require_gpu: bool,
}

fn main() -> Result<()> {
    let Arguments { require_gpu } = Arguments::parse();
    tracing_subscriber::fmt().with_writer(std::io::stderr).without_time().with_target(false).init();
    match timing::stream() {
        Ok(stream) => gpu::run(&stream),
        Err(reason) if require_gpu => Err(reason),
        Err(reason) => {
            println!("No GPU: {reason}.\nRunning a small layer on the CPU references.\n");
            cpu::run()
        }
    }
}
