//! A caller's constraints and processors, as the core calls them.

use numpy::PyArray1;
use pyo3::intern;
use pyo3::prelude::*;
use tokendraw_core::Result;
use tokendraw_core::batch::{Constraint, MaskBuffer, Processor};

use crate::arrays::rows::{HeldMask, one_row};
use crate::convert;
use crate::errors::call_back;

/// A `tokendraw.ConstraintState`. Only our own grammars have the two private methods.
pub struct HostConstraint {
    state: Py<PyAny>,
    /// Any other leaves its stop strings to do as they will.
    may_end_before: Option<Py<PyAny>>,
    /// Any other knows only what follows the text that it has accepted.
    forced_after: Option<Py<PyAny>>,
}

impl HostConstraint {
    pub fn boxed(state: &Bound<PyAny>) -> Box<dyn Constraint> {
        let [may_end_before, forced_after] = ["_may_end_before", "_forced_after"]
            .map(|name| state.getattr(name).ok().map(Bound::unbind));
        Box::new(Self { state: state.clone().unbind(), may_end_before, forced_after })
    }
}

impl Constraint for HostConstraint {
    fn mask(&mut self, ahead: &[u32]) -> Result<Option<MaskBuffer>> {
        call_back(|py| {
            let mask = self.state.bind(py).call_method1(intern!(py, "mask"), (ahead,))?;
            (!mask.is_none()).then(|| HeldMask::buffer(&one_row("mask", &mask)?)).transpose()
        })
    }

    fn forced(&mut self, ahead: &[u32]) -> Result<Vec<u32>> {
        call_back(|py| {
            let ids = |tokens| convert::ids("the forced tokens", &tokens);
            if let Some(method) = &self.forced_after {
                return ids(method.bind(py).call1((ahead,))?);
            }
            let tokens = ids(self.state.bind(py).call_method0(intern!(py, "forced"))?)?;
            Ok(tokens.strip_prefix(ahead).unwrap_or_default().into())
        })
    }

    fn accept(&mut self, tokens: &[u32]) -> Result<()> {
        call_back(|py| self.state.call_method1(py, intern!(py, "accept"), (tokens,)).map(drop))
    }

    fn may_end_before(&mut self, ahead: &[u32], tail: &str) -> Result<bool> {
        let Some(method) = &self.may_end_before else { return Ok(true) };
        call_back(|py| method.call1(py, (ahead, tail))?.is_truthy(py))
    }
}

pub struct HostProcessor {
    function: Py<PyAny>,
    /// What errors call its result.
    result: String,
}

impl HostProcessor {
    pub fn boxed((place, function): (usize, Py<PyAny>)) -> Box<dyn Processor> {
        Box::new(Self { function, result: format!("the result of processor {place}") })
    }
}

impl Processor for HostProcessor {
    fn process(&self, tokens: &[u32], logits: Vec<f32>) -> Result<Vec<f32>> {
        call_back(|py| {
            let tokens = PyArray1::from_slice(py, bytemuck::cast_slice::<u32, i32>(tokens));
            let result = self.function.bind(py).call1((tokens, PyArray1::from_vec(py, logits)))?;
            let array = one_row(&self.result, &result)?;
            let row = array.logits().map_err(|error| {
                PyErr::from_type(
                    error.get_type(py),
                    format!("{}: {}", self.result, error.value(py)),
                )
            })?;
            Ok(row.to_vec())
        })
    }
}
