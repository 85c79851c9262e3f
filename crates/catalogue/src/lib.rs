//! The kernels of all Fusewire crates, for the commands that build or time them.

use fusewire_core::jit::{Arch, Unit};
use fusewire_core::kernel::Coverage;
pub use fusewire_grouped_gemm::{CutlassInstance, first_release_successors};

/// The variants that `arch` can have, family by family.
pub fn units(arch: Arch, coverage: Coverage) -> Vec<Unit> {
    [
        fusewire_core::catalogue(coverage),
        fusewire_padding::catalogue(coverage),
        fusewire_transpose::catalogue(coverage),
        fusewire_hadamard::catalogue(arch, coverage),
        fusewire_grouped_gemm::catalogue(arch, coverage),
        fusewire_moe::catalogue(arch, coverage),
    ]
    .concat()
}

/// The instances of CUTLASS's kernel that `arch` can have. Only nvcc compiles them.
pub fn cutlass_instances(arch: Arch, coverage: Coverage) -> Vec<CutlassInstance> {
    let own = CutlassInstance::all().into_iter().filter(|instance| instance.arch() == arch.to_string());
    match coverage {
        Coverage::Sources => own.take(1).collect(),
        Coverage::Default => own.filter(|instance| instance.output == "BF16").collect(),
        Coverage::Pairs | Coverage::Full => own.collect(),
    }
}
