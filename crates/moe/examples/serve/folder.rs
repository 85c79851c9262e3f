//! The tensors of a model's folder, whichever of its safetensors files holds them.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fusewire_moe::{DType, HostTensor, Shape};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::Value;

/// Where a tensor lies.
struct Entry {
    file: PathBuf,
    /// Where the file's header ends.
    data_start: u64,
    info: TensorInfo,
}

/// A model's `config.json`, and the headers of its files. Tensors are read when they are asked for.
pub struct Folder {
    pub config: Value,
    entries: HashMap<String, Entry>,
}

/// Tensors of one type and shape, on top of each other.
pub struct Stacked {
    /// That of the first.
    pub name: String,
    pub dtype: Dtype,
    /// Those of each.
    pub dims: Vec<usize>,
    bytes: Vec<u8>,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        let config = read_json(&path.join("config.json"))?;
        let mut entries = HashMap::new();
        for file in shards(path)?.into_iter().map(|name| path.join(name)) {
            let (data_start, header) = header(&file).with_context(|| cannot_read(&file))?;
            for (name, info) in header.tensors() {
                entries.insert(name, Entry { file: file.clone(), data_start, info: info.clone() });
            }
        }
        Ok(Self { config, entries })
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// The first of `names` that is there, with `prefix` before it.
    pub fn any_of(&self, prefix: &str, names: &[&str]) -> Result<String> {
        let names: Vec<String> = names.iter().map(|name| format!("{prefix}{name}")).collect();
        let found = names.iter().find(|name| self.has(name)).cloned();
        found.with_context(|| format!("the checkpoint has no tensor {}", names.join(" or ")))
    }

    /// A tensor of numbers. All dimensions but the last make its rows.
    pub fn matrix(&self, name: &str) -> Result<HostTensor> {
        self.stack([name.to_owned()], None)?.into_numbers()
    }

    /// Reads `names`, or only the `part` of each one's first dimension. A single number is always read whole.
    pub fn stack(
        &self,
        names: impl IntoIterator<Item = String>,
        part: Option<Range<usize>>,
    ) -> Result<Stacked> {
        let mut tensors = names.into_iter().map(|name| self.read(name, part.clone()));
        let mut all = tensors.next().context("the layer has no experts")??;
        for next in tensors {
            let (Stacked { name, dtype, dims, bytes }, first) = (next?, &all.name);
            let (kind, wanted) = ((dtype, &dims), (all.dtype, &all.dims));
            ensure!(kind == wanted, "{name} is {kind:?}, but {first} is {wanted:?}");
            all.bytes.extend(bytes);
        }
        Ok(all)
    }

    fn read(&self, name: String, part: Option<Range<usize>>) -> Result<Stacked> {
        let Entry { file, data_start, info } = &self.entries[&self.any_of("", &[&name])?];
        let (mut dims, (mut start, mut end)) = (info.shape.clone(), info.data_offsets);
        if let Some(part) = part.filter(|_| dims.iter().product::<usize>() > 1) {
            ensure!(part.end <= dims[0], "{name} is {dims:?}, which has no expert {}", part.end - 1);
            let each = (end - start) / dims[0];
            (dims[0], start, end) = (part.len(), start + part.start * each, start + part.end * each);
        }
        let (mut source, mut bytes) = (File::open(file)?, vec![0; end - start]);
        source.seek(SeekFrom::Start(data_start + start as u64))?;
        source.read_exact(&mut bytes).with_context(|| cannot_read(file))?;
        Ok(Stacked { name, dtype: info.dtype, dims, bytes })
    }
}

impl Stacked {
    /// With the last dimension as its columns.
    pub fn into_numbers(self) -> Result<HostTensor> {
        let dtype = match self.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::F8_E4M3 => DType::E4M3,
            Dtype::F8_E5M2 => DType::E5M2,
            Dtype::F8_E8M0 => DType::E8M0,
            other => bail!("{} has the type {other}, which is no known format", self.name),
        };
        let cols = self.dims.last().copied().unwrap_or(1);
        self.into_matrix(dtype, cols)
    }

    /// Plain bytes as codes of `dtype`. The last `row_dims` dimensions make a row.
    pub fn into_codes(self, dtype: DType, row_dims: usize) -> Result<HostTensor> {
        ensure!(
            self.dtype == Dtype::U8,
            "{} has the type {}, but {dtype} is stored as U8",
            self.name,
            self.dtype
        );
        let row_bytes: usize = self.dims.iter().rev().take(row_dims).product();
        self.into_matrix(dtype, row_bytes * 8 / dtype.bits())
    }

    fn into_matrix(self, dtype: DType, cols: usize) -> Result<HostTensor> {
        let rows = self.bytes.len().checked_div(dtype.bytes(cols)).unwrap_or(0);
        HostTensor::from_bytes(Shape::new(dtype, rows, cols), self.bytes).context(self.name)
    }
}

/// The files that the index names, or with no index the one file.
fn shards(folder: &Path) -> Result<BTreeSet<String>> {
    let path = folder.join("model.safetensors.index.json");
    if !path.exists() {
        return Ok(["model.safetensors".into()].into());
    }
    let index = read_json(&path)?;
    let files =
        index["weight_map"].as_object().with_context(|| format!("{} has no weight_map", path.display()))?;
    Ok(files.values().filter_map(Value::as_str).map(String::from).collect())
}

/// Where a file's header ends, and what it says.
fn header(path: &Path) -> Result<(u64, Metadata)> {
    let (mut file, mut length, mut text) = (File::open(path)?, [0; 8], Vec::new());
    file.read_exact(&mut length)?;
    let data_start = 8 + (&file).take(u64::from_le_bytes(length)).read_to_end(&mut text)? as u64;
    let header: Metadata = serde_json::from_slice(&text).context("it is no safetensors file")?;
    let (has, needs) = (file.metadata()?.len(), data_start.saturating_add(header.data_len() as u64));
    ensure!(has == needs, "it has {has} bytes, but its header describes {needs}");
    Ok((data_start, header))
}

fn read_json(path: &Path) -> Result<Value> {
    let text = fs::read(path).with_context(|| cannot_read(path))?;
    serde_json::from_slice(&text).with_context(|| cannot_read(path))
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}
