//! The kernels of all Fusewire crates, for the commands that build or time them.

use fusewire_core::jit::{Arch, Unit};
use fusewire_core::kernel::Coverage;

/// The variants that `arch` can have, family by family.
pub fn units(arch: Arch, coverage: Coverage) -> Vec<Unit> {
    [
        fusewire_core::kernel::catalogue(coverage),
        fusewire_padding::catalogue(coverage),
        fusewire_transpose::catalogue(coverage),
        fusewire_hadamard::catalogue(coverage),
        fusewire_grouped_gemm::catalogue(arch, coverage),
    ]
    .concat()
}
