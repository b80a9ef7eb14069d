//! The two ways in which Python objects guard their state.

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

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

/// Locks what threads share. Callers keep the GIL and run no Python code until they unlock, so no
/// `os.fork` can copy the lock while it is held.
pub fn shared<T>(state: &Mutex<T>) -> MutexGuard<'_, T> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}
