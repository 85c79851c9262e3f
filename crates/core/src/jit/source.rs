//! Embedded CUDA files, and one specialisation of a kernel among them.

use std::fmt;

use super::Arch;
use super::cache::{Key, hash};
use crate::mirror::Field;

/// A CUDA file that is embedded in a crate.
#[derive(Clone, Copy, Debug)]
pub struct File {
    /// Its path under `kernels/`, which is how `#include` names it.
    pub path: &'static str,
    /// Its contents.
    pub text: &'static str,
}

/// Embeds a [`File`] from the calling crate's `kernels` folder, which links to `kernels/<family>`.
#[doc(hidden)]
#[macro_export]
macro_rules! embed {
    ($family:literal / $name:literal) => {
        $crate::jit::File {
            path: concat!($family, "/", $name),
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $name)),
        }
    };
}

/// The headers that every kernel may include.
const COMMON: &[File] = &[
    embed!("common" / "activations.cuh"),
    embed!("common" / "base.cuh"),
    embed!("common" / "chunk.cuh"),
    embed!("common" / "dependent_launch.cuh"),
    embed!("common" / "dispatch.cuh"),
    embed!("common" / "expand.cuh"),
    embed!("common" / "formats.cuh"),
    embed!("common" / "groups.cuh"),
    embed!("common" / "hopper.cuh"),
    embed!("common" / "line_io.cuh"),
    embed!("common" / "lookup.cuh"),
    embed!("common" / "memory.cuh"),
    embed!("common" / "mma.cuh"),
    embed!("common" / "patch.cuh"),
    embed!("common" / "quantized.cuh"),
    embed!("common" / "scales.cuh"),
    embed!("common" / "scaling.cuh"),
    embed!("common" / "stored.cuh"),
    embed!("common" / "tile_io.cuh"),
    embed!("common" / "tile_reduce.cuh"),
    embed!("common" / "tiling.cuh"),
    embed!("common" / "unaligned.cuh"),
    embed!("common" / "wgmma.cuh"),
    embed!("common" / "wgmma_registers.cuh"),
];

/// A file with one `extern "C"` kernel that is named like the file.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// The file with the kernel.
    pub file: File,
    /// The headers that it may include besides the common ones.
    pub headers: &'static [File],
}

impl Source {
    /// The kernel's name.
    pub fn entry(&self) -> &'static str {
        let name = self.file.path.rsplit('/').next().unwrap_or_default();
        name.trim_end_matches(".cu")
    }

    /// The headers that it includes, directly or not. An edit to any other leaves its cache key alone.
    pub fn includes(&self) -> Vec<File> {
        let mut found: Vec<File> = Vec::new();
        let mut unread = vec![self.file];
        while let Some(file) = unread.pop() {
            for path in
                file.text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next())
            {
                let header = self.headers.iter().chain(COMMON).find(|header| header.path == path);
                if let Some(&header) = header.filter(|_| found.iter().all(|known| known.path != path)) {
                    found.push(header);
                    unread.push(header);
                }
            }
        }
        found
    }
}

/// A kernel with all its constants chosen: what one compilation takes.
#[derive(Clone, Debug)]
pub struct Unit {
    /// The kernel.
    pub source: Source,
    /// The macros that specialise it.
    pub constants: Vec<(&'static str, String)>,
    /// Whether it is a fault for it to spill registers or serialise wgmma.
    pub tuned: bool,
    /// The fields that its `Params` must have. They are no part of its key.
    pub fields: fn() -> Vec<Field>,
}

impl Unit {
    /// The options of every kernel. With no contraction, an expression rounds the same way wherever it is fused.
    pub const OPTIONS: [&str; 2] = ["--std=c++17", "--fmad=false"];

    /// A unit that is not tuned.
    pub fn new(source: Source, constants: Vec<(&'static str, String)>) -> Self {
        Self { source, constants, tuned: false, fields: Vec::new }
    }

    /// A hash of all that decides what its code does: source, headers, options, constants and architecture.
    pub(super) fn key(&self, arch: Arch) -> Key {
        self.key_with(arch, "")
    }

    /// A hash of that and of the `compiler`.
    pub(super) fn key_with(&self, arch: Arch, compiler: &str) -> Key {
        let (files, options) =
            ([self.source.file].into_iter().chain(self.source.includes()), self.options(arch));
        let fields = files.flat_map(|file| [file.path, file.text]).chain(options.iter().map(String::as_str));
        hash(fields.chain([compiler]).map(str::as_bytes))
    }

    /// NVRTC's options.
    pub fn options(&self, arch: Arch) -> Vec<String> {
        [format!("--gpu-architecture={arch}")]
            .into_iter()
            .chain(Self::OPTIONS.map(String::from))
            .chain(self.constants.iter().map(|(name, value)| format!("-D{name}={value}")))
            .collect()
    }
}

impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let constants: Vec<String> =
            self.constants.iter().map(|(name, value)| format!("{name}={value}")).collect();
        write!(f, "{} [{}]", self.source.file.path, constants.join(" "))
    }
}
