//! Every kernel fits the GPUs that it is listed for.

use fusewire_core::jit::Arch;
use fusewire_core::kernel::Coverage;

#[test]
fn no_kernel_asks_for_more_shared_memory_than_its_gpu_has() {
    for &arch in Arch::ALL {
        for unit in [Coverage::Sources, Coverage::Default]
            .into_iter()
            .flat_map(|set| fusewire_catalogue::units(arch, set))
        {
            let (_, bytes) = unit.constants.iter().find(|(name, _)| *name == "SHARED_BYTES").unwrap();
            assert!(bytes.parse::<usize>().unwrap() <= arch.shared_bytes(), "{arch}: {unit}");
        }
    }
}
