//! The Python package's tests, which run on its wheel in an environment of their own under `target/`.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::target;

const REQUIREMENTS: &str = "crates/python/tests/requirements.txt";
/// What pytest exits with when a filter leaves no test.
const NOTHING_SELECTED: i32 = 5;

pub fn test(shell: &Shell, filter: Option<&str>) -> Result<()> {
    let (environment, wheels) = (target().join("python"), target().join("wheels"));
    let programs = environment.join(if cfg!(windows) { "Scripts" } else { "bin" });
    let (python, maturin) = (programs.join("python"), programs.join("maturin"));
    if !programs.join("pip").exists() {
        cmd!(shell, "python3 -m venv {environment}")
            .run()
            .context("the Python tests need python3 with venv")?;
    }
    let install = || cmd!(shell, "{python} -m pip install --quiet --disable-pip-version-check --no-compile");
    install().args(["--constraint", REQUIREMENTS, "maturin"]).run()?;

    // PyTorch takes as long to install as the wheel to build.
    shell.remove_path(&wheels)?;
    let mut installing = Command::from(install().args(["--requirement", REQUIREMENTS])).spawn()?;
    let built =
        cmd!(shell, "{maturin} build --quiet --profile dev --interpreter {python} --out {wheels}").run();
    ensure!(installing.wait()?.success(), "pip could not install {REQUIREMENTS}");
    built?;
    install().args(["--no-deps", "--force-reinstall"]).args(shell.read_dir(&wheels)?).run()?;

    let filter = filter.into_iter().flat_map(|filter| ["-k", filter]);
    let pytest = cmd!(shell, "{python} -m pytest --quiet --numprocesses 2 --dist loadfile {filter...}");
    // pip has compiled nothing, so the bytecode of what is imported must be kept.
    let mut pytest = Command::from(pytest.env("OMP_NUM_THREADS", "1").env_remove("PYTHONDONTWRITEBYTECODE"));
    let status = pytest.status()?;
    ensure!(status.success() || status.code() == Some(NOTHING_SELECTED), "the Python tests failed");
    Ok(())
}
