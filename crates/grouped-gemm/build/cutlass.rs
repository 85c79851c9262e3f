//! Chooses the instances, compiles them and tells the crate which there are.

use std::collections::BTreeSet;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

use fusewire_build::{Cutlass, Includes, Job, Nvcc, Output, Store, VARIABLES, default_jobs, in_parallel};

use self::instance::Instance;

#[path = "../src/cutlass/instance.rs"]
mod instance;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Links to `kernels/common` and `kernels/grouped-gemm`, which `cargo package` follows.
const ROOT: &str = "include";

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
    let mut instances = Instance::all();
    narrow(&mut instances, "FUSEWIRE_CUTLASS_ARCH", "90a", Instance::arch)?;
    narrow(&mut instances, "FUSEWIRE_CUTLASS_ONLY", "bf16,f16", Instance::name)?;
    Ok(instances)
}

/// Keeps the instances that a word of the list in `variable` matches. A word matches whole parts of a label, so
/// `90a` matches `sm_90a`, and `f16` does not match `dgrad_bf16_bf16`.
fn narrow(
    instances: &mut Vec<Instance>,
    variable: &str,
    default: &str,
    label: fn(&Instance) -> String,
) -> Result<()> {
    let list = watched(variable).unwrap_or(default.into()).to_lowercase();
    let words = || list.split(',').map(str::trim);
    let matches =
        |word: &str, instance: &Instance| format!("_{}_", label(instance)).contains(&format!("_{word}_"));
    if let Some(word) = words().find(|word| !instances.iter().any(|instance| matches(word, instance))) {
        let labels: BTreeSet<String> = instances.iter().map(label).collect();
        return Err(format!("{variable} has {word:?}, which matches none of {labels:?}").into());
    }
    instances.retain(|instance| words().any(|word| matches(word, instance)));
    Ok(())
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
    for input in Includes::of(ROOT.as_ref(), Instance::SOURCE.as_ref())?
        .files
        .into_iter()
        .chain(cutlass.include_folders())
    {
        println!("cargo::rerun-if-changed={}", input.display());
    }
    // A build script may write only to its own folder, unless the user names one for profiles and checkouts to share.
    let shared = env::var_os("FUSEWIRE_CACHE_DIR").filter(|folder| !folder.is_empty());
    let store = Store::new(&nvcc, shared.map_or(out.into(), PathBuf::from).join("nvcc-v1"));
    let object = |instance: &Instance| out.join(instance.entry()).with_extension("o");
    let compile = |instance: &Instance| -> Result<()> {
        let job = Job::new(ROOT, Instance::SOURCE, &instance.arch(), Output::Object);
        let job = Job { constants: instance.constants(), cutlass: Some(&cutlass), ..job };
        let compiled = store.compile(&job)?;
        if let Some(fault) = compiled.usage.fault() {
            println!("cargo::warning={job} will be slow: {fault}");
        }
        Ok(fs::write(object(instance), compiled.code)?)
    };

    // After one failure no more are started, as they would take minutes to repeat it.
    let failure = OnceLock::new();
    in_parallel(instances, default_jobs(), |instance| {
        if failure.get().is_none()
            && let Err(error) = compile(instance)
        {
            _ = failure.set(error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)?;
    Ok(nvcc.link("fusewire_cutlass", &Vec::from_iter(instances.iter().map(object)))?)
}
