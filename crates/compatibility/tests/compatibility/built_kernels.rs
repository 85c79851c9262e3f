//! Format 1 of built kernels. The files are from `build-kernels --kernel`, with nvcc 13.0: a cubin and PTX of each of
//! two kernels.

use fusewire_core::add_built_kernels;
use fusewire_core::jit::pack::{self, Entry, Miss};
use fusewire_core::jit::{File, Source, Unit};

const FILES: [(&str, &[u8]); 2] = [
    ("sm_90a", include_bytes!("../../fixtures/sm_90a.fusewire")),
    ("compute_80", include_bytes!("../../fixtures/compute_80.fusewire")),
];

/// The kernels in the files, as a program with other sources asks for them.
fn units() -> [Unit; 2] {
    [("common/clear.cu", 128, 32), ("moe/gate_grads.cu", 256, 48)].map(|(path, threads, params_bytes)| {
        let constants =
            [("THREADS", threads), ("SHARED_BYTES", 0), ("CLUSTER", 1), ("PARAMS_BYTES", params_bytes)];
        let source = Source { file: File { path, text: "" }, headers: &[] };
        Unit::new(source, constants.map(|(name, value)| (name, value.to_string())).into())
    })
}

/// An entry is stale only if it was found by its name and passed its checksum.
#[test]
fn the_files_are_accepted_and_every_entry_is_whole() {
    for (arch, file) in FILES {
        add_built_kernels(file).unwrap();
        assert_eq!(pack::entries(file).count(), units().len());
        for unit in units() {
            assert_eq!(
                Entry::find(file, &unit, arch.parse().unwrap()).err(),
                Some(Miss::Stale),
                "{unit} for {arch}"
            );
        }
    }
}
