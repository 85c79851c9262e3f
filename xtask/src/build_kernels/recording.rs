//! Reading the names of variants, like `padding/pad.cu [MODE=Mode::List WORD_BYTES=16 ...]`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fusewire_core::jit::Unit;

use super::{first_gemm, successors};

/// The variants in a recording: one name a line, with blank lines and `#` comments. `known` has a variant of every
/// source.
pub fn read(path: &Path, known: &[Unit]) -> Result<Vec<Unit>> {
    let text = fs::read_to_string(path).with_context(|| format!("could not read {}", path.display()))?;
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
    let todays = |name: &str, unit: Unit| {
        if name.contains(first_gemm::MARK) { first_gemm::successors(unit) } else { vec![unit] }
    };
    let units: Vec<Unit> = lines
        .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
        .flat_map(|(number, line)| successors::of(line, &text).into_iter().map(move |name| (number, name)))
        .map(|(number, name)| {
            let unit = parse(&name, known).with_context(|| format!("{}:{number}", path.display()))?;
            Ok(todays(&name, unit))
        })
        .collect::<Result<Vec<_>>>()?
        .concat();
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

    let pairs = constants.split_whitespace().map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    let mut given: Vec<(&str, &str)> = pairs.map(|pair| respelled(path.trim(), pair)).collect();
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
        ("_gemm.cu", "B_SCALES", "NotStored"),
        ("_gemm.cu", "EXPANSION", "Expansion::None"),
        ("hopper_gemm.cu", "REALIGNS", "false"),
        ("hopper_gemm.cu", "SPLITS_K", "false"),
        ("_gemm.cu", "TRANSPOSED", "false"),
        ("hopper_gemm.cu", "B_PAIRED", "false"),
        ("hopper_gemm.cu", "ACTIVATION", "Silu"),
        ("hopper_gemm.cu", "GATE_UP", "GateUp::Halves"),
        ("swiglu.cu", "ACTIVATION", "Silu"),
        ("swiglu.cu", "GATE_UP", "GateUp::Halves"),
        ("choices.cu", "BIAS", "NoBias"),
    ];
    ADDED
        .iter()
        .find(|&&(kernel, added, _)| path.ends_with(kernel) && added == name)
        .map(|&(.., value)| value)
}

/// A constant and its value in today's words, which the first release had others for in the GEMM.
fn respelled<'a>(path: &str, (name, value): (&'a str, &'a str)) -> (&'a str, &'a str) {
    const GEMM: [(&str, &str); 12] = [
        ("R_INPUT", "A_TYPE"),
        ("C_INPUT", "B_TYPE"),
        ("OUTPUT", "OUT_TYPE"),
        ("R_STORAGE", "A_STORAGE"),
        ("C_STORAGE", "B_STORAGE"),
        ("C_LINE_SCALES", "B_LINE_SCALES"),
        ("TILE_ROWS", "BLOCK_M"),
        ("EXIT", "EPILOGUE"),
        ("EXIT_BOXES", "EPILOGUE_STAGES"),
        ("Exit::Slices", "Epilogue::DirectStore"),
        ("Exit::Boxes", "Epilogue::TmaStore"),
        ("Exit::Swiglu", "Epilogue::Swiglu"),
    ];
    let renamed: &[_] = if path.ends_with("_gemm.cu") { &GEMM } else { &[] };
    let today = |word: &'a str| renamed.iter().find(|&&(old, _)| old == word).map_or(word, |&(_, new)| new);
    (today(name), today(value))
}

#[cfg(test)]
mod tests {
    use fusewire_catalogue::units;
    use fusewire_core::jit::Arch;
    use fusewire_core::kernel::Coverage;

    use super::*;

    #[test]
    fn the_first_releases_words_name_todays_variants() {
        let product = "PASS=Pass::Forward R_INPUT=BF16 C_INPUT=BF16 OUTPUT=F32 R_STORAGE=Storage::Packed \
                       C_STORAGE=Storage::Stacked OUT_STORAGE=Storage::Packed C_LINE_SCALES=false BIAS=NoBias \
                       GELU=false ACCUMULATE=false";
        let all = fusewire_catalogue::units(Arch::HOPPER, Coverage::Full);
        let own =
            "TILE_ROWS=256 STAGES=4 EXIT=Exit::Slices EXIT_BOXES=2 THREADS=384 SHARED_BYTES=232448 CLUSTER=2";
        let read =
            parse(&format!("grouped-gemm/hopper_gemm.cu [{product} {own} PARAMS_BYTES=1024]"), &all).unwrap();
        assert!(all.iter().any(|unit| unit.constants == read.constants), "{read}");
    }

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
