//! The arguments and the result of verifying one draft.

use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use tokendraw_core::Result;
use tokendraw_core::limits::MAX_DRAFT;
use tokendraw_core::sampling::{Input, LogprobRequest, Sampler};
use tokendraw_core::speculation::verify::{self as core, Rows, Rule, Verification};

use crate::arrays::rows::{HeldMask, Step, Steps, one_row};
use crate::calls::call;
use crate::convert;
use crate::errors::{from_python, require, run};
use crate::sampling::distribution::Distribution;
use crate::sampling::reports::{self, Logprobs};
use crate::speculation::draft::Draft;

/// What `verify` committed.
#[pyclass(frozen, eq, get_all, module = "tokendraw")]
#[derive(Debug, PartialEq)]
pub struct Verified {
    /// The accepted tokens and, unless the text ended first, one of the target's own.
    tokens: Vec<u32>,
    /// The accepted nodes, which the backend should keep.
    path: Vec<usize>,
    /// A report for each token if they were asked for, and else empty.
    logprobs: Vec<Logprobs>,
}

impl From<core::Verified> for Verified {
    fn from(core::Verified { tokens, path, logprobs }: core::Verified) -> Self {
        Self { tokens, path, logprobs: logprobs.into_iter().map(Into::into).collect() }
    }
}

#[pymethods]
impl Verified {
    fn __repr__(&self) -> String {
        format!("Verified(tokens={:?}, path={:?})", self.tokens, self.path)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let fields = (&self.tokens, &self.path, self.logprobs.clone());
        (py.get_type::<Self>().getattr("_restore")?, fields).into_pyobject(py)
    }

    /// Stored pickles name this method.
    #[classmethod]
    fn _restore(
        _class: &Bound<PyType>,
        tokens: Vec<u32>,
        path: Vec<usize>,
        logprobs: Vec<Logprobs>,
    ) -> Self {
        Self { tokens, path, logprobs }
    }
}

/// One draft, and how to judge it.
pub struct Job {
    draft: Py<Draft>,
    distributions: Vec<Py<Distribution>>,
    rule: Rule,
    max_tokens: usize,
    logprobs: Option<LogprobRequest>,
}

impl Job {
    pub fn new(
        draft: &Bound<PyAny>,
        distributions: Option<&Bound<PyAny>>,
        rule: Option<&str>,
        max_tokens: Option<&Bound<PyAny>>,
        logprobs: Option<&Bound<PyAny>>,
        mode: &str,
        survivors: bool,
    ) -> PyResult<Self> {
        const NAME: &str = "draft_distributions";
        let (draft, given) =
            (Draft::coerce(draft)?.unbind(), distributions.filter(|given| !given.is_none()));
        let rule =
            run(|| rule.unwrap_or(if given.is_some() { "rejection" } else { "match" }).parse())?;
        require!(
            rule == Rule::Match || given.is_some() || draft.get().tree.is_empty(),
            "the rules rejection and block need {NAME}"
        );
        let one = |item: &Bound<PyAny>| {
            Ok(convert::instance("each of draft_distributions", "a Distribution", item)?.unbind())
        };
        let distributions = given.map_or(Ok(Vec::new()), |given| {
            convert::each(NAME, "a sequence of Distribution", given, MAX_DRAFT, one)
        })?;
        // The core checks this too, but there a batch would take it for a row to skip.
        let nodes = draft.get().tree.len();
        require!(
            rule == Rule::Match || distributions.len() == nodes || !draft.get().tree.is_chain(),
            "{NAME} must have one entry for each of the {nodes} draft tokens, got {}",
            distributions.len()
        );
        Ok(Self {
            draft,
            distributions,
            rule,
            max_tokens: convert::count_or("max_tokens", max_tokens, usize::MAX)?,
            logprobs: reports::request(logprobs, mode, survivors)?,
        })
    }

    pub fn rows(&self) -> usize {
        self.draft.get().tree.len() + 1
    }

    pub fn verify(&self, sampler: &mut Sampler, rows: &mut HostRows) -> Result<core::Verified> {
        let distributions: Vec<_> =
            self.distributions.iter().map(|distribution| &distribution.get().0).collect();
        let Self { rule, max_tokens, logprobs, .. } = *self;
        core::verify(
            sampler,
            rows,
            Verification {
                draft: &self.draft.get().tree,
                rule,
                distributions: &distributions,
                max_tokens,
                logprobs,
            },
        )
    }
}

/// The rows of one draft. Each is fetched, and its mask made, once and only when it is reached.
pub struct HostRows<'a> {
    steps: &'a Steps,
    first: usize,
    held: Vec<Option<Step>>,
    make_mask: Option<Py<PyAny>>,
}

impl<'a> HostRows<'a> {
    pub fn new(
        steps: &'a Steps,
        first: usize,
        rows: usize,
        make_mask: Option<&Bound<PyAny>>,
    ) -> Self {
        Self {
            steps,
            first,
            held: (0..rows).map(|_| None).collect(),
            make_mask: make_mask.map(|function| function.clone().unbind()),
        }
    }

    /// Fetches all that it can now, so that a worker thread need not take the GIL.
    pub fn prefetch(&mut self, py: Python) -> PyResult<()> {
        for (row, held) in self.held.iter_mut().enumerate() {
            let step = self.steps.get(py, self.first + row)?;
            step.input()?;
            *held = self.make_mask.is_none().then_some(step);
        }
        Ok(())
    }

    fn fetch(&self, py: Python, row: usize, accepted: &[u32]) -> PyResult<Step> {
        let mut step = self.steps.get(py, self.first + row)?;
        if let Some(function) = &self.make_mask {
            let mask = call(function.bind(py), (accepted,))?;
            step.mask =
                (!mask.is_none()).then(|| HeldMask::copy(&one_row("mask", &mask)?)).transpose()?;
        }
        Ok(step)
    }
}

impl Rows for HostRows<'_> {
    fn input(&mut self, row: usize, accepted: &[u32]) -> Result<Input<'_>> {
        let step = match self.held[row].take() {
            Some(step) => step,
            None => Python::attach(|py| self.fetch(py, row, accepted)).map_err(from_python)?,
        };
        self.held[row].insert(step).input().map_err(from_python)
    }

    fn logsumexp(&self, row: usize) -> Option<f64> {
        self.steps.logsumexp[self.first + row]
    }
}
