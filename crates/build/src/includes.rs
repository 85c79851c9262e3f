//! What a source includes.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::error::at;

/// What a source includes, directly or not. Conditions are not evaluated, so it errs towards more.
#[derive(Debug, Default)]
pub struct Includes {
    /// The source, and the headers that lie beside their includer or under the root.
    pub files: Vec<PathBuf>,
    /// Whether any of them includes a header of CUTLASS or CuTe.
    pub cutlass: bool,
}

impl Includes {
    /// Follows the includes of `source`, which is a path under `root`.
    pub fn of(root: &Path, source: &Path) -> Result<Self> {
        let mut found = Self::default();
        let mut unread = vec![root.join(source)];
        while let Some(file) = unread.pop() {
            let file = fs::canonicalize(&file).map_err(at(file))?;
            if found.files.contains(&file) {
                continue;
            }
            let text = fs::read(&file).map_err(at(&file))?;
            for name in String::from_utf8_lossy(&text).lines().filter_map(included) {
                match [file.with_file_name(name), root.join(name)].into_iter().find(|path| path.is_file()) {
                    Some(header) => unread.push(header),
                    None => found.cutlass |= name.starts_with("cutlass/") || name.starts_with("cute/"),
                }
            }
            found.files.push(file);
        }
        Ok(found)
    }
}

/// The name in an `#include` line.
fn included(line: &str) -> Option<&str> {
    let directive = line.trim_start_matches('\u{feff}').trim_start().strip_prefix('#')?;
    let name = directive.trim_start().strip_prefix("include")?.trim_start().strip_prefix(['"', '<'])?;
    name.split(['"', '>']).next()
}
