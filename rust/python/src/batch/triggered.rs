//! The state of a grammar that starts at a trigger. It is a `tokendraw.ConstraintState`.

use std::sync::Mutex;

use numpy::PyArray1;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use tokendraw_core::Result;
use tokendraw_core::batch::{Constraint, LazyConstraint, MaskBuffer, Trigger};

use super::callbacks::HostConstraint;
use crate::convert;
use crate::errors::run;
use crate::locks::exclusive;
use crate::references::References;
use crate::text::vocabulary::Vocabulary;

#[pyclass(frozen, module = "tokendraw._native")]
pub struct Triggered(Mutex<LazyConstraint<Trigger>>, References);

impl Triggered {
    fn call<T>(
        &self,
        name: &str,
        tokens: &Bound<PyAny>,
        work: impl FnOnce(&mut LazyConstraint<Trigger>, &[u32]) -> Result<T>,
    ) -> PyResult<T> {
        let (tokens, mut state) = (convert::ids(name, tokens)?, exclusive("grammar", &self.0)?);
        run(|| work(&mut state, &tokens))
    }
}

#[pymethods]
impl Triggered {
    #[new]
    fn new(
        start: &Bound<PyAny>,
        trigger: &str,
        vocabulary: &Vocabulary,
        vocab_size: usize,
    ) -> PyResult<Self> {
        let mut references = References::default();
        let inner = HostConstraint::start(start, &mut references)?;
        run(|| {
            let trigger = Trigger::new(vocabulary.inner.clone(), trigger)?;
            Ok(Self(LazyConstraint::new(trigger, inner, vocab_size).into(), references))
        })
    }

    fn mask<'py>(&self, ahead: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = ahead.py();
        Ok(self.call("ahead", ahead, Constraint::mask)?.map(|mask| match mask {
            MaskBuffer::Bits(words) => {
                PyArray1::<i32>::from_slice(py, bytemuck::cast_slice(&words)).into_any()
            }
            MaskBuffer::Bools(bytes) => {
                PyArray1::from_iter(py, bytes.iter().map(|&byte| byte != 0)).into_any()
            }
        }))
    }

    fn forced(&self) -> PyResult<Vec<u32>> {
        let mut state = exclusive("grammar", &self.0)?;
        run(|| state.forced(&[]))
    }

    fn accept(&self, tokens: &Bound<PyAny>) -> PyResult<()> {
        self.call("tokens", tokens, Constraint::accept)
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        self.1.traverse(&visit)
    }

    fn _forced_after(&self, ahead: &Bound<PyAny>) -> PyResult<Vec<u32>> {
        self.call("ahead", ahead, Constraint::forced)
    }

    fn _may_end_before(&self, ahead: &Bound<PyAny>, tail: &str) -> PyResult<bool> {
        self.call("ahead", ahead, |state, ahead| state.may_end_before(ahead, tail))
    }
}
