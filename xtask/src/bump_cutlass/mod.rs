//! `cargo xtask bump-cutlass`
//!
//! The new version is fetched and compiled in a scratch folder. The repository is touched only once that has worked.

mod git;
#[cfg(test)]
mod tests;

use std::path::{self, Path};

use anyhow::{Context, Result, ensure};
use fusewire_build::{Cutlass, Job};
use fusewire_catalogue::CutlassInstance;
use xshell::Shell;

use self::git::{Submodule, fetch, find_tag};
use crate::compile::{self, Compiler, Row, cutlass_job, table};

#[derive(clap::Args)]
pub struct Arguments {
    /// A tag of CUTLASS, with or without its v
    tag: String,
    /// Where to fetch it from [default: the URL in .gitmodules]
    #[arg(long, value_name = "URL")]
    remote: Option<String>,
    #[command(flatten)]
    compile: compile::Limits,
}

pub fn run(shell: &Shell, Arguments { tag, remote, compile }: &Arguments) -> Result<()> {
    // Git runs in other folders than the one that a relative path was meant from.
    let local =
        remote.as_deref().filter(|remote| Path::new(remote).exists()).map(path::absolute).transpose()?;
    let remote = local.map(|path| path.display().to_string()).or(remote.clone());
    let jobs: Vec<Job> = CutlassInstance::all().iter().map(cutlass_job).collect();
    println!("{}", bump(shell, tag, remote, &Compiler::new(shell, compile)?, &jobs)?);
    Ok(())
}

/// Stages `tag` as the pin in the repository of `shell`, if all `jobs` compile with it. Returns what to tell the user.
fn bump(
    shell: &Shell,
    tag: &str,
    remote: Option<String>,
    compiler: &Compiler,
    jobs: &[Job],
) -> Result<String> {
    let submodule = Submodule::open(shell)?;
    submodule.refuse_local_edits()?;
    let remote = remote.map_or_else(|| submodule.url(), Ok)?;
    let tag = find_tag(shell, &remote, tag)?;

    let scratch = tempfile::tempdir()?;
    let (new, old) = (scratch.path().join("new"), scratch.path().join("old"));
    let commit = fetch(shell, &remote, &format!("refs/tags/{tag}"), &new)?;
    let cutlass = Cutlass::at(&new)
        .ok()
        .with_context(|| format!("{tag} has no version in include/cutlass/version.h"))?;
    let version = cutlass.version();
    ensure!(names_version(&tag, version), "the tag is {tag}, but its version.h says {version}");

    let measure = |cutlass: &Cutlass| -> Result<Vec<Row>> {
        let compiled = compiler.run(jobs, Some(cutlass))?;
        Ok(jobs.iter().zip(&compiled).map(|(job, compiled)| Row::new(job, compiled)).collect())
    };
    let after =
        measure(&cutlass).with_context(|| format!("CUTLASS {tag} does not build, so the pin stays"))?;
    // A bump may well be the cure for a pin that no longer builds.
    let before = submodule.copy_pin(&remote, &old).and_then(|()| measure(&Cutlass::at(&old)?));
    let before =
        before.inspect_err(|error| eprintln!("no figures for the old pin: {error:#}")).unwrap_or_default();

    submodule.stage(&remote, &tag, &commit)?;
    let hint = if submodule.is_checked_out() {
        ""
    } else {
        "\n`git submodule update --init --checkout` checks it out"
    };
    Ok(format!("{}\n\nstaged CUTLASS {tag}, commit {commit}{hint}", changes(&before, &after)))
}

/// Whether `tag`, like `v4.8`, `4.8.0` or `v4.8.0-rc1`, is one of `version`.
fn names_version(tag: &str, version: &str) -> bool {
    let numbers = tag.trim_start_matches('v').split(|c: char| !c.is_ascii_digit() && c != '.').next();
    let numbers = numbers.unwrap_or_default().split_terminator('.').chain(["0"; 2]);
    numbers.take(3).eq(version.split('.'))
}

/// The figures of every instance, as `before -> after` where they differ.
fn changes(before: &[Row], after: &[Row]) -> String {
    let figures = |row: &Row| {
        let wgmma = if row.serialised_wgmma { "yes" } else { "no" };
        [format!("{:.1}", row.seconds), row.registers.to_string(), row.spill_bytes.to_string(), wgmma.into()]
    };
    let line = |(index, row): (usize, &Row)| {
        let pairs = figures(before.get(index).unwrap_or(row)).into_iter().zip(figures(row));
        let cells = pairs.map(|(old, new)| if old == new { new } else { format!("{old} -> {new}") });
        let name = row.constants.get("ENTRY").unwrap_or(&row.source);
        [name.clone(), row.arch.clone()].into_iter().chain(cells).collect()
    };
    table(&["seconds", "registers", "spills", "serialised"], after.iter().enumerate().map(line))
}
