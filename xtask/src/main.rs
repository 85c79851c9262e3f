//! The project's commands: `cargo xtask --help`.

mod build_kernels;
mod bump_cutlass;
mod bundle;
mod compile;
mod demo;
mod doctor;
mod python;
mod test;
mod toolkit;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

/// Builds, tests and runs Fusewire.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Runs a training step of an expert layer, and the other families of kernels, checked and timed
    Demo(demo::Arguments),
    /// Runs all tests, the Python package's too; those that need a GPU are skipped where there is none
    Test(test::Arguments),
    /// Compiles kernels with nvcc, so that a program needs no NVRTC, and reports what they take
    BuildKernels(build_kernels::Arguments),
    /// Moves the pin of CUTLASS to a tag if all our sources build with it, or leaves everything as it was
    BumpCutlass(bump_cutlass::Arguments),
    /// Reports the GPU, driver, compilers and cache, and the fix for what is missing
    Doctor,
    /// Writes the tests, the benchmark and the demo into a folder for a GPU host with no Rust
    Bundle(bundle::Arguments),
}

/// The workspace's folder.
fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// The folder for what is built or installed.
fn target() -> PathBuf {
    let chosen = std::env::var_os("CARGO_TARGET_DIR").and_then(|folder| std::path::absolute(folder).ok());
    chosen.unwrap_or_else(|| root().join("target"))
}

/// The cargo that started this program.
fn cargo() -> PathBuf {
    std::env::var_os("CARGO").map_or_else(|| "cargo".into(), PathBuf::from)
}

fn main() -> Result<()> {
    let shell = Shell::new()?;
    shell.change_dir(root());
    match Command::parse() {
        Command::Demo(arguments) => demo::run(&shell, &arguments),
        Command::Test(arguments) => test::run(&shell, &arguments),
        Command::BuildKernels(arguments) => build_kernels::run(&shell, &arguments),
        Command::BumpCutlass(arguments) => bump_cutlass::run(&shell, &arguments),
        Command::Doctor => doctor::run(),
        Command::Bundle(arguments) => bundle::run(&shell, &arguments),
    }
}
