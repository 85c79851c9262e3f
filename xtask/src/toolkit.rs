//! The CUDA compilers and CUTLASS: the machine's own, or pinned ones that are installed under `target/`.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use fusewire_build::{Cutlass, Nvcc};
use fusewire_core::jit::Nvrtc;
use xshell::{Shell, cmd};

use crate::{root, target};

/// CUTLASS's place in the repository.
pub const SUBMODULE: &str = "third_party/cutlass";

/// A part of a Python package.
pub struct Pinned {
    /// The variable that names another. Where it is set, a mistake in it is an error and no cause to install.
    variable: &'static str,
    folder: &'static str,
    pip_arguments: &'static [&'static str],
    part: &'static str,
}

pub const NVCC: Pinned = Pinned {
    variable: "NVCC",
    folder: "cuda-13.0.3",
    pip_arguments: &["cuda-toolkit[nvcc,nvrtc,cudart,cccl,crt,nvvm]==13.0.3"],
    part: "nvidia/cu13/bin/nvcc",
};
pub const NVRTC: Pinned =
    Pinned { variable: "FUSEWIRE_NVRTC", part: "nvidia/cu13/lib/libnvrtc.so.13", ..NVCC };
pub const CUTLASS: Pinned = Pinned {
    variable: "CUTLASS_DIR",
    folder: "cutlass-4.2.0",
    pip_arguments: &["--no-deps", "nvidia-cutlass==4.2.0.0"],
    part: "cutlass_library/source",
};

impl Pinned {
    /// Its path, if it is installed and no other is named.
    pub fn in_use(&self) -> Option<PathBuf> {
        Some(self.path()).filter(|path| path.exists() && !self.is_overridden())
    }

    fn path(&self) -> PathBuf {
        target().join(self.folder).join(self.part)
    }

    fn is_overridden(&self) -> bool {
        env::var_os(self.variable).is_some_and(|value| !value.is_empty())
    }

    /// Takes the place of one that is `missing`, for the programs that `shell` starts too.
    fn stand_in(&self, shell: &Shell, missing: impl Into<anyhow::Error>) -> Result<PathBuf> {
        let missing = missing.into();
        if self.is_overridden() {
            return Err(missing);
        }
        if !self.path().exists() {
            self.install(shell)
                .with_context(|| format!("{missing}. Installing it needs python3 with pip"))?;
        }
        shell.set_var(self.variable, self.path());
        Ok(self.path())
    }

    /// The folder appears by rename, so an install that was interrupted is never taken for a whole one.
    fn install(&self, shell: &Shell) -> Result<()> {
        let scratch = tempfile::tempdir_in(shell.create_dir(target())?)?;
        let (unpacked, arguments) = (scratch.path().join(self.folder), self.pip_arguments);
        cmd!(shell, "python3 -m pip install --quiet --target {unpacked} {arguments...}").run()?;
        Ok(std::fs::rename(unpacked, target().join(self.folder))?)
    }
}

/// Sees to it that the programs which `shell` starts find an NVRTC.
pub fn provide_nvrtc(shell: &Shell) -> Result<()> {
    Nvrtc::get().map(drop).or_else(|missing| NVRTC.stand_in(shell, missing).map(drop))
}

/// The nvcc that the programs which `shell` starts will find.
pub fn provide_nvcc(shell: &Shell) -> Result<Nvcc> {
    Nvcc::find().or_else(|missing| Ok(Nvcc::at(&NVCC.stand_in(shell, missing)?)?))
}

/// The CUTLASS that they will find: `CUTLASS_DIR`, else the submodule, else NVIDIA's wheel, which is older.
pub fn provide_cutlass(shell: &Shell) -> Result<Cutlass> {
    let cutlass = match Cutlass::find(&root().join(SUBMODULE)) {
        Ok(cutlass) => cutlass,
        Err(missing) => {
            let wheel = CUTLASS.stand_in(shell, missing)?;
            eprintln!("{SUBMODULE} is not checked out; `git submodule update --init --checkout` does that");
            Cutlass::at(&wheel)?
        }
    };
    eprintln!("using CUTLASS {} in {}", cutlass.version(), cutlass.root().display());
    Ok(cutlass)
}

/// Cargo's option for building with the `cutlass` feature, if that is `wanted`, once its tools are there.
pub fn cutlass_feature(shell: &Shell, wanted: bool) -> Result<Option<&'static str>> {
    if wanted {
        provide_nvcc(shell)?;
        provide_cutlass(shell)?;
    }
    Ok(wanted.then_some("--all-features"))
}
