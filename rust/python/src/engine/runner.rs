//! An engine that threads share. It has no thread of its own: whoever needs a token runs a step.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::task::Wake;

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use tokendraw_core::engine::{
    self as core, CallOptions, Config, EngineSnapshot, Learning, Queue, SingleCall,
};
use tokendraw_core::shared::Shared;

use super::handle::RequestHandle;
use super::model::Model;
use crate::batch::request::NewRequest;
use crate::calls::call;
use crate::convert::{Optional, count};
use crate::errors::{call_back, run, run_long};
use crate::locks::{DETACH, exclusive};
use crate::speculation::config::{cost_source, speculation};

#[pyclass(frozen, module = "tokendraw._native")]
pub struct Engine {
    /// Locked only by whoever has the model's lock.
    inner: Mutex<core::Engine>,
    /// These two belong to `inner`, and can be reached while it steps.
    queue: Queue,
    learning: Learning,
    /// Why the speculation that was asked for is off, if it is.
    #[pyo3(get)]
    reason: Option<String>,
    /// The ids of the watched requests that have had output since `step_watched` last returned.
    woken: Shared<Vec<u64>>,
    model: Py<Model>,
    draft_model: Option<Py<Model>>,
}

struct Watch {
    woken: Shared<Vec<u64>>,
    id: u64,
}

impl Wake for Watch {
    fn wake(self: Arc<Self>) {
        self.woken.lock().push(self.id);
    }
}

impl Engine {
    fn user(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Runs a step, unless another thread's makes `is_served` true first.
    fn step_unless(
        &self,
        is_served: impl Fn() -> bool,
        clock: &Bound<PyAny>,
        awaited: Option<&core::RequestHandle>,
    ) -> PyResult<()> {
        let (model, draft_model) = (self.model.get(), self.draft_model.as_ref().map(Py::get));
        // Every thread takes two backends in the same order, so that none waits for another for ever.
        let mut models: Vec<_> = [Some(model), draft_model].into_iter().flatten().collect();
        models.sort_by_key(|model| model.lock.as_ptr());
        models.dedup_by_key(|model| model.lock.as_ptr());
        let mut guards = Vec::with_capacity(2);
        for model in &models {
            let Some(guard) = model.wait_for(clock.py(), self.user(), &is_served)? else {
                return Ok(());
            };
            guards.push(guard);
        }
        let guard = |model: &Model| &guards[usize::from(!model.lock.is(&models[0].lock))];
        let (target, draft) =
            (model.runtime(guard(model)), draft_model.map(|model| model.runtime(guard(model))));
        let engine = &mut *exclusive("engine", &self.inner)?;
        run(|| engine.step(target, draft, &|| call_back(|_| call(clock, ())?.extract()), awaited))
    }
}

#[pymethods]
impl Engine {
    /// An engine for a `single_call` is told whether that has its own clock, and its rule.
    #[new]
    fn new(
        model: Py<Model>,
        draft_model: Option<Py<Model>>,
        speculate: &Bound<PyAny>,
        costs: Optional,
        single_call: Option<(bool, String)>,
        max_sequences: &Bound<PyAny>,
        max_waiting: &Bound<PyAny>,
        reuses_prefix: bool,
    ) -> PyResult<Self> {
        let call = |(has_own_clock, rule): (bool, String)| {
            run(|| Ok(SingleCall { has_own_clock, rule: rule.parse()? }))
        };
        let config = Config {
            speculation: speculation(speculate, draft_model.is_some())?,
            costs: cost_source(costs)?,
            max_sequences: count("max_sequences", max_sequences)?,
            max_waiting: count("max_waiting", max_waiting)?,
            reuses_prefix,
            single_call: single_call.map(call).transpose()?,
        };
        let profile = |model: &Py<Model>| model.get().profile(speculate.py());
        let (target, draft) = (profile(&model)?, draft_model.as_ref().map(profile).transpose()?);
        let engine = run(|| core::Engine::new(config, &target, draft.as_ref(), DETACH))?;
        Ok(Self {
            queue: engine.queue().clone(),
            learning: engine.learning(),
            reason: engine.reason().map(Into::into),
            draft_model: draft_model.filter(|_| engine.uses_draft_model()),
            inner: engine.into(),
            woken: Shared::default(),
            model,
        })
    }

    /// Adds the requests of one call, or raises and adds none.
    fn submit(
        &self,
        requests: Vec<PyRef<NewRequest>>,
        is_stream: bool,
        has_own_clock: bool,
    ) -> PyResult<Vec<RequestHandle>> {
        let (requests, references): (Vec<_>, Vec<_>) =
            requests.iter().map(|request| request.take()).collect::<PyResult<_>>()?;
        let handles =
            run(|| self.queue.submit(requests, CallOptions { is_stream, has_own_clock }))?;
        let pairs = handles.into_iter().zip(references);
        Ok(pairs.map(|(inner, references)| RequestHandle { inner, references }).collect())
    }

    /// Runs a step, unless another thread's brings `handle` what it waits for: any output, or its end.
    fn step(
        &self,
        handle: &RequestHandle,
        until_finished: bool,
        clock: &Bound<PyAny>,
    ) -> PyResult<()> {
        let is_served = || {
            let progress = handle.inner.progress();
            if until_finished { progress.is_finished() } else { progress.has_output() }
        };
        self.step_unless(is_served, clock, Some(&handle.inner))
    }

    /// Has `step_watched` return this request's id, once it has output.
    fn watch(&self, handle: &RequestHandle) {
        let watch = Watch { woken: self.woken.clone(), id: handle.inner.id() };
        handle.inner.progress().wake_on_output(Arc::new(watch).into());
    }

    /// Runs a step, unless a watched request has output. Returns the ids of those that have.
    fn step_watched(&self, clock: &Bound<PyAny>) -> PyResult<Vec<u64>> {
        self.step_unless(|| !self.woken.lock().is_empty(), clock, None)?;
        Ok(std::mem::take(&mut self.woken.lock()))
    }

    /// Frees the running requests that were aborted. If a step is under way, it does that itself.
    fn prune(&self) {
        if let Some(_guard) = self.model.get().lock.get().try_acquire(None)
            && let Ok(mut engine) = self.inner.try_lock()
        {
            engine.prune();
        }
    }

    fn clear_cache(&self, py: Python) -> PyResult<()> {
        for model in [Some(&self.model), self.draft_model.as_ref()].into_iter().flatten() {
            if let Some(guard) = model.get().wait_for(py, self.user(), || false)? {
                run(|| model.get().runtime(&guard).clear())?;
            }
        }
        Ok(())
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        let snapshot = EngineSnapshot::of(&self.learning);
        run_long(py, true, || snapshot.save(&path))
    }

    fn load(&self, py: Python, path: PathBuf) -> PyResult<()> {
        let snapshot = run_long(py, true, || EngineSnapshot::load(&path))?;
        run(|| snapshot.replace(&self.learning))
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.model)?;
        visit.call(&self.draft_model)
    }
}
