//! `cargo xtask demo`

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{cargo, toolkit};

#[derive(clap::Args)]
pub struct Arguments {
    /// Whose expert shapes to take: qwen3, mixtral or deepseek
    #[arg(long, default_value = "qwen3")]
    model: String,
}

pub fn run(shell: &Shell, Arguments { model }: &Arguments) -> Result<()> {
    if fusewire_core::open_gpu(0).is_ok() {
        toolkit::provide_nvrtc(shell)?;
    }
    let cargo = cargo();
    Ok(cmd!(shell, "{cargo} run --release --package fusewire-bench --bin demo -- --model={model}")
        .quiet()
        .run()?)
}
