//! The one error type of all Fusewire crates.

use cudarc::driver::{DriverError, sys::CUresult};

/// The result of every fallible Fusewire function.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused or failed. Arguments are checked before anything is launched, so after an
/// [`Error::Invalid`] the outputs are as they were.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument breaks a rule of the operation.
    #[error("{argument} {problem}")]
    #[non_exhaustive]
    Invalid {
        /// The argument, as the function's documentation names it.
        argument: &'static str,
        /// The kind of rule that it breaks.
        rule: Rule,
        /// Its value, and what would have been right.
        problem: String,
    },
    /// The NVIDIA driver is missing or older than CUDA 12.0.
    #[error("no usable NVIDIA driver ({0}); install version 525 or later")]
    NoDriver(String),
    /// The driver is there, but the GPU with this ordinal is not.
    #[error("there is no GPU {0}; check nvidia-smi and CUDA_VISIBLE_DEVICES")]
    NoGpu(usize),
    /// A kernel was not built ahead of time, and the NVRTC library could not be loaded.
    #[error("{0}")]
    NoCompiler(String),
    /// The compiler or the operation cannot serve this GPU.
    #[error("{0}")]
    Unsupported(String),
    /// A kernel did not compile.
    #[error("{kernel} did not compile:\n{log}")]
    #[non_exhaustive]
    Compile {
        /// The kernel and its constants.
        kernel: String,
        /// What the compiler printed.
        log: String,
    },
    /// A driver call failed.
    #[error("the CUDA driver reported {0:?}")]
    Driver(CUresult),
}

/// The kinds of rule that an argument can break.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rule {
    /// It has the wrong element type.
    DType,
    /// Its extents, stride or length do not fit the other arguments or its own buffer.
    Shape,
    /// It is past a stated limit.
    Limit,
    /// It is misaligned for its element type, or belongs to another context.
    Memory,
    /// It is an option that is out of range, missing, or in conflict with another.
    Value,
}

impl Error {
    /// An [`Error::Invalid`]. `problem` continues a sentence that starts with `argument`.
    #[cold]
    #[doc(hidden)]
    pub fn invalid(argument: &'static str, rule: Rule, problem: String) -> Self {
        Self::Invalid { argument, rule, problem }
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        // Only the code is kept: formatting a `DriverError` panics where there is no driver.
        Self::Driver(error.0)
    }
}

/// Returns an [`Error::Invalid`] unless the condition holds.
#[doc(hidden)]
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $rule:ident, $argument:expr, $($problem:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::invalid($argument, $crate::Rule::$rule, format!($($problem)+)));
        }
    }};
}
