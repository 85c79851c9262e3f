//! `cargo xtask doctor`

use std::{env, fs};

use anyhow::{Context, Result, ensure};
use fusewire_build::{Cutlass, Nvcc};
use fusewire_core::jit::{Arch, Nvrtc, cache_dir, find_built, kernels_dir};
use fusewire_core::kernel::Coverage;
use fusewire_core::{Device, driver_version, open_gpu};

use crate::{root, toolkit};

/// The CUDA versions that cudarc's build script accepts, by major version. It panics at any other.
const CUDARC_KNOWS: [(u32, &[u32]); 3] =
    [(11, &[4, 5, 6, 7, 8]), (12, &[0, 1, 2, 3, 4, 5, 6, 8, 9]), (13, &[0, 1, 2, 3, 4])];

pub fn run() -> Result<()> {
    let report = |name: &str, finding: Result<String>| match finding {
        Ok(found) => println!("{name:8} ok       {found}"),
        Err(problem) => println!("{name:8} missing  {problem:#}"),
    };
    let gpu = gpu();
    let arch = gpu.as_ref().ok().map(|(_, arch)| *arch);
    let nvrtc = nvrtc(arch);
    let verdict = match (arch, &nvrtc) {
        (None, _) => "The CPU references will run, and kernels can be compiled but not run.",
        (_, Err(_)) => "Only built kernels will run until there is an NVRTC.",
        (Some(Arch::HOPPER), _) => "Everything will run, with the kernels that are tuned for Hopper.",
        (Some(arch), _) if arch.capability() >= 80 => "Everything will run, with the portable grouped GEMM.",
        _ => "Everything but the grouped GEMM will run.",
    };
    report("driver", driver());
    report("GPU", gpu.map(|(description, _)| description));
    report("NVRTC", nvrtc);
    report("nvcc", nvcc());
    report("cudarc", cudarc());
    report("CUTLASS", cutlass());
    report("built", built(arch.unwrap_or(Arch::HOPPER)));
    report("cache", cache());
    println!("\n{verdict}");
    Ok(())
}

fn driver() -> Result<String> {
    let version = driver_version()?;
    Ok(format!("supports CUDA {}.{}", version / 1000, version % 1000 / 10))
}

fn gpu() -> Result<(String, Arch)> {
    let context = open_gpu(0)?;
    let Device { arch, multiprocessors, .. } = Device::of(&context)?;
    Ok((format!("{}, {multiprocessors} SMs; kernels are compiled for {arch}", context.name()?), arch))
}

fn nvrtc(arch: Option<Arch>) -> Result<String> {
    let nvrtc = match (Nvrtc::get(), toolkit::NVRTC.in_use()) {
        (Err(_), Some(path)) => {
            return Ok(format!(
                "{}, for cargo xtask; other programs need FUSEWIRE_NVRTC set to it",
                path.display()
            ));
        }
        (found, _) => found?,
    };
    arch.map_or(Ok(()), |arch| nvrtc.check_support(arch))?;
    let (major, minor) = nvrtc.version();
    Ok(format!("{major}.{minor}, {}", nvrtc.path().display()))
}

fn nvcc() -> Result<String> {
    let nvcc = Nvcc::find().or_else(|missing| Nvcc::at(&toolkit::NVCC.in_use().ok_or(missing)?));
    let nvcc = nvcc.context("only built kernels and CUTLASS need it, and cargo xtask installs one")?;
    Ok(format!("{}, {}", nvcc.version(), nvcc.path().display()))
}

fn cudarc_versions() -> impl Iterator<Item = (u32, u32)> {
    CUDARC_KNOWS.into_iter().flat_map(|(major, minors)| minors.iter().map(move |&minor| (major, minor)))
}

/// Whether an application would build here. This workspace always does, as it sets `CUDARC_CUDA_VERSION` for itself.
fn cudarc() -> Result<String> {
    let (path, name) = (env::var_os("PATH").unwrap_or_default(), format!("nvcc{}", env::consts::EXE_SUFFIX));
    let Some(nvcc) = env::split_paths(&path).find_map(|folder| Nvcc::at(&folder.join(&name)).ok()) else {
        return Ok("its build script finds no nvcc on PATH, and needs none".into());
    };
    let version = nvcc.version();
    ensure!(
        cudarc_versions().any(|(major, minor)| version.starts_with(&format!("{major}.{minor}."))),
        "its build script does not know nvcc {version}, which is on PATH, and will panic in an application's build; \
         set CUDARC_CUDA_VERSION=12000 there, or name one of cudarc's cuda-NNNNN features"
    );
    Ok(format!("its build script knows nvcc {version}, which is on PATH"))
}

fn cutlass() -> Result<String> {
    let cutlass = Cutlass::find(&root().join(toolkit::SUBMODULE))
        .or_else(|missing| Cutlass::at(&toolkit::CUTLASS.in_use().ok_or(missing)?))
        .context("only the cutlass feature needs it, and cargo xtask installs an older one")?;
    Ok(format!("{}, {}", cutlass.version(), cutlass.root().display()))
}

/// How much of the default set a program would find in the folder of built kernels.
fn built(arch: Arch) -> Result<String> {
    let fix = "for a machine with no NVRTC, run `cargo xtask build-kernels`";
    let folder = kernels_dir().with_context(|| format!("{fix} and set FUSEWIRE_KERNELS_DIR"))?;
    let units = fusewire_catalogue::units(arch, Coverage::Default);
    let found = units.iter().filter(|unit| find_built(unit, arch).is_ok()).count();
    ensure!(found > 0, "{} has no default kernel for {arch} from these sources; {fix}", folder.display());
    Ok(format!("{}% of the default kernels for {arch} in {}", 100 * found / units.len(), folder.display()))
}

fn cache() -> Result<String> {
    let fix = "so every process compiles for itself; set FUSEWIRE_CACHE_DIR";
    let folder = cache_dir().with_context(|| format!("this user has no cache folder, {fix}"))?;
    let writable = fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder));
    writable.with_context(|| format!("{} cannot be written, {fix}", folder.display()))?;
    Ok(format!("{} kernels in {}", fs::read_dir(&folder)?.count(), folder.display()))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::Value;
    use xshell::{Shell, cmd};

    use super::*;

    #[test]
    fn the_known_versions_are_those_of_the_locked_cudarc() -> Result<()> {
        let (shell, cargo) = (Shell::new()?, crate::cargo());
        let metadata =
            cmd!(shell, "{cargo} metadata --locked --format-version 1 --filter-platform host-tuple");
        let metadata: Value = serde_json::from_str(&metadata.read()?)?;
        let cudarc =
            metadata["packages"].as_array().unwrap().iter().find(|package| package["name"] == "cudarc");
        let features = cudarc.unwrap()["features"].as_object().unwrap().keys();
        let theirs: BTreeSet<u32> =
            features.filter_map(|name| name.strip_prefix("cuda-")?.parse().ok()).collect();
        assert_eq!(theirs, cudarc_versions().map(|(major, minor)| 1000 * major + 10 * minor).collect());
        Ok(())
    }
}
