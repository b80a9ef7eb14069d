//! A Python `BatchBackend` as the core's.

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit, intern};
use tokendraw_core::Result;
use tokendraw_core::engine::{Backend, Capabilities, Feed, Profile, Runtime};
use tokendraw_core::limits::MAX_SEQUENCES;
use tokendraw_core::speculation::Logits;

use super::lock::{ModelGuard, ModelLock};
use crate::batch::logits::HostLogits;
use crate::calls::{call, call_method};
use crate::convert::{count, count_or};
use crate::errors::{call_back, require};
use crate::speculation::config::{Timings, cost_source};

#[pyclass(frozen, module = "tokendraw._native")]
pub struct Model {
    backend: Py<PyAny>,
    feed_type: Py<PyAny>,
    pub lock: Py<ModelLock>,
    pub capabilities: Capabilities,
    timings: tokendraw_core::speculation::Timings,
    has_weights_version: bool,
}

#[pymethods]
impl Model {
    #[new]
    fn new(
        backend: Bound<PyAny>,
        lock: Py<ModelLock>,
        timings: &Timings,
        feed_type: Py<PyAny>,
    ) -> PyResult<Self> {
        let limit = |name: &str| count_or(name, backend.getattr_opt(name)?.as_ref(), usize::MAX);
        let supports: String = backend.getattr("supports")?.extract()?;
        require!(
            ["tree", "chain", "append"].contains(&supports.as_str()),
            "a backend supports \"tree\", \"chain\" or \"append\", got {supports:?}"
        );
        let ability = |name: &str, implied: bool| {
            backend.getattr_opt(name)?.map_or(Ok(implied), |value| value.is_truthy())
        };
        let sequences = count("max_sequences", &backend.getattr("max_sequences")?)?;
        require!(sequences > 0, "a backend's max_sequences must be 1 or more, got 0");
        let cache_tokens = limit("cache_tokens")?;
        let capabilities = Capabilities {
            vocab_size: count("vocab_size", &backend.getattr("vocab_size")?)?,
            context_length: limit("context_length")?.min(cache_tokens),
            sequences: sequences.min(MAX_SEQUENCES),
            cache_tokens,
            can_branch: ability("can_branch", supports == "tree")?,
            can_roll_back: ability("can_roll_back", supports != "append")?,
        };
        let has_weights_version = backend.hasattr("weights_version")?;
        let (backend, timings) = (backend.unbind(), timings.0.clone());
        Ok(Self { backend, feed_type, lock, capabilities, timings, has_weights_version })
    }

    /// The longest sequence, by the context and by the cache.
    #[getter]
    fn context_length(&self) -> usize {
        self.capabilities.context_length
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.backend)
    }
}

impl Model {
    pub fn profile(&self, py: Python) -> PyResult<Profile> {
        let backend = self.backend.bind(py);
        Ok(Profile {
            capabilities: self.capabilities,
            costs: cost_source(backend.getattr_opt("costs")?.as_ref())?,
            timings: self.timings.clone(),
            why_plain: backend
                .getattr_opt("_why_plain")?
                .and_then(|why| why.extract().ok())
                .filter(|why: &String| !why.is_empty()),
        })
    }

    pub fn runtime<'a>(&'a self, guard: &'a ModelGuard) -> Runtime<'a> {
        Runtime { backend: self, capabilities: self.capabilities, cache: &guard.cache }
    }

    /// Waits for the backend, or until `is_served`. With one sequence, each change of user feeds a text
    /// again, so there the one that has it may keep it.
    pub fn wait_for(
        &self,
        py: Python,
        user: usize,
        is_served: impl Fn() -> bool,
    ) -> PyResult<Option<ModelGuard<'_>>> {
        let guard =
            self.lock.get().wait_for(py, user, self.capabilities.sequences > 1, is_served)?;
        if let Some(guard) = guard.as_ref().filter(|_| self.has_weights_version) {
            let getattr = py.import(intern!(py, "builtins"))?.getattr(intern!(py, "getattr"))?;
            let version = call(&getattr, (&self.backend, intern!(py, "weights_version")))?;
            self.lock.get().forget_unless_for(guard, version)?;
        }
        Ok(guard)
    }
}

impl Backend for Model {
    fn forward(&self, feeds: &[Feed]) -> Result<Box<dyn Logits>> {
        call_back(|py| {
            let feed = |feed: &Feed| {
                let fields = (feed.sequence, &feed.tokens, &feed.parents, &feed.wanted);
                call(self.feed_type.bind(py), fields)
            };
            let given = feeds.iter().map(feed).collect::<PyResult<Vec<_>>>()?;
            let rows = call_method(self.backend.bind(py), intern!(py, "forward_batch"), (given,))?;
            // What stands for no rows is the backend's own affair.
            let is_empty = feeds.iter().all(|feed| feed.wanted.is_empty());
            Ok(if is_empty {
                Box::new(Vec::new()) as Box<dyn Logits>
            } else {
                Box::new(HostLogits::new(&rows, 1)?)
            })
        })
    }

    fn keep(&self, sequence: usize, path: &[usize], _length: usize) -> Result<usize> {
        call_back(|py| {
            let kept =
                call_method(self.backend.bind(py), intern!(py, "keep_path"), (sequence, path))?;
            count("the result of keep_path", &kept)
        })
    }

    fn truncate(&self, sequence: usize, length: usize) -> Result<usize> {
        call_back(|py| {
            let reached =
                call_method(self.backend.bind(py), "truncate_sequence", (sequence, length))?;
            count("the result of truncate_sequence", &reached)
        })
    }

    fn copy_prefix(&self, source: usize, target: usize, length: usize) -> Result<usize> {
        call_back(|py| {
            count(
                "the result of copy_prefix",
                &call_method(self.backend.bind(py), "copy_prefix", (source, target, length))?,
            )
        })
    }
}
