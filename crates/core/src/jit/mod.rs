//! From embedded CUDA source to machine code: memory first, then the disk cache, then NVRTC.

mod arch;
mod cache;
mod nvrtc;
mod source;

use std::time::Instant;

pub use arch::Arch;
pub use cache::{CACHE_FORMAT, cache_dir};
pub use nvrtc::{Compiled, Nvrtc};
pub use source::{File, Source, Unit};

use crate::Result;
use crate::registry::Registry;

/// The cubin of `unit`, or its NUL-terminated PTX for a virtual architecture. It needs no GPU.
pub fn code(unit: &Unit, arch: Arch) -> Result<&'static [u8]> {
    static CODE: Registry<cache::Key, Vec<u8>> = Registry::new();

    let nvrtc = Nvrtc::get()?;
    let key = cache::key(unit, arch, nvrtc.version());
    let code = CODE.get_or_make(key, || {
        let folder = cache_dir();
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
    })?;
    Ok(code)
}
