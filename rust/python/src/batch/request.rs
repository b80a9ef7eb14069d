//! Making a request from Python's arguments. All of it is private to the package.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyDict, PyString};
use tokendraw_core::Result;
use tokendraw_core::batch::{self as core, Constraint};
use tokendraw_core::request::{
    self, Callbacks, ConstraintContext, OwnOptions, Prompt, RequestOptions, StartConstraint,
};
use tokendraw_core::sampling::{Phrase, Settings};
use tokendraw_core::shared::Shared;

use super::callbacks::{HostConstraint, HostProcessor};
use crate::calls::call;
use crate::convert::{self, Optional};
use crate::errors::{call_back, run, run_long, wrong_type};
use crate::grammar::Grammar;
use crate::references::References;
use crate::sampling::reports;
use crate::sampling::sampler::Sampler;
use crate::sampling::settings::Plan;
use crate::sampling::watermark::Watermark;
use crate::text::detokenizer::patterns;
use crate::text::tokenizer::HostModel;
use crate::tools::{ToolFormat, Tools};

/// A request that has been checked, and has yet to join a batch.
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
    #[pyo3(get)]
    watermarked: bool,
}

impl NewRequest {
    fn make<'py>(
        model: &Bound<'py, PyAny>,
        host: &HostModel,
        constraints: Vec<Bound<'py, PyAny>>,
        processors: Vec<Bound<PyAny>>,
        build: impl FnOnce(Callbacks) -> Result<core::Request>,
    ) -> PyResult<Self> {
        let references = std::cell::RefCell::new(References::default());
        let hold =
            |(place, function)| HostProcessor::boxed(place, references.borrow_mut().hold(function));
        let unstarted = |constraint: Bound<'py, PyAny>| {
            let built_in = constraint.getattr_opt(intern!(model.py(), "_grammar"))?;
            Ok(match built_in.as_ref().and_then(|grammar| grammar.cast::<Grammar>().ok()) {
                Some(grammar) => Box::new(grammar.get().0.clone()) as Box<dyn StartConstraint>,
                None => Box::new(Unstarted { constraint, model, references: &references }),
            })
        };
        let callbacks = Callbacks {
            constraints: constraints.into_iter().map(unstarted).collect::<PyResult<_>>()?,
            processors: processors.iter().enumerate().map(hold).collect(),
        };
        let request = run(|| build(callbacks))?;
        let mut references = references.take();
        references.append(&mut host.take_references());
        Ok(Self {
            seed: request.seed(),
            watermarked: request.sampler().is_watermarked(),
            has_room: request.remaining() > 0,
            prompt_tokens: request.tokens().len(),
            request: Shared::new(Some((request, references))),
        })
    }

    pub fn take(&self) -> PyResult<(core::Request, References)> {
        self.request
            .lock()
            .take()
            .ok_or_else(|| PyValueError::new_err("this request was added before"))
    }
}

#[pymethods]
impl NewRequest {
    /// Gives up the request for its sampler, which shows these as its settings.
    fn take_sampler(&self, settings: Py<PyAny>) -> PyResult<Sampler> {
        Ok(Sampler::of(self.take()?.0.sampler().clone(), settings))
    }
}

/// A `tokendraw.Constraint`, with the model that its `start` takes.
struct Unstarted<'a, 'py> {
    constraint: Bound<'py, PyAny>,
    model: &'a Bound<'py, PyAny>,
    references: &'a std::cell::RefCell<References>,
}

impl StartConstraint for Unstarted<'_, '_> {
    fn start(&self, context: &ConstraintContext) -> Result<Box<dyn Constraint>> {
        call_back(|py| {
            let partial = py.import("functools")?.getattr("partial")?;
            let start = call(
                &partial,
                (self.constraint.getattr("start")?, self.model, context.end_tokens),
            )?;
            HostConstraint::start(&start, &mut self.references.borrow_mut())
        })
    }
}

/// The options that the requests of one call share.
#[pyclass(frozen, module = "tokendraw._native")]
pub struct RequestBuilder(request::RequestBuilder);

#[pymethods]
impl RequestBuilder {
    #[new]
    #[pyo3(signature = (stop=None, banned_strings=None, ignores_case=false, heal_prompt=false, logprobs=None, logprob_mode="raw", survivors=false, rule="match", width=None, cache_salt=None, tools=None, tool_format=None, watermark=None))]
    fn new(
        py: Python,
        stop: Optional,
        banned_strings: Optional,
        ignores_case: bool,
        heal_prompt: bool,
        logprobs: Optional,
        logprob_mode: &str,
        survivors: bool,
        rule: &str,
        width: Optional,
        cache_salt: Optional,
        tools: Option<&Tools>,
        tool_format: Option<&ToolFormat>,
        watermark: Optional,
    ) -> PyResult<Self> {
        let options = RequestOptions {
            stop: patterns("stop", stop)?,
            banned_strings: patterns("banned_strings", banned_strings)?,
            banned_strings_ignore_case: ignores_case,
            heal_prompt,
            logprobs: reports::request(logprobs, logprob_mode, survivors)?,
            rule: run(|| rule.parse())?,
            width: width.map(|width| convert::count("width", width)).transpose()?,
            tools: tools.and_then(|tools| tools.in_format(tool_format)),
            watermark: Watermark::of(watermark)?,
            ..RequestOptions::default()
        };
        let bytes: usize =
            options.stop.iter().chain(&options.banned_strings).map(String::len).sum();
        let mut builder = run_long(py, bytes > 1 << 14, || request::RequestBuilder::new(options))?;
        builder.salt = convert::salt(cache_salt)?;
        Ok(Self(builder))
    }

    /// `model` is a backend or stands for one, and `tables` are those of its tokenizer.
    fn build<'py>(
        &self,
        model: &Bound<'py, PyAny>,
        tables: &Bound<PyAny>,
        context_length: Option<usize>,
        has_text: bool,
        prompt: &Bound<PyAny>,
        settings: Optional,
        seed: Optional,
        max_tokens: &Bound<PyAny>,
        constraints: Vec<Bound<'py, PyAny>>,
        processors: Vec<Bound<PyAny>>,
        cache_salt: Optional,
        prediction: Optional,
        reasoning: bool,
        generation_prompt: Option<&str>,
    ) -> PyResult<NewRequest> {
        let host = HostModel::new(model, tables, context_length, has_text)?;
        let prompt = Prompt::Tokens(convert::ids("prompt", prompt)?);
        let plan = settings.map(Plan::of).transpose()?;
        let settings = plan.map_or_else(Settings::default, |plan| plan.settings().clone());
        let seed = seed.map(|seed| convert::word("seed", seed)).transpose()?;
        let salt = cache_salt.map_or(Ok(self.0.salt), |salt| convert::salt(Some(salt)))?;
        let max_tokens = convert::count("max_tokens", max_tokens)?;
        let prediction = prediction.map(read_prediction).transpose()?;
        let prediction = prediction.as_ref();
        let own = OwnOptions { seed, salt, max_tokens, reasoning, generation_prompt, prediction };
        NewRequest::make(model, &host, constraints, processors, |callbacks| {
            self.0.build(&host.info, prompt, settings, own, callbacks)
        })
    }
}

fn read_prediction(given: &Bound<PyAny>) -> PyResult<Phrase> {
    match given.cast::<PyString>() {
        Ok(text) => Ok(Phrase::Text(text.to_str()?.into())),
        Err(_) if given.len().is_err() || given.is_instance_of::<PyDict>() => {
            Err(wrong_type("prediction", "a text or token ids", given))
        }
        Err(_) => convert::ids("prediction", given).map(Phrase::Tokens),
    }
}

#[pyfunction]
pub fn restore_request<'py>(
    state: &Bound<PyAny>,
    model: &Bound<'py, PyAny>,
    tables: &Bound<PyAny>,
    context_length: Option<usize>,
    constraints: Vec<Bound<'py, PyAny>>,
    processors: Vec<Bound<PyAny>>,
    watermark: Optional,
) -> PyResult<NewRequest> {
    let watermark = Watermark::of(watermark)?;
    let bytes: PyBackedBytes =
        state.extract().map_err(|_| wrong_type("state", "bytes, as export returns", state))?;
    let host = HostModel::new(model, tables, context_length, true)?;
    NewRequest::make(model, &host, constraints, processors, |callbacks| {
        core::Request::restore(&bytes, &host.info, callbacks, watermark.as_ref())
    })
}

#[pyfunction]
pub fn check_prompt_length(length: usize, longest: Option<usize>) -> PyResult<()> {
    run(|| request::check_prompt_length(length, longest.unwrap_or(usize::MAX)))
}
