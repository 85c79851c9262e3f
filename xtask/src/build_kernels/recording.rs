//! Reading the names of variants, like `padding/pad.cu [MODE=Mode::List WORD_BYTES=16 ...]`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use fusewire_catalogue::first_release_successors;
use fusewire_core::jit::Unit;

use super::successors;

/// The variants in a recording: one name a line, with blank lines and `#` comments. `known` has a variant of every
/// source.
pub fn read(path: &Path, known: &[Unit]) -> Result<Vec<Unit>> {
    let text = fs::read_to_string(path).with_context(|| format!("could not read {}", path.display()))?;
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
    let units: Vec<Unit> = lines
        .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
        .flat_map(|(number, line)| successors::of(line, &text).into_iter().map(move |name| (number, name)))
        .map(|(number, name)| resolve(&name, known).with_context(|| format!("{}:{number}", path.display())))
        .collect::<Result<Vec<_>>>()?
        .concat();
    ensure!(
        !units.is_empty(),
        "{} names no kernel; run the application with FUSEWIRE_RECORD set to it",
        path.display()
    );
    Ok(units)
}

/// The variants that `name` stands for: one, unless it is a GEMM of the first release.
pub fn resolve(name: &str, known: &[Unit]) -> Result<Vec<Unit>> {
    if successors::is_first_gemm(name) {
        return first_release_successors(name)
            .map_err(|constant| anyhow!("{name:?} has no valid {constant}"));
    }
    Ok(vec![parse(name, known)?])
}

/// The variant that displays as `name`.
fn parse(name: &str, known: &[Unit]) -> Result<Unit> {
    let parts = name.trim().strip_suffix(']').and_then(|name| name.split_once('['));
    let (path, constants) = parts.with_context(|| format!("{name:?} is not like \"{}\"", known[0]))?;
    let model = known.iter().find(|unit| unit.source.file.path == path.trim());
    let mut unit = model.with_context(|| format!("there is no kernel {:?}", path.trim()))?.clone();

    let pairs = constants.split_whitespace().map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    let mut given: Vec<(&str, &str)> = pairs.collect();
    let names: Vec<&str> = unit.constants.iter().map(|&(name, _)| name).collect();
    for (index, &name) in names.iter().enumerate() {
        if let Some(value) = implied(path.trim(), name).filter(|_| given.iter().all(|pair| pair.0 != name)) {
            given.insert(index.min(given.len()), (name, value));
        }
    }
    ensure!(
        given.iter().map(|(name, _)| name).eq(&names),
        "{}takes {}; if this is from another version of Fusewire, record it again",
        path,
        names.join(" ")
    );
    for ((name, value), (_, text)) in unit.constants.iter_mut().zip(given) {
        // A value becomes a macro, so it may be a word, a number or a row of a matrix, and never a statement.
        let is_plain =
            !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_:.-()".contains(c));
        ensure!(is_plain, "{name} is {text:?}, which is no value of a constant");
        // The size of the parameter belongs to the source, and not to a variant of it.
        if *name != "PARAMS_BYTES" {
            *value = text.into();
        }
    }
    Ok(unit)
}

/// The value that a constant has in a recording from before it was added.
fn implied(path: &str, name: &str) -> Option<&'static str> {
    /// The end of a kernel's path, a constant, and that value.
    const ADDED: &[(&str, &str, &str)] = &[
        ("swiglu.cu", "ACTIVATION", "Silu"),
        ("swiglu.cu", "GATE_UP", "GateUp::Halves"),
        ("choices.cu", "BIAS", "NoBias"),
    ];
    ADDED
        .iter()
        .find(|&&(kernel, added, _)| path.ends_with(kernel) && added == name)
        .map(|&(.., value)| value)
}

#[cfg(test)]
mod tests {
    use fusewire_catalogue::units;
    use fusewire_core::jit::Arch;
    use fusewire_core::kernel::Coverage;

    use super::*;

    #[test]
    fn every_variant_is_read_back_from_its_name() {
        let known = units(Arch::HOPPER, Coverage::Sources);
        for unit in [Coverage::Default, Coverage::Pairs].into_iter().flat_map(|set| units(Arch::HOPPER, set))
        {
            let read = parse(&unit.to_string(), &known).unwrap();
            assert_eq!((read.source.file.path, read.constants), (unit.source.file.path, unit.constants));
        }
    }
}
