//! Object files, named by all that went into them, so that each is compiled once.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use fusewire_build::{Cutlass, Job, Nvcc};

use super::Result;

pub struct Objects<'a> {
    nvcc: &'a Nvcc,
    /// Has taken in the compilers and CUTLASS.
    tools: DefaultHasher,
    out: &'a Path,
    /// Shared with other profiles and checkouts. One that cannot be written costs only time.
    cache: Option<PathBuf>,
}

impl<'a> Objects<'a> {
    pub fn new(nvcc: &'a Nvcc, cutlass: &Cutlass, out: &'a Path) -> Result<Self> {
        let mut tools = DefaultHasher::new();
        (format!("{nvcc:?}"), env::var_os("TARGET")).hash(&mut tools);
        for folder in cutlass.include_folders() {
            println!("cargo::rerun-if-changed={}", folder.display());
            hash_stamps(&folder, &mut tools)?;
        }
        let cache = env::var_os("FUSEWIRE_CACHE_DIR").filter(|folder| !folder.is_empty());
        Ok(Self { nvcc, tools, out, cache: cache.map(|folder| Path::new(&folder).join("cutlass-v1")) })
    }

    /// Finds or compiles the object of `job`.
    pub fn of(&self, job: &Job) -> Result<PathBuf> {
        let mut key = self.tools.clone();
        (job.flags(true), &job.constants).hash(&mut key);
        for file in job.includes()?.files {
            println!("cargo::rerun-if-changed={}", file.display());
            fs::read(file)?.hash(&mut key);
        }
        let name = format!("{:016x}.o", key.finish());
        let mut known = self.cache.iter().map(|cache| cache.join(&name)).chain([self.out.join(&name)]);
        if let Some(path) = known.find(|path| path.is_file()) {
            return Ok(path);
        }

        let compiled = self.nvcc.compile(job)?;
        if let Some(fault) = compiled.usage.fault() {
            println!("cargo::warning={job} will be slow: {fault}");
        }
        if let Some(cache) = &self.cache {
            _ = publish(cache, &name, &compiled.code);
        }
        Ok(publish(self.out, &name, &compiled.code)?)
    }
}

/// Takes in the name, length and time of every file under `path`.
fn hash_stamps(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    let metadata = fs::metadata(path)?;
    if metadata.is_file() {
        (path, metadata.len(), metadata.modified()?).hash(hasher);
        return Ok(());
    }
    let mut entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    entries.sort();
    entries.iter().try_for_each(|entry| hash_stamps(entry, hasher))
}

/// The file appears by rename, so that a part of one is never linked.
fn publish(folder: &Path, name: &str, code: &[u8]) -> io::Result<PathBuf> {
    fs::create_dir_all(folder)?;
    let (scratch, path) = (tempfile::NamedTempFile::new_in(folder)?, folder.join(name));
    fs::write(&scratch, code)?;
    scratch.persist(&path)?;
    Ok(path)
}
