//! `cargo xtask test`

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{cargo, python, toolkit};

#[derive(clap::Args)]
pub struct Arguments {
    /// Runs only the tests whose names contain this
    filter: Option<String>,
    /// Compiles every variant of every kernel for Hopper and runs every pairing of cast options, which takes hours
    #[arg(long)]
    full: bool,
    /// Builds and tests the CUTLASS back end too
    #[arg(long)]
    cutlass: bool,
    /// Leaves out the Python package's tests, which install PyTorch and download a model: 8 GB in all
    #[arg(long)]
    no_python: bool,
}

pub fn run(shell: &Shell, arguments: &Arguments) -> Result<()> {
    test_crates(shell, arguments)?;
    if arguments.no_python { Ok(()) } else { python::test(shell, arguments.filter.as_deref()) }
}

fn test_crates(shell: &Shell, Arguments { filter, full, cutlass, .. }: &Arguments) -> Result<()> {
    toolkit::provide_nvrtc(shell)?;
    toolkit::provide_nvcc(shell)?;
    let features = toolkit::cutlass_feature(shell, *cutlass)?;
    if *full {
        shell.set_var("FUSEWIRE_TEST_FULL", "1");
    }
    let cargo = cargo();
    let tests = || cmd!(shell, "{cargo} test --workspace {features...} --no-fail-fast -- {filter...}");
    let Err(reason) = fusewire_core::open_gpu(0) else { return Ok(tests().arg("--include-ignored").run()?) };

    // The first pass lists the GPU tests as ignored. The second runs those that are ignored only for a compiler's sake.
    let not_compiling = ["--skip", "nvrtc::", "--skip", "nvcc::"];
    tests().args(not_compiling).run()?;
    tests().args(["--ignored", "--skip", "gpu::"]).run()?;
    let listing = tests().args(["--list", "--ignored"]).args(not_compiling).quiet().ignore_stderr().read()?;
    let skipped = listing.lines().filter(|line| line.ends_with(": test")).count();
    println!("{skipped} GPU tests were skipped: {reason}");
    Ok(())
}
