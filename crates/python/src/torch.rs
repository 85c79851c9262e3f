//! All that is asked of PyTorch. It is asked through Python, so one wheel serves every release of it.

use std::fmt;

use fusewire_core::{DType, Rule};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use pyo3::{intern, types::PyTuple};

use crate::error::Result;

/// A `torch.Tensor` or a `torch.dtype`.
pub type Object<'py> = Bound<'py, PyAny>;

/// What a tensor holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    Float(DType),
    /// Bytes: a buffer, or codes for which PyTorch has no type in common use.
    U8,
    I32,
    I64,
}

/// The names in the `torch` module. The first for an element is the one that outputs get.
const ELEMENTS: &[(&str, Element)] = &[
    ("bfloat16", Element::Float(DType::BF16)),
    ("int64", Element::I64),
    ("uint8", Element::U8),
    ("int32", Element::I32),
    ("float32", Element::Float(DType::F32)),
    ("float16", Element::Float(DType::F16)),
    ("float8_e4m3fn", Element::Float(DType::E4M3)),
    ("float8_e5m2", Element::Float(DType::E5M2)),
    ("float8_e8m0fnu", Element::Float(DType::E8M0)),
    ("float4_e2m1fn_x2", Element::U8),
    ("int8", Element::U8),
];

impl Element {
    pub fn of(argument: &'static str, dtype: &Object<'_>) -> Result<Self> {
        let known = dtypes(dtype.py())?.iter().find(|(known, _)| known.is(dtype));
        let unknown = || {
            fusewire_core::Error::invalid(argument, Rule::DType, format!("is {dtype}, which no kernel takes"))
        };
        Ok(known.ok_or_else(unknown)?.1)
    }

    /// What holds elements of `dtype`.
    pub fn holding(dtype: DType) -> Self {
        if dtype == DType::E2M1 { Self::U8 } else { Self::Float(dtype) }
    }

    pub fn dtype(self, py: Python<'_>) -> Result<&Object<'_>> {
        let known = dtypes(py)?.iter().find(|(_, element)| *element == self);
        Ok(known.expect("only E2M1 has no dtype").0.bind(py))
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.bytes(1),
            Self::U8 => 1,
            Self::I32 => 4,
            Self::I64 => 8,
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(dtype) => write!(f, "{dtype}"),
            integer => write!(f, "{integer:?}"),
        }
    }
}

fn dtypes(py: Python<'_>) -> PyResult<&[(Py<PyAny>, Element)]> {
    static DTYPES: PyOnceLock<Vec<(Py<PyAny>, Element)>> = PyOnceLock::new();
    let look_up = || {
        let torch = py.import("torch")?;
        ELEMENTS.iter().map(|&(name, element)| Ok((torch.getattr(name)?.unbind(), element))).collect()
    };
    DTYPES.get_or_try_init::<_, PyErr>(py, look_up).map(Vec::as_slice)
}

/// Where a tensor lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Cpu,
    Cuda(usize),
}

impl Device {
    pub fn of(argument: &'static str, tensor: &Object<'_>) -> Result<Self> {
        let py = tensor.py();
        if tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            return Ok(Self::Cuda(tensor.call_method0(intern!(py, "get_device"))?.extract()?));
        }
        if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            return Ok(Self::Cpu);
        }
        let problem = format!("is on {}, but must be on a CUDA device or the CPU", tensor.getattr("device")?);
        Err(fusewire_core::Error::invalid(argument, Rule::Memory, problem).into())
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// The handle of a GPU's current stream on this thread.
pub fn current_stream(py: Python<'_>, ordinal: usize) -> PyResult<usize> {
    // Triton and Inductor launch through this too. `torch.cuda.current_stream` takes longer than a launch.
    static RAW_STREAM: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    RAW_STREAM.import(py, "torch._C", "_cuda_getCurrentRawStream")?.call1((ordinal,))?.extract()
}

/// A vector from PyTorch's allocator, on the device of `like`.
pub fn new_vector<'py>(like: &Object<'py>, element: Element, len: usize) -> Result<Object<'py>> {
    let (py, options) = (like.py(), PyDict::new(like.py()));
    options.set_item(intern!(py, "dtype"), element.dtype(py)?)?;
    Ok(like.call_method(intern!(py, "new_empty"), (len,), Some(&options))?)
}

/// The size and the stride of each dimension, from the last to the first.
pub fn dimensions(tensor: &Object<'_>) -> PyResult<Vec<(usize, usize)>> {
    let py = tensor.py();
    let sizes = tensor.getattr(intern!(py, "shape"))?.cast_into::<PyTuple>()?;
    let strides = tensor.call_method0(intern!(py, "stride"))?.cast_into::<PyTuple>()?;
    let pairs = sizes.iter_borrowed().rev().zip(strides.iter_borrowed().rev());
    pairs.map(|(size, stride)| Ok((size.extract()?, stride.extract()?))).collect()
}
