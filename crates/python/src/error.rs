//! The crates' errors as Python's exceptions.

use fusewire_core::Rule;
use pyo3::PyErr;
use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};

pub type Result<T> = std::result::Result<T, Error>;

/// An exception on its way to Python. It can be made without the GIL.
pub struct Error(PyErr);

impl From<fusewire_core::Error> for Error {
    fn from(error: fusewire_core::Error) -> Self {
        let message = error.to_string();
        Self(match error {
            fusewire_core::Error::Invalid { rule: Rule::DType, .. } => PyTypeError::new_err(message),
            fusewire_core::Error::Invalid { .. } => PyValueError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        })
    }
}

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        error.0
    }
}

/// The meaning of the option `argument`, which is one of the `names`.
pub fn named<T: Copy>(argument: &'static str, given: &str, names: &[(&str, T)]) -> fusewire_core::Result<T> {
    let found = names.iter().find(|(name, _)| *name == given);
    found.map(|&(_, meaning)| meaning).ok_or_else(|| {
        let names = Vec::from_iter(names.iter().map(|(name, _)| name));
        let problem = format!("is {given:?}, but must be one of {names:?}");
        fusewire_core::Error::invalid(argument, Rule::Value, problem)
    })
}
