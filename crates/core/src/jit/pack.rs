//! The file of built kernels. `docs/building.md` has its layout.
//!
//! An entry is found by its name. Its key tells whether it was built from this program's sources, and its checksum
//! whether it is whole, so neither the file's name nor its age is trusted.

use std::path::{Path, PathBuf};
use std::{fmt, io, iter};

use super::cache::{Key, hash, replace};
use super::{Arch, Unit};
use crate::{Result, ensure};

/// The version of the format of built kernels.
pub const BUILT_FORMAT: u32 = 1;

const MAGIC: &[u8] = b"fusewire";

/// Why a pack has no code to give, from the least to the most telling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Miss {
    /// It has no such kernel.
    Absent,
    /// The kernel was built from other sources.
    Stale,
    /// The kernel fails its checksum.
    Damaged,
}

/// One built kernel.
#[derive(Clone, Debug)]
pub struct Entry<'a> {
    name: String,
    key: Key,
    checksum: Key,
    code: &'a [u8],
}

impl<'a> Entry<'a> {
    /// `code` is what [`code`](super::code) should give for `unit` and `arch`.
    pub fn new(unit: &Unit, arch: Arch, code: &'a [u8]) -> Self {
        let key = unit.key(arch);
        Self { name: name(unit, arch), key, checksum: hash([&key, code]), code }
    }

    /// The entry of `unit` in `pack`, if it can be launched.
    pub fn find(pack: &'a [u8], unit: &Unit, arch: Arch) -> Result<Self, Miss> {
        let name = name(unit, arch);
        match entries(pack).find(|entry| entry.name == name) {
            None => Err(Miss::Absent),
            Some(entry) if entry.checksum != hash([&entry.key, entry.code]) => Err(Miss::Damaged),
            Some(entry) if entry.key != unit.key(arch) => Err(Miss::Stale),
            Some(entry) => Ok(entry),
        }
    }

    /// Its source, constants and architecture.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn code(&self) -> &'a [u8] {
        self.code
    }
}

/// The pack for `arch` in a folder of built kernels.
pub fn path(folder: &Path, arch: Arch) -> PathBuf {
    folder.join(format!("{arch}.fusewire"))
}

/// Writes a pack. A program that reads it meanwhile sees the old one or the new.
pub fn write(path: &Path, entries: &[Entry]) -> io::Result<()> {
    let mut pack = header();
    for Entry { name, key, checksum, code } in entries {
        for field in [name.as_bytes(), key, checksum, code] {
            pack.extend((field.len() as u64).to_le_bytes());
            pack.extend(field);
        }
    }
    replace(path, &pack)
}

/// The entries of `pack`, as far as it can be read. They are not checked.
pub fn entries(pack: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    let mut rest = pack.strip_prefix(&header()[..]).unwrap_or_default();
    let mut field = move || {
        let (len, after) = rest.split_first_chunk()?;
        let (field, after) = after.split_at_checked(u64::from_le_bytes(*len).try_into().ok()?)?;
        rest = after;
        Some(field)
    };
    iter::from_fn(move || {
        let name = String::from_utf8_lossy(field()?).into();
        Some(Entry {
            name,
            key: field()?.try_into().ok()?,
            checksum: field()?.try_into().ok()?,
            code: field()?,
        })
    })
}

pub(super) fn check(pack: &[u8]) -> Result<()> {
    ensure!(
        pack.starts_with(&header()),
        Value,
        "kernels",
        "is no file of built kernels in format {BUILT_FORMAT}; `cargo xtask build-kernels` writes one"
    );
    Ok(())
}

fn header() -> Vec<u8> {
    [MAGIC, &BUILT_FORMAT.to_le_bytes()].concat()
}

fn name(unit: &Unit, arch: Arch) -> String {
    format!("{unit} for {arch}")
}

impl fmt::Display for Miss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Absent => "is not among the built kernels",
            Self::Stale => "was built from other sources than this program's",
            Self::Damaged => "is damaged in the built kernels",
        })
    }
}
