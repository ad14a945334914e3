//! opforge's errors and panics as Python's exceptions.

use std::panic::{AssertUnwindSafe, catch_unwind};

use opforge::Error;
use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::{create_exception, import_exception};

import_exception!(torch, OutOfMemoryError);
create_exception!(
    opforge,
    DeclarationError,
    PyValueError,
    "The text of an op has a mistake."
);
create_exception!(
    opforge,
    Fault,
    PyRuntimeError,
    "An op met an index, divisor or range in its data that it cannot use."
);
create_exception!(
    opforge._native,
    Unreadable,
    PyTypeError,
    "A tensor has no strided memory on the CPU or a GPU. The dispatcher may still make sense of it."
);

/// Lets `?` take both opforge's errors and Python's.
pub struct Failure(PyErr);

pub type Result<T> = std::result::Result<T, Failure>;

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        Self(match error {
            Error::Call { .. } | Error::Layout(_) => PyValueError::new_err(message),
            Error::Declaration(_) => DeclarationError::new_err(message),
            Error::Fault { .. } => Fault::new_err(message),
            Error::OutOfMemory { .. } => OutOfMemoryError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        })
    }
}

/// pyo3's own exception for a panic would pass `except Exception`, and so end most programs.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> PyResult<T> {
    let panic = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => return result.map_err(|failure| failure.0),
        Err(panic) => panic,
    };
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let cause = formatted.or(panic.downcast_ref::<&str>().copied());
    Err(PyRuntimeError::new_err(format!(
        "this is a bug in opforge: {}",
        cause.unwrap_or("a panic")
    )))
}

/// For the test of [`guarded`], since no input is known to cause a panic.
#[pyfunction]
pub fn provoke_panic(py: Python<'_>, message: &str) -> PyResult<()> {
    guarded(|| py.detach(|| panic!("{message}")))
}
