//! The list of the variants that an application uses, for `cargo xtask build-kernels --recorded`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use super::{Unit, path_in};

/// Adds `unit` to the file that `FUSEWIRE_RECORD` names, if it is set.
pub(super) fn note(unit: &Unit) {
    if let Some(path) = path_in("FUSEWIRE_RECORD")
        && let Err(error) = append(&path, &unit.to_string())
    {
        tracing::warn!("could not record {unit} in {}: {error}", path.display());
    }
}

/// Each line is one appending write, so processes can share the file. At worst a line is there twice.
fn append(path: &Path, name: &str) -> io::Result<()> {
    let (mut file, mut text) =
        (File::options().read(true).append(true).create(true).open(path)?, String::new());
    file.read_to_string(&mut text)?;
    if text.contains(name) {
        return Ok(());
    }
    let open_line = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
    file.write_all(format!("{open_line}{name}\n").as_bytes())
}
