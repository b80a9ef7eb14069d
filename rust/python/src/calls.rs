//! Calling Python code from Rust, in a way that survives the interpreter's exit.
//!
//! Before 3.14, Python ends a daemon thread that wants the GIL during shutdown with `pthread_exit`. That
//! unwinds the stack, and aborts the process when it meets Rust's frames. These calls catch the unwinding
//! first and park the thread for good, which is what later Pythons do themselves.

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

struct ParkOnUnwind;

impl Drop for ParkOnUnwind {
    fn drop(&mut self) {
        loop {
            std::thread::park();
        }
    }
}

pub fn call_with<'py>(
    function: &Bound<'py, PyAny>,
    arguments: impl IntoPyObject<'py, Output = Bound<'py, PyTuple>, Error: Into<PyErr>>,
    keywords: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    type Plain = unsafe extern "C" fn(*mut PyObject, *mut PyObject, *mut PyObject) -> *mut PyObject;
    type Unwinding =
        unsafe extern "C-unwind" fn(*mut PyObject, *mut PyObject, *mut PyObject) -> *mut PyObject;
    let py = function.py();
    let arguments = arguments.into_pyobject(py).map_err(Into::into)?;
    let keywords = keywords.map_or(std::ptr::null_mut(), Bound::as_ptr);
    // SAFETY: the two ABIs differ only in that the second may unwind, as this C function really can.
    // `black_box` keeps the optimiser from going back to the declaration that says otherwise.
    let call = unsafe {
        std::mem::transmute::<Plain, Unwinding>(std::hint::black_box(ffi::PyObject_Call))
    };
    let guard = ParkOnUnwind;
    // SAFETY: the thread is attached, and the three objects are alive and of the types that it takes.
    let result = unsafe { call(function.as_ptr(), arguments.as_ptr(), keywords) };
    std::mem::forget(guard);
    // SAFETY: `PyObject_Call` returns a new reference, or null with an error set.
    unsafe { Bound::from_owned_ptr_or_err(py, result) }
}

pub fn call<'py>(
    function: &Bound<'py, PyAny>,
    arguments: impl IntoPyObject<'py, Output = Bound<'py, PyTuple>, Error: Into<PyErr>>,
) -> PyResult<Bound<'py, PyAny>> {
    call_with(function, arguments, None)
}

pub fn call_method<'py>(
    object: &Bound<'py, PyAny>,
    name: impl IntoPyObject<'py, Target = PyString>,
    arguments: impl IntoPyObject<'py, Output = Bound<'py, PyTuple>, Error: Into<PyErr>>,
) -> PyResult<Bound<'py, PyAny>> {
    call(&object.getattr(name)?, arguments)
}
