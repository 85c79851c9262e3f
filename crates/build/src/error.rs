//! Why a build failed.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

/// The result of this crate's functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a build failed. Each message names the fix, or the kernel at fault.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no nvcc that runs.
    #[error("no nvcc was found ({0}); install the CUDA toolkit, and put nvcc on PATH or name it in NVCC")]
    NoNvcc(String),
    /// There are no CUTLASS headers.
    #[error(
        "no CUTLASS was found ({0}); set CUTLASS_DIR to a copy of it or, in Fusewire's repository, run \
         `git submodule update --init --checkout`"
    )]
    NoCutlass(String),
    /// The compiler refused a source.
    #[error("{job} did not compile:\n{log}")]
    Compile {
        /// The source, its constants and the architecture.
        job: String,
        /// What the compiler printed.
        log: String,
    },
    /// The compiler was killed.
    #[error(
        "{job} was stopped at its time budget of {} s; on a slow machine, raise FUSEWIRE_BUILD_SECONDS",
        budget.as_secs_f64()
    )]
    OverBudget {
        /// The source, its constants and the architecture.
        job: String,
        /// The time that it had.
        budget: Duration,
    },
    /// A path, constant or variable cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// A file could not be read or written, or a program not started.
    #[error("{}: {error}", path.display())]
    Io {
        /// The file or program.
        path: PathBuf,
        /// What the system reported.
        error: io::Error,
    },
    /// The `cc` crate could not set up the host's tools.
    #[error(transparent)]
    Host(#[from] cc::Error),
}

/// Adds the path to an [`io::Error`].
pub(crate) fn at(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Error {
    |error| Error::Io { path: path.into(), error }
}
