//! `cargo xtask demo`

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{cargo, toolkit};

pub fn run(shell: &Shell) -> Result<()> {
    if fusewire_core::open_gpu(0).is_ok() {
        toolkit::provide_nvrtc(shell)?;
    }
    let cargo = cargo();
    Ok(cmd!(shell, "{cargo} run --release --package fusewire-bench --bin demo").quiet().run()?)
}
