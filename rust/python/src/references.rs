//! The Python objects that a request in the core uses, kept where the garbage collector can see them.
//!
//! The core holds only a `Borrowed` for each. The one `References` that owns them belongs to the Python
//! object that stands for the request, so a cycle through a processor or a grammar is collected.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use tokendraw_core::shared::Shared;

#[derive(Clone)]
pub struct Borrowed(Shared<Option<Py<PyAny>>>);

impl Borrowed {
    pub fn get<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let object = self.0.lock().as_ref().map(|object| object.bind(py).clone());
        object.ok_or_else(|| PyRuntimeError::new_err("the request has been closed"))
    }

    pub fn set(&self, object: Bound<PyAny>) {
        // Dropping an object can run Python code, which must not find the lock held.
        let old = self.0.lock().as_mut().map(|old| std::mem::replace(old, object.clone().unbind()));
        drop(old);
    }
}

#[derive(Default)]
pub struct References(Vec<Borrowed>);

impl References {
    pub fn hold(&mut self, object: &Bound<PyAny>) -> Borrowed {
        let borrowed = Borrowed(Shared::new(Some(object.clone().unbind())));
        self.0.push(borrowed.clone());
        borrowed
    }

    pub fn append(&mut self, other: &mut Self) {
        self.0.append(&mut other.0);
    }

    pub fn traverse(&self, visit: &PyVisit) -> Result<(), PyTraverseError> {
        self.0.iter().try_for_each(|borrowed| visit.call(&*borrowed.0.lock()))
    }

    pub fn release(&self) {
        for borrowed in &self.0 {
            let object = borrowed.0.lock().take();
            drop(object);
        }
    }
}
