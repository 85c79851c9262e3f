//! Chooses the instances, compiles them and tells the crate which there are.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

use fusewire_build::{Cutlass, Job, Nvcc, Output, VARIABLES, default_jobs, in_parallel};

use self::instance::Instance;
use self::objects::Objects;

#[path = "../src/cutlass/instance.rs"]
mod instance;
mod objects;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

pub fn build() -> Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo has not set OUT_DIR")?);
    // The documentation needs no kernels, and docs.rs has no CUDA.
    let instances = if watched("DOCS_RS").is_some() { Vec::new() } else { chosen()? };
    if !instances.is_empty() {
        compile_and_link(&instances, &out)?;
    }
    let line = |instance @ Instance { capability, pass, input, output }: &Instance| {
        format!("{}: {capability}, {pass}, {input}, {output};\n", instance.entry())
    };
    let lines: String = instances.iter().map(line).collect();
    Ok(fs::write(out.join("linked.rs"), format!("linked! {{\n{lines}}}\n"))?)
}

/// The value of a variable, if it has one. A change of it runs this script again.
fn watched(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name).map(|value| value.to_string_lossy().into_owned()).filter(|value| !value.is_empty())
}

fn chosen() -> Result<Vec<Instance>> {
    let instances =
        narrowed(Instance::all(), "FUSEWIRE_CUTLASS_ARCH", "90a", Instance::arch, |arch, word| {
            arch.trim_start_matches("sm_").trim_end_matches('a')
                == word.trim_start_matches("sm_").trim_end_matches('a')
        })?;
    narrowed(instances, "FUSEWIRE_CUTLASS_ONLY", "", Instance::name, |name, word| {
        format!("_{name}_").contains(&format!("_{word}_")) || word.is_empty()
    })
}

/// Keeps the instances whose label matches a word of the list in `variable`. Every word must match one.
fn narrowed(
    mut instances: Vec<Instance>,
    variable: &str,
    default: &str,
    label: fn(&Instance) -> String,
    matches: fn(&str, &str) -> bool,
) -> Result<Vec<Instance>> {
    let list = watched(variable).unwrap_or(default.into()).to_lowercase();
    let words: Vec<&str> = list.split(',').map(str::trim).collect();
    let labels: std::collections::BTreeSet<String> = instances.iter().map(label).collect();
    if let Some(word) = words.iter().find(|word| !labels.iter().any(|label| matches(label, word))) {
        return Err(format!("{variable} has {word:?}, which matches none of {labels:?}").into());
    }
    instances.retain(|instance| words.iter().any(|word| matches(&label(instance), word)));
    Ok(instances)
}

fn tools() -> Result<(Nvcc, Cutlass)> {
    VARIABLES.iter().for_each(|name| _ = watched(name));
    match (Nvcc::find(), Cutlass::find(Path::new("../../third_party/cutlass"))) {
        (Ok(nvcc), Ok(cutlass)) => Ok((nvcc, cutlass)),
        (nvcc, cutlass) => {
            let problems =
                [nvcc.err(), cutlass.err()].into_iter().flatten().map(|error| format!("\n{error}"));
            let problems: String = problems.collect();
            Err(format!("the cutlass feature needs nvcc, and CUTLASS's headers in CUTLASS_DIR{problems}")
                .into())
        }
    }
}

fn compile_and_link(instances: &[Instance], out: &Path) -> Result<()> {
    let (nvcc, cutlass) = tools()?;
    let objects = Objects::new(&nvcc, &cutlass, out)?;
    // After one failure no more are started: the rest would take minutes to repeat it.
    let failure = OnceLock::new();
    let paths = in_parallel(instances, default_jobs(), |instance| {
        let job = Job {
            constants: instance.constants(),
            cutlass: Some(&cutlass),
            ..Job::new("include", Instance::SOURCE, &instance.arch(), Output::Object)
        };
        failure.get().is_none().then(|| objects.of(&job).map_err(|error| failure.set(error)).ok())?
    });
    if let Some(failure) = failure.into_inner() {
        return Err(failure);
    }
    Ok(nvcc.link("fusewire_cutlass", &Vec::from_iter(paths.into_iter().flatten()))?)
}
