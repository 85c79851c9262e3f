//! `cargo xtask doctor`

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use fusewire_core::jit::{Arch, Nvrtc, cache_dir};
use fusewire_core::{Device, driver_version, open_gpu};
use xshell::{Shell, cmd};

use crate::toolkit;

pub fn run(shell: &Shell) -> Result<()> {
    let report = |name: &str, finding: Result<String>| match finding {
        Ok(found) => println!("{name:8} ok       {found}"),
        Err(problem) => println!("{name:8} missing  {problem:#}"),
    };
    let gpu = gpu();
    let arch = gpu.as_ref().ok().map(|(_, arch)| *arch);
    let nvrtc = nvrtc(arch);
    let verdict = match (arch, &nvrtc) {
        (None, _) => "The CPU references will run, and kernels can be compiled but not run.",
        (_, Err(_)) => "No kernel will run until there is an NVRTC.",
        (Some(Arch::HOPPER), _) => "Everything will run, with the kernels that are tuned for Hopper.",
        (Some(arch), _) if arch.capability() >= 80 => "Everything will run, with the portable grouped GEMM.",
        _ => "Everything but the grouped GEMM will run.",
    };
    report("driver", driver());
    report("GPU", gpu.map(|(description, _)| description));
    report("NVRTC", nvrtc);
    report("nvcc", nvcc(shell));
    report("CUTLASS", cutlass(shell));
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
    let nvrtc = match (Nvrtc::get(), toolkit::pinned_nvrtc()) {
        (Err(_), Some(path)) if env::var_os("FUSEWIRE_NVRTC").is_none() => {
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

fn nvcc(shell: &Shell) -> Result<String> {
    let version = |nvcc: PathBuf| {
        let text = cmd!(shell, "{nvcc} --version").quiet().read().ok()?;
        Some(format!("{}, {}", text.split("release ").nth(1)?.split(',').next()?, nvcc.display()))
    };
    let found = [Some("nvcc".into()), toolkit::pinned("bin/nvcc")].into_iter().flatten().find_map(version);
    found.context("no kernel needs it; it comes with the CUDA toolkit")
}

fn cutlass(shell: &Shell) -> Result<String> {
    let folder = env::var_os("CUTLASS_DIR")
        .map_or_else(|| shell.current_dir().join("third_party/cutlass"), PathBuf::from);
    let header = fs::read_to_string(folder.join("include/cutlass/version.h")).ok();
    let header = header
        .context("no kernel needs it; set CUTLASS_DIR, or run `git submodule update --init --checkout`")?;
    let number = |part: &str| {
        header
            .lines()
            .find_map(|line| line.strip_prefix("#define CUTLASS_")?.strip_prefix(part))
            .unwrap_or("?")
            .trim()
    };
    Ok(format!("{}.{}.{}, {}", number("MAJOR"), number("MINOR"), number("PATCH"), folder.display()))
}

fn cache() -> Result<String> {
    let fix = "so every process compiles for itself; set FUSEWIRE_CACHE_DIR";
    let folder = cache_dir().with_context(|| format!("this user has no cache folder, {fix}"))?;
    let writable = fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder));
    writable.with_context(|| format!("{} cannot be written, {fix}", folder.display()))?;
    Ok(format!("{} kernels in {}", fs::read_dir(&folder)?.count(), folder.display()))
}
