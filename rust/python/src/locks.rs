//! How Python objects guard their state against threads.

use std::sync::{Mutex, MutexGuard, TryLockError};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tokendraw_core::shared::Detach;

/// Locks what serves one caller at a time. Waiting would hide a bug of the host's, or never end.
pub fn exclusive<'a, T>(what: &str, state: &'a Mutex<T>) -> PyResult<MutexGuard<'a, T>> {
    match state.try_lock() {
        Ok(guard) => Ok(guard),
        Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => Err(PyRuntimeError::new_err(format!(
            "this {what} is in use by another call: it serves one thread at a time"
        ))),
    }
}

/// Lets the core release the GIL.
pub const DETACH: Detach = Detach(|work| Python::attach(|py| py.detach(work)));
