//! Finding the driver and a GPU without the panics that cudarc has for a missing library.

use std::sync::Arc;

use cudarc::driver::{CudaContext, DriverError, sys};

use crate::{Error, Result};

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
const OLDEST: i32 = 12000;

/// The newest CUDA version that the installed driver supports, as `1000 * major + 10 * minor`.
pub fn driver_version() -> Result<i32> {
    // SAFETY: NVIDIA's library is sound to load, and the symbol has this signature in every version.
    let version = unsafe {
        let library = libloading::Library::new(LIBRARY)
            .map_err(|_| Error::NoDriver(format!("{LIBRARY} was not found")))?;
        let get: libloading::Symbol<'_, unsafe extern "C" fn(*mut i32) -> i32> =
            library.get("cuDriverGetVersion").map_err(|error| Error::NoDriver(error.to_string()))?;
        let mut version = 0;
        get(&mut version);
        // The driver does not support being unloaded.
        std::mem::forget(library);
        version
    };
    if version < OLDEST {
        return Err(Error::NoDriver(format!("it supports CUDA {}.{}", version / 1000, version % 1000 / 10)));
    }
    Ok(version)
}

/// Like [`CudaContext::new`], but a missing driver or GPU is an error and not a panic.
pub fn open_gpu(ordinal: usize) -> Result<Arc<CudaContext>> {
    use sys::CUresult::{CUDA_ERROR_INVALID_DEVICE, CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY};

    driver_version()?;
    i32::try_from(ordinal).map_err(|_| Error::NoGpu(ordinal))?;
    CudaContext::new(ordinal).map_err(|DriverError(code)| match code {
        CUDA_ERROR_NO_DEVICE | CUDA_ERROR_INVALID_DEVICE => Error::NoGpu(ordinal),
        CUDA_ERROR_STUB_LIBRARY => Error::NoDriver(format!("{LIBRARY} is the toolkit's stub")),
        _ => Error::Driver(code),
    })
}
