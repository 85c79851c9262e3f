//! The instances that the build script has linked, and the structs that cross to them.

use std::ffi::{CStr, c_char};

use fusewire_core::cudarc::driver::sys::CUstream;
use fusewire_core::jit::Arch;
use fusewire_core::kernel::{GroupsRecord, Matrix};
use fusewire_core::{DType, Error, Result};

use crate::Pass;

/// `Matrices` in `plan.cuh`.
#[repr(C)]
pub struct Matrices {
    pub first: Matrix,
    pub slab: u64,
    pub list: u64,
    pub routed: u64,
}

/// `Launch` in `cutlass_gemm.cu`.
#[repr(C)]
pub struct Launch {
    /// R, C and the output.
    pub operands: [Matrices; 3],
    pub groups: GroupsRecord,
    pub depth_over_rows: u32,
    pub accumulate: u32,
    pub workspace: u64,
    pub stream: CUstream,
    pub multiprocessors: u32,
}

/// `Entry` in `cutlass_gemm.cu`.
#[repr(C)]
pub struct Entry {
    pub workspace_bytes: extern "C" fn(groups: u32, multiprocessors: u32) -> u64,
    /// Loads its kernels into the current context.
    pub load: extern "C" fn() -> Outcome,
    pub launch: unsafe extern "C" fn(&Launch) -> Outcome,
}

/// Null, or what went wrong.
#[repr(transparent)]
pub struct Outcome(*const c_char);

impl Outcome {
    pub fn result(self) -> Result<()> {
        if self.0.is_null() {
            return Ok(());
        }
        // SAFETY: only an entry makes one, from a static message of the CUDA runtime or of CUTLASS.
        let message = unsafe { CStr::from_ptr(self.0) }.to_string_lossy();
        Err(Error::Unsupported(format!("CUTLASS could not be launched: {message}")))
    }
}

const _: () = assert!(size_of::<Launch>() == 200 && size_of::<Entry>() == 24);

/// An instance that is part of this program.
pub struct Linked {
    arch: Arch,
    pub pass: Pass,
    /// Of the inputs and of the output.
    pub dtypes: [DType; 2],
    pub entry: &'static Entry,
}

macro_rules! linked {
    ($($entry:ident: $capability:literal, $pass:ident, $input:ident, $output:ident;)*) => {
        // SAFETY: each is a constant that `cutlass_gemm.cu` defines with this layout.
        unsafe extern "C" {
            $(safe static $entry: Entry;)*
        }

        static LINKED: &[Linked] = &[$(Linked {
            arch: Arch::sm($capability),
            pass: Pass::$pass,
            dtypes: [DType::$input, DType::$output],
            entry: &$entry,
        }),*];
    };
}

include!(concat!(env!("OUT_DIR"), "/linked.rs"));

/// Those for `arch`, of which there is at least one.
pub fn for_arch(arch: Arch) -> Result<impl Iterator<Item = &'static Linked>> {
    let mut linked = LINKED.iter().filter(move |linked| linked.arch == arch).peekable();
    if linked.peek().is_some() {
        return Ok(linked);
    }
    let can_be_built =
        crate::CutlassInstance::all().iter().any(|instance| Arch::sm(instance.capability) == arch);
    Err(Error::Unsupported(match can_be_built {
        true => {
            format!("CUTLASS was not built for {arch}; add that to FUSEWIRE_CUTLASS_ARCH and build again")
        }
        false => format!("the CUTLASS back end is for sm_90a and sm_100a, but this is {arch}"),
    }))
}
