//! Kernels that were built ahead of time, in a child process that has no NVRTC.

use std::fs;
use std::path::Path;

use fusewire_core::jit::pack::{self, Entry};
use fusewire_core::jit::{self, Arch, Nvrtc, Unit};
use fusewire_core::{Rule, add_built_kernels};
use fusewire_testkit::compare::assert_refused;
use tempfile::TempDir;

use crate::child::{is_child, log_of, start};
use crate::jit::unit;

const PROBE: &str = "extern \"C\" __global__ void probe() {}";
const NO_NVRTC: (&str, &str) = ("FUSEWIRE_NVRTC", "/no such folder/libnvrtc.so");

/// In a child, this adds the pack in `TEST_PACK`, prints the start of the probe's code for `TEST_ARCH`, and returns true.
fn acted_as_child() -> bool {
    if is_child() {
        if let Some(path) = std::env::var_os("TEST_PACK") {
            add_built_kernels(fs::read(path).unwrap()).unwrap();
        }
        let arch = std::env::var("TEST_ARCH").map_or(Arch::HOPPER, |arch| arch.parse().unwrap());
        match jit::code(&unit(PROBE), arch) {
            Ok(code) => println!("code: {}", String::from_utf8_lossy(&code[..4])),
            Err(error) => println!("error: {error}"),
        }
    }
    is_child()
}

/// A folder with one kernel for each architecture. Its code is never loaded.
fn folder_of(source: &'static str, kernels: &[(Arch, &str)]) -> TempDir {
    let folder = tempfile::Builder::new().prefix("it's built").tempdir().unwrap();
    for &(arch, code) in kernels {
        let other = Entry::new(&Unit { constants: Vec::new(), ..unit(source) }, arch, b"else");
        let entries = [other, Entry::new(&unit(source), arch, code.as_bytes())];
        pack::write(&pack::path(folder.path(), arch), &entries).unwrap();
    }
    folder
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

#[test]
fn kernels_come_from_a_folder_or_the_program_with_no_nvrtc() {
    if acted_as_child() {
        return;
    }
    let folder = folder_of(PROBE, &[(Arch::HOPPER, "sm90")]);
    let file = folder.path().join("sm_90a.fusewire");
    for place in [("FUSEWIRE_KERNELS_DIR", text(folder.path())), ("TEST_PACK", text(&file))] {
        assert!(log_of(start(&[NO_NVRTC, place])).contains("code: sm90"));
    }
    assert_refused(add_built_kernels(b"\x7fELF"), "kernels", Rule::Value);
}

#[test]
fn the_nearest_architecture_that_runs_stands_in() {
    if acted_as_child() {
        return;
    }
    let folder = folder_of(PROBE, &[(Arch::sm(80), "sm80"), (Arch::sm(86), "sm86"), (Arch::sm(100), "s100")]);
    let log =
        |arch| log_of(start(&[NO_NVRTC, ("FUSEWIRE_KERNELS_DIR", text(folder.path())), ("TEST_ARCH", arch)]));
    for (arch, code) in [("80", "code: sm80"), ("86", "code: sm86"), ("89", "code: sm86")] {
        assert!(log(arch).contains(code), "{arch}");
    }
    for arch in ["75", "87", "90a", "103a", "compute_86"] {
        assert!(log(arch).contains("is not among the built kernels"), "{arch}");
    }
}

#[test]
fn a_stale_or_damaged_kernel_is_named_with_its_command() {
    if acted_as_child() {
        return;
    }
    let (stale, damaged) =
        (folder_of("edited", &[(Arch::HOPPER, "sm90")]), folder_of(PROBE, &[(Arch::HOPPER, "sm90")]));
    let file = pack::path(damaged.path(), Arch::HOPPER);
    fs::write(&file, [fs::read(&file).unwrap().strip_suffix(b"0").unwrap(), b"1"].concat()).unwrap();
    for (folder, problem) in [(stale, "was built from other sources"), (damaged, "is damaged")] {
        let log = log_of(start(&[NO_NVRTC, ("FUSEWIRE_KERNELS_DIR", text(folder.path()))]));
        let out = text(folder.path()).replace('\'', r"'\''");
        let command = format!(
            "\ncargo xtask build-kernels --arch sm_90a --out '{out}' --kernel 'test/probe.cu [VALUE=7]'\n"
        );
        assert!(log.contains(&format!("test/probe.cu [VALUE=7] for sm_90a {problem}")), "{log}");
        assert!(log.contains(&command), "{log}");
    }
}

/// `format_1` is written out from `docs/building.md`. Files like it must be read for good.
#[test]
fn format_1_is_read_and_no_damage_gets_past_it() {
    use sha2::{Digest, Sha256};

    let fields = |fields: &[&[u8]]| -> Vec<u8> {
        fields.iter().flat_map(|field| [&(field.len() as u64).to_le_bytes(), *field].concat()).collect()
    };
    let inputs =
        ["test/probe.cu", PROBE, "--gpu-architecture=sm_90a", "--std=c++17", "--fmad=false", "-DVALUE=7", ""];
    let key = Sha256::digest(fields(&inputs.map(str::as_bytes)));
    let checksum = Sha256::digest(fields(&[&key, b"code"]));
    let entry = fields(&[b"test/probe.cu [VALUE=7] for sm_90a", &key, &checksum, b"code"]);
    let format_1 = [b"fusewire\x01\0\0\0", &entry[..]].concat();

    let is_found = |pack: &[u8]| Entry::find(pack, &unit(PROBE), Arch::HOPPER).is_ok();
    assert!(is_found(&format_1));
    for place in 0..format_1.len() {
        let mut flipped = format_1.clone();
        flipped[place] ^= 1;
        assert!(!is_found(&flipped) && !is_found(&format_1[..place]), "byte {place}");
    }
}

#[test]
fn a_recording_gains_each_variant_once_and_keeps_what_it_had() {
    if acted_as_child() {
        return;
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "# mine").unwrap();
    for _ in 0..2 {
        log_of(start(&[NO_NVRTC, ("FUSEWIRE_RECORD", text(file.path()))]));
        assert_eq!(fs::read_to_string(&file).unwrap(), "# mine\ntest/probe.cu [VALUE=7]\n");
    }
}

mod nvrtc {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC"]
    fn a_built_kernel_comes_before_the_cache_and_a_stale_one_is_compiled() {
        if acted_as_child() {
            return;
        }
        let cache = tempfile::tempdir().unwrap();
        let log = |source| {
            let folder = folder_of(source, &[(Arch::HOPPER, "sm90")]);
            log_of(start(&[
                ("FUSEWIRE_CACHE_DIR", text(cache.path())),
                ("FUSEWIRE_KERNELS_DIR", text(folder.path())),
            ]))
        };
        let (stale, current) = (log("edited"), log(PROBE));
        assert!(stale.contains("was built from other sources") && stale.contains("code: \x7fELF"), "{stale}");
        assert!(current.contains("code: sm90"), "{current}");
    }
}

mod gpu {
    use fusewire_core::kernel::{Call, Clear, Kernel};
    use fusewire_core::{Device, Result};
    use fusewire_testkit::gpu;

    use super::*;

    fn clear_three_of_four() -> Result<Vec<f32>> {
        let stream = gpu();
        let mut values = stream.clone_htod(&[1.0f32; 4])?;
        let mut call = Call::new(&stream)?;
        let address = call.write_buffer::<f32>("values", (&mut values).into(), 3)?;
        // SAFETY: the call has bound the three values.
        unsafe { call.clear(call.load(Clear)?, [address, 0], 3, 0) }?;
        drop(call);
        Ok(stream.clone_dtoh(&values)?)
    }

    /// A GPU host may have no nvcc, so NVRTC makes the pack.
    #[test]
    #[ignore = "needs a GPU"]
    fn a_built_kernel_runs_with_no_nvrtc() {
        if is_child() {
            return println!("{:?}", clear_three_of_four());
        }
        let (arch, folder) = (Device::of(gpu().context()).unwrap().arch, tempfile::tempdir().unwrap());
        let run = || log_of(start(&[NO_NVRTC, ("FUSEWIRE_KERNELS_DIR", text(folder.path()))]));
        assert!(run().contains("--kernel 'common/clear.cu ["));
        let code = Nvrtc::get().unwrap().compile(&Clear.unit(), arch).unwrap().code;
        pack::write(&pack::path(folder.path(), arch), &[Entry::new(&Clear.unit(), arch, &code)]).unwrap();
        let log = run();
        assert!(log.contains("Ok([0.0, 0.0, 0.0, 1.0])"), "{log}");
    }
}
