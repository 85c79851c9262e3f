//! When a launch is a programmatic dependent launch, which may start while the kernel before it is finishing.
//!
//! With driver 580, such a launch can wait for ever if its stream is destroyed while it is queued. A `&CudaStream`
//! cannot keep its stream alive, so they are used only where something else does.

use std::cell::Cell;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;

use super::scope::with_flag;
use crate::{Error, Result, Rule};

const SETTING: &str = "FUSEWIRE_DEPENDENT_LAUNCH";

thread_local! {
    static STREAMS_LAST: Cell<bool> = const { Cell::new(false) };
}

/// Runs `calls` with programmatic dependent launches on every stream that this thread uses.
///
/// From Hopper on, these let a kernel start while the one before it is finishing, which shortens a chain of small
/// kernels. Graphs and the default stream always have them, and `FUSEWIRE_DEPENDENT_LAUNCH=0` turns them off
/// everywhere.
///
/// ```no_run
/// # use fusewire_core::{Result, open_gpu, with_dependent_launches};
/// # fn decode_step(_: &fusewire_core::cudarc::driver::CudaStream) -> Result<()> { Ok(()) }
/// let stream = open_gpu(0)?.new_stream()?;
/// let step = || decode_step(&stream);
/// // SAFETY: the stream is synchronised before it is dropped.
/// let enqueued = unsafe { with_dependent_launches(step) };
/// stream.synchronize()?;
/// enqueued?;
/// # Ok::<(), fusewire_core::Error>(())
/// ```
///
/// # Safety
/// No stream may be destroyed before the work that `calls` gave it has finished, or the GPU can hang. That holds for
/// streams that are never destroyed, like those of PyTorch's pool.
pub unsafe fn with_dependent_launches<T>(calls: impl FnOnce() -> T) -> T {
    with_flag(&STREAMS_LAST, calls)
}

/// Whether a dependent launch on `stream` is safe from the stream's destruction.
pub(super) fn is_safe_on(stream: &CudaStream) -> bool {
    let is_default = stream.cu_stream().is_null();
    STREAMS_LAST.get() || is_default || stream.capture_status() == Ok(CU_STREAM_CAPTURE_STATUS_ACTIVE)
}

/// Whether the environment leaves them on.
pub(super) fn is_enabled() -> Result<bool> {
    let value = std::env::var_os(SETTING).unwrap_or_default();
    match value.to_string_lossy().trim().to_ascii_lowercase().as_str() {
        "" | "1" | "on" | "true" => Ok(true),
        "0" | "off" | "false" => Ok(false),
        _ => Err(Error::invalid(SETTING, Rule::Value, format!("is {value:?}, but must be 0 or 1"))),
    }
}
