//! The driver, against a real nvcc and against scripts that stand in for one.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use fusewire_build::{Cutlass, Error, Includes, Job, Nvcc, Output, Store, Usage, in_parallel};
use tempfile::TempDir;

fn tree(files: &[(&str, &str)]) -> TempDir {
    let root = tempfile::Builder::new().prefix("a tree ").tempdir().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
}

#[test]
fn cutlass_is_found_through_headers_and_keeps_optimisation_on() {
    let root = tree(&[
        ("gemm/a.cu", "\u{feff}#include \"near.cuh\"\r\n"),
        ("gemm/near.cuh", "#include \"common/far.cuh\"\n#include \"../gemm/near.cuh\""),
        ("common/far.cuh", "  #  include <cute/tensor.hpp>"),
        ("gemm/b.cu", "// #include <cutlass/cutlass.h>\n#include \"cutlass/ours.cuh\"\n#include <cstdint>"),
        ("gemm/cutlass/ours.cuh", ""),
    ]);
    let [a, b] = ["gemm/a.cu", "gemm/b.cu"].map(|source| Includes::of(root.path(), source.as_ref()).unwrap());
    assert_eq!([(a.files.len(), a.cutlass), (b.files.len(), b.cutlass)], [(3, true), (2, false)]);

    let debug_flags = |debug: bool, uses_cutlass: bool| {
        let mut flags = Job { debug, ..Job::new("", "", "sm_90a", Output::Object) }.flags(uses_cutlass);
        flags.retain(|flag| ["-G", "-g", "-dopt=on"].contains(&flag.as_str()));
        flags.join(" ")
    };
    assert_eq!([debug_flags(true, true), debug_flags(true, false)], ["-G -dopt=on", "-G -g"]);
    assert_eq!([debug_flags(false, true), debug_flags(false, false)], ["", ""]);
}

#[test]
fn cutlass_states_its_version_or_names_the_fix() {
    let header =
        "#define CUTLASS_MAJOR 4\r\n#define  CUTLASS_MINOR\t10\r\n#define CUTLASS_PATCH 1 // last\r\n";
    let root = tree(&[("include/cutlass/version.h", header)]);
    for folder in [root.path(), &root.path().join("include")] {
        let cutlass = Cutlass::at(folder).unwrap();
        assert_eq!((cutlass.root(), cutlass.version()), (root.path(), "4.10.1"));
    }
    let error = Cutlass::at(tree(&[]).path()).unwrap_err().to_string();
    assert!(error.contains("CUTLASS_DIR") && error.contains("git submodule update"), "{error}");
}

#[test]
fn the_report_gives_the_most_that_any_kernel_takes() {
    let log = "    8 bytes stack frame, 12 bytes spill stores, 16 bytes spill loads
ptxas info    : Used 168 registers, used 2 barriers, 1024 bytes smem
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 24 registers, used 0 barriers";
    let usage = Usage::parse(log);
    assert_eq!(usage, Usage { registers: 168, shared_bytes: 1024, spill_bytes: 12, serialised_wgmma: false });
    assert_eq!(usage.fault().unwrap(), "it spills 12 bytes of registers");
    assert_eq!(Usage { spill_bytes: 0, ..usage }.fault(), None);
}

#[test]
fn parallel_jobs_are_bounded_and_keep_their_order() {
    let (items, running): (Vec<u32>, _) = ((0..200).collect(), AtomicUsize::new(0));
    let results = in_parallel(&items, 3, |&item| {
        assert!(running.fetch_add(1, SeqCst) < 3);
        std::thread::yield_now();
        running.fetch_sub(1, SeqCst);
        item
    });
    assert_eq!(results, items);
}

mod nvcc {
    use super::*;

    #[test]
    #[ignore = "needs nvcc"]
    fn an_edited_header_rebuilds_just_the_kernels_that_use_it() {
        let version = "#define CUTLASS_MAJOR 4\n#define CUTLASS_MINOR 8\n#define CUTLASS_PATCH 0\n";
        let root = tree(&[
            ("a.cu", "#include \"a.cuh\""),
            ("a.cuh", ""),
            ("b.cu", "#include <cutlass/version.h>"),
            ("vendor/include/cutlass/version.h", version),
        ]);
        let (nvcc, cutlass) = (Nvcc::find().unwrap(), Cutlass::at(&root.path().join("vendor")).unwrap());
        let job = |source| Job {
            cutlass: Some(&cutlass),
            ..Job::new(root.path(), source, "sm_80", Output::Module)
        };
        let (jobs, folder) = (["a.cu", "b.cu"].map(job), root.path().join("store"));
        let store = || Store::new(&nvcc, &folder);
        let kept = || jobs.each_ref().map(|job| store().find(job).unwrap().is_some());

        let codes = jobs.each_ref().map(|job| store().compile(job).unwrap().code);
        assert_eq!(store().find(&jobs[0]).unwrap().unwrap().code, codes[0]);
        assert!(store().find(&Job { debug: true, ..job("a.cu") }).unwrap().is_none());
        fs::write(root.path().join("a.cuh"), "// edited").unwrap();
        assert_eq!(kept(), [false, true]);
        fs::write(root.path().join("a.cuh"), "").unwrap();
        fs::write(root.path().join("vendor/include/cutlass/new.h"), "").unwrap();
        assert_eq!(kept(), [true, false]);
        for entry in fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()) {
            fs::write(&entry, [fs::read(&entry).unwrap(), vec![0]].concat()).unwrap();
        }
        assert_eq!(kept(), [false, false]);
    }

    #[test]
    #[ignore = "needs nvcc"]
    fn constants_stay_text_and_failures_name_the_kernel() {
        let source =
            "extern \"C\" __global__ void k(char* out) { const char text[] = TEXT; *out = text[*out]; }";
        let (root, nvcc) = (tree(&[("k.cu", source)]), Nvcc::find().unwrap());
        let compile = |text: &str| {
            let constants = vec![("TEXT".into(), text.into())];
            nvcc.compile(&Job { constants, ..Job::new(root.path(), "k.cu", "sm_90a", Output::Module) })
        };
        let compiled = compile("\"a, $(touch expanded)\"").unwrap();
        assert!(compiled.code.starts_with(b"\x7fELF") && compiled.usage.registers > 0);
        assert!(!root.path().join("expanded").exists());
        assert!(matches!(compile("\"\"\n#include \"x\""), Err(Error::Invalid(_))));
        let error = compile("unknown").unwrap_err().to_string();
        assert!(
            error.starts_with("k.cu [TEXT=unknown] for sm_90a did not compile:\nk.cu(1): error"),
            "{error}"
        );
    }
}
