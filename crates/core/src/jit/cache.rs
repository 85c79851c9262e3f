//! The disk cache: one file per compilation, named by a hash of all that went into it.
//!
//! A file is a SHA-256 of its key and its code, then the code. It appears by rename, so no lock is needed: a
//! reader sees a whole file or none, and racing writers write the same thing. A file that fails its checksum
//! is a miss and gets replaced.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use sha2::{Digest, Sha256};

use super::{Arch, Unit};

/// The version of the disk cache's format. Each version has a folder of its own.
pub const CACHE_FORMAT: u32 = 1;

pub(super) type Key = [u8; 32];

/// Where compiled kernels are kept: under `FUSEWIRE_CACHE_DIR`, else under the user's cache folder.
pub fn cache_dir() -> Option<PathBuf> {
    let chosen = env::var_os("FUSEWIRE_CACHE_DIR").filter(|path| !path.is_empty()).map(PathBuf::from);
    let root = chosen.or_else(|| Some(dirs::cache_dir()?.join("fusewire")))?;
    Some(root.join(format!("v{CACHE_FORMAT}")))
}

pub(super) fn key(unit: &Unit, arch: Arch, (major, minor): (i32, i32)) -> Key {
    let (compiler, options) = (format!("nvrtc {major}.{minor}"), unit.options(arch));
    let files = [unit.source.file].into_iter().chain(unit.source.includes());
    let fields = files.flat_map(|file| [file.path, file.text]).map(str::as_bytes);
    hash(fields.chain(options.iter().chain([&compiler]).map(String::as_bytes)))
}

pub(super) fn read(folder: &Path, key: Key) -> Option<Vec<u8>> {
    let entry = fs::read(path(folder, key)).ok()?;
    let (checksum, code) = entry.split_first_chunk::<32>()?;
    (*checksum == hash([&key, code])).then(|| code.to_vec())
}

pub(super) fn write(folder: &Path, key: Key, code: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    // Opened like any other file, so that the umask decides who shares the cache.
    let mut file = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
    file.write_all(&hash([&key, code]))?;
    file.write_all(code)?;
    file.persist(path(folder, key))?;
    Ok(())
}

fn path(folder: &Path, key: Key) -> PathBuf {
    folder.join(key.iter().map(|byte| format!("{byte:02x}")).collect::<String>())
}

fn hash<'a>(fields: impl IntoIterator<Item = &'a [u8]>) -> Key {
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
        let unit = Unit { source: Source { file, headers }, constants: vec![("N", value.into())] };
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
    fn an_entry_under_another_name_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        write(folder.path(), [1; 32], b"code").unwrap();
        assert_eq!(read(folder.path(), [1; 32]).unwrap(), b"code");
        fs::rename(path(folder.path(), [1; 32]), path(folder.path(), [2; 32])).unwrap();
        assert_eq!(read(folder.path(), [2; 32]), None);
    }
}
