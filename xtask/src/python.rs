//! The Python package's tests, which run on its wheel in an environment of their own under `target/`.

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::target;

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
    install().args(["--requirement", "crates/python/tests/requirements.txt"]).run()?;

    shell.remove_path(&wheels)?;
    cmd!(shell, "{maturin} build --quiet --profile dev --interpreter {python} --out {wheels}").run()?;
    install().args(["--no-deps", "--force-reinstall"]).args(shell.read_dir(&wheels)?).run()?;

    let filter = filter.into_iter().flat_map(|filter| ["-k", filter]);
    let mut pytest = std::process::Command::from(cmd!(shell, "{python} -m pytest --quiet {filter...}"));
    let status = pytest.status()?;
    ensure!(status.success() || status.code() == Some(NOTHING_SELECTED), "the Python tests failed");
    Ok(())
}
