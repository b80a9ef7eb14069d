//! A request that has been checked, and has yet to join a batch. It is private to the package.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use tokendraw_core::Result;
use tokendraw_core::batch::{self as core, Constraint, MaskBuffer, Options};
use tokendraw_core::shared::Shared;

use crate::arrays::rows::{HeldMask, one_row};
use crate::convert::{self, Optional};
use crate::errors::{call_back, run};
use crate::sampling::reports;
use crate::sampling::sampler::Sampler;
use crate::text::detokenizer::{Detokenizer, StopStrings};

/// A `tokendraw.ConstraintState`.
struct HostConstraint {
    state: Py<PyAny>,
    /// Only our own grammars can tell. Any other leaves its stop strings to do as they will.
    may_end_before: Option<Py<PyAny>>,
}

impl Constraint for HostConstraint {
    fn mask(&mut self, ahead: &[u32]) -> Result<Option<MaskBuffer>> {
        call_back(|py| {
            let mask = self.state.bind(py).call_method1(intern!(py, "mask"), (ahead,))?;
            (!mask.is_none()).then(|| HeldMask::buffer(&one_row("mask", &mask)?)).transpose()
        })
    }

    fn forced(&mut self) -> Result<Vec<u32>> {
        call_back(|py| {
            convert::ids(
                "the forced tokens",
                &self.state.bind(py).call_method0(intern!(py, "forced"))?,
            )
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

#[pyclass(frozen, module = "tokendraw._native")]
pub struct NewRequest {
    request: Shared<Option<core::Request>>,
    #[pyo3(get)]
    seed: u64,
    #[pyo3(get)]
    prompt_tokens: usize,
    /// Whether it may get any token.
    #[pyo3(get)]
    has_room: bool,
}

impl NewRequest {
    pub fn take(&self) -> PyResult<core::Request> {
        self.request
            .lock()
            .take()
            .ok_or_else(|| PyValueError::new_err("this request was added before"))
    }
}

#[pymethods]
impl NewRequest {
    #[new]
    fn new(
        sampler: &Sampler,
        max_tokens: usize,
        detokenizer: Option<&Detokenizer>,
        stops: &StopStrings,
        constraint: Optional,
        logprobs: Optional,
        logprob_mode: &str,
        rule: &str,
        width: Optional,
    ) -> PyResult<Self> {
        let constraint = constraint.map(|state| {
            let may_end_before = state.getattr("_may_end_before").ok().map(Bound::unbind);
            Box::new(HostConstraint { state: state.clone().unbind(), may_end_before }) as _
        });
        let options = Options {
            max_tokens,
            detokenizer: detokenizer.map(|detokenizer| detokenizer.0.clone()),
            stops: stops.0.clone(),
            constraint,
            logprobs: reports::request(logprobs, logprob_mode)?,
            rule: run(|| rule.parse())?,
            width: width.map(|width| convert::count("width", width)).transpose()?,
        };
        let sampler = sampler.lock()?.clone();
        let request = run(|| core::Request::new(sampler, options))?;
        Ok(Self {
            seed: request.seed(),
            has_room: request.remaining() > 0,
            prompt_tokens: request.tokens().len(),
            request: Shared::new(Some(request)),
        })
    }
}
