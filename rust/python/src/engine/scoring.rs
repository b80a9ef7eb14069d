//! Scoring, pass by pass.

use numpy::PyArray1;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use tokendraw_core::engine as core;

use super::model::Model;
use crate::convert::real;
use crate::errors::{run, run_long};
use crate::locks::DETACH;
use crate::sampling::reports::Logprobs;

#[pyclass(module = "tokendraw._native")]
pub struct Scoring {
    inner: core::Scoring,
    model: Py<Model>,
}

#[pymethods]
impl Scoring {
    #[new]
    fn new(
        py: Python,
        model: Py<Model>,
        pairs: Vec<(Vec<u32>, Vec<u32>)>,
        budget: usize,
        temperature: &Bound<PyAny>,
    ) -> PyResult<Self> {
        let (capabilities, temperature) =
            (model.get().capabilities, real("temperature", temperature)?);
        Ok(Self {
            inner: run_long(py, pairs.len() > 256, || {
                core::Scoring::new(&pairs, capabilities, budget, temperature)
            })?,
            model,
        })
    }

    /// Runs the next pass, and returns whether there was one.
    fn step(&mut self, py: Python) -> PyResult<bool> {
        let (user, model) = (std::ptr::from_ref(self).addr(), self.model.get());
        let Some(guard) = model.wait_for(py, user, || false)? else { return Ok(false) };
        run(|| self.inner.step(model.runtime(&guard), DETACH))
    }

    fn progress(&self) -> (usize, usize) {
        self.inner.scorer().progress()
    }

    fn scores(&self) -> Vec<(f64, bool)> {
        let sum = |logprobs: &[f64]| logprobs.iter().fold(0.0, |sum, logprob| sum + logprob);
        self.inner
            .scorer()
            .scores()
            .iter()
            .map(|score| (sum(&score.logprobs), score.is_greedy))
            .collect()
    }

    fn token_logprobs<'py>(&self, py: Python<'py>) -> Vec<Bound<'py, PyArray1<f64>>> {
        self.inner
            .scorer()
            .scores()
            .iter()
            .map(|score| PyArray1::from_slice(py, &score.logprobs))
            .collect()
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.model)
    }
}

#[pyclass(module = "tokendraw._native")]
pub struct PromptScoring {
    inner: core::PromptScoring,
    model: Py<Model>,
}

#[pymethods]
impl PromptScoring {
    #[new]
    fn new(
        model: Py<Model>,
        text: Vec<u32>,
        top: usize,
        window: Option<usize>,
        stride: Option<usize>,
        budget: usize,
    ) -> PyResult<Self> {
        let capabilities = model.get().capabilities;
        let inner =
            run(|| core::PromptScoring::new(text, capabilities, top, window, stride, budget))?;
        Ok(Self { inner, model })
    }

    /// Runs the next pass, and returns whether there was one.
    fn step(&mut self, py: Python) -> PyResult<bool> {
        let (user, model) = (std::ptr::from_ref(self).addr(), self.model.get());
        let Some(guard) = model.wait_for(py, user, || false)? else { return Ok(false) };
        run(|| self.inner.step(model.runtime(&guard), DETACH))
    }

    fn scored(&self) -> usize {
        self.inner.reports().len()
    }

    fn reports(&self) -> Vec<Logprobs> {
        self.inner.reports().iter().cloned().map(Into::into).collect()
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.model)
    }
}
