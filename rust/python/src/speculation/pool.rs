use std::path::PathBuf;

use pyo3::prelude::*;
use tokendraw_core::speculation::pool as core;
use tokendraw_core::speculation::salted::{Salted, Snapshot};

use crate::convert::{self, count, count_or, ids};
use crate::errors::run;
use crate::speculation::draft::Draft;

/// For each token, a sliding window of the phrases that may follow it. Threads can share one.
///
/// Its methods and counts are about the phrases of requests with no `cache_salt`.
#[pyclass(frozen, module = "tokendraw")]
pub struct CandidatePool(pub Salted<core::CandidatePool>);

#[pymethods]
impl CandidatePool {
    #[new]
    #[pyo3(signature = (vocab_size, window=None, phrase_length=None), text_signature = "(vocab_size, window=20, phrase_length=6)")]
    fn new(
        vocab_size: &Bound<PyAny>,
        window: Option<&Bound<PyAny>>,
        phrase_length: Option<&Bound<PyAny>>,
    ) -> PyResult<Self> {
        let (vocab_size, window) =
            (count("vocab_size", vocab_size)?, count_or("window", window, 20)?);
        let phrase_length = count_or("phrase_length", phrase_length, 6)?;
        Ok(Self(Salted::new(run(|| core::CandidatePool::new(vocab_size, window, phrase_length))?)))
    }

    /// Makes `phrase` the newest under `key`. A full window drops its oldest.
    fn insert(&self, key: &Bound<PyAny>, phrase: &Bound<PyAny>) -> PyResult<()> {
        let (key, phrase) = (convert::id("key", key)?, ids("phrase", phrase)?);
        run(|| self.0.unsalted.lock().insert(key, &phrase))
    }

    /// The phrases under `key`, the newest first.
    fn candidates(&self, key: &Bound<PyAny>) -> PyResult<Vec<Vec<u32>>> {
        let key = convert::id("key", key)?;
        run(|| Ok(self.0.unsalted.lock().candidates(key)?.map(Into::into).collect()))
    }

    /// Inserts every token of a text with the phrase that follows it.
    fn observe(&self, tokens: &Bound<PyAny>) -> PyResult<()> {
        let tokens = ids("tokens", tokens)?;
        run(|| self.0.unsalted.lock().observe(&tokens))
    }

    /// Saves the stretches of a rejected draft with which the target agreed.
    ///
    /// `draft_tokens` starts at the rejected token; `target_tokens` holds the target's best after each.
    fn harvest(&self, draft_tokens: &Bound<PyAny>, target_tokens: &Bound<PyAny>) -> PyResult<()> {
        let (draft, target) =
            (ids("draft_tokens", draft_tokens)?, ids("target_tokens", target_tokens)?);
        run(|| self.0.unsalted.lock().harvest(&draft, &target))
    }

    /// A draft that continues `history`, of which only the last `phrase_length` tokens are read.
    #[pyo3(signature = (history, max_nodes, tree=false))]
    fn propose(
        &self,
        history: &Bound<PyAny>,
        max_nodes: &Bound<PyAny>,
        tree: bool,
    ) -> PyResult<Draft> {
        let (history, max_nodes) = (ids("history", history)?, count("max_nodes", max_nodes)?);
        run(|| self.0.unsalted.lock().propose(&history, max_nodes, tree))
            .map(|tree| Draft(tree.into()))
    }

    /// Writes the pool to a file. If that fails, an old file stays whole.
    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        let snapshot = self.0.snapshot();
        py.detach(move || run(|| snapshot.save(&path)))
    }

    /// Reads a saved pool. A damaged file is a ValueError.
    #[staticmethod]
    fn load(py: Python, path: PathBuf) -> PyResult<Self> {
        Ok(Self(py.detach(|| run(|| Snapshot::load(&path)))?.into()))
    }

    /// Token ids are below this.
    #[getter]
    fn vocab_size(&self) -> usize {
        self.0.unsalted.lock().vocab_size()
    }

    /// The most phrases under one key.
    #[getter]
    fn window(&self) -> usize {
        self.0.unsalted.lock().window()
    }

    /// The tokens in a phrase.
    #[getter]
    fn phrase_length(&self) -> usize {
        self.0.unsalted.lock().phrase_length()
    }

    /// The most phrases in all: vocab_size * window.
    #[getter]
    fn capacity(&self) -> usize {
        self.vocab_size() * self.window()
    }

    /// How many keys have a phrase.
    #[getter]
    fn windows_used(&self) -> usize {
        self.0.unsalted.lock().occupancy().windows_used
    }

    /// How many keys have a full window.
    #[getter]
    fn windows_full(&self) -> usize {
        self.0.unsalted.lock().occupancy().windows_full
    }

    /// How many phrases there are.
    #[getter]
    fn phrase_count(&self) -> usize {
        self.0.unsalted.lock().occupancy().phrases
    }

    fn __repr__(&self) -> String {
        let core::Occupancy { windows_used, windows_full, phrases } =
            self.0.unsalted.lock().occupancy();
        format!(
            "<CandidatePool of {phrases} phrases in {windows_used} windows, {windows_full} of them full>"
        )
    }
}
