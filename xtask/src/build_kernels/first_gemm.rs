//! Today's kernels for the products that the first release ran in another way.

use std::sync::LazyLock;

use fusewire_core::jit::{Arch, Unit};
use fusewire_core::kernel::Coverage;

/// What marks the name of one of its GEMMs.
pub const MARK: &str = " R_INPUT=";

static TODAYS: LazyLock<Vec<Unit>> = LazyLock::new(|| {
    let mut units = fusewire_catalogue::units(Arch::HOPPER, Coverage::Full);
    units.retain(|unit| value(unit, "BIAS") == Some("NoBias"));
    units
});

/// The variants that can run in the place of `recorded`. The portable kernel's blocks have changed, and on Hopper it no
/// longer takes unaligned inputs. Low tiles were also what a product with few tiles got, which may now be split along K.
pub fn successors(recorded: Unit) -> Vec<Unit> {
    let was_portable = value(&recorded, "ALIGNED").is_some();
    let was_low = matches!(value(&recorded, "BLOCK_M"), Some("64" | "128"));
    let succeeds = |unit: &&Unit| match value(unit, "REALIGNS") {
        None => was_portable,
        Some("true") => value(&recorded, "ALIGNED") == Some("false"),
        Some(_) => was_low && value(unit, "SPLITS_K") == Some("true"),
    };
    let found = TODAYS.iter().filter(succeeds).filter(|unit| product(unit).eq(product(&recorded)));
    let with_bias = |mut unit: Unit| {
        for (name, own) in unit.constants.iter_mut().filter(|(name, _)| *name == "BIAS") {
            *own = value(&recorded, name).unwrap_or(own).into();
        }
        unit
    };
    found.cloned().map(with_bias).chain((!was_portable).then(|| recorded.clone())).collect()
}

/// The constants that say what is computed, but for the bias, whose types the catalogue does not all have.
fn product(unit: &Unit) -> impl Iterator<Item = &(&'static str, String)> {
    let of_product = unit.constants.iter().take_while(|(name, _)| !["ALIGNED", "BLOCK_M"].contains(name));
    of_product.filter(|(name, _)| *name != "BIAS")
}

fn value<'a>(unit: &'a Unit, name: &str) -> Option<&'a str> {
    unit.constants.iter().find(|(own, _)| *own == name).map(|(_, value)| value.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::build_kernels::recording::parse;

    #[test]
    fn an_unaligned_product_gets_both_of_todays_kernels() {
        let name = "grouped-gemm/portable_gemm.cu [PASS=Pass::Forward R_INPUT=BF16 C_INPUT=BF16 OUTPUT=BF16 \
                    R_STORAGE=Storage::Packed C_STORAGE=Storage::Stacked OUT_STORAGE=Storage::Packed \
                    C_LINE_SCALES=false BIAS=F32 GELU=false ACCUMULATE=false ALIGNED=false THREADS=256 \
                    SHARED_BYTES=98304 CLUSTER=1 PARAMS_BYTES=1024]";
        let names: Vec<String> =
            successors(parse(name, &TODAYS).unwrap()).iter().map(Unit::to_string).collect();
        assert!(
            names.iter().all(|name| name.contains("BIAS=F32") && !name.contains("THREADS=256")),
            "{names:#?}"
        );
        for wanted in ["ALIGNED=false THREADS=128", "BLOCK_M=128", "BLOCK_M=256"] {
            assert!(names.iter().any(|name| name.contains(wanted)), "no {wanted} in {names:#?}");
        }
    }
}
