//! What `build-kernels` and `bump-cutlass` share: many compilations at once, and their figures.

mod report;

use std::num::NonZero;
use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::Result;
use fusewire_build::{Compiled, Cutlass, Job, Nvcc, Output, Store, default_jobs, in_parallel};
use fusewire_catalogue::CutlassInstance;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
pub use report::{Row, table};
use xshell::Shell;

use crate::{root, target, toolkit};

#[derive(clap::Args)]
pub struct Limits {
    /// Compiles this many kernels at a time [default: one for each core]
    #[arg(long, short, value_name = "N")]
    jobs: Option<NonZero<usize>>,
}

/// nvcc, with a store of what it has made.
pub struct Compiler {
    pub nvcc: Nvcc,
    pub store: PathBuf,
    pub jobs: usize,
}

impl Compiler {
    pub fn new(shell: &Shell, Limits { jobs }: &Limits) -> Result<Self> {
        // The `cutlass` feature's build script looks there too, so neither repeats the other's work.
        let shared = std::env::var_os("FUSEWIRE_CACHE_DIR").filter(|folder| !folder.is_empty());
        let store = shared.map_or_else(|| target().join("kernels"), PathBuf::from).join("nvcc-v1");
        Ok(Self {
            nvcc: toolkit::provide_nvcc(shell)?,
            store,
            jobs: jobs.map_or_else(default_jobs, usize::from),
        })
    }

    /// What each job gives, in order. Only those that are not in the store are compiled, and after a failure no more
    /// are started: most would only repeat it.
    pub fn run(&self, jobs: &[Job], cutlass: Option<&Cutlass>) -> Result<Vec<Compiled>> {
        let store = Store::new(&self.nvcc, &self.store);
        let jobs: Vec<Job> = jobs.iter().map(|job| Job { cutlass, ..job.clone() }).collect();
        let kept: Vec<Option<Compiled>> = jobs.iter().map(|job| store.find(job)).collect::<Result<_, _>>()?;
        let due: Vec<&Job> =
            jobs.iter().zip(&kept).filter(|(_, kept)| kept.is_none()).map(|(job, _)| job).collect();
        eprintln!("compiling {} of {} kernels with nvcc {}", due.len(), jobs.len(), self.nvcc.version());

        let style = ProgressStyle::with_template("{elapsed:>4} {bar:30} {pos}/{len} {wide_msg}")?;
        let bar = ProgressBar::new(due.len() as u64).with_style(style).with_finish(ProgressFinish::AndClear);
        bar.enable_steady_tick(std::time::Duration::from_secs(1));
        let failure = OnceLock::new();
        let made = in_parallel(&due, self.jobs, |job| {
            if failure.get().is_some() {
                return None;
            }
            bar.set_message(job.to_string());
            store.compile(job).map_err(|error| failure.set(error)).inspect(|_| bar.inc(1)).ok()
        });
        if let Some(failure) = failure.into_inner() {
            return Err(failure.into());
        }
        let mut made = made.into_iter().flatten();
        Ok(kept.into_iter().filter_map(|kept| kept.or_else(|| made.next())).collect())
    }
}

/// The job that the `cutlass` feature's build script runs for `instance`.
pub fn cutlass_job(instance: &CutlassInstance) -> Job<'static> {
    let job = Job::new(root().join("kernels"), CutlassInstance::SOURCE, &instance.arch(), Output::Object);
    Job { constants: instance.constants(), ..job }
}
