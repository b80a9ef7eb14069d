//! What a host sees of a batch: a step, and the step's outputs.

use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyType};
use pyo3::{PyTraverseError, PyVisit};
use tokendraw_core::batch as core;
use tokendraw_core::shared::Shared;
use tokendraw_core::text::Message;

use super::handle::{BatchId, Request};
use crate::errors::to_python;
use crate::sampling::reports::Logprobs;
use crate::tools::tool_calls;

/// What one forward pass must do. Each list has an entry for each of `requests`, and is read-only.
#[pyclass(frozen, module = "tokendraw")]
pub struct Step {
    pub batch: BatchId,
    /// `None` once it has been verified.
    pub inner: Shared<Option<core::Step>>,
    /// The requests, in the order of their rows.
    #[pyo3(get)]
    pub requests: Py<PyList>,
    /// How many tokens of its cache each request keeps. After a backtrack it is fewer than it holds.
    #[pyo3(get)]
    pub keep: Py<PyList>,
    /// The tokens to feed after those: the prompt at first, and then the last token.
    #[pyo3(get)]
    pub feed: Py<PyList>,
    /// The `Draft` to feed after them, which may be empty.
    #[pyo3(get)]
    pub drafts: Py<PyList>,
    /// How many rows of logits the step needs: one for each request, and one for each node.
    #[pyo3(get)]
    pub rows: usize,
}

#[pymethods]
impl Step {
    fn __repr__(&self, py: Python) -> String {
        format!("<Step of {} requests and {} rows>", self.requests.bind(py).len(), self.rows)
    }
}

/// A list that refuses every change, since `verify` would not see one.
pub fn read_only<'py, T: IntoPyObject<'py>>(
    py: Python<'py>,
    items: impl IntoIterator<Item = T>,
) -> PyResult<Py<PyList>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let class = CLASS.import(py, "tokendraw._engine.read_only", "ReadOnlyList")?;
    Ok(class.call1((PyList::new(py, items)?,))?.cast_into()?.unbind())
}

/// What one step gave one request.
#[pyclass(frozen, module = "tokendraw")]
pub struct Output {
    /// The request, as `Batch.add` returned it.
    #[pyo3(get)]
    request: Py<Request>,
    /// The draft nodes that were accepted, which the host's cache should keep.
    #[pyo3(get)]
    path: Vec<usize>,
    /// The new tokens. Those of `path` come first, unless banned strings hold tokens back.
    #[pyo3(get)]
    tokens: Vec<u32>,
    /// The text that may now be shown. It can lag behind the tokens.
    #[pyo3(get)]
    text: String,
    /// A report for each token if they were asked for, and else empty.
    #[pyo3(get)]
    logprobs: Vec<Logprobs>,
    /// None while the request goes on, and then "stop", "tool_calls", "length", "repetition" or "error".
    #[pyo3(get)]
    finish_reason: Option<&'static str>,
    /// The stop string that ended the text, if one did.
    #[pyo3(get)]
    stop_string: Option<String>,
    /// The exception, if the reason is "error".
    #[pyo3(get)]
    error: Option<Py<PyBaseException>>,
    /// `None` where the content is the whole text.
    message: Option<Message>,
}

impl Output {
    pub fn new(py: Python, request: Py<Request>, output: core::Output) -> Self {
        let message = output.runs.iter().any(|run| run.message.is_some()).then(|| output.message());
        let core::Output {
            path, tokens, text, logprobs, finish_reason, stop_string, error, ..
        } = output;
        Self {
            request,
            path,
            tokens,
            text,
            logprobs: logprobs.into_iter().map(Into::into).collect(),
            finish_reason: finish_reason.map(core::FinishReason::name),
            stop_string,
            message,
            error: error.map(|error| to_python(error).into_value(py)),
        }
    }
}

#[pymethods]
impl Output {
    /// The new text of the thinking block.
    #[getter]
    fn reasoning(&self) -> &str {
        self.message.as_ref().map_or("", |message| &message.reasoning)
    }

    /// How many of the tokens were inside that block.
    #[getter]
    fn reasoning_tokens(&self) -> usize {
        self.message.as_ref().map_or(0, |message| message.reasoning_tokens)
    }

    /// The new text of the answer, without its tool calls.
    #[getter]
    fn content(&self) -> &str {
        self.message.as_ref().map_or(&self.text, |message| &message.content)
    }

    /// What is new of each tool call.
    #[getter]
    fn tool_calls<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        tool_calls(py, self.message.as_ref())
    }

    fn __repr__(&self) -> String {
        let reason = self.finish_reason.map_or(String::new(), |reason| format!(", {reason}"));
        format!(
            "<Output of request {}: {:?} {:?}{reason}>",
            self.request.get().id,
            self.tokens,
            self.text
        )
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.error)
    }
}
