//! The facts about a GPU that configs and launches depend on.

use cudarc::driver::{CudaContext, sys};

use super::dependent;
use crate::jit::Arch;
use crate::registry::Registry;
use crate::{Error, Result, driver_version, ensure};

/// What a config may know about the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// What kernels are compiled for: the GPU's own architecture, unless `FUSEWIRE_ARCH` names another.
    #[doc(hidden)]
    pub arch: Arch,
    /// The number of streaming multiprocessors.
    pub multiprocessors: usize,
    /// The most shared memory that one block may have, in bytes.
    pub shared_bytes: usize,
    /// Whether a kernel may start while the one before it in the stream is finishing. See
    /// [`with_dependent_launches`](crate::with_dependent_launches).
    pub dependent_launch: bool,
}

impl Device {
    /// An H100 SXM, for choosing configs where there is no GPU.
    pub const H100: Self =
        Self { arch: Arch::HOPPER, multiprocessors: 132, shared_bytes: 227 * 1024, dependent_launch: true };

    /// The facts of the GPU behind `context`.
    pub fn of(context: &CudaContext) -> Result<Self> {
        static DEVICES: Registry<sys::CUdevice, Device> = Registry::new();
        DEVICES.get_or_make(context.cu_device(), || Self::query(context)).copied()
    }

    fn query(context: &CudaContext) -> Result<Self> {
        use sys::CUdevice_attribute::{
            CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        };

        let (major, minor) = context.compute_capability()?;
        let own = Arch::sm((10 * major + minor) as u32);
        if own.capability() < 75 {
            return Err(Error::Unsupported(format!("this GPU is {own}, but Fusewire needs sm_75 or later")));
        }
        let arch = Arch::from_env()?.unwrap_or(own);
        ensure!(
            arch.runs_on(own.capability()),
            Value,
            "FUSEWIRE_ARCH",
            "is {arch}, which this {own} GPU cannot run"
        );
        Ok(Self {
            arch,
            multiprocessors: context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_bytes: context.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
            // Graphs can capture such launches from CUDA 12.3 on.
            dependent_launch: dependent::is_enabled()?
                && arch.capability() >= 90
                && driver_version()? >= 12030,
        })
    }
}
