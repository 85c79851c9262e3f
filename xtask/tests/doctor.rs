//! `cargo xtask doctor` as a user runs it.
#![cfg(unix)]

use std::env;
use std::process::Command;

/// The line about cudarc, when the first nvcc on the path has this version.
fn finding_with_nvcc(release: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let script = format!("#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.7'\n");
    std::fs::write(folder.path().join("nvcc"), script).unwrap();
    assert!(Command::new("chmod").arg("+x").arg(folder.path().join("nvcc")).status().unwrap().success());

    let path = format!("{}:{}", folder.path().display(), env::var("PATH").unwrap());
    let mut doctor = Command::new(env!("CARGO_BIN_EXE_xtask"));
    let output = doctor.arg("doctor").env("PATH", path).env("FUSEWIRE_CACHE_DIR", folder.path()).output();
    let report = String::from_utf8(output.unwrap().stdout).unwrap();
    report.lines().find(|line| line.starts_with("cudarc")).expect(&report).into()
}

#[test]
fn an_nvcc_that_cudarc_does_not_know_comes_with_its_cure() {
    let known = finding_with_nvcc("13.0");
    assert!(known.contains("knows nvcc 13.0.7"), "{known}");
    for release in ["13.10", "99.1"] {
        let unknown = finding_with_nvcc(release);
        assert!(unknown.contains(release) && unknown.contains("CUDARC_CUDA_VERSION=12000"), "{unknown}");
    }
}
