use std::path::PathBuf;
use std::sync::Mutex;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tokendraw_core::speculation::drafter::{self as core, Growth};
use tokendraw_core::speculation::pool;
use tokendraw_core::speculation::salted::{Salted, Snapshot, Store};
use tokendraw_core::{Result, Salt};

use crate::arrays::rows::Table;
use crate::convert::{self, count, count_or};
use crate::errors::{MANY_TOKENS, run, run_long};
use crate::locks::{DETACH, exclusive};
use crate::speculation::draft::Draft;
use crate::speculation::pool::CandidatePool;

/// Drafts with no model, from this request's text, earlier responses and the target's own rows.
///
/// Threads can share one. Past `max_bytes` the oldest text goes. A request drafts only from
/// responses of its own `cache_salt`.
#[pyclass(frozen, module = "tokendraw")]
pub struct Drafter(pub Salted<core::Drafter>);

#[pymethods]
impl Drafter {
    #[new]
    #[pyo3(signature = (vocab_size, max_bytes=None), text_signature = "(vocab_size, max_bytes=268435456)")]
    fn new(vocab_size: &Bound<PyAny>, max_bytes: Option<&Bound<PyAny>>) -> PyResult<Self> {
        let (vocab_size, max_bytes) = (
            count("vocab_size", vocab_size)?,
            count_or("max_bytes", max_bytes, core::Drafter::DEFAULT_BYTES)?,
        );
        Ok(Self(Salted::new(run(|| core::Drafter::new(vocab_size, max_bytes))?)))
    }

    /// Begins a request. A `pool` is one more source for its drafts.
    #[pyo3(signature = (prompt, *, pool=None, cache_salt=None))]
    fn start(
        this: Bound<Self>,
        prompt: &Bound<PyAny>,
        pool: Option<Py<CandidatePool>>,
        cache_salt: Option<&Bound<PyAny>>,
    ) -> PyResult<DraftRequest> {
        let (ids, salt) = (convert::ids("prompt", prompt)?, convert::salt(cache_salt)?);
        let empty = core::Request::new(&this.get().0.of(salt).lock());
        let request = run_long(this.py(), ids.len() > MANY_TOKENS / 4, || empty.with_prompt(&ids))?;
        Ok(DraftRequest { drafter: this.unbind(), pool, salt, inner: Some(request).into() })
    }

    /// Writes the drafter, and so the responses that it holds, to a file. An old file stays whole if that fails.
    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        let snapshot = self.0.snapshot();
        run_long(py, true, || snapshot.save(&path))
    }

    /// Reads a saved drafter. A damaged file is a ValueError.
    #[staticmethod]
    fn load(py: Python, path: PathBuf) -> PyResult<Self> {
        Ok(Self(run_long(py, true, || Snapshot::load(&path))?.into()))
    }

    /// Token ids are below this.
    #[getter]
    fn vocab_size(&self) -> usize {
        self.0.unsalted.lock().vocab_size()
    }

    /// The most memory that it will take for all salts together, not counting requests under way.
    #[getter]
    fn max_bytes(&self) -> usize {
        self.0.unsalted.lock().max_bytes()
    }

    /// The memory that it takes now.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.total(Store::bytes)
    }

    /// How many tokens of earlier responses it holds.
    #[getter]
    fn token_count(&self) -> usize {
        self.0.total(core::Drafter::tokens)
    }

    fn __repr__(&self) -> String {
        format!("<Drafter of {} tokens in {} bytes>", self.token_count(), self.nbytes())
    }
}

/// One request's use of a `Drafter`. If it is dropped unfinished, it leaves no trace there.
#[pyclass(frozen, module = "tokendraw")]
pub struct DraftRequest {
    drafter: Py<Drafter>,
    pool: Option<Py<CandidatePool>>,
    salt: Salt,
    inner: Mutex<Option<core::Request>>,
}

fn unfinished(request: &mut Option<core::Request>) -> PyResult<&mut core::Request> {
    request.as_mut().ok_or_else(|| PyValueError::new_err("this request is finished: start another"))
}

impl DraftRequest {
    fn with<T>(
        &self,
        work: impl FnOnce(
            &mut core::Request,
            &mut core::Drafter,
            Option<&pool::CandidatePool>,
        ) -> Result<T>,
    ) -> PyResult<T> {
        let mut held = exclusive("request", &self.inner)?;
        let request = unfinished(&mut held)?;
        let drafter = self.drafter.get().0.of(self.salt);
        let pool = self.pool.as_ref().map(|pool| pool.get().0.of(self.salt));
        run(|| work(request, &mut drafter.lock(), pool.as_ref().map(|pool| pool.lock()).as_deref()))
    }
}

#[pymethods]
impl DraftRequest {
    /// The best chain, or tree, of at most `max_nodes`, with each node's chance in `probs`.
    #[pyo3(signature = (max_nodes, tree=false))]
    fn propose(&self, max_nodes: &Bound<PyAny>, tree: bool) -> PyResult<Draft> {
        let max_nodes = count("max_nodes", max_nodes)?;
        self.with(|request, drafter, pool| Growth::propose(request, drafter, pool, max_nodes, tree))
            .map(Draft)
    }

    /// Recycles the rows that verified `draft`, as `Sampler.verify` takes them. Call it before `accept`.
    fn observe(&self, draft: &Bound<PyAny>, logits: &Bound<PyAny>) -> PyResult<()> {
        let draft = Draft::coerce(draft)?;
        let tree = &draft.get().tree;
        let shares = Table::new("logits", logits)?.with_logits(logits.py(), |rows| {
            let mut held = exclusive("request", &self.inner)?;
            let request = unfinished(&mut held)?;
            run(|| request.read_rows(tree, rows))
        })?;
        self.with(|request, drafter, _| {
            request.observe_shares(drafter, tree, shares);
            Ok(())
        })
    }

    /// Takes in the tokens that were committed.
    fn accept(&self, tokens: &Bound<PyAny>) -> PyResult<()> {
        let tokens = convert::id_or_ids("tokens", tokens)?;
        self.with(|request, drafter, pool| request.accept(drafter, pool, &tokens))
    }

    /// Ends the request. With `remember`, later requests draft from its response and its rows.
    #[pyo3(signature = (remember=true))]
    fn finish(&self, remember: bool) -> PyResult<()> {
        let Some(request) = exclusive("request", &self.inner)?.take().filter(|_| remember) else {
            return Ok(());
        };
        let drafter = &self.drafter.get().0;
        run(|| {
            request
                .finish(&drafter.of(self.salt), DETACH)
                .map(|()| drafter.enforce_bound(self.salt))
        })
    }
}
