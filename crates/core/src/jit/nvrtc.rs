//! NVRTC, loaded at run time. cudarc's loader is not used: it panics when the library is missing, and looks
//! only for the CUDA version that it was built for.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr;

use libloading::Library;

use super::{Arch, Unit, path_in};
use crate::registry::Registry;
use crate::{Error, Result, Rule, driver_version};

type Program = *mut c_void;
type Strings = *const *const c_char;

/// The CUDA runtime compiler.
#[derive(Debug)]
pub struct Nvrtc {
    library: Library,
    _builtins: Option<Library>,
    path: PathBuf,
    version: (i32, i32),
}

/// What a compilation gives.
#[derive(Debug)]
pub struct Compiled {
    /// A cubin, or NUL-terminated PTX.
    pub code: Vec<u8>,
    /// The compiler's warnings, and the assembler's report of registers and spills.
    pub log: String,
}

/// Calls a function of the library with the given argument types, and yields its status.
macro_rules! call {
    ($library:expr, $name:expr, $($argument:expr => $type:ty),*) => {
        $library
            .get::<unsafe extern "C" fn($($type),*) -> c_int>($name)
            .map_err(|_| unusable(format!("the library has no {}", $name)))?($($argument),*)
    };
}

impl Nvrtc {
    /// The library that `FUSEWIRE_NVRTC` names, else the first one on the library path or in the CUDA toolkit.
    pub fn get() -> Result<&'static Self> {
        static LOADED: Registry<(), Nvrtc> = Registry::new();
        LOADED.get_or_make((), || {
            let paths = candidates();
            // SAFETY: NVIDIA's library is sound to load.
            let found =
                paths.iter().find_map(|path| Some((unsafe { Library::new(path) }.ok()?, path.clone())));
            let (library, path) = found.ok_or_else(|| unusable(format!("tried {paths:?}")))?;
            let (mut major, mut minor) = (0, 0);
            // SAFETY: the signature is that of nvrtc.h.
            unsafe { call!(library, "nvrtcVersion", &mut major => *mut c_int, &mut minor => *mut c_int) };
            // NVRTC opens this one by its bare name, which fails where its folder is not on the library path.
            let builtins = path.with_file_name(match cfg!(windows) {
                true => format!("nvrtc-builtins64_{major}{minor}.dll"),
                false => format!("libnvrtc-builtins.so.{major}.{minor}"),
            });
            // SAFETY: as above.
            let _builtins = unsafe { Library::new(builtins) }.ok();
            Ok(Self { library, _builtins, path, version: (major, minor) })
        })
    }

    /// The name or path that it was loaded by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its major and minor version.
    pub fn version(&self) -> (i32, i32) {
        self.version
    }

    /// Refuses an architecture that this version does not know.
    pub fn check_support(&self, arch: Arch) -> Result<()> {
        let mut count = 0;
        // SAFETY: the signatures are those of nvrtc.h, and the array has the length that was asked for.
        let known = unsafe {
            call!(self.library, "nvrtcGetNumSupportedArchs", &mut count => *mut c_int);
            let mut known: Vec<c_int> = vec![0; count as usize];
            call!(self.library, "nvrtcGetSupportedArchs", known.as_mut_ptr() => *mut c_int);
            known
        };
        if known.contains(&(arch.capability() as c_int)) {
            return Ok(());
        }
        let (major, minor) = self.version;
        Err(Error::Unsupported(format!(
            "NVRTC {major}.{minor} cannot compile for {arch}, only for {known:?}; name a newer one in \
             FUSEWIRE_NVRTC, or set FUSEWIRE_ARCH=compute_80 to run the portable kernels"
        )))
    }

    /// Compiles `unit`, past every cache.
    pub fn compile(&self, unit: &Unit, arch: Arch) -> Result<Compiled> {
        self.check_support(arch)?;
        let (file, headers) = (unit.source.file, unit.source.includes());
        let mut options = unit.options(arch);
        // Without this, NVRTC takes a generic lambda for a host function.
        options.push("--device-as-default-execution-space".into());
        // `--no-cache` is about the driver's own cache of NVRTC's output, which would hide the report.
        options.extend((self.version >= (12, 9)).then(|| "--no-cache".into()));
        options.extend((!arch.is_ptx()).then(|| "--ptxas-options=-v".into()));
        let options = CStrings::new(options.iter().map(String::as_str))?;
        let main = CStrings::new([file.text, file.path])?;
        let texts = CStrings::new(headers.iter().map(|header| header.text))?;
        let paths = CStrings::new(headers.iter().map(|header| header.path))?;

        let mut program: Program = ptr::null_mut();
        // SAFETY: the signatures are those of nvrtc.h, and the strings outlive the program. Given the null
        // program of a failed creation, the later calls return an error.
        let (status, log, code) = unsafe {
            call!(self.library, "nvrtcCreateProgram", &mut program => *mut Program,
                main.pointers[0] => *const c_char, main.pointers[1] => *const c_char, headers.len() as c_int => c_int,
                texts.pointers.as_ptr() => Strings, paths.pointers.as_ptr() => Strings);
            let status = call!(self.library, "nvrtcCompileProgram", program => Program,
                options.pointers.len() as c_int => c_int, options.pointers.as_ptr() => Strings);
            let log = self.output(program, "nvrtcGetProgramLog");
            let code = self.output(program, if arch.is_ptx() { "nvrtcGetPTX" } else { "nvrtcGetCUBIN" });
            call!(self.library, "nvrtcDestroyProgram", &mut program => *mut Program);
            (status, log?, code?)
        };
        let log = String::from_utf8_lossy(&log).replace('\0', "");
        if status != 0 || code.is_empty() {
            return Err(Error::Compile { kernel: unit.to_string(), log });
        }
        Ok(Compiled { code, log })
    }

    /// Reads an output through the pair of functions `<getter>Size` and `<getter>`.
    ///
    /// # Safety
    /// `program` must be alive or null.
    unsafe fn output(&self, program: Program, getter: &str) -> Result<Vec<u8>> {
        let (sizer, mut size) = (format!("{getter}Size"), 0);
        // SAFETY: every such pair has these signatures, and the buffer has the size that was asked for.
        unsafe {
            call!(self.library, sizer.as_str(), program => Program, &mut size => *mut usize);
            let mut bytes: Vec<u8> = vec![0; size];
            if size > 0 {
                call!(self.library, getter, program => Program, bytes.as_mut_ptr() => *mut u8);
            }
            Ok(bytes)
        }
    }
}

fn unusable(reason: String) -> Error {
    Error::NoCompiler(format!(
        "NVRTC could not be loaded ({reason}); install the CUDA toolkit or the nvidia-cuda-nvrtc wheel, \
         and put libnvrtc on the library path or name the file in FUSEWIRE_NVRTC"
    ))
}

fn candidates() -> Vec<PathBuf> {
    if let Some(path) = path_in("FUSEWIRE_NVRTC") {
        return vec![path];
    }
    // A driver cannot load the code of a later major version.
    let majors: &[u32] =
        if driver_version().is_ok_and(|version| version < 13000) { &[12] } else { &[13, 12] };
    let toolkit = ["CUDA_HOME", "CUDA_PATH"].into_iter().find_map(path_in);
    let toolkit = toolkit.unwrap_or_else(|| "/usr/local/cuda".into());
    // The wheels have `lib`, and on Windows CUDA 13 has `bin\x64`.
    let folders = if cfg!(windows) { [r"bin\x64", "bin"] } else { ["lib64", "lib"] };
    let paths = majors.iter().flat_map(|major| {
        let name =
            if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") };
        [PathBuf::from(&name)].into_iter().chain(folders.map(|folder| toolkit.join(folder).join(&name)))
    });
    paths.collect()
}

/// An array of C strings.
struct CStrings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let owners: Result<Vec<CString>, _> = texts.into_iter().map(CString::new).collect();
        let owners =
            owners.map_err(|error| Error::invalid("source", Rule::Value, format!("is not text: {error}")))?;
        Ok(Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners })
    }
}
