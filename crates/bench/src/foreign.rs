//! Kernels that are not Fusewire's, launched straight through the driver.

use std::ffi::CString;

use anyhow::Result;
use fusewire_core::Device;
use fusewire_core::cudarc::driver::{CudaSlice, DevicePtr, result, sys};
use fusewire_core::jit::{File, Nvrtc, Source, Unit};
use fusewire_testkit::gpu;

use crate::jobs::Stream;

fn load(stream: &Stream, file: File) -> Result<sys::CUfunction> {
    let unit = Unit::new(Source { file, headers: &[] }, Vec::new());
    let code = Nvrtc::get()?.compile(&unit, Device::of(stream.context())?.arch)?.code;
    let entry = CString::new(unit.source.entry())?;
    // SAFETY: the code is the compiler's whole output.
    Ok(unsafe { result::module::get_function(result::module::load_data(code.as_ptr().cast())?, entry)? })
}

/// Launches of an empty kernel with no parameters.
pub fn bare_launcher(stream: &Stream) -> Result<impl FnMut() -> Result<()>> {
    let empty =
        load(stream, File { path: "bench/empty.cu", text: "extern \"C\" __global__ void empty() {}" })?;
    let one = (1, 1, 1);
    Ok(move || {
        // SAFETY: the kernel takes nothing and does nothing.
        Ok(unsafe { result::launch_kernel(empty, one, (32, 1, 1), 0, stream.cu_stream(), &mut []) }?)
    })
}

/// A kernel that holds some SMs on a stream of its own, as a collective does while it waits for its peers.
pub struct Neighbour {
    own_stream: Stream,
    leaves: CudaSlice<u32>,
}

impl Neighbour {
    /// It leaves by itself after about ten seconds.
    const FILE: File = File {
        path: "bench/hold.cu",
        text: "extern \"C\" __global__ void hold(const volatile unsigned* leaves) {
                 for (int naps = 0; naps < 100000 && !*leaves; ++naps) __nanosleep(100000);
               }",
    };
    /// Enough that no block of a GEMM fits beside it.
    const SHARED_BYTES: u32 = 48 << 10;

    /// Starts a block on each of `sms` SMs.
    pub fn start(sms: usize) -> Result<Self> {
        let own_stream = gpu();
        let (hold, leaves) = (load(&own_stream, Self::FILE)?, own_stream.alloc_zeros(1)?);
        let mut address = leaves.device_ptr(&own_stream).0;
        let (grid, parameters) = ((sms as u32, 1, 1), &mut [(&raw mut address).cast()]);
        // SAFETY: the kernel reads one word, which is freed on its own stream.
        unsafe {
            result::launch_kernel(
                hold,
                grid,
                (32, 1, 1),
                Self::SHARED_BYTES,
                own_stream.cu_stream(),
                parameters,
            )
        }?;
        Ok(Self { own_stream, leaves })
    }

    /// Has `stream` tell it to leave, and waits for that.
    pub fn stop(mut self, stream: &Stream) -> Result<()> {
        stream.memcpy_htod(&[1], &mut self.leaves)?;
        stream.synchronize()?;
        Ok(self.own_stream.synchronize()?)
    }
}
