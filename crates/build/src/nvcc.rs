//! Finding nvcc, and running it.

use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use crate::error::at;
use crate::process::{Outcome, run_within};
use crate::{Error, Job, Result, Usage, job, variable};

/// The CUDA compiler, with the host compiler that `cc` chose for it.
#[derive(Clone, Debug)]
pub struct Nvcc {
    path: PathBuf,
    version: String,
    tool: cc::Tool,
}

/// What a compilation gives.
#[derive(Debug)]
pub struct Compiled {
    /// The cubin, PTX or object file.
    pub code: Vec<u8>,
    /// How long it took, by the clock.
    pub seconds: f64,
    /// What its kernels take from an SM.
    pub usage: Usage,
    /// All that the compiler printed.
    pub log: String,
}

impl Nvcc {
    /// The one that `NVCC` names, else the first on `PATH`, under `CUDA_HOME` or `CUDA_PATH`, or in
    /// `/usr/local/cuda`.
    pub fn find() -> Result<Self> {
        let name =
            PathBuf::from(variable("NVCC").unwrap_or(format!("nvcc{}", env::consts::EXE_SUFFIX).into()));
        if name.components().count() > 1 {
            return Self::at(&name);
        }
        let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable);
        let toolkits =
            toolkits.chain(["/usr/local/cuda".into()]).map(|folder| Path::new(&folder).join("bin"));
        let path = variable("PATH").unwrap_or_default();
        let found =
            env::split_paths(&path).chain(toolkits).map(|bin| bin.join(&name)).find(|at| at.is_file());
        Self::at(&found.ok_or_else(|| {
            Error::NoNvcc(format!("{} is not on PATH, in CUDA_HOME or in /usr/local/cuda", name.display()))
        })?)
    }

    /// The one at `path`. Any version will do.
    pub fn at(path: &Path) -> Result<Self> {
        let path = path::absolute(path).map_err(at(path))?;
        let unusable = |why: String| Error::NoNvcc(format!("{}: {why}", path.display()));
        let banner =
            Command::new(&path).arg("--version").output().map_err(|error| unusable(error.to_string()))?;
        let banner = String::from_utf8_lossy(&banner.stdout);
        let version = banner.split_once(", V").and_then(|(_, rest)| rest.split_whitespace().next());
        let version = version.ok_or_else(|| unusable("it states no version".into()))?.into();

        let mut build = cc::Build::new();
        if variable("CARGO_CFG_TARGET_ARCH").is_none() {
            // Outside a build script, cargo has told `cc` nothing.
            build.target(target_triple::TARGET).host(target_triple::TARGET).cargo_metadata(false);
        }
        // Left to cargo's profile, `cc` would add `-G` to every dev build.
        build.cuda(true).debug(false).opt_level(3).warnings(false).inherit_rustflags(false);
        Ok(Self { tool: build.cargo_warnings(false).try_get_compiler()?, path, version })
    }

    /// The program.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its version, like `13.0.88`.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// What, besides a job, decides the code that it makes.
    pub(crate) fn identity(&self) -> String {
        let added = ["NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"].map(variable);
        format!("{} {:?} {added:?}", self.version, self.tool.args())
    }

    /// Compiles `job` within its time budget.
    pub fn compile(&self, job: &Job) -> Result<Compiled> {
        let uses_cutlass = job.includes()?.cutlass;
        let folders = match (uses_cutlass, job.cutlass) {
            (false, _) => Vec::new(),
            (true, Some(cutlass)) => cutlass.include_folders(),
            (true, None) => return Err(Error::NoCutlass(format!("{} includes it", job.source.display()))),
        };
        // The compiler's own temporary files go here too, as a killed one leaves them behind.
        let scratch = tempfile::tempdir().map_err(at(env::temp_dir()))?;
        let (constants, output) = (scratch.path().join("constants.h"), scratch.path().join("output"));
        fs::write(&constants, job.definitions()?).map_err(at(&constants))?;

        // Not the tool's own command: `cc` looks for nvcc on `PATH` alone, and may hand it to a cache's server.
        let mut command = Command::new(&self.path);
        command.args(self.tool.args()).envs(self.tool.get_envs());
        command.current_dir(&job.root).env("TMPDIR", scratch.path()).args(job.flags(uses_cutlass)).arg("-I.");
        for folder in &folders {
            command.arg("-I").arg(plain(folder)?);
        }
        command.arg("--pre-include").arg(plain(&constants)?).arg("-o").arg(&output).arg(plain(&job.source)?);

        let (budget, start) = (job::budget(uses_cutlass)?, Instant::now());
        match run_within(budget, command).map_err(at(&self.path))? {
            Outcome::Succeeded(log) => Ok(Compiled {
                seconds: start.elapsed().as_secs_f64(),
                code: fs::read(&output).map_err(at(&output))?,
                usage: Usage::parse(&log),
                log,
            }),
            Outcome::Failed(log) => Err(Error::Compile { job: job.to_string(), log }),
            Outcome::OverBudget => Err(Error::OverBudget { job: job.to_string(), budget }),
        }
    }

    /// For a build script: has cargo link `objects` as the library `name`, with the static CUDA runtime.
    pub fn link(&self, name: &str, objects: &[PathBuf]) -> Result<()> {
        let cudart = self.cudart_folder()?;
        cc::Build::new().cpp(true).objects(objects).try_compile(name)?;
        println!("cargo::rustc-link-search=native={}", cudart.display());
        println!("cargo::rustc-link-lib=static=cudart_static");
        Ok(())
    }

    /// The folder of the static CUDA runtime. NVIDIA's installers, its wheels and Debian each have their own.
    pub fn cudart_folder(&self) -> Result<PathBuf> {
        let program = fs::canonicalize(&self.path).map_err(at(&self.path))?;
        let toolkit = program.ancestors().nth(2).unwrap_or(&program);
        let cpu = env::consts::ARCH;
        let folders =
            ["lib64", "lib", "lib/x64", &format!("targets/{cpu}-linux/lib"), &format!("lib/{cpu}-linux-gnu")]
                .map(|folder| toolkit.join(folder));
        let has_runtime = |folder: &PathBuf| {
            ["libcudart_static.a", "cudart_static.lib"].iter().any(|name| folder.join(name).is_file())
        };
        folders.into_iter().find(has_runtime).ok_or_else(|| {
            Error::Invalid(format!(
                "{} has no static CUDA runtime; install the toolkit's cudart",
                toolkit.display()
            ))
        })
    }
}

/// Refuses a path that nvcc would split, or its shell expand.
fn plain(path: &Path) -> Result<&Path> {
    match path.to_string_lossy().chars().find(|c| ",$`\"".contains(*c)) {
        Some(c) => Err(Error::Invalid(format!("nvcc cannot take the {c} in {}; rename it", path.display()))),
        None => Ok(path),
    }
}
