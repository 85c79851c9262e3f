//! Kernel variants, and the functions loaded for them in each context.

use std::ffi::CString;
use std::marker::PhantomData;

use bytemuck::NoUninit;
use cudarc::driver::{result, sys};

use super::{Device, Mirror, parallel};
use crate::jit::{self, File, Source, Unit};
use crate::registry::Registry;
use crate::{Error, Result};

/// One variant of a kernel: a few bytes of plain data that decide its constants. Row counts and group sizes
/// are never among them.
pub trait Kernel: Copy + Eq + 'static {
    /// The kernel's one parameter. The kernel asserts that its own struct has `PARAMS_BYTES`.
    type Params: NoUninit + Mirror;

    /// Whether a release build fails if it spills registers or serialises wgmma.
    const TUNED: bool = false;

    /// The source, and the variants of it that are loaded.
    fn program() -> &'static Program<Self>;

    /// The macros that specialise the source.
    fn constants(&self) -> Vec<(&'static str, String)>;

    /// The shape of its blocks. The source sees it as `THREADS`, `SHARED_BYTES` and `CLUSTER`.
    fn block(&self) -> Block;

    /// Whether `cargo xtask build-kernels` builds this variant when it is not told which.
    fn is_default(&self) -> bool {
        true
    }

    /// What the compiler takes.
    fn unit(&self) -> Unit {
        let Block { threads, shared_bytes, cluster } = self.block();
        let mut constants = self.constants();
        constants.extend(crate::constants!(
            THREADS = threads,
            SHARED_BYTES = shared_bytes,
            CLUSTER = cluster,
            PARAMS_BYTES = size_of::<Self::Params>()
        ));
        Unit { source: Self::program().source, constants, tuned: Self::TUNED, fields: Self::Params::fields }
    }
}

/// Writes the list that [`Kernel::constants`] returns as `NAME = value, ...`.
#[doc(hidden)]
#[macro_export]
macro_rules! constants {
    ($($name:ident = $value:expr),* $(,)?) => { vec![$((stringify!($name), $value.to_string())),*] };
}

/// The resources of one thread block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Its threads.
    pub threads: u32,
    /// Its dynamic shared memory, which may be more than the default limit of 48 KiB.
    pub shared_bytes: u32,
    /// The blocks in its cluster.
    pub cluster: u32,
}

impl Block {
    /// A block with no dynamic shared memory and no cluster.
    pub const fn of(threads: u32) -> Self {
        Self { threads, shared_bytes: 0, cluster: 1 }
    }
}

/// A kernel's source, and its loaded variants by context. Each kernel has one, in a `static`.
pub struct Program<K> {
    source: Source,
    loaded: Registry<(u64, K), Handle>,
}

#[derive(Clone, Copy, Debug)]
struct Handle(sys::CUfunction);

// SAFETY: the driver allows a function to be launched from any thread.
unsafe impl Send for Handle {}
// SAFETY: as above, and from several at once.
unsafe impl Sync for Handle {}

/// A variant that is loaded in the context of a [`Call`](super::Call).
#[derive(Clone, Copy, Debug)]
pub struct Function<K> {
    pub(super) handle: sys::CUfunction,
    pub(super) block: Block,
    kernel: PhantomData<K>,
}

impl<K> Function<K> {
    /// Launches it in clusters of `blocks`. Its source must not declare another size.
    pub fn in_clusters_of(self, blocks: u32) -> Self {
        Self { block: Block { cluster: blocks, ..self.block }, ..self }
    }
}

impl<K: Kernel> Program<K> {
    /// The kernel in `file`, which may include `headers` and the common ones.
    pub const fn new(file: File, headers: &'static [File]) -> Self {
        Self { source: Source { file, headers }, loaded: Registry::new() }
    }

    /// `context` is the id of the current context. Ids are never reused, so a module can simply live as long as
    /// its context does.
    pub(super) fn function(&self, kernel: K, context: u64, device: &Device) -> Result<Function<K>> {
        let block = kernel.block();
        // Launches are off while variants are listed, so nothing uses this handle.
        if parallel::is_listed(|| kernel.unit(), device.arch) {
            return Ok(Function { handle: std::ptr::null_mut(), block, kernel: PhantomData });
        }
        let handle = self.loaded.get_or_make((context, kernel), || load(&kernel.unit(), device, block))?;
        Ok(Function { handle: handle.0, block, kernel: PhantomData })
    }
}

fn load(unit: &Unit, device: &Device, block: Block) -> Result<Handle> {
    use sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as SHARED_LIMIT;

    if block.shared_bytes as usize > device.shared_bytes {
        let (needed, limit) = (block.shared_bytes, device.shared_bytes);
        return Err(Error::Unsupported(format!(
            "{unit} needs {needed} bytes of shared memory, but this GPU gives a block {limit}"
        )));
    }
    let code = jit::code(unit, device.arch)?;
    let name = CString::new(unit.source.entry())
        .map_err(|error| Error::Compile { kernel: unit.to_string(), log: error.to_string() })?;
    // SAFETY: the code is the compiler's whole output, and the module is never unloaded.
    unsafe {
        let function = result::module::get_function(result::module::load_data(code.as_ptr().cast())?, name)?;
        result::function::set_function_attribute(function, SHARED_LIMIT, block.shared_bytes as i32)?;
        Ok(Handle(function))
    }
}
