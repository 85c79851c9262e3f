//! `cargo xtask build-kernels` as a user runs it. A script stands in for nvcc wherever the code does not matter.
#![cfg(unix)]

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use fusewire_core::jit::pack::{self, Entry};
use fusewire_core::jit::{Arch, Unit};
use fusewire_core::kernel::Coverage;
use serde_json::{Value, json};
use tempfile::TempDir;

/// An nvcc that is newer than any there is. It notes its arguments, runs `$THEN`, and writes its constants as code.
const STAND_IN: &str = r#"#!/bin/sh
[ "$1" = --version ] && exec echo "Cuda compilation tools, release 99.1, V99.1.7"
echo "$*" >> "$CALLS"
echo "ptxas info    : Used 40 registers, used 1 barriers, 256 bytes smem"
eval "$THEN"
while [ "$1" != --pre-include ]; do shift; done
cp "$2" "$4"
"#;

struct Sandbox(TempDir);

impl Sandbox {
    fn new() -> Self {
        let sandbox = Self(TempDir::with_prefix("a user's folder ").unwrap());
        // A file that this process wrote could still be open in another thread's child, and so be too busy to run.
        let write = Command::new("sh")
            .args(["-c", r#"printf %s "$0" > "$1""#, STAND_IN])
            .arg(sandbox.path("nvcc"))
            .status();
        assert!(write.unwrap().success());
        fs::set_permissions(sandbox.path("nvcc"), fs::Permissions::from_mode(0o755)).unwrap();
        sandbox
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, options: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
        command.args(["build-kernels", "--no-cutlass", "--out", "out"]).args(options.split_whitespace());
        command.current_dir(self.0.path()).env("FUSEWIRE_CACHE_DIR", self.path("cache"));
        command.env("NVCC", self.path("nvcc")).env("CALLS", self.path("calls"));
        command
    }

    /// The calls of the compiler since this was last asked.
    fn calls(&self) -> Vec<String> {
        let calls = fs::read_to_string(self.path("calls")).unwrap_or_default();
        _ = fs::remove_file(self.path("calls"));
        calls.lines().map(String::from).collect()
    }

    fn pack(&self, arch: Arch) -> Vec<u8> {
        fs::read(pack::path(&self.path("out"), arch)).unwrap_or_default()
    }

    /// Whether the pack for Hopper holds `units`, ready to be launched, and nothing else.
    fn holds_exactly(&self, units: &[Unit]) -> bool {
        let pack = self.pack(Arch::HOPPER);
        pack::entries(&pack).count() == units.len()
            && units.iter().all(|unit| Entry::find(&pack, unit, Arch::HOPPER).is_ok())
    }
}

/// What the command printed, or its complaint.
fn run(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if output.status.success() { Ok(out) } else { Err(err) }
}

fn padding(coverage: Coverage) -> Vec<Unit> {
    let all = fusewire_catalogue::units(Arch::HOPPER, coverage).into_iter();
    all.filter(|unit| unit.source.file.path.starts_with("padding/")).collect()
}

#[test]
fn a_second_run_compiles_nothing_and_other_files_stay() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("out")).unwrap();
    fs::write(sandbox.path("out/notes"), "mine").unwrap();
    for compiles in [padding(Coverage::Default).len(), 0] {
        run(&mut sandbox.command("--arch sm_90a,90 --family padding")).unwrap();
        assert_eq!(sandbox.calls().len(), compiles);
        assert!(sandbox.holds_exactly(&padding(Coverage::Default)));
        fs::write(pack::path(&sandbox.path("out"), Arch::HOPPER), "damaged").unwrap();
    }
    assert_eq!(fs::read_to_string(sandbox.path("out/notes")).unwrap(), "mine");
}

#[test]
fn the_report_lists_what_an_architecture_cannot_have() {
    let (sandbox, options) = (Sandbox::new(), "--arch 75,80 --set sources --family grouped-gemm");
    let table = run(&mut sandbox.command(options)).unwrap();
    let report: Value = serde_json::from_str(&run(sandbox.command(options).arg("--json")).unwrap()).unwrap();
    let unavailable = report["unavailable"].as_array().unwrap();
    assert!(unavailable.contains(&json!({"source": "grouped-gemm/hopper_gemm.cu", "arch": "sm_80"})));
    assert_eq!(table.matches("unavailable").count(), unavailable.len(), "{table}");
    let kernel = &report["kernels"][0];
    let dynamic_bytes: u32 = kernel["constants"]["SHARED_BYTES"].as_str().unwrap().parse().unwrap();
    assert_eq!(
        json!([report["nvcc"], kernel["arch"], kernel["registers"], kernel["shared_bytes"]]),
        json!(["99.1.7", "sm_80", 40, 256 + dynamic_bytes])
    );
}

#[test]
fn a_recording_is_built_exactly_and_a_named_kernel_is_added() {
    let (sandbox, units) = (Sandbox::new(), padding(Coverage::Full));
    run(&mut sandbox.command("--arch 90a --set sources")).unwrap();
    fs::write(sandbox.path("used"), format!("\u{feff}{0}\r\n\r\n# more\r\n{1}\r\n{0}", units[0], units[1]))
        .unwrap();
    run(&mut sandbox.command("--arch 90a --recorded used")).unwrap();
    assert!(sandbox.holds_exactly(&units[..2]));
    run(sandbox.command("--arch 90a --kernel").arg(units[2].to_string())).unwrap();
    assert!(sandbox.holds_exactly(&units[..3]));
}

/// The recording is frozen. What its program needs is recorded anew whenever the kernels' names change, and a GPU test
/// of `crates/compatibility` holds it to the truth.
#[test]
fn the_released_recording_builds_all_that_its_program_needs_today() {
    let recording = include_str!("../../crates/compatibility/fixtures/recording.txt");
    let needs = include_str!("../../crates/compatibility/tests/compatibility/needs-today.txt");
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("used"), recording).unwrap();
    run(&mut sandbox.command("--arch 90a --recorded used")).unwrap();

    let pack = sandbox.pack(Arch::HOPPER);
    let is_built =
        |name: &&str| pack::entries(&pack).any(|entry| entry.name() == format!("{name} for sm_90a"));
    let missing: Vec<&str> = needs.lines().filter(|name| !is_built(name)).collect();
    assert!(missing.is_empty(), "the recording does not yield these of needs-today.txt: {missing:#?}");
}

#[test]
fn bad_input_is_named_before_anything_is_compiled() {
    let (sandbox, name) = (Sandbox::new(), padding(Coverage::Sources)[0].to_string());
    for (recording, options, problem) in [
        ("", "--arch hopper", "must name sm_75 or later"),
        ("", "--family paddin", "there is no family \"paddin\""),
        ("", "--recorded absent", "could not read absent"),
        ("# nothing", "--recorded used", "used names no kernel"),
        ("\n../pad.cu []", "--recorded used", "used:2"),
        (&name.replace("MODE", "KIND"), "--recorded used", "record it again"),
        (&name.replace("CLUSTER=1", "CLUSTER=$(id)"), "--recorded used", "no value of a constant"),
    ] {
        fs::write(sandbox.path("used"), recording).unwrap();
        let error = run(&mut sandbox.command(options)).unwrap_err();
        assert!(error.contains(problem), "{error}");
    }
    assert!(sandbox.calls().is_empty() && !sandbox.path("out").exists());
}

#[test]
fn a_tuned_kernel_that_would_be_slow_fails_a_release_build() {
    let serialised =
        "(C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized due to x";
    for (log, fault) in
        [("0 bytes stack frame, 8 bytes spill stores", "it spills 8 bytes"), (serialised, "are serialised")]
    {
        let sandbox = Sandbox::new();
        let build = |options| {
            run(sandbox
                .command(options)
                .args(["--arch=90a", "--set=sources"])
                .env("THEN", format!("echo '{log}'")))
        };
        let error = build("--family padding").unwrap_err();
        assert!(error.contains("padding/pad.cu [") && error.contains(fault), "{error}");
        assert!(sandbox.pack(Arch::HOPPER).is_empty());
        build("--family common").unwrap();
        assert!(sandbox.calls().iter().all(|call| !call.contains(" -G ")));
        build("--family padding --debug").unwrap();
        assert!(sandbox.calls()[0].contains(" -G "));
    }
}

/// The compiler's child holds a named pipe open, so reading that to its end waits for the child's death.
#[test]
fn a_compile_dies_with_its_children_past_its_budget_or_with_the_command() {
    for is_interrupted in [false, true] {
        let sandbox = Sandbox::new();
        assert!(Command::new("mkfifo").arg(sandbox.path("pipe")).status().unwrap().success());
        let mut command = sandbox.command("--arch 75 --family padding --jobs 1");
        command
            .env("THEN", r#"(sleep 300; echo survived) > "$PIPE" & wait"#)
            .env("PIPE", sandbox.path("pipe"));
        command
            .env("FUSEWIRE_BUILD_SECONDS", if is_interrupted { "600" } else { "3" })
            .env("TMPDIR", sandbox.0.path());
        let mut xtask = command.stderr(Stdio::piped()).spawn().unwrap();
        let pipe = File::open(sandbox.path("pipe")).unwrap();
        if is_interrupted {
            xtask.kill().unwrap();
        }
        assert_eq!(std::io::read_to_string(pipe).unwrap(), "");
        let error = String::from_utf8(xtask.wait_with_output().unwrap().stderr).unwrap();
        let is_named = error.contains("padding/pad.cu [")
            && error.contains("for sm_75 was stopped at its time budget of 3 s");
        assert!(is_interrupted || is_named, "{error}");
        assert_eq!(sandbox.calls().len(), 1);
    }
}

mod nvcc {
    use super::*;

    #[test]
    #[ignore = "needs nvcc"]
    fn nvcc_gives_cubins_ptx_and_debug_info() {
        let (sandbox, nvcc) = (Sandbox::new(), fusewire_build::Nvcc::find().unwrap());
        let holds = |options: &str, arch: &str, text: &str| {
            let mut command = sandbox.command(options);
            run(command.args(["--set=sources", "--family=padding", "--arch", arch]).env("NVCC", nvcc.path()))
                .unwrap();
            String::from_utf8_lossy(&sandbox.pack(arch.parse().unwrap())).contains(text)
        };
        assert!(holds("", "90a", "\x7fELF") && !holds("", "90a", ".debug_info"));
        assert!(holds("--debug", "90a", ".debug_info") && holds("--debug", "90a", "kernels/padding"));
        assert!(
            holds("", "compute_80", ".target sm_80")
                && sandbox.pack("compute_80".parse().unwrap()).ends_with(b"\0")
        );
        assert!(sandbox.holds_exactly(&padding(Coverage::Sources)));
    }
}
