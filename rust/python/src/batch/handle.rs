//! What a host holds of a request in its batch.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;
use tokendraw_core::batch::{self as core, Counts};
use tokendraw_core::shared::Shared;
use tokendraw_core::speculation::Source;

/// Stands for one batch, so that another's request or step is refused.
pub type BatchId = Shared<()>;

/// Names one request of a `Batch`. It can be a key of a dict.
#[pyclass(frozen, weakref, module = "tokendraw")]
pub struct Request {
    pub batch: BatchId,
    pub id: u64,
    /// The seed in use, also when it came from the OS.
    #[pyo3(get)]
    seed: u64,
    /// Whether its output carries a watermark. A greedy one's does not.
    #[pyo3(get)]
    watermarked: bool,
    /// Weak, since the batch holds this.
    owner: Py<PyWeakrefReference>,
    prompt_tokens: usize,
    /// A copy of its tokens, which outlasts the request.
    record: Shared<(Vec<u32>, Counts)>,
}

impl Request {
    pub fn new(
        owner: Py<PyWeakrefReference>,
        batch: BatchId,
        id: u64,
        request: &core::Request,
    ) -> Self {
        let record = Shared::new((request.tokens().into(), request.counts()));
        let prompt_tokens = request.sampler().prompt_len();
        let watermarked = request.sampler().is_watermarked();
        Self { batch, id, seed: request.seed(), watermarked, owner, prompt_tokens, record }
    }

    /// `request` is `None` if the step has finished it.
    pub fn record_step(&self, output: &core::Output, request: Option<&core::Request>) {
        let (tokens, counts) = &mut *self.record.lock();
        // A banned string may have changed any token that had not been given out.
        tokens.truncate(self.prompt_tokens + counts.tokens);
        tokens.extend(
            request.map_or(&output.tokens[..], |request| &request.tokens()[tokens.len()..]),
        );
        *counts = output.counts;
    }
}

/// Sets the fields of a `tokendraw.Stats`, but for its steps.
pub fn show_counts(stats: &Bound<PyAny>, counts: &Counts) -> PyResult<()> {
    let py = stats.py();
    stats.setattr(intern!(py, "tokens"), counts.tokens)?;
    stats.setattr(intern!(py, "reasoning_tokens"), counts.reasoning_tokens)?;
    for (name, counts) in
        [(intern!(py, "drafted"), counts.drafted), (intern!(py, "accepted"), counts.accepted)]
    {
        for (source, count) in Source::NAMES.into_iter().zip(counts).filter(|entry| entry.1 > 0) {
            stats.getattr(name)?.set_item(source, count)?;
        }
    }
    Ok(())
}

#[pymethods]
impl Request {
    /// The prompt and every token drawn so far. A host's draft follows these.
    #[getter]
    fn tokens(&self) -> Vec<u32> {
        self.record.lock().0.clone()
    }

    /// Its counts so far, as a `Stats` with no times.
    #[getter]
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let counts = self.record.lock().1;
        let stats = py.import("tokendraw")?.call_method0("Stats")?;
        stats.setattr("steps", counts.steps)?;
        stats.setattr("prompt_tokens", self.prompt_tokens)?;
        show_counts(&stats, &counts).map(|()| stats)
    }

    /// A copy of its sampler, with its own noise, for a draft head to draw from. It applies no grammar.
    fn sampler<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let batch = self.owner.bind(py).upgrade();
        let sampler = batch.map(|batch| batch.call_method1("sampler", (self.id,))).transpose()?;
        let gone = "this request has finished or was cancelled, so it has no sampler";
        sampler.filter(|sampler| !sampler.is_none()).ok_or_else(|| PyValueError::new_err(gone))
    }

    fn __repr__(&self) -> String {
        format!("<Request {} with seed {}>", self.id, self.seed)
    }
}
