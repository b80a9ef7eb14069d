//! A Python backend, of either protocol, as the core's.

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit, intern};
use tokendraw_core::Result;
use tokendraw_core::engine::{Abilities, Backend, Feed, Runtime};
use tokendraw_core::limits::MAX_SEQUENCES;
use tokendraw_core::speculation::Logits;

use super::turns::{KvCache, Turn};
use crate::batch::logits::HostLogits;
use crate::calls::{call, call_method};
use crate::convert::{count, count_or};
use crate::errors::{call_back, require};

#[pyclass(frozen, module = "tokendraw._native")]
pub struct Model {
    backend: Py<PyAny>,
    /// The class of a feed, if the backend is driven as a `BatchBackend`.
    feed_type: Option<Py<PyAny>>,
    pub cache: Py<KvCache>,
    pub abilities: Abilities,
    has_weights_version: bool,
}

#[pymethods]
impl Model {
    #[new]
    fn new(
        backend: Bound<PyAny>,
        cache: Py<KvCache>,
        feed_type: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let limit = |name: &str| count_or(name, backend.getattr_opt(name)?.as_ref(), usize::MAX);
        let supports: String = backend.getattr("supports")?.extract()?;
        require!(
            ["tree", "chain", "append"].contains(&supports.as_str()),
            "a backend supports \"tree\", \"chain\" or \"append\", got {supports:?}"
        );
        let is_batched = feed_type.is_some();
        let ability =
            |name: &str, implied: bool| match backend.getattr_opt(name)?.filter(|_| is_batched) {
                Some(value) => value.is_truthy(),
                None => Ok(implied),
            };
        let sequences = if is_batched {
            count("max_sequences", &backend.getattr("max_sequences")?)?
        } else {
            1
        };
        require!(sequences > 0, "a backend's max_sequences must be 1 or more, got 0");
        let cache_tokens = if is_batched { limit("cache_tokens")? } else { usize::MAX };
        let abilities = Abilities {
            vocab_size: count("vocab_size", &backend.getattr("vocab_size")?)?,
            context_length: limit("context_length")?.min(cache_tokens),
            sequences: sequences.min(MAX_SEQUENCES),
            cache_tokens,
            can_branch: ability("can_branch", supports == "tree")?,
            can_roll_back: ability("can_roll_back", supports != "append")?,
        };
        let has_weights_version = backend.hasattr("weights_version")?;
        Ok(Self { backend: backend.unbind(), feed_type, cache, abilities, has_weights_version })
    }

    /// The longest text, by the context and by the cache.
    #[getter]
    fn longest_text(&self) -> usize {
        self.abilities.context_length
    }

    #[getter]
    fn can_roll_back(&self) -> bool {
        self.abilities.can_roll_back
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.backend)
    }
}

impl Model {
    pub fn runtime<'a>(&'a self, turn: &'a Turn) -> Runtime<'a> {
        Runtime { backend: self, abilities: self.abilities, cache: &turn.cache }
    }

    /// Waits for the backend, or until `is_served`. With one sequence, each change of user feeds a text
    /// again, so there the one that has it may keep it.
    pub fn turn(
        &self,
        py: Python,
        user: usize,
        is_served: impl Fn() -> bool,
    ) -> PyResult<Option<Turn<'_>>> {
        let turn = self.cache.get().turn(py, user, self.abilities.sequences > 1, is_served)?;
        if let Some(turn) = turn.as_ref().filter(|_| self.has_weights_version) {
            let getattr = py.import(intern!(py, "builtins"))?.getattr(intern!(py, "getattr"))?;
            let version = call(&getattr, (&self.backend, intern!(py, "weights_version")))?;
            self.cache.get().forget_unless_for(turn, version)?;
        }
        Ok(turn)
    }
}

impl Backend for Model {
    fn forward(&self, feeds: &[Feed]) -> Result<Box<dyn Logits>> {
        call_back(|py| {
            let backend = self.backend.bind(py);
            let rows = match (&self.feed_type, &feeds[0]) {
                (Some(feed_type), _) => {
                    let feed = |feed: &Feed| {
                        let fields = (feed.sequence, &feed.tokens, &feed.parents, &feed.wanted);
                        call(feed_type.bind(py), fields)
                    };
                    let feeds = feeds.iter().map(feed).collect::<PyResult<Vec<_>>>()?;
                    call_method(backend, intern!(py, "forward_batch"), (feeds,))?
                }
                (None, feed) => call_method(
                    backend,
                    intern!(py, "forward"),
                    (&feed.tokens, &feed.parents, &feed.wanted),
                )?,
            };
            // What stands for no rows is the backend's own affair.
            let is_empty = feeds.iter().all(|feed| feed.wanted.is_empty());
            Ok(if is_empty {
                Box::new(Vec::new()) as Box<dyn Logits>
            } else {
                Box::new(HostLogits::new(&rows, 1)?)
            })
        })
    }

    fn keep(&self, sequence: usize, path: &[usize], length: usize) -> Result<usize> {
        call_back(|py| match self.feed_type {
            Some(_) => count(
                "the result of keep_path",
                &call_method(self.backend.bind(py), intern!(py, "keep_path"), (sequence, path))?,
            ),
            None => {
                call_method(self.backend.bind(py), intern!(py, "keep"), (path,)).map(|_| length)
            }
        })
    }

    fn truncate(&self, sequence: usize, length: usize) -> Result<usize> {
        call_back(|py| {
            if self.feed_type.is_some() {
                let reached =
                    call_method(self.backend.bind(py), "truncate_sequence", (sequence, length))?;
                return count("the result of truncate_sequence", &reached);
            }
            let length = if self.abilities.can_roll_back { length } else { 0 };
            call_method(self.backend.bind(py), "truncate", (length,)).map(|_| length)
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
