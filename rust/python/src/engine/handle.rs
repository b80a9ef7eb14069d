//! A reader's end of one request. When it is dropped, the request is aborted.

use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{PyTraverseError, PyVisit, intern};
use tokendraw_core::batch::FinishReason;
use tokendraw_core::engine::{self as core, Chunk};

use crate::batch::handle::show_counts;
use crate::errors::{raised, to_python};
use crate::references::References;
use crate::sampling::reports::Logprobs;
use crate::tools::tool_calls;

#[pyclass(frozen, module = "tokendraw._native")]
pub struct RequestHandle {
    pub inner: core::RequestHandle,
    pub references: References,
}

#[pymethods]
impl RequestHandle {
    #[getter]
    fn id(&self) -> u64 {
        self.inner.id()
    }

    /// Whether there is a chunk or an error to take, or there will be no more.
    #[getter]
    fn has_output(&self) -> bool {
        self.inner.progress().has_output()
    }

    #[getter]
    fn is_finished(&self) -> bool {
        self.inner.progress().is_finished()
    }

    /// The fields of the next `tokendraw.Chunk`, if there is one.
    fn take<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyDict>>> {
        let Some(chunk) = self.inner.progress().chunks.pop_front() else { return Ok(None) };
        let Chunk { tokens, text, is_drafted, logprobs, finish_reason, message } = chunk;
        let (fields, message) = (PyDict::new(py), message.as_deref());
        fields.set_item(intern!(py, "tokens"), tokens)?;
        fields.set_item(intern!(py, "text"), &text)?;
        fields.set_item(intern!(py, "drafted"), is_drafted)?;
        fields.set_item(
            intern!(py, "logprobs"),
            Vec::from_iter(logprobs.into_iter().map(Logprobs::from)),
        )?;
        fields.set_item(intern!(py, "finish_reason"), finish_reason.map(FinishReason::name))?;
        fields
            .set_item(intern!(py, "reasoning"), message.map_or("", |message| &message.reasoning))?;
        fields
            .set_item(intern!(py, "content"), message.map_or(&text, |message| &message.content))?;
        fields.set_item(intern!(py, "tool_calls"), tool_calls(py, message)?)?;
        Ok(Some(fields))
    }

    /// The error that ended the request, once its chunks are all taken.
    fn take_error(&self, py: Python) -> Option<Py<PyBaseException>> {
        let mut progress = self.inner.progress();
        let is_next = progress.chunks.is_empty();
        let error = progress.error.take_if(|_| is_next);
        drop(progress);
        error.map(|error| to_python(error).into_value(py))
    }

    /// Ends the request, and drops what was not read.
    fn abort(&self) {
        self.inner.abort();
        self.references.release();
    }

    /// Brings a `tokendraw.Stats` up to date.
    fn update(&self, stats: &Bound<PyAny>) -> PyResult<()> {
        let (py, progress) = (stats.py(), self.inner.progress());
        let (now, reason) = (progress.stats, progress.reason.clone());
        drop(progress);
        stats.setattr(intern!(py, "steps"), now.steps)?;
        stats.setattr(intern!(py, "cached_tokens"), now.cached_tokens)?;
        stats.setattr(intern!(py, "seconds"), now.seconds)?;
        stats.setattr(intern!(py, "backend_seconds"), now.backend_seconds)?;
        stats.setattr(intern!(py, "draft_model_seconds"), now.draft_model_seconds)?;
        if reason.is_some() {
            stats.setattr(intern!(py, "reason"), reason)?;
        }
        show_counts(stats, &now.counts)
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(self.inner.progress().error.as_ref().and_then(raised))?;
        self.references.traverse(&visit)
    }
}
