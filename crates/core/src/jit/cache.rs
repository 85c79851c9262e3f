//! The disk cache: one file per compilation, named by a hash of all that went into it.
//!
//! A file is a SHA-256 of its key and its code, then the code. It appears by rename, so no lock is needed: a
//! reader sees a whole file or none, and racing writers write the same thing. A file that fails its checksum
//! is a miss and gets replaced.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::{Arch, Unit, path_in};

/// The version of the disk cache's format. Each version has a folder of its own.
pub const CACHE_FORMAT: u32 = 1;

pub(super) type Key = [u8; 32];

/// Where compiled kernels are kept: under `FUSEWIRE_CACHE_DIR`, else under the user's cache folder.
pub fn cache_dir() -> Option<PathBuf> {
    let root = path_in("FUSEWIRE_CACHE_DIR").or_else(|| Some(dirs::cache_dir()?.join("fusewire")))?;
    Some(root.join(format!("v{CACHE_FORMAT}")))
}

pub(super) fn key(unit: &Unit, arch: Arch, (major, minor): (i32, i32)) -> Key {
    unit.key_with(arch, &format!("nvrtc {major}.{minor}"))
}

pub(super) fn read(folder: &Path, key: Key) -> Option<Vec<u8>> {
    let entry = fs::read(path(folder, key)).ok()?;
    let (checksum, code) = entry.split_first_chunk::<32>()?;
    (*checksum == hash([&key, code])).then(|| code.to_vec())
}

pub(super) fn write(folder: &Path, key: Key, code: &[u8]) -> io::Result<()> {
    replace(&path(folder, key), &[&hash([&key, code]), code].concat())
}

/// Writes a file so that a reader sees all of it or what was there before. Its folder is made if need be.
pub(super) fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    // Opened like any other file, so that the umask decides who may read it.
    let mut file = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

fn path(folder: &Path, key: Key) -> PathBuf {
    folder.join(key.iter().map(|byte| format!("{byte:02x}")).collect::<String>())
}

pub(super) fn hash<'a>(fields: impl IntoIterator<Item = &'a [u8]>) -> Key {
    let mut hasher = Sha256::new();
    for field in fields {
        hasher.update((field.len() as u64).to_le_bytes());
        hasher.update(field);
    }
    hasher.finalize().into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jit::{File, Source};

    const fn file(path: &'static str, text: &'static str) -> File {
        File { path, text }
    }

    const KERNEL: File = file("t/k.cu", "#include \"t/a.cuh\"\r\n");
    const A: File = file("t/a.cuh", "#include \"t/b.cuh\"\n");
    const B: File = file("t/b.cuh", "b");

    fn key_of(file: File, headers: &'static [File], value: &str, arch: u32, minor: i32) -> Key {
        let unit = Unit::new(Source { file, headers }, vec![("N", value.into())]);
        key(&unit, Arch::sm(arch), (13, minor))
    }

    #[test]
    fn key_covers_what_a_compilation_reads_and_no_more() {
        let base = key_of(KERNEL, &[A, B], "1", 90, 0);
        assert_eq!(base, key_of(KERNEL, const { &[A, B, file("t/unused.cuh", "c")] }, "1", 90, 0));
        for other in [
            key_of(file("t/k.cu", "#include \"t/a.cuh\"\nint x;"), &[A, B], "1", 90, 0),
            key_of(KERNEL, const { &[A, file("t/b.cuh", "edited")] }, "1", 90, 0),
            key_of(KERNEL, &[A, B], "2", 90, 0),
            key_of(KERNEL, &[A, B], "1", 80, 0),
            key_of(KERNEL, &[A, B], "1", 90, 1),
        ] {
            assert_ne!(base, other);
        }
    }

    #[test]
    fn keys_of_this_format_never_change() {
        let name = path(Path::new(""), key_of(KERNEL, &[A, B], "1", 90, 0));
        assert_eq!(name, Path::new("2e01ef2f67bb80504063ed83798c024021cef3798b8f96edb7f1826f8b0d07af"));
    }

    #[test]
    fn an_entry_under_another_name_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        write(folder.path(), [1; 32], b"code").unwrap();
        assert_eq!(read(folder.path(), [1; 32]).unwrap(), b"code");
        fs::rename(path(folder.path(), [1; 32]), path(folder.path(), [2; 32])).unwrap();
        assert_eq!(read(folder.path(), [2; 32]), None);
    }
}
