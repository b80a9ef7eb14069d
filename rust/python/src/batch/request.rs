//! A request that has been checked, and has yet to join a batch. It is private to the package.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tokendraw_core::batch::{self as core, Options};
use tokendraw_core::shared::Shared;

use super::callbacks::{HostConstraint, HostProcessor};
use crate::convert::{self, Optional};
use crate::errors::run;
use crate::references::References;
use crate::sampling::reports;
use crate::sampling::sampler::Sampler;
use crate::text::detokenizer::{BannedStrings, Detokenizer, StopStrings};
use crate::text::vocabulary::Vocabulary;

/// The ways to spell a prompt's last token again. It serves one request.
#[pyclass(frozen, module = "tokendraw._native")]
pub struct Healing(Shared<Option<core::Healing>>);

#[pymethods]
impl Healing {
    /// None if the token has no other spelling.
    #[staticmethod]
    fn of(
        vocabulary: &Vocabulary,
        token: u32,
        specials: Vec<u32>,
        vocab_size: usize,
    ) -> PyResult<Option<Self>> {
        let healing =
            run(|| Ok(core::Healing::new(vocabulary.inner.clone(), token, specials, vocab_size)))?;
        Ok(healing.map(|healing| Self(Shared::new(Some(healing)))))
    }
}

#[pyclass(frozen, module = "tokendraw._native")]
pub struct NewRequest {
    request: Shared<Option<(core::Request, References)>>,
    #[pyo3(get)]
    seed: u64,
    #[pyo3(get)]
    prompt_tokens: usize,
    /// Whether it may get any token.
    #[pyo3(get)]
    has_room: bool,
}

impl NewRequest {
    pub fn take(&self) -> PyResult<(core::Request, References)> {
        self.request
            .lock()
            .take()
            .ok_or_else(|| PyValueError::new_err("this request was added before"))
    }
}

#[pymethods]
impl NewRequest {
    /// Each of `constraints` is a function that gives a new state.
    #[new]
    #[pyo3(signature = (sampler, max_tokens, *, constraints, healing, detokenizer, stops, banned, processors, logprobs, logprob_mode, survivors, rule, width, cache_salt))]
    fn new(
        sampler: &Sampler,
        max_tokens: usize,
        constraints: Vec<Bound<PyAny>>,
        healing: Option<&Healing>,
        detokenizer: Option<&Bound<Detokenizer>>,
        stops: &StopStrings,
        banned: &BannedStrings,
        processors: Vec<Bound<PyAny>>,
        logprobs: Optional,
        logprob_mode: &str,
        survivors: bool,
        rule: &str,
        width: Optional,
        cache_salt: Optional,
    ) -> PyResult<Self> {
        let mut references = References::default();
        let start = |start| HostConstraint::start(start, &mut references);
        let constraints = constraints.iter().map(start).collect::<PyResult<_>>()?;
        let hold = |(place, function)| HostProcessor::boxed(place, references.hold(function));
        let processors = processors.iter().enumerate().map(hold).collect();
        let options = Options {
            max_tokens,
            detokenizer: detokenizer.map(|each| each.get().for_request(each.py(), &mut references)),
            stops: stops.0.clone(),
            banned: banned.0.clone(),
            constraints,
            processors,
            healing: healing.and_then(|healing| healing.0.lock().take()),
            logprobs: reports::request(logprobs, logprob_mode, survivors)?,
            rule: run(|| rule.parse())?,
            width: width.map(|width| convert::count("width", width)).transpose()?,
            salt: convert::salt(cache_salt)?,
        };
        let sampler = sampler.lock()?.clone();
        let request = run(|| core::Request::new(sampler, options))?;
        Ok(Self {
            seed: request.seed(),
            has_room: request.remaining() > 0,
            prompt_tokens: request.tokens().len(),
            request: Shared::new(Some((request, references))),
        })
    }
}
