//! Compiling a family's kernels, which needs no GPU.

use fusewire_build::Usage;
use fusewire_core::jit::{Arch, Nvrtc, Unit};
use fusewire_core::kernel::{Coverage, Field};
use rayon::prelude::*;

/// Whether `cargo xtask test --full` asked for every variant.
pub fn is_full_run() -> bool {
    std::env::var_os("FUSEWIRE_TEST_FULL").is_some()
}

/// `unit`, with its `Params` asserted to have each field where Rust has it. NVRTC has no `offsetof`, and only tests
/// should lean on the builtin that stands in for it.
pub fn with_field_assertions(mut unit: Unit) -> Unit {
    let assertion = |Field { path, bytes }| {
        let (field, offset, size) = (format!("(*(Params*)0){path}"), bytes.start, bytes.len());
        format!(
            "\nstatic_assert(__INTADDR__(&{field}) == {offset} && sizeof({field}) == {size}, \
             \"Rust has Params{path} at bytes {bytes:?}\");"
        )
    };
    let assertions: String = (unit.fields)().into_iter().map(assertion).collect();
    unit.source.file.text = format!("{}{assertions}", unit.source.file.text).leak();
    unit
}

/// Compiles variants that cover every pair of options for Hopper, and one of each source for the other
/// architectures. None may draw a warning or serialise wgmma, tuned kernels may not spill, and every `Params`
/// must be laid out as its mirror is.
pub fn compile_catalogue(catalogue: impl Fn(Arch, Coverage) -> Vec<Unit>) {
    let nvrtc = Nvrtc::get().unwrap();
    let jobs = Arch::ALL.iter().flat_map(|&arch| {
        let coverage = match arch {
            Arch::HOPPER if is_full_run() => Coverage::Full,
            Arch::HOPPER => Coverage::Pairs,
            _ => Coverage::Sources,
        };
        catalogue(arch, coverage).into_iter().map(move |unit| (arch, with_field_assertions(unit)))
    });
    let jobs: Vec<(Arch, Unit)> = jobs.collect();
    assert!(!jobs.is_empty());
    let problem = |(arch, unit): &(Arch, Unit)| match nvrtc.compile(unit, *arch) {
        Err(error) => Some(format!("{arch}: {error}")),
        Ok(compiled) => {
            let spills = unit.tuned && Usage::parse(&compiled.log).fault().is_some();
            let warns = ["warning", "Performance Loss"].iter().any(|note| compiled.log.contains(note));
            (spills || warns).then(|| format!("{arch}: {unit}\n{}", compiled.log))
        }
    };
    let problems: Vec<String> = jobs.par_iter().filter_map(problem).collect();
    assert!(problems.is_empty(), "{} of {} kernels:\n{}", problems.len(), jobs.len(), problems.join("\n"));
    println!("compiled {} kernels", jobs.len());
}
