//! The one way from the core's errors to Python's.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::exceptions::{PyException, PyOSError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use tokendraw_core::{Error, Result};

pyo3::create_exception!(
    tokendraw,
    LogitsError,
    PyValueError,
    "NaN or +inf in a row, or no token left to draw. In a batch, `rows` names the bad rows."
);

/// Calls into the core. A panic is a bug of ours, and becomes an error that the host can catch.
#[inline]
pub fn run<T>(work: impl FnOnce() -> Result<T>) -> PyResult<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))
        .map_err(to_python)
}

/// Like `run`, and releases the GIL for long work. Taking it back can cost milliseconds.
pub fn run_long<T: Send>(
    py: Python,
    is_long: bool,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    if is_long { py.detach(|| run(work)) } else { run(work) }
}

/// Taking in more tokens than this is long work.
pub const MANY_TOKENS: usize = 1 << 14;

/// Carries a Python error through the core and back.
pub fn from_python(error: PyErr) -> Error {
    Error::Callback(Box::new(error))
}

/// The same, but what is no `Exception`, such as Ctrl-C, is no fault of one request's.
pub fn from_callback(error: PyErr) -> Error {
    let is_ordinary = Python::attach(|py| error.is_instance_of::<PyException>(py));
    if is_ordinary { from_python(error) } else { Error::Interrupt(Box::new(error)) }
}

/// Calls into Python from the core, on any thread.
pub fn call_back<T>(call: impl FnOnce(Python) -> PyResult<T>) -> Result<T> {
    Python::attach(call).map_err(from_callback)
}

pub fn to_python(error: Error) -> PyErr {
    /// The same on every system that Python runs on.
    const EINVAL: i32 = 22;
    let message = error.to_string();
    match error {
        Error::Logits(_) => LogitsError::new_err(message),
        Error::Bug(_) => PyRuntimeError::new_err(message),
        Error::Callback(inner) | Error::Interrupt(inner) => {
            inner.downcast().map_or_else(|_| PyRuntimeError::new_err(message), |error| *error)
        }
        Error::Io { path, source } => match source.raw_os_error() {
            Some(code) if cfg!(unix) => {
                PyOSError::new_err((code, source.kind().to_string(), path.into_os_string()))
            }
            None if source.kind() == std::io::ErrorKind::InvalidInput => {
                PyOSError::new_err((EINVAL, source.to_string(), path.into_os_string()))
            }
            _ => std::io::Error::new(source.kind(), message).into(),
        },
        Error::Batch { rows, first } => {
            let error = match *first {
                Error::Logits(_) => LogitsError::new_err(message),
                _ => PyValueError::new_err(message),
            };
            Python::attach(|py| error.value(py).setattr("rows", rows)).err().unwrap_or(error)
        }
        _ => PyValueError::new_err(message),
    }
}

pub fn wrong_type(name: &str, expected: &str, got: &Bound<PyAny>) -> PyErr {
    let kind =
        got.get_type().name().map_or_else(|_| "another type".into(), |name| name.to_string());
    PyTypeError::new_err(format!("{name} must be {expected}, got {kind}"))
}

/// Returns a `ValueError` with the formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(pyo3::exceptions::PyValueError::new_err(format!($($message)+)));
        }
    };
}
pub(crate) use require;
