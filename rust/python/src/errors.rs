//! The one way from the core's errors to Python's.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::exceptions::{
    PyBaseException, PyKeyboardInterrupt, PyOSError, PyRuntimeError, PyTypeError, PyValueError,
};
use pyo3::prelude::*;
use tokendraw_core::{Error, Result};

use crate::calls::call_method;

pyo3::create_exception!(
    tokendraw,
    LogitsError,
    PyValueError,
    "NaN or +inf in a row, or no token left to draw. In a batch, `rows` names the bad rows."
);

pyo3::create_exception!(
    tokendraw,
    DeadEndError,
    LogitsError,
    "A request's own grammar, bans or settings left it no way on. The model is not at fault."
);

pyo3::create_exception!(
    tokendraw,
    QueueFull,
    PyRuntimeError,
    "An engine already has `max_waiting` streams waiting. Nothing was added."
);

pyo3::create_exception!(
    tokendraw,
    RequestError,
    PyValueError,
    "A bad request body. `param` names the key, or is None if no one key is at fault."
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

/// A Python exception on its way through the core.
#[derive(Debug)]
struct Raised {
    exception: Py<PyBaseException>,
    message: String,
}

impl std::fmt::Display for Raised {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Raised {}

fn carried(error: PyErr) -> Box<Raised> {
    Python::attach(|py| Raised { message: error.to_string(), exception: error.into_value(py) })
        .into()
}

/// The Python exception that an error carries, if any.
pub fn raised(error: &Error) -> Option<&Py<PyBaseException>> {
    let (Error::Callback(inner) | Error::Interrupt(inner)) = error else { return None };
    inner.downcast_ref::<Raised>().map(|raised| &raised.exception)
}

/// Carries a Python error through the core and back.
pub fn from_python(error: PyErr) -> Error {
    Error::Callback(carried(error))
}

/// The same, but Ctrl-C and what a signal handler raises are no fault of one request's.
pub fn from_callback(error: PyErr) -> Error {
    let is_interrupt = Python::attach(|py| {
        let is_from_handler = || {
            let signals = py.import("tokendraw._signals")?;
            call_method(&signals, "is_from_handler", (error.traceback(py),))?.is_truthy()
        };
        // Only another signal can make that check fail.
        error.is_instance_of::<PyKeyboardInterrupt>(py) || is_from_handler().unwrap_or(true)
    });
    if is_interrupt { Error::Interrupt(carried(error)) } else { from_python(error) }
}

/// Calls into Python from the core, on any thread.
pub fn call_back<T>(call: impl FnOnce(Python) -> PyResult<T>) -> Result<T> {
    Python::attach(call).map_err(from_callback)
}

pub fn to_python(error: Error) -> PyErr {
    /// The same on every system that Python runs on.
    const EINVAL: i32 = 22;
    if let Some(exception) = raised(&error) {
        return Python::attach(|py| PyErr::from_value(exception.bind(py).clone().into_any()));
    }
    let message = error.to_string();
    match error {
        Error::Logits(_) => LogitsError::new_err(message),
        Error::Type(_) => PyTypeError::new_err(message),
        Error::Request { param, .. } => {
            let error = RequestError::new_err(message);
            Python::attach(|py| error.value(py).setattr("param", param)).err().unwrap_or(error)
        }
        Error::DeadEnd(_) => DeadEndError::new_err(message),
        Error::QueueFull(_) => QueueFull::new_err(message),
        Error::Bug(_) | Error::Callback(_) | Error::Interrupt(_) => {
            PyRuntimeError::new_err(message)
        }
        Error::Io { path, source } => match source.raw_os_error() {
            Some(code) if cfg!(unix) => {
                PyOSError::new_err((code, source.kind().to_string(), path.into_os_string()))
            }
            // Python takes the errno, and so the subclass, from the Windows code in fourth place.
            Some(code) if cfg!(windows) => {
                PyOSError::new_err((0, source.kind().to_string(), path.into_os_string(), code))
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
