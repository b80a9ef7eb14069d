//! Log-probabilities and explanations.

use numpy::PyArray1;
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use tokendraw_core::sampling::{self as core, LogprobRequest};

use crate::arrays::rows::Table;
use crate::convert;
use crate::errors::{run, run_long};

/// A token with its log-probability, and the likeliest tokens with theirs.
#[pyclass(frozen, eq, get_all, from_py_object, module = "tokendraw")]
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// The token that was drawn.
    token: u32,
    /// Its natural log-probability.
    logprob: f64,
    /// The likeliest tokens, best first. Those with no probability are left out.
    top_tokens: Vec<u32>,
    /// Their log-probabilities.
    top_logprobs: Vec<f64>,
    /// With `survivors=True`, the ids that it was drawn from, ascending. Else None.
    survivors: Option<Vec<u32>>,
}

impl From<core::Logprobs> for Logprobs {
    fn from(report: core::Logprobs) -> Self {
        let core::Logprobs { token, logprob, top_tokens, top_logprobs, survivors } = report;
        Self { token, logprob, top_tokens, top_logprobs, survivors }
    }
}

#[pymethods]
impl Logprobs {
    fn __repr__(&self) -> String {
        let Self { token, logprob, top_tokens, top_logprobs, survivors } = self;
        let survivors =
            survivors.as_ref().map_or(String::new(), |ids| format!(", {} survivors", ids.len()));
        format!(
            "Logprobs {{ token: {token}, logprob: {logprob:?}, top_tokens: {top_tokens:?}, \
             top_logprobs: {top_logprobs:?}{survivors} }}"
        )
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let fields =
            (self.token, self.logprob, &self.top_tokens, &self.top_logprobs, &self.survivors);
        (py.get_type::<Self>().getattr("_restore")?, fields).into_pyobject(py)
    }

    /// Stored pickles name this method. Older ones lack `survivors`.
    #[classmethod]
    #[pyo3(signature = (token, logprob, top_tokens, top_logprobs, survivors=None))]
    fn _restore(
        _class: &Bound<PyType>,
        token: u32,
        logprob: f64,
        top_tokens: Vec<u32>,
        top_logprobs: Vec<f64>,
        survivors: Option<Vec<u32>>,
    ) -> Self {
        Self { token, logprob, top_tokens, top_logprobs, survivors }
    }
}

/// What the arguments `logprobs`, `mode` and `survivors` ask for.
pub fn request(
    top: Option<&Bound<PyAny>>,
    mode: &str,
    survivors: bool,
) -> PyResult<Option<LogprobRequest>> {
    let mode = run(|| mode.parse())?;
    let top =
        top.filter(|top| !top.is_none()).map(|top| convert::count("logprobs", top)).transpose()?;
    let top = top.or(survivors.then_some(0));
    Ok(top.map(|top| LogprobRequest { survivors, ..LogprobRequest::new(top, mode) }))
}

/// The log-softmax of each row of `logits` at that row's entry of `tokens`, as a float64 array.
/// The logits are first divided by `temperature`.
#[pyfunction]
#[pyo3(signature = (logits, tokens, *, temperature=None), text_signature = "(logits, tokens, *, temperature=1.0)")]
pub fn logprobs<'py>(
    logits: &Bound<'py, PyAny>,
    tokens: &Bound<PyAny>,
    temperature: Option<&Bound<PyAny>>,
) -> PyResult<Bound<'py, PyArray1<f64>>> {
    let temperature = temperature.map_or(Ok(1.0), |given| convert::real("temperature", given))?;
    let (py, tokens) = (logits.py(), convert::ids("tokens", tokens)?);
    let table = Table::sized("logits", logits, tokens.len(), "one for each of tokens")?;
    let values = table.with_logits(py, |rows| {
        run_long(py, rows.len() > 1, || core::logprobs(rows, &tokens, temperature))
    })?;
    Ok(PyArray1::from_vec(py, values))
}

/// What is left after one stage.
#[pyclass(frozen, get_all, module = "tokendraw")]
#[derive(Debug)]
pub struct StageReport {
    /// "logits", "mask", "bans", a stage's name, "mirostat", "adaptive" or "reasoning".
    name: &'static str,
    /// How many tokens survive.
    tokens: usize,
    /// Their share of the model's own distribution.
    mass: f64,
}

#[pymethods]
impl StageReport {
    fn __repr__(&self) -> String {
        format!("{self:?}")
    }
}

/// What each stage did to one row. Printing it gives a table.
#[pyclass(frozen, module = "tokendraw")]
pub struct Explanation(pub core::Explanation);

#[pymethods]
impl Explanation {
    /// A report for the row itself, and then one for each stage that ran.
    #[getter]
    fn stages(&self) -> Vec<StageReport> {
        self.0
            .stages
            .iter()
            .map(|stage| StageReport { name: stage.name, tokens: stage.tokens, mass: stage.mass })
            .collect()
    }

    /// The stage that removed `token`: "logits" if it never had a finite one, None if it survives.
    fn removed_by(&self, token: &Bound<PyAny>) -> PyResult<Option<&'static str>> {
        Ok(self.0.removed_by(convert::id("token", token)?))
    }

    fn __repr__(&self) -> String {
        let line = |stage: &core::StageReport| {
            format!("\n{:<12}{:>9}{:>9.4}", stage.name, stage.tokens, stage.mass)
        };
        format!("{:<12}{:>9}{:>9}", "stage", "tokens", "mass")
            + &self.0.stages.iter().map(line).collect::<String>()
    }
}
