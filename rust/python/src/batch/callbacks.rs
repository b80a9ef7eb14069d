//! A caller's constraints and processors, as the core calls them.

use numpy::PyArray1;
use pyo3::intern;
use pyo3::prelude::*;
use tokendraw_core::Result;
use tokendraw_core::batch::{Constraint, MaskBuffer, Processor};

use crate::arrays::rows::{HeldMask, one_row};
use crate::calls::{call, call_method};
use crate::convert;
use crate::errors::call_back;
use crate::references::{Borrowed, References};

/// A `tokendraw.ConstraintState`. Under one, a stop string always ends the request, and forced tokens follow
/// only the accepted text.
pub struct HostConstraint {
    /// A function that gives a new state.
    start: Borrowed,
    state: Borrowed,
}

impl HostConstraint {
    pub fn start(
        start: &Bound<PyAny>,
        references: &mut References,
    ) -> PyResult<Box<dyn Constraint>> {
        let state = call(start, ())?;
        let (start, state) = (references.hold(start), references.hold(&state));
        Ok(Box::new(Self { start, state }))
    }
}

impl Constraint for HostConstraint {
    fn mask(&mut self, ahead: &[u32]) -> Result<Option<MaskBuffer>> {
        call_back(|py| {
            let mask = call_method(&self.state.get(py)?, intern!(py, "mask"), (ahead,))?;
            (!mask.is_none()).then(|| HeldMask::buffer(&one_row("mask", &mask)?)).transpose()
        })
    }

    fn forced(&mut self, ahead: &[u32]) -> Result<Vec<u32>> {
        call_back(|py| {
            let tokens = call_method(&self.state.get(py)?, intern!(py, "forced"), ())?;
            let tokens = convert::ids("the forced tokens", &tokens)?;
            Ok(tokens.strip_prefix(ahead).unwrap_or_default().into())
        })
    }

    fn accept(&mut self, tokens: &[u32]) -> Result<()> {
        call_back(|py| {
            call_method(&self.state.get(py)?, intern!(py, "accept"), (tokens,)).map(drop)
        })
    }

    fn restart(&mut self) -> Result<()> {
        call_back(|py| call(&self.start.get(py)?, ()).map(|state| self.state.set(state)))
    }
}

pub struct HostProcessor {
    function: Borrowed,
    /// What errors call its result.
    result: String,
}

impl HostProcessor {
    pub fn boxed(place: usize, function: Borrowed) -> Box<dyn Processor> {
        Box::new(Self { function, result: format!("the result of processor {place}") })
    }
}

impl Processor for HostProcessor {
    fn process(&self, tokens: &[u32], logits: Vec<f32>) -> Result<Vec<f32>> {
        call_back(|py| {
            let tokens = PyArray1::from_slice(py, bytemuck::cast_slice::<u32, i32>(tokens));
            let result = call(&self.function.get(py)?, (tokens, PyArray1::from_vec(py, logits)))?;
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
