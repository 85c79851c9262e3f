//! One compilation, its flags and its time budget.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::{Cutlass, Error, Includes, Result, variable};

/// What a compilation makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// What the driver loads: a cubin, or PTX for a `compute_` architecture.
    Module,
    /// Host and device code for the linker.
    Object,
}

/// One source, specialised, for one architecture.
#[derive(Clone, Debug)]
pub struct Job<'a> {
    /// The folder that `#include` searches.
    pub root: PathBuf,
    /// The source, as a path under `root`.
    pub source: PathBuf,
    /// The architecture as nvcc names it, like `sm_90a` or `compute_80`.
    pub arch: String,
    /// What to make.
    pub output: Output,
    /// The macros that specialise the source.
    pub constants: Vec<(String, String)>,
    /// Options for nvcc besides the shared ones.
    pub options: &'a [&'a str],
    /// Whether to give device debug info. Cargo's profile has no say in that.
    pub debug: bool,
    /// The headers for a source that includes CUTLASS. Any other source is compiled without them.
    pub cutlass: Option<&'a Cutlass>,
}

impl Job<'_> {
    /// A release build with no constants.
    pub fn new(root: impl Into<PathBuf>, source: impl Into<PathBuf>, arch: &str, output: Output) -> Self {
        Self {
            root: root.into(),
            source: source.into(),
            arch: arch.into(),
            output,
            constants: Vec::new(),
            options: &[],
            debug: false,
            cutlass: None,
        }
    }

    /// What the source includes.
    pub fn includes(&self) -> Result<Includes> {
        Includes::of(&self.root, &self.source)
    }

    /// The flags that decide the code, apart from the constants and the paths.
    pub fn flags(&self, uses_cutlass: bool) -> Vec<String> {
        let output = match self.output {
            Output::Module if self.arch.starts_with("compute_") => "--ptx",
            Output::Module => "--cubin",
            Output::Object => "--compile",
        };
        // `-arch` would add PTX to an object, and a second pass of the compiler for it.
        let target = format!("-gencode=arch={},code={}", self.arch.replace("sm_", "compute_"), self.arch);
        let shared = [output, &target, "--std=c++17", "--expt-relaxed-constexpr", "--ptxas-options=-v"];
        let profile: &[&str] = match (self.debug, uses_cutlass) {
            // A device assert is a call, and a call serialises wgmma.
            (false, _) => &["-DNDEBUG"],
            (true, false) => &["-G", "-g"],
            // With nothing inlined, CUTLASS's templates do not finish compiling.
            (true, true) => &["-G", "-dopt=on", "-DNDEBUG"],
        };
        [&shared, profile, self.options].concat().into_iter().map(String::from).collect()
    }

    /// The constants as a header. They stay off the command line, which nvcc splits at commas and gives to a shell.
    pub(crate) fn definitions(&self) -> Result<String> {
        let define = |(name, value): &(String, String)| {
            let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            match is_name && !value.contains(|c: char| c.is_control() || c == '\\') {
                true => Ok(format!("#define {name} {value}\n")),
                false => Err(Error::Invalid(format!("{name:?} = {value:?} is no macro of one line"))),
            }
        };
        self.constants.iter().map(define).collect()
    }
}

impl fmt::Display for Job<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let constants: Vec<String> =
            self.constants.iter().map(|(name, value)| format!("{name}={value}")).collect();
        write!(f, "{} [{}] for {}", self.source.display(), constants.join(" "), self.arch)
    }
}

/// The time for one compilation: many times what a sound kernel takes, unless `FUSEWIRE_BUILD_SECONDS` sets it.
pub(crate) fn budget(uses_cutlass: bool) -> Result<Duration> {
    let Some(text) = variable("FUSEWIRE_BUILD_SECONDS") else {
        return Ok(Duration::from_secs(if uses_cutlass { 600 } else { 60 }));
    };
    let seconds = text.to_str().and_then(|text| text.trim().parse().ok()).filter(|&seconds| seconds > 0.0);
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or_else(|| {
        Error::Invalid(format!(
            "FUSEWIRE_BUILD_SECONDS is {text:?}, but must be a positive number of seconds"
        ))
    })
}
