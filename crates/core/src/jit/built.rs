//! Kernels that were built ahead of time: added by the application, or in the folder `FUSEWIRE_KERNELS_DIR`.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};
use std::{fs, io};

use super::pack::{self, Entry, Miss};
use super::{Arch, Unit, path_in};
use crate::Result;

static ADDED: RwLock<Vec<Cow<'static, [u8]>>> = RwLock::new(Vec::new());

/// Lets operations run the kernels in a file that `cargo xtask build-kernels` wrote, so that they need no NVRTC.
/// Call it before the first operation, once for each architecture's file.
///
/// A kernel that is missing, damaged or built from other sources is never launched. It is compiled instead, and
/// where there is no NVRTC the operation's error names the command that builds it. The error here is for `kernels`
/// that are no such file at all.
///
/// Trust the file as you would a shared library. Its checksums find damage and not forgery, and the machine code in it
/// can touch any memory of the GPU. The same goes for `FUSEWIRE_KERNELS_DIR` and the disk cache.
///
/// ```no_run
/// # use fusewire_core::add_built_kernels;
/// # macro_rules! include_bytes { ($path:literal) => { b"" } }
/// add_built_kernels(include_bytes!("../kernels/sm_90a.fusewire"))?;
/// add_built_kernels(std::fs::read("/opt/app/sm_80.fusewire")?)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn add_built_kernels(kernels: impl Into<Cow<'static, [u8]>>) -> Result<()> {
    let kernels = kernels.into();
    pack::check(&kernels)?;
    ADDED.write().unwrap_or_else(PoisonError::into_inner).push(kernels);
    Ok(())
}

/// The folder that `FUSEWIRE_KERNELS_DIR` names.
pub fn kernels_dir() -> Option<PathBuf> {
    path_in("FUSEWIRE_KERNELS_DIR")
}

/// The code of `unit` for `arch`, else for the nearest architecture that can stand in for it.
pub fn find_built(unit: &Unit, arch: Arch) -> Result<Vec<u8>, Miss> {
    let (added, mut worst) = (ADDED.read().unwrap_or_else(PoisonError::into_inner), Miss::Absent);
    for arch in arch.stand_ins() {
        let in_folder = kernels_dir().into_iter().filter_map(|folder| read(&pack::path(&folder, arch)));
        for pack in added.iter().map(|pack| Cow::from(&**pack)).chain(in_folder.map(Cow::from)) {
            match Entry::find(&pack, unit, arch) {
                Ok(entry) => return Ok(entry.code().to_vec()),
                Err(miss) => worst = worst.max(miss),
            }
        }
    }
    Err(worst)
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let warn = |error: &io::Error| {
        if error.kind() != io::ErrorKind::NotFound {
            tracing::warn!("could not read {}: {error}", path.display());
        }
    };
    fs::read(path).inspect_err(warn).ok()
}

/// The shell command that adds `unit` to the built kernels.
pub(super) fn command(unit: &Unit, arch: Arch) -> String {
    let quoted = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
    let folder = kernels_dir().and_then(|folder| std::path::absolute(folder).ok());
    let out =
        folder.map(|folder| format!(" --out {}", quoted(&folder.to_string_lossy()))).unwrap_or_default();
    format!("cargo xtask build-kernels --arch {arch}{out} --kernel {}", quoted(&unit.to_string()))
}
