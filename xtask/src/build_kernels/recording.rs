//! Reading the names of variants, like `padding/pad.cu [MODE=Mode::List WORD_BYTES=16 ...]`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fusewire_core::jit::Unit;

/// The variants in a recording: one name a line, with blank lines and `#` comments. `known` has a variant of every
/// source.
pub fn read(path: &Path, known: &[Unit]) -> Result<Vec<Unit>> {
    let text = fs::read_to_string(path).with_context(|| format!("could not read {}", path.display()))?;
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
    let units: Vec<Unit> = lines
        .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
        .map(|(number, line)| parse(line, known).with_context(|| format!("{}:{number}", path.display())))
        .collect::<Result<_>>()?;
    ensure!(
        !units.is_empty(),
        "{} names no kernel; run the application with FUSEWIRE_RECORD set to it",
        path.display()
    );
    Ok(units)
}

/// The variant that displays as `name`.
pub fn parse(name: &str, known: &[Unit]) -> Result<Unit> {
    let parts = name.trim().strip_suffix(']').and_then(|name| name.split_once('['));
    let (path, constants) = parts.with_context(|| format!("{name:?} is not like \"{}\"", known[0]))?;
    let model = known.iter().find(|unit| unit.source.file.path == path.trim());
    let mut unit = model.with_context(|| format!("there is no kernel {:?}", path.trim()))?.clone();

    let given: Vec<(&str, &str)> =
        constants.split_whitespace().map(|pair| pair.split_once('=').unwrap_or((pair, ""))).collect();
    let names: Vec<&str> = unit.constants.iter().map(|&(name, _)| name).collect();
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
        *value = text.into();
    }
    Ok(unit)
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
