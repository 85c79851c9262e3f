//! `cargo xtask test`

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{cargo, toolkit};

#[derive(clap::Args)]
pub struct Arguments {
    /// Runs only the tests whose names contain this
    filter: Option<String>,
    /// Compiles every variant of every kernel for Hopper and runs every pairing of cast options, which takes hours
    #[arg(long)]
    full: bool,
}

pub fn run(shell: &Shell, Arguments { filter, full }: &Arguments) -> Result<()> {
    toolkit::provide_nvrtc(shell)?;
    if *full {
        shell.set_var("FUSEWIRE_TEST_FULL", "1");
    }
    let cargo = cargo();
    let tests = || cmd!(shell, "{cargo} test --workspace --no-fail-fast -- {filter...}");
    let Err(reason) = fusewire_core::open_gpu(0) else { return Ok(tests().arg("--include-ignored").run()?) };

    // The first pass lists the GPU tests as ignored. The second runs those that are ignored only for NVRTC's sake.
    tests().args(["--skip", "nvrtc::"]).run()?;
    tests().args(["--ignored", "--skip", "gpu::"]).run()?;
    let listing =
        tests().args(["--list", "--ignored", "--skip", "nvrtc::"]).quiet().ignore_stderr().read()?;
    let skipped = listing.lines().filter(|line| line.ends_with(": test")).count();
    println!("{skipped} GPU tests were skipped: {reason}");
    Ok(())
}
