//! Finding CUTLASS's headers.

use std::fs;
use std::path::{self, Path, PathBuf};

use crate::error::at;
use crate::{Error, Result, variable};

/// A copy of CUTLASS.
#[derive(Clone, Debug)]
pub struct Cutlass {
    root: PathBuf,
    version: String,
}

impl Cutlass {
    /// The one that `CUTLASS_DIR` names, else the one in the folder of the `submodule`.
    pub fn find(submodule: &Path) -> Result<Self> {
        Self::at(variable("CUTLASS_DIR").as_ref().map_or(submodule, Path::new))
    }

    /// The one in `folder`, which holds `include` or is that folder itself.
    pub fn at(folder: &Path) -> Result<Self> {
        let folder = path::absolute(folder).map_err(at(folder))?;
        let root = folder.parent().filter(|_| folder.join("cutlass/version.h").is_file()).unwrap_or(&folder);
        let path = root.join("include/cutlass/version.h");
        let lacks = |what: &str| Error::NoCutlass(format!("{} {what}", path.display()));
        let header = fs::read_to_string(&path).map_err(|_| lacks("cannot be read"))?;
        let version = version_in(&header).ok_or_else(|| lacks("states no version"))?;
        Ok(Self { root: root.into(), version })
    }

    /// The folder that holds `include`.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The version that `version.h` states, like `4.8.0`.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// The folders to search for its headers.
    pub fn include_folders(&self) -> Vec<PathBuf> {
        let folders = ["include", "tools/util/include"].map(|folder| self.root.join(folder));
        folders.into_iter().filter(|folder| folder.is_dir()).collect()
    }
}

fn version_in(header: &str) -> Option<String> {
    let number = |name: &str| {
        header.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["#define", defined, value, ..] if defined == name => value.parse::<u32>().ok(),
            _ => None,
        })
    };
    Some(format!("{}.{}.{}", number("CUTLASS_MAJOR")?, number("CUTLASS_MINOR")?, number("CUTLASS_PATCH")?))
}
