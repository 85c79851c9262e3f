//! The CUDA compilers: the machine's own, or pinned ones that are installed under `target/`.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use fusewire_core::jit::Nvrtc;
use xshell::{Shell, cmd};

const PINNED: &str = "13.0.3";

fn folder() -> PathBuf {
    crate::root().join("target").join(format!("cuda-{PINNED}"))
}

/// A file of the pinned toolkit, if that is installed.
pub fn pinned(file: &str) -> Option<PathBuf> {
    Some(folder().join("nvidia/cu13").join(file)).filter(|path| path.exists())
}

/// The pinned NVRTC, if it is installed.
pub fn pinned_nvrtc() -> Option<PathBuf> {
    pinned("lib/libnvrtc.so.13")
}

/// Sees to it that the programs which `shell` starts find an NVRTC.
pub fn provide_nvrtc(shell: &Shell) -> Result<()> {
    let Err(missing) = Nvrtc::get() else { return Ok(()) };
    if env::var_os("FUSEWIRE_NVRTC").is_some() {
        return Err(missing.into());
    }
    if pinned_nvrtc().is_none() {
        install(shell).context("this machine has no NVRTC, and installing one needs python3 with pip")?;
    }
    shell.set_var("FUSEWIRE_NVRTC", pinned_nvrtc().context("the installed toolkit has no NVRTC")?);
    Ok(())
}

/// The folder appears by rename, so an install that was interrupted is never taken for a whole one.
fn install(shell: &Shell) -> Result<()> {
    let scratch = tempfile::tempdir_in(shell.create_dir("target")?)?;
    let (target, requirement) =
        (scratch.path().join("cuda"), format!("cuda-toolkit[nvcc,nvrtc,cudart,cccl,crt,nvvm]=={PINNED}"));
    cmd!(shell, "python3 -m pip install --quiet --target {target} {requirement}").run()?;
    Ok(std::fs::rename(target, folder())?)
}
