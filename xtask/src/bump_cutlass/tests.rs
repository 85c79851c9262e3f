//! A project and a remote of their own, with a few lines in place of CUTLASS and of our source.

use std::path::PathBuf;

use fusewire_build::{Nvcc, Output};
use tempfile::TempDir;
use xshell::cmd;

use super::git::read;
use super::*;
use crate::toolkit::SUBMODULE;

const SOURCE: &str = "#include <cute/tmem.hpp>
extern \"C\" __global__ void gemm(float* x) {
  float held[cute::Allocator::COLUMNS];
  for (int i = 0; i < cute::Allocator::COLUMNS; ++i) held[i] = x[i];
  __syncthreads();
  for (int i = 0; i < cute::Allocator::COLUMNS; ++i) x[i + 1] = held[i];
}";

/// Each tag, the minor version that it states, and its header. The first is pinned.
const RELEASES: [(&str, u32, &str); 4] = [
    ("v4.6.0", 6, "namespace cute { struct Allocator { static constexpr int COLUMNS = 1; }; }"),
    ("v4.7.0", 7, "namespace cute { struct Allocator { static constexpr int COLUMNS = 32; }; }"),
    ("v4.8.0", 8, "namespace cute { struct Allocator {}; namespace TMEM { constexpr int COLUMNS = 32; } }"),
    ("v4.9.0", 7, "namespace cute { struct Allocator { static constexpr int COLUMNS = 32; }; }"),
];

struct Project {
    shell: Shell,
    remote: PathBuf,
    folder: TempDir,
}

impl Project {
    fn new(checked_out: bool) -> Self {
        let (shell, folder) = (Shell::new().unwrap(), TempDir::with_prefix("a project ").unwrap());
        // The user's own configuration might sign commits, or hook them.
        shell
            .write_file(folder.path().join("config"), "[user]\nname = Test\nemail = test@example.com")
            .unwrap();
        shell.set_var("GIT_CONFIG_GLOBAL", folder.path().join("config"));
        let project = Self { shell, remote: folder.path().join("remote"), folder };

        project.start_repository("remote");
        for (tag, minor, header) in RELEASES {
            let version =
                format!("#define CUTLASS_MAJOR 4\n#define CUTLASS_MINOR {minor}\n#define CUTLASS_PATCH 0\n");
            project.commit(&[("include/cutlass/version.h", &version), ("include/cute/tmem.hpp", header)]);
            project.git(&format!("tag --annotate --message=Release {tag}"));
        }
        project.start_repository("project");
        project.shell.create_dir(SUBMODULE).unwrap();
        project.git(&format!(
            "update-index --add --cacheinfo 160000,{},{SUBMODULE}",
            project.commit_of("v4.6.0")
        ));
        let url = project.remote.display();
        let modules =
            format!("[submodule \"{SUBMODULE}\"]\npath = {SUBMODULE}\nurl = {url}\nupdate = none\n");
        project.commit(&[(".gitmodules", &modules), ("gemm.cu", SOURCE)]);
        if checked_out {
            project.git("-c protocol.file.allow=always submodule update --init --checkout");
        }
        project
    }

    fn start_repository(&self, name: &str) {
        self.shell.change_dir(self.shell.create_dir(self.folder.path().join(name)).unwrap());
        self.git("init");
    }

    fn commit(&self, files: &[(&str, &str)]) {
        files.iter().for_each(|(path, text)| self.shell.write_file(path, text).unwrap());
        self.git("add --all");
        self.git("commit --message=Change");
    }

    fn git(&self, words: &str) -> String {
        read(self.shell.cmd("git").args(words.split(' '))).unwrap()
    }

    fn commit_of(&self, tag: &str) -> String {
        let remote = &self.remote;
        read(cmd!(self.shell, "git -C {remote} rev-list -1 {tag}")).unwrap()
    }

    /// The pin, the checkout, and every file that differs from the last commit.
    fn state(&self) -> [String; 3] {
        ["ls-files --stage", "submodule status", "status --porcelain=2 --ignored"]
            .map(|words| self.git(words))
    }

    fn bump(&self, tag: &str, remote: &Path) -> Result<String> {
        let compiler = Compiler { nvcc: Nvcc::find()?, store: self.folder.path().join("store"), jobs: 2 };
        let jobs = ["sm_90a", "sm_100a"]
            .map(|arch| Job::new(self.shell.current_dir(), "gemm.cu", arch, Output::Module));
        bump(&self.shell, tag, Some(remote.display().to_string()), &compiler, &jobs)
    }

    #[track_caller]
    fn assert_refused(&self, tag: &str, remote: &Path, reason: &str) {
        let before = self.state();
        let error = format!("{:#}", self.bump(tag, remote).unwrap_err());
        assert!(error.contains(reason), "{error}");
        assert_eq!(self.state(), before);
    }
}

#[test]
fn a_tag_names_its_version() {
    assert!(
        ["v4.8.0", "4.8.0", "v4.8", "v4.8.0-rc1", "v4.8.0.dev0"]
            .iter()
            .all(|tag| names_version(tag, "4.8.0"))
    );
    assert!(!["v4.8.1", "v4.80", "v4", "main"].iter().any(|tag| names_version(tag, "4.8.0")));
}

mod nvcc {
    use super::*;

    #[test]
    #[ignore = "needs nvcc"]
    fn a_good_tag_is_staged_with_what_it_changes() {
        for (checked_out, tag) in [(true, "v4.7.0"), (false, "4.7.0")] {
            let project = Project::new(checked_out);
            assert_eq!(
                Submodule::open(&project.shell).unwrap().url().unwrap(),
                project.remote.to_str().unwrap()
            );
            let told = project.bump(tag, &project.remote).unwrap();
            for arch in ["sm_90a", "sm_100a"] {
                // The line ends with the registers before and after, no spills, and no serialised wgmma.
                let words: Vec<&str> =
                    told.lines().find(|line| line.contains(arch)).unwrap().split_whitespace().collect();
                let [.., before, "->", after, "0", "no"] = words[..] else { panic!("{told}") };
                assert!(before.parse::<u32>().unwrap() < after.parse().unwrap(), "{told}");
            }
            assert_eq!(project.git(&format!("rev-parse :{SUBMODULE}")), project.commit_of("v4.7.0"));
            assert_eq!(project.git("status --short"), format!("M  {SUBMODULE}"));
            let checkout = Cutlass::at(&project.shell.current_dir().join(SUBMODULE)).ok();
            assert_eq!(checkout.as_ref().map(Cutlass::version), checked_out.then_some("4.7.0"));
        }
    }

    #[test]
    #[ignore = "needs nvcc"]
    fn a_failure_leaves_the_pin_and_the_tree_alone() {
        for project in [true, false].map(Project::new) {
            let remote = &project.remote;
            project.assert_refused("v5.0.0", remote, "has no tag \"v5.0.0\"; its latest are [\"v4.9.0\", ");
            project.assert_refused("v4.7.0", &remote.join("not there"), "could not reach");
            project.assert_refused("v4.9.0", remote, "the tag is v4.9.0, but its version.h says 4.7.0");
            project.assert_refused(
                "v4.8.0",
                remote,
                "error: class \"cute::Allocator\" has no member \"COLUMNS\"",
            );
        }
    }

    #[test]
    #[ignore = "needs nvcc"]
    fn a_checkout_that_cannot_move_puts_the_pin_back() {
        let project = Project::new(true);
        project.shell.write_file(format!(".git/modules/{SUBMODULE}/index.lock"), "").unwrap();
        project.assert_refused("v4.7.0", &project.remote, "index.lock");
    }

    #[test]
    #[ignore = "needs nvcc"]
    fn local_edits_are_refused() {
        for project in [true, false].map(Project::new) {
            project.shell.write_file(format!("{SUBMODULE}/include/cute/tmem.hpp"), "mine").unwrap();
            project.assert_refused("v4.7.0", &project.remote, "has local edits");
        }
        let project = Project::new(true);
        project.git(&format!("-C {SUBMODULE} commit --allow-empty --message=Unpublished"));
        project.assert_refused("v4.7.0", &project.remote, "Unpublished");
    }
}
