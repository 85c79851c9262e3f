//! `cargo xtask doctor`

use std::fs;

use anyhow::{Context, Result, ensure};
use fusewire_build::{Cutlass, Nvcc};
use fusewire_core::jit::{Arch, Nvrtc, cache_dir, find_built, kernels_dir};
use fusewire_core::kernel::Coverage;
use fusewire_core::{Device, driver_version, open_gpu};

use crate::{root, toolkit};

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
