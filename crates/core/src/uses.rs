//! Ordering work on one stream against the buffers that it uses.
//!
//! cudarc frees a buffer on its *home*, the stream that allocated it. It makes the home wait for other streams only
//! while the home's own `CudaContext` has a stream that cudarc made, and then only for the last reader. So unless the
//! application has switched event tracking off, every use on another stream makes the home wait.

use std::sync::Arc;

use cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use cudarc::driver::{CudaStream, DriverError, SyncOnDrop};

use crate::{Result, ensure};

/// The buffers that some work on a stream uses. Drop it once that work is enqueued. It allocates only where events
/// are tracked.
pub(crate) struct Uses<'a> {
    stream: &'a CudaStream,
    guards: Vec<SyncOnDrop<'a>>,
    /// The tracked homes that are not `stream`.
    homes: Vec<Arc<CudaStream>>,
}

impl<'a> Uses<'a> {
    pub(crate) fn on(stream: &'a CudaStream) -> Self {
        Self { stream, guards: Vec::new(), homes: Vec::new() }
    }

    /// The use of a buffer of `home` by one of cudarc's copies, which holds its own guards.
    pub(crate) fn of(stream: &'a CudaStream, argument: &'static str, home: &Arc<CudaStream>) -> Result<Self> {
        let mut uses = Self::on(stream);
        uses.add_home(argument, home).map(|()| uses)
    }

    pub(crate) fn stream(&self) -> &'a CudaStream {
        self.stream
    }

    pub(crate) fn has_other_homes(&self) -> bool {
        !self.homes.is_empty()
    }

    /// Notes that `argument` lives on `home`, and waits for that stream where cudarc's events will not.
    pub(crate) fn add_home(&mut self, argument: &'static str, home: &Arc<CudaStream>) -> Result<()> {
        let (theirs, ours) = (home.context(), self.stream.context());
        ensure!(
            theirs.cu_ctx() == ours.cu_ctx(),
            Memory,
            argument,
            "belongs to a context on GPU {}, but the stream belongs to another, on GPU {}",
            theirs.ordinal(),
            ours.ordinal()
        );
        if !theirs.is_event_tracking()
            || is_same(home, self.stream)
            || self.homes.iter().any(|known| is_same(home, known))
        {
            return Ok(());
        }
        if !(Arc::ptr_eq(theirs, ours) && ours.is_managing_stream_synchronization()) {
            join(self.stream, home)?;
        }
        self.homes.push(home.clone());
        Ok(())
    }

    /// Keeps the guard of an address that cudarc has given, and returns the address.
    pub(crate) fn hold(&mut self, (address, guard): (u64, SyncOnDrop<'a>)) -> u64 {
        if !matches!(guard, SyncOnDrop::Record(None)) {
            self.guards.push(guard);
        }
        address
    }
}

impl Drop for Uses<'_> {
    fn drop(&mut self) {
        let context = self.stream.context();
        for home in &self.homes {
            context.record_err(join(home, self.stream));
        }
        // A guard asks the stream's context whether to record, but it is the buffer's context that will wait.
        if self.has_other_homes() && !context.is_managing_stream_synchronization() && runs_now(self.stream) {
            for guard in &self.guards {
                if let SyncOnDrop::Record(Some((event, stream))) = guard {
                    context.record_err(event.record(stream));
                }
            }
        }
    }
}

/// Unlike `==`, this tells apart two `CudaContext`s of one GPU, each of which tracks for itself.
fn is_same(a: &CudaStream, b: &CudaStream) -> bool {
    a.cu_stream() == b.cu_stream() && Arc::ptr_eq(a.context(), b.context())
}

/// Whether work on `stream` is certain to be run, and not captured.
fn runs_now(stream: &CudaStream) -> bool {
    stream.capture_status() == Ok(CU_STREAM_CAPTURE_STATUS_NONE)
}

/// Makes `waiter` wait for `other`, unless that would cross the edge of a capture and so end it.
pub(crate) fn join(waiter: &CudaStream, other: &CudaStream) -> Result<(), DriverError> {
    if runs_now(waiter) && runs_now(other) { waiter.join(other) } else { Ok(()) }
}
