//! The submodule and its remote.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::toolkit::SUBMODULE;

/// CUTLASS's place in the repository, which may be an empty folder.
pub struct Submodule<'a> {
    shell: &'a Shell,
    folder: PathBuf,
    /// The commit in the index.
    pin: String,
}

impl<'a> Submodule<'a> {
    pub fn open(shell: &'a Shell) -> Result<Self> {
        let pin = read(cmd!(shell, "git rev-parse --verify :./{SUBMODULE}"))
            .with_context(|| format!("this is no git checkout with a submodule at {SUBMODULE}"))?;
        Ok(Self { shell, folder: shell.current_dir().join(SUBMODULE), pin })
    }

    pub fn url(&self) -> Result<String> {
        read(cmd!(self.shell, "git config --file .gitmodules submodule.{SUBMODULE}.url"))
            .context(".gitmodules has no URL for CUTLASS; give one with --remote")
    }

    pub fn is_checked_out(&self) -> bool {
        self.folder.join(".git").exists()
    }

    /// Edits are changed or new files, commits that are neither published nor pinned, and files with no checkout.
    pub fn refuse_local_edits(&self) -> Result<()> {
        let Self { shell, folder, pin } = self;
        let edits = if self.is_checked_out() {
            let files = read(cmd!(shell, "git -C {folder} status --short --untracked-files=normal"))?;
            let commits = cmd!(
                shell,
                "git -C {folder} log --oneline --ignore-missing HEAD --not --tags --remotes {pin}"
            );
            format!("{files}\n{}", read(commits)?)
        } else {
            let files = shell.read_dir(folder).unwrap_or_default();
            files.iter().map(|file| format!("{}\n", file.display())).collect()
        };
        ensure!(
            edits.trim().is_empty(),
            "{SUBMODULE} has local edits; save or undo them first:\n{}",
            edits.trim()
        );
        Ok(())
    }

    /// Puts the files of the pinned commit into `into`.
    pub fn copy_pin(&self, remote: &str, into: &Path) -> Result<()> {
        let from = |remote: &str| fetch(self.shell, remote, &self.pin, into).map(drop);
        from(&self.folder.to_string_lossy()).or_else(|_| from(remote))
    }

    /// Moves the pin in the index, and the checkout if there is one: both or neither.
    pub fn stage(&self, remote: &str, tag: &str, commit: &str) -> Result<()> {
        let Self { shell, folder, pin } = self;
        let set_pin =
            |commit: &str| read(cmd!(shell, "git update-index --cacheinfo 160000 {commit} {SUBMODULE}"));
        if !self.is_checked_out() {
            return set_pin(commit).map(drop);
        }
        // Compiling took minutes, in which there may have been edits.
        self.refuse_local_edits()?;
        let is_shallow = read(cmd!(shell, "git -C {folder} rev-parse --is-shallow-repository"))? == "true";
        let depth = is_shallow.then_some("--depth=1");
        read(cmd!(shell, "git -C {folder} fetch --no-tags {depth...} -- {remote} tag {tag}"))?;
        set_pin(commit)?;
        let checkout = read(cmd!(shell, "git -C {folder} checkout --detach --no-overwrite-ignore {commit}"));
        checkout.map(drop).or_else(|error| set_pin(pin).and(Err(error)))
    }
}

/// The tag of `remote` that is `name`, give or take a `v`.
pub fn find_tag(shell: &Shell, remote: &str, name: &str) -> Result<String> {
    let listing = read(cmd!(shell, "git ls-remote --tags --refs --sort=-version:refname -- {remote}"))
        .with_context(|| format!("could not reach {remote}"))?;
    let tags: Vec<&str> = listing.lines().filter_map(|line| Some(line.split_once("refs/tags/")?.1)).collect();
    let (name, bare) = (name.trim(), name.trim().trim_start_matches(['v', 'V']));
    let found =
        [name, &format!("v{bare}"), bare].into_iter().find(|name| tags.contains(name)).map(String::from);
    found.with_context(|| {
        format!("{remote} has no tag {name:?}; its latest are {:?}", &tags[..tags.len().min(5)])
    })
}

/// Puts the files of `revision` into `folder`, and returns its commit.
pub fn fetch(shell: &Shell, remote: &str, revision: &str, folder: &Path) -> Result<String> {
    read(cmd!(shell, "git init {folder}"))?;
    read(cmd!(shell, "git -C {folder} fetch --depth=1 -- {remote} {revision}"))?;
    read(cmd!(shell, "git -C {folder} checkout --detach FETCH_HEAD"))?;
    read(cmd!(shell, "git -C {folder} rev-parse HEAD"))
}

/// Git's output, or its complaint as the error. It never waits for a password, which a mistyped URL would ask for.
pub(super) fn read(git: Cmd) -> Result<String> {
    let git = git.env("GIT_TERMINAL_PROMPT", "0").ignore_status();
    let output = git.output()?;
    ensure!(output.status.success(), "`{git}` failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim_end().into())
}
