//! Keeping what nvcc made, so that a change rebuilds only what it touches.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::{fs, str};

use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use crate::error::at;
use crate::{Compiled, Job, Nvcc, Result, Usage};

type Hash = [u8; 32];

/// A folder of compilations, each named by a hash of all that went into it. Processes may share it, and it is safe
/// to delete. One that cannot be written costs only time.
#[derive(Debug)]
pub struct Store<'a> {
    nvcc: &'a Nvcc,
    folder: PathBuf,
    /// The hashes of sources with their headers, and whether they use CUTLASS. Files are read once.
    sources: Mutex<HashMap<[PathBuf; 3], (Hash, bool)>>,
}

impl<'a> Store<'a> {
    /// The compilations of `nvcc` in `folder`, which need not exist.
    pub fn new(nvcc: &'a Nvcc, folder: impl Into<PathBuf>) -> Self {
        Self { nvcc, folder: folder.into(), sources: Mutex::default() }
    }

    /// What `job` gave before, if none of its inputs has changed since.
    pub fn find(&self, job: &Job) -> Result<Option<Compiled>> {
        let name = self.name(job)?;
        Ok(fs::read(self.folder.join(&name)).ok().and_then(|entry| decode(&name, &entry)))
    }

    /// That, or else what [`Nvcc::compile`] gives now.
    pub fn compile(&self, job: &Job) -> Result<Compiled> {
        if let Some(compiled) = self.find(job)? {
            return Ok(compiled);
        }
        let (name, compiled) = (self.name(job)?, self.nvcc.compile(job)?);
        _ = self.keep(&name, &compiled);
        Ok(compiled)
    }

    fn name(&self, job: &Job) -> Result<String> {
        let (source, uses_cutlass) = self.source(job)?;
        let settings = format!("{:?}", (self.nvcc.identity(), job.flags(uses_cutlass), &job.constants));
        Ok(hash(&source, settings.as_bytes()).iter().map(|byte| format!("{byte:02x}")).collect())
    }

    fn source(&self, job: &Job) -> Result<(Hash, bool)> {
        let cutlass_root = job.cutlass.map(|cutlass| cutlass.root().into()).unwrap_or_default();
        let place = [job.root.clone(), job.source.clone(), cutlass_root];
        let mut known = self.sources.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&source) = known.get(&place) {
            return Ok(source);
        }
        let includes = job.includes()?;
        // CUTLASS counts as a whole, as a source includes most of it.
        let folders =
            job.cutlass.filter(|_| includes.cutlass).into_iter().flat_map(|it| it.include_folders());
        let headers = folders.flat_map(|folder| WalkDir::new(folder).follow_links(true).sort_by_file_name());
        let headers = headers.flatten().filter(|entry| entry.file_type().is_file());
        let mut files = includes.files.into_iter().chain(headers.map(walkdir::DirEntry::into_path));
        let contents = files.try_fold(Hash::default(), |earlier, file| {
            fs::read(&file).map(|text| hash(&earlier, &text)).map_err(at(file))
        })?;
        Ok(*known.entry(place).or_insert((contents, includes.cutlass)))
    }

    /// An entry is a checksum, the seconds, the log, a NUL and the code. It appears by rename.
    fn keep(&self, name: &str, Compiled { code, seconds, log, .. }: &Compiled) -> io::Result<()> {
        let body = [&seconds.to_le_bytes()[..], log.replace('\0', "").as_bytes(), b"\0", code].concat();
        fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(&[&hash(name.as_bytes(), &body)[..], &body].concat())?;
        file.persist(self.folder.join(name))?;
        Ok(())
    }
}

fn decode(name: &str, entry: &[u8]) -> Option<Compiled> {
    let (_, body) = entry.split_first_chunk().filter(|&(sum, body)| *sum == hash(name.as_bytes(), body))?;
    let (seconds, rest) = body.split_first_chunk()?;
    let mut parts = rest.splitn(2, |&byte| byte == 0);
    let (log, code) = (str::from_utf8(parts.next()?).ok()?, parts.next()?.into());
    Some(Compiled { code, seconds: f64::from_le_bytes(*seconds), usage: Usage::parse(log), log: log.into() })
}

/// `first` is itself a hash, so its fixed length separates the two.
fn hash(first: &[u8], second: &[u8]) -> Hash {
    Sha256::new().chain_update(first).chain_update(second).finalize().into()
}
