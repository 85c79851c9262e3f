//! NVRTC and the disk cache.

use std::path::{Path, PathBuf};
use std::process::Child;
use std::{fs, thread};

use fusewire_core::jit::{self, Arch, File, Nvrtc, Source, Unit};
use fusewire_core::kernel::{Matrix, Mirror};
use fusewire_core::{Error, Rule, mirror};
use fusewire_testkit::compare::assert_refused;
use fusewire_testkit::with_field_assertions;

use crate::child::{is_child, log_of, start};

pub fn unit(text: &'static str) -> Unit {
    Unit::new(
        Source { file: File { path: "test/probe.cu", text }, headers: &[] },
        vec![("VALUE", "7".into())],
    )
}

/// In a child, 16 threads ask for one cold kernel, and this returns true.
fn acted_as_child() -> bool {
    if !is_child() {
        return false;
    }
    let probe =
        unit("#include \"common/base.cuh\"\nextern \"C\" __global__ void probe(u32* out) { *out = VALUE; }");
    thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| match jit::code(&probe, Arch::HOPPER) {
                Ok(code) => assert!(code.starts_with(b"\x7fELF")),
                Err(error) => println!("error: {error}"),
            });
        }
    });
    true
}

fn compiles(child: Child) -> usize {
    let log = log_of(child);
    assert!(!log.contains("error:"), "{log}");
    log.matches("compiled test/probe.cu [VALUE=7] for sm_90a in ").count()
}

fn entries(cache: &Path) -> Vec<PathBuf> {
    fs::read_dir(cache.join("v1")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn architectures_are_read_as_people_write_them() {
    for name in ["90a", "90", "sm_90a", "SM90", " 9.0\r\n"] {
        assert_eq!(name.parse::<Arch>().unwrap(), Arch::HOPPER);
    }
    let ptx: Arch = "compute_80".parse().unwrap();
    assert_eq!(
        [ptx.to_string(), Arch::sm(89).to_string(), Arch::sm(120).to_string()],
        ["compute_80", "sm_89", "sm_120a"]
    );
    assert!(ptx.runs_on(120) && !ptx.runs_on(75) && Arch::sm(80).runs_on(86) && !Arch::sm(80).runs_on(90));
    for name in ["", "hopper", "70", "90 -G"] {
        assert_refused(name.parse::<Arch>(), "architecture", Rule::Value);
    }
}

#[test]
fn a_missing_nvrtc_is_an_error_that_names_the_fix() {
    if acted_as_child() {
        return;
    }
    let log = log_of(start(&[("FUSEWIRE_NVRTC", Path::new("/no such folder/libnvrtc.so"))]));
    assert!(
        log.contains("NVRTC could not be loaded") && log.contains("name the file in FUSEWIRE_NVRTC"),
        "{log}"
    );
}

mod nvrtc {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC"]
    fn threads_share_one_compile_and_a_damaged_entry_is_rebuilt() {
        if acted_as_child() {
            return;
        }
        let cache = tempfile::Builder::new().prefix("a cache with spaces").tempdir().unwrap();
        let run = || compiles(start(&[("FUSEWIRE_CACHE_DIR", cache.path())]));
        assert_eq!([run(), run()], [1, 0]);

        let [entry] = &entries(cache.path())[..] else { panic!("wanted one entry") };
        let whole = fs::read(entry).unwrap();
        let flipped = [&whole[..100], &[!whole[100]], &whole[101..]].concat();
        for damaged in [&[], &whole[..whole.len() / 2], &flipped] {
            fs::write(entry, damaged).unwrap();
            assert_eq!([run(), run()], [1, 0]);
        }
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn eight_processes_share_an_empty_cache() {
        if acted_as_child() {
            return;
        }
        let cache = tempfile::tempdir().unwrap();
        let children: Vec<_> = (0..8).map(|_| start(&[("FUSEWIRE_CACHE_DIR", cache.path())])).collect();
        assert!(children.into_iter().map(compiles).sum::<usize>() >= 1);
        assert_eq!(entries(cache.path()).len(), 1);
        assert_eq!(compiles(start(&[("FUSEWIRE_CACHE_DIR", cache.path())])), 0);
    }

    /// Permissions do not stop root, so the folder and the entry are blocked by things of the wrong kind.
    #[test]
    #[ignore = "needs NVRTC"]
    fn a_cache_that_cannot_be_written_only_costs_a_warning() {
        if acted_as_child() {
            return;
        }
        let (file, cache) = (tempfile::NamedTempFile::new().unwrap(), tempfile::tempdir().unwrap());
        compiles(start(&[("FUSEWIRE_CACHE_DIR", cache.path())]));
        let entry = entries(cache.path()).remove(0);
        fs::remove_file(&entry).unwrap();
        fs::create_dir(&entry).unwrap();
        for blocked in [file.path(), cache.path()] {
            let log = log_of(start(&[("FUSEWIRE_CACHE_DIR", blocked)]));
            assert!(
                log.contains("compiled") && log.contains("could not cache it") && !log.contains("error:"),
                "{log}"
            );
        }
        assert_eq!(entries(cache.path()), [entry]);
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn failures_say_what_went_wrong() {
        let nvrtc = Nvrtc::get().unwrap();
        let error = nvrtc.compile(&unit("nonsense"), Arch::HOPPER).unwrap_err();
        assert!(matches!(&error, Error::Compile { log, .. } if log.contains("test/probe.cu(1)")), "{error}");
        let error = nvrtc.compile(&unit(""), Arch::sm(990)).unwrap_err();
        assert!(
            matches!(&error, Error::Unsupported(message) if message.contains("name a newer one")),
            "{error}"
        );
    }

    #[cfg(unix)]
    #[test]
    #[ignore = "needs NVRTC"]
    fn the_search_skips_an_empty_variable_and_finds_a_wheel() {
        if is_child() {
            return println!("found {}", Nvrtc::get().unwrap().path().display());
        }
        let (nvrtc, wheel) = (Nvrtc::get().unwrap(), tempfile::tempdir().unwrap());
        let name = format!("libnvrtc.so.{}", nvrtc.version().0);
        let in_wheel = wheel.path().join("lib").join(&name);
        fs::create_dir(wheel.path().join("lib")).unwrap();
        std::os::unix::fs::symlink(nvrtc.path(), &in_wheel).unwrap();
        let empty = Path::new("");
        let log =
            log_of(start(&[("FUSEWIRE_NVRTC", empty), ("CUDA_HOME", empty), ("CUDA_PATH", wheel.path())]));
        // One on the library path comes first.
        assert!(
            log.contains("found libnvrtc.so") || log.contains(&format!("found {}", in_wheel.display())),
            "{log}"
        );
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn a_virtual_architecture_gives_ptx() {
        let compiled = Nvrtc::get()
            .unwrap()
            .compile(&unit("extern \"C\" __global__ void probe() {}"), "compute_80".parse().unwrap());
        let ptx = String::from_utf8(compiled.unwrap().code).unwrap();
        assert!(ptx.contains(".target sm_80") && ptx.ends_with('\0'));
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn fields_that_change_places_are_caught_at_any_depth() {
        #[repr(C)]
        struct Params {
            sides: [Matrix; 2],
            first: u32,
            second: u32,
        }
        mirror!(Params { sides, first, second });

        let compile = |matrix: &str, numbers: &str| {
            let text = format!(
                "struct Matrix {{ char* data; long long pitch; int {matrix}; }};\n\
                 struct Params {{ Matrix sides[2]; int {numbers}; }};\n\
                 extern \"C\" __global__ void probe(Params) {{}}"
            );
            let probe = with_field_assertions(Unit { fields: Params::fields, ..unit(text.leak()) });
            Nvrtc::get().unwrap().compile(&probe, Arch::HOPPER).map_err(|error| error.to_string())
        };
        compile("rows, cols", "first, second").unwrap();
        let outer = compile("rows, cols", "second, first").unwrap_err();
        assert!(outer.contains("Rust has Params.first at bytes 48..52"), "{outer}");
        let inner = compile("cols, rows", "first, second").unwrap_err();
        assert!(inner.contains("Rust has Params.sides[0].rows at bytes 16..20"), "{inner}");
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn kernels_compile() {
        fusewire_testkit::compile_catalogue(|_, coverage| fusewire_core::catalogue(coverage));
    }
}
