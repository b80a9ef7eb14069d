//! Many samplers in one call, with the GIL released.

use std::collections::HashSet;

use numpy::PyArray1;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tokendraw_core::limits::MAX_HISTORY;
use tokendraw_core::sampling::{self as core, LogprobRequest, OnError, Workers};

use crate::arrays::rows::Steps;
use crate::convert::{self, Optional};
use crate::errors::{require, run};
use crate::sampling::reports::{self, Logprobs};
use crate::sampling::sampler::Sampler;
use crate::sampling::verify::{HostRows, Job, Verified};

struct Batch<'py> {
    py: Python<'py>,
    samplers: Vec<Bound<'py, Sampler>>,
    workers: Workers,
    on_error: OnError,
}

impl<'py> Batch<'py> {
    fn new(value: &Bound<'py, PyAny>, threads: Optional, on_error: &str) -> PyResult<Self> {
        let mut seen = HashSet::new();
        let samplers =
            convert::each("samplers", "a sequence of Sampler", value, MAX_HISTORY, |item| {
                let sampler = convert::instance::<Sampler>("each of samplers", "a Sampler", item)?;
                require!(
                    seen.insert(item.as_ptr()),
                    "samplers must all differ, but the one in row {} came before",
                    seen.len()
                );
                Ok(sampler)
            })?;
        let threads = convert::count_or("threads", threads, 1)?;
        require!(threads > 0, "threads must be 1 or more, got 0");
        require!(
            ["raise", "skip"].contains(&on_error),
            "on_error must be \"raise\" or \"skip\", got {on_error:?}"
        );
        let on_error = if on_error == "skip" { OnError::Skip } else { OnError::Raise };
        // The pool is found under the GIL, so that no `os.fork` can copy its lock while it is held.
        Ok(Self { py: value.py(), samplers, workers: Workers::new(threads), on_error })
    }

    /// One value for each sampler, from a sequence of them or from None.
    fn per_sampler(
        &self,
        name: &str,
        value: Optional<'_, 'py>,
    ) -> PyResult<Vec<Option<Bound<'py, PyAny>>>> {
        let len = self.samplers.len();
        let Some(value) = value else { return Ok(vec![None; len]) };
        let items = convert::each(name, "a sequence", value, MAX_HISTORY, |item| {
            Ok((!item.is_none()).then(|| item.clone()))
        })?;
        require!(
            items.len() == len,
            "{name} must have one entry for each of the {len} samplers, got {}",
            items.len()
        );
        Ok(items)
    }

    /// The same, or one integer for all.
    fn counts(
        &self,
        name: &str,
        value: Optional<'_, 'py>,
    ) -> PyResult<Vec<Option<Bound<'py, PyAny>>>> {
        match value {
            Some(one) if one.len().is_err() => Ok(vec![Some(one.clone()); self.samplers.len()]),
            _ => self.per_sampler(name, value),
        }
    }

    fn run<T: Send>(
        &self,
        work: impl FnOnce(Workers, &mut [&mut core::Sampler], OnError) -> tokendraw_core::Result<T>
        + Send,
    ) -> PyResult<T> {
        let mut guards = self
            .samplers
            .iter()
            .map(|sampler| sampler.get().lock())
            .collect::<PyResult<Vec<_>>>()?;
        let mut samplers: Vec<_> = guards.iter_mut().map(|guard| &mut **guard).collect();
        let (workers, on_error) = (self.workers, self.on_error);
        self.py.detach(|| run(|| work(workers, &mut samplers, on_error)))
    }
}

/// Draws and commits one token for each sampler, from its row of `logits`. Returns an int64 array.
///
/// `masks` and `ids` have a row, or None, for each sampler. A bad row fails the call with no sampler
/// changed; with `on_error="skip"` it gives -1. With `logprobs` (how many of the likeliest tokens, for
/// all rows or for each) or `survivors` the result is a pair: the array, and a list of `Logprobs` or None.
#[pyfunction]
#[pyo3(signature = (samplers, logits, masks=None, ids=None, threads=None, on_error="raise", *, logprobs=None, mode="raw", logsumexp=None, survivors=false))]
#[pyo3(
    text_signature = "(samplers, logits, masks=None, ids=None, threads=1, on_error='raise', *, logprobs=None, mode='raw', logsumexp=None, survivors=False)"
)]
pub fn sample_batch<'py>(
    samplers: &Bound<'py, PyAny>,
    logits: &Bound<PyAny>,
    masks: Optional,
    ids: Optional,
    threads: Optional,
    on_error: &str,
    logprobs: Optional<'_, 'py>,
    mode: &str,
    logsumexp: Optional,
    survivors: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, batch) = (samplers.py(), Batch::new(samplers, threads, on_error)?);
    let steps =
        Steps::new(batch.samplers.len(), "one for each sampler", logits, masks, ids, logsumexp)?;
    let held =
        (0..batch.samplers.len()).map(|row| steps.get(py, row)).collect::<PyResult<Vec<_>>>()?;
    let mut rows = Vec::with_capacity(held.len());
    for ((step, top), &logsumexp) in
        held.iter().zip(batch.counts("logprobs", logprobs)?).zip(&steps.logsumexp)
    {
        let request = reports::request(top.as_ref(), mode, survivors)?
            .map(|request| LogprobRequest { logsumexp, ..request });
        rows.push((step.input()?, request));
    }
    let drawn =
        batch.run(|workers, samplers, on_error| workers.sample(samplers, rows, on_error))?;
    let tokens = PyArray1::from_iter(
        py,
        drawn.iter().map(|row| row.as_ref().map_or(-1, |row| i64::from(row.0))),
    );
    if logprobs.is_none() && !survivors {
        return Ok(tokens.into_any());
    }
    let reports: Vec<_> = drawn.into_iter().map(|row| row?.1.map(Logprobs::from)).collect();
    (tokens, reports).into_bound_py_any(py)
}

/// `Sampler.verify` for each sampler and its draft. Returns a list of `Verified`.
///
/// `logits`, `masks`, `ids` and `logsumexp` hold the rows of all drafts end to end; `masks` may instead
/// hold a function, or None, for each sampler. `draft_distributions` has an entry for each sampler, and
/// `max_tokens` and `logprobs` may. With `on_error="skip"` a bad draft gives None.
#[pyfunction]
#[pyo3(signature = (samplers, logits, drafts, draft_distributions=None, rule=None, max_tokens=None, masks=None, ids=None, threads=None, on_error="raise", *, logprobs=None, mode="raw", logsumexp=None, survivors=false))]
#[pyo3(
    text_signature = "(samplers, logits, drafts, draft_distributions=None, rule=None, max_tokens=None, masks=None, ids=None, threads=1, on_error='raise', *, logprobs=None, mode='raw', logsumexp=None, survivors=False)"
)]
pub fn verify_batch<'py>(
    samplers: &Bound<'py, PyAny>,
    logits: &Bound<PyAny>,
    drafts: &Bound<'py, PyAny>,
    draft_distributions: Optional<'_, 'py>,
    rule: Option<&str>,
    max_tokens: Optional<'_, 'py>,
    masks: Optional<'_, 'py>,
    ids: Optional,
    threads: Optional,
    on_error: &str,
    logprobs: Optional<'_, 'py>,
    mode: &str,
    logsumexp: Optional,
    survivors: bool,
) -> PyResult<Vec<Option<Verified>>> {
    let (py, batch) = (samplers.py(), Batch::new(samplers, threads, on_error)?);
    let distributions = batch.per_sampler("draft_distributions", draft_distributions)?;
    let (limits, tops) =
        (batch.counts("max_tokens", max_tokens)?, batch.counts("logprobs", logprobs)?);
    let mut jobs = Vec::new();
    for (row, draft) in batch.per_sampler("drafts", Some(drafts))?.into_iter().enumerate() {
        let draft = draft.unwrap_or_else(|| pyo3::types::PyTuple::empty(py).into_any());
        jobs.push(Job::new(
            &draft,
            distributions[row].as_ref(),
            rule,
            limits[row].as_ref(),
            tops[row].as_ref(),
            mode,
            survivors,
        )?);
    }
    let has_function = |masks: &&Bound<PyAny>| {
        !masks.hasattr("shape").unwrap_or(true)
            && masks.try_iter().is_ok_and(|items| items.flatten().any(|item| item.is_callable()))
    };
    let only_none = |masks: &&Bound<PyAny>| {
        masks.len().is_ok_and(|len| len == jobs.len())
            && masks.try_iter().is_ok_and(|items| items.flatten().all(|item| item.is_none()))
    };
    let functions = masks.filter(|masks| has_function(masks) || only_none(masks));
    let total = jobs.iter().map(Job::rows).sum();
    let steps = Steps::new(
        total,
        "one for each draft and one for each of its nodes",
        logits,
        masks.filter(|_| functions.is_none()),
        ids,
        logsumexp,
    )?;
    let (mut all_rows, mut first) = (Vec::new(), 0);
    for (job, make_mask) in jobs.iter().zip(batch.per_sampler("masks", functions)?) {
        let mut rows = HostRows::new(&steps, first, job.rows(), make_mask.as_ref());
        rows.prefetch(py)?;
        all_rows.push(rows);
        first += job.rows();
    }
    let (items, device) = (jobs.iter().zip(&mut all_rows).collect(), steps.device());
    let results = batch.run(|workers, samplers, on_error| {
        workers.run(samplers, device, items, on_error, |sampler, (job, rows)| {
            job.verify(sampler, rows)
        })
    })?;
    Ok(results.into_iter().map(|result| result.map(Into::into)).collect())
}
