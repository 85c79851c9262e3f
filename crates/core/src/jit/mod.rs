//! From embedded CUDA source to machine code: memory first, then built kernels, the disk cache, and NVRTC.

mod arch;
mod built;
mod cache;
mod nvrtc;
pub mod pack;
mod record;
mod source;

use std::path::PathBuf;
use std::time::Instant;

pub use arch::Arch;
pub use built::{add_built_kernels, find_built, kernels_dir};
pub use cache::{CACHE_FORMAT, cache_dir};
pub use nvrtc::{Compiled, Nvrtc};
pub use pack::BUILT_FORMAT;
pub use source::{File, Source, Unit};

use crate::registry::Registry;
use crate::{Error, Result};

/// The cubin of `unit`, or its NUL-terminated PTX for a virtual architecture. It needs no GPU.
pub fn code(unit: &Unit, arch: Arch) -> Result<&'static [u8]> {
    static CODE: Registry<cache::Key, Vec<u8>> = Registry::new();

    let code = CODE.get_or_make(unit.key(arch), || {
        record::note(unit);
        let miss = match find_built(unit, arch) {
            Ok(code) => {
                tracing::debug!("found {unit} for {arch} among the built kernels");
                return Ok(code);
            }
            Err(miss) => miss,
        };
        let nvrtc = Nvrtc::get().map_err(|error| {
            let command = built::command(unit, arch);
            Error::NoCompiler(format!(
                "{unit} for {arch} {miss}, and {error}. Or build the kernel:\n{command}"
            ))
        })?;
        if miss != pack::Miss::Absent {
            tracing::warn!("{unit} for {arch} {miss}, so NVRTC's is used");
        }
        cached_or_compiled(nvrtc, unit, arch)
    })?;
    Ok(code)
}

fn cached_or_compiled(nvrtc: &Nvrtc, unit: &Unit, arch: Arch) -> Result<Vec<u8>> {
    let (folder, key) = (cache_dir(), cache::key(unit, arch, nvrtc.version()));
    if let Some(code) = folder.as_deref().and_then(|folder| cache::read(folder, key)) {
        tracing::debug!("found {unit} for {arch} in the disk cache");
        return Ok(code);
    }
    let start = Instant::now();
    let Compiled { code, .. } = nvrtc.compile(unit, arch)?;
    tracing::info!("compiled {unit} for {arch} in {:.2} s", start.elapsed().as_secs_f64());
    if let Some(folder) = folder
        && let Err(error) = cache::write(&folder, key, &code)
    {
        tracing::warn!("could not cache it in {}: {error}; set FUSEWIRE_CACHE_DIR", folder.display());
    }
    Ok(code)
}

/// The path in an environment variable that is set and not empty.
fn path_in(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}
