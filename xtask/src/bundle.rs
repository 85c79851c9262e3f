//! `cargo xtask bundle`

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::{cargo, toolkit};

/// Marks a folder as a bundle, whose programs may be replaced.
const PROGRAMS: &str = "fusewire-programs";

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder to write: new, empty, or an earlier bundle
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Includes the CUTLASS back end
    #[arg(long)]
    cutlass: bool,
}

pub fn run(shell: &Shell, Arguments { out, cutlass }: &Arguments) -> Result<()> {
    let out = std::path::absolute(out)?;
    let programs = out.join(PROGRAMS);
    let is_empty = !out.exists()
        || fs::read_dir(&out).with_context(|| format!("{} is no folder", out.display()))?.next().is_none();
    ensure!(is_empty || programs.is_dir(), "{} holds other files; name a new or empty folder", out.display());

    let (cargo, features) = (cargo(), toolkit::cutlass_feature(shell, *cutlass)?);
    // The tests of these two need nvcc and git, and no GPU.
    let packages = ["--workspace", "--exclude", "xtask", "--exclude", "fusewire-build"];
    let build = cmd!(
        shell,
        "{cargo} build --release {packages...} {features...} --bins --test * --message-format json-render-diagnostics"
    );
    let messages = build.read()?;
    shell.remove_path(&programs)?;
    shell.create_dir(programs.join("tests"))?;
    for message in messages.lines() {
        let message: Value = serde_json::from_str(message)?;
        if let (Some(built), Some(name)) =
            (message["executable"].as_str(), message["target"]["name"].as_str())
        {
            let folder =
                if message["profile"]["test"] == true { programs.join("tests") } else { programs.clone() };
            shell.copy_file(built, folder.join(name))?;
        }
    }
    for script in ["test", "bench", "demo"] {
        shell.copy_file(Path::new("xtask/bundle").join(script), &out)?;
    }
    println!("wrote {0}/test, {0}/bench and {0}/demo", out.display());
    Ok(())
}
