//! `cargo xtask build-kernels`

mod plan;
mod recording;
mod report;
mod successors;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fusewire_build::{Compiled, Job, Output};
use fusewire_core::jit::pack::{self, Entry};
use fusewire_core::jit::{Arch, File, Unit};
use xshell::Shell;

use self::plan::{Plan, Selection};
use self::report::Report;
use crate::compile::{self, Compiler, Row, cutlass_job};
use crate::{root, target, toolkit};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,
    /// Gives device debug info
    #[arg(long)]
    debug: bool,
    /// Where the built kernels and the report go [default: target/kernels/release, or debug]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Prints the report as JSON, with every variant
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    compile: compile::Limits,
}

pub fn run(shell: &Shell, Arguments { selection, debug, out, json, compile }: &Arguments) -> Result<()> {
    let Plan { units, instances, unavailable } = selection.plan()?;
    let usual = target().join("kernels").join(if *debug { "debug" } else { "release" });
    let out = shell.create_dir(std::path::absolute(out.as_ref().unwrap_or(&usual))?)?;
    let compiler = Compiler::new(shell, compile)?;
    let cutlass = (!instances.is_empty()).then(|| toolkit::provide_cutlass(shell)).transpose()?;

    let sources = tempfile::tempdir()?;
    unpack_sources(shell, &units, sources.path())?;
    let jobs = units.iter().map(|(arch, unit)| job(unit, *arch, sources.path()));
    let jobs = jobs.chain(instances.iter().map(cutlass_job));
    let jobs: Vec<Job> = jobs.map(|job| Job { debug: *debug, ..job }).collect();
    let compiled = compiler.run(&jobs, cutlass.as_ref())?;

    let report = Report {
        nvcc: compiler.nvcc.version(),
        cutlass: cutlass.as_ref().map(|cutlass| cutlass.version()),
        debug: *debug,
        kernels: jobs.iter().zip(&compiled).map(|(job, compiled)| Row::new(job, compiled)).collect(),
        unavailable,
    };
    let as_json = serde_json::to_string_pretty(&report)?;
    shell.write_file(out.join("fusewire-report.json"), &as_json)?;
    println!("{}", if *json { as_json } else { report.table() });

    let built: Vec<Built> = units.into_iter().zip(compiled).map(Built::new).collect();
    let faults: Vec<String> = built.iter().filter(|_| !debug).filter_map(Built::fault).collect();
    ensure!(
        faults.is_empty(),
        "no kernels were written, as tuned ones would be slow:\n{}",
        faults.join("\n")
    );
    built
        .chunk_by(|a, b| a.arch == b.arch)
        .try_for_each(|built| write_pack(&out, built, selection.is_partial()))
}

/// nvcc compiles the very text that the keys are made of, whatever is edited meanwhile. Its messages and debug info
/// still lead to the files in `kernels/`.
fn unpack_sources(shell: &Shell, units: &[(Arch, Unit)], folder: &Path) -> Result<()> {
    for variants in units.chunk_by(|(_, a), (_, b)| a.source.file.path == b.source.file.path) {
        let source = variants[0].1.source;
        for File { path, text } in source.includes().into_iter().chain([source.file]) {
            let (original, text) = (root().join("kernels").join(path), text.trim_start_matches('\u{feff}'));
            shell.write_file(folder.join(path), format!("#line 1 {original:?}\n{text}"))?;
        }
    }
    Ok(())
}

fn job(unit: &Unit, arch: Arch, sources: &Path) -> Job<'static> {
    Job {
        constants: unit.constants.iter().map(|(name, value)| (name.to_string(), value.clone())).collect(),
        options: &Unit::OPTIONS,
        ..Job::new(sources, unit.source.file.path, &arch.to_string(), Output::Module)
    }
}

/// A kernel that is ready for its pack.
struct Built {
    arch: Arch,
    unit: Unit,
    compiled: Compiled,
}

impl Built {
    fn new(((arch, unit), mut compiled): ((Arch, Unit), Compiled)) -> Self {
        // The driver takes PTX as a C string.
        compiled.code.extend(arch.is_ptx().then_some(0));
        Self { arch, unit, compiled }
    }

    fn fault(&self) -> Option<String> {
        let fault = self.compiled.usage.fault().filter(|_| self.unit.tuned)?;
        Some(format!("{} for {}: {fault}", self.unit, self.arch))
    }
}

/// Writes the pack of one architecture.
fn write_pack(out: &Path, built: &[Built], keeps_others: bool) -> Result<()> {
    let path = pack::path(out, built[0].arch);
    let new: Vec<Entry> = built.iter().map(|it| Entry::new(&it.unit, it.arch, &it.compiled.code)).collect();
    let old = if keeps_others && path.exists() { fs::read(&path)? } else { Vec::new() };
    let others = pack::entries(&old).filter(|old| new.iter().all(|new| new.name() != old.name()));
    let entries: Vec<Entry> = others.chain(new.iter().cloned()).collect();
    pack::write(&path, &entries).with_context(|| format!("could not write {}", path.display()))?;
    eprintln!("wrote {} kernels to {}", entries.len(), path.display());
    Ok(())
}
