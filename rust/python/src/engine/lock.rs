//! A backend's lock. Whoever holds it holds the record of its KV cache.

use std::cell::RefCell;
use std::thread::{self, Thread, ThreadId};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use tokendraw_core::engine as core;
use tokendraw_core::shared::Shared;

/// How long a waiting thread goes without looking for Ctrl-C.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// How long an exit waits for another thread's pass. Other threads are kept out for a while longer, but
/// not for ever, since a later exit handler may be waiting for one.
const EXIT_WAIT: Duration = Duration::from_secs(5);

#[derive(Default)]
struct State {
    cache: core::KvCache,
    holder: Option<ThreadId>,
    /// Who held it last, and until when.
    released: Option<(ThreadId, Instant)>,
    /// In the order of arrival, each with the user that it waits for.
    waiting: Vec<(Thread, usize)>,
    process: u32,
    /// The thread that is shutting Python down, and until when it alone may have the lock.
    exiting: Option<(ThreadId, Instant)>,
}

#[pyclass(frozen, module = "tokendraw._native")]
#[derive(Default)]
pub struct ModelLock(Shared<State>, WeightsVersion);

/// The backend's `weights_version` when its cache was last used.
type WeightsVersion = Shared<Option<Py<PyAny>>>;

pub struct ModelGuard<'a> {
    state: &'a Shared<State>,
    pub cache: RefCell<core::KvCache>,
}

impl Drop for ModelGuard<'_> {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        (state.cache, state.holder) = (self.cache.take(), None);
        state.released = Some((thread::current().id(), Instant::now()));
        state.waiting.iter().for_each(|(thread, _)| thread.unpark());
    }
}

/// A place in the queue.
struct Waiting<'a>(&'a Shared<State>);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.waiting.retain(|(thread, _)| thread.id() != thread::current().id());
        // Those behind may have been waiting only for this one.
        if state.holder.is_none() {
            state.waiting.iter().for_each(|(thread, _)| thread.unpark());
        }
    }
}

impl ModelLock {
    /// Takes the lock without waiting. With a `user`, it yields to another user that has waited longer,
    /// unless the two are evicting each other's sequences.
    pub fn try_acquire(&self, user: Option<usize>) -> Option<ModelGuard<'_>> {
        let (mut state, me) = (self.0.lock(), thread::current().id());
        // A forked child has none of its parent's other threads.
        if std::mem::replace(&mut state.process, std::process::id()) != state.process {
            (state.holder, state.waiting) = (None, Vec::new());
        }
        let exiting = state.exiting.filter(|exit| Instant::now() < exit.1).map(|exit| exit.0);
        if exiting.is_some_and(|exiting| exiting != me) {
            return None;
        }
        // A change of user is then dear, so one that waits gives the last holder time to come back.
        let is_kept = |(last, at): (ThreadId, Instant)| last != me && at.elapsed() < SIGNAL_CHECK;
        if user.is_some()
            && state.cache.is_contested()
            && state.released.is_some_and(is_kept)
            && state.waiting.iter().any(|(thread, _)| thread.id() == me)
        {
            return None;
        }
        let user = user.filter(|_| !state.cache.is_contested() && exiting.is_none());
        let mut ahead = state.waiting.iter().take_while(|(thread, _)| thread.id() != me);
        if state.holder.is_some() || user.is_some_and(|user| ahead.any(|other| other.1 != user)) {
            return None;
        }
        state.holder = Some(me);
        Some(ModelGuard { state: &self.0, cache: std::mem::take(&mut state.cache).into() })
    }

    /// Forgets what the cache holds, if that was computed with other weights.
    pub fn forget_unless_for(&self, guard: &ModelGuard, version: Bound<PyAny>) -> PyResult<()> {
        let last = self.1.lock().as_ref().map(|last| last.clone_ref(version.py()));
        if last.as_ref().map_or(Ok(true), |last| version.ne(last))? {
            guard.cache.take();
            // `last` keeps the old version alive until the lock is released.
            *self.1.lock() = Some(version.unbind());
        }
        Ok(())
    }

    /// Waits for the lock, or until `is_served`. Where `is_fair`, users go in the order of arrival.
    pub fn wait_for(
        &self,
        py: Python,
        user: usize,
        is_fair: bool,
        is_served: impl Fn() -> bool,
    ) -> PyResult<Option<ModelGuard<'_>>> {
        let mut waiting = None;
        while !is_served() {
            if let Some(guard) = self.try_acquire(is_fair.then_some(user)) {
                return Ok(Some(guard));
            }
            if self.0.lock().holder == Some(thread::current().id()) {
                return Err(PyRuntimeError::new_err(
                    "the model is in the middle of a pass: a callback cannot use it",
                ));
            }
            // With no GIL, the holder may leave before this thread is in the queue, and wake nobody.
            if waiting.is_none() {
                self.0.lock().waiting.push((thread::current(), user));
                waiting = Some(Waiting(&self.0));
                continue;
            }
            py.detach(|| thread::park_timeout(SIGNAL_CHECK));
            py.check_signals()?;
        }
        Ok(None)
    }
}

#[pymethods]
impl ModelLock {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&*self.1.lock())
    }

    /// Lets a daemon thread's pass end, and keeps it from starting another. Runtimes such as torch abort
    /// the process if Python shuts down while a thread is inside them.
    fn quiesce(&self, py: Python) -> PyResult<()> {
        let until = Instant::now() + EXIT_WAIT;
        let keep_others_out = |until| self.0.lock().exiting = Some((thread::current().id(), until));
        keep_others_out(until);
        let _guard = self.wait_for(py, 0, false, || Instant::now() >= until)?;
        keep_others_out(until + 2 * EXIT_WAIT);
        Ok(())
    }

    /// Takes the lock until `release`, to use the backend directly.
    fn acquire(&self, py: Python) -> PyResult<()> {
        if let Some(guard) = self.wait_for(py, 0, true, || false)? {
            guard.cache.take();
            std::mem::forget(guard);
        }
        Ok(())
    }

    /// What the cache holds is now unknown, so requests feed their texts afresh.
    fn release(&self) {
        drop(ModelGuard { state: &self.0, cache: RefCell::default() });
    }
}
