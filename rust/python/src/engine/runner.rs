//! An engine that threads share. It has no thread of its own: whoever needs a token runs a step.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::task::Wake;

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use tokendraw_core::batch::Batch;
use tokendraw_core::engine::{self as core, CallOptions, Config, Queue};
use tokendraw_core::shared::Shared;
use tokendraw_core::speculation::budget::CostModel;
use tokendraw_core::speculation::speculator;

use super::handle::RequestHandle;
use super::model::Model;
use crate::batch::request::NewRequest;
use crate::calls::call;
use crate::convert::count;
use crate::errors::{call_back, run, run_long};
use crate::locks::{DETACH, exclusive};
use crate::speculation::speculator::{CostTable, Learnt, Speculator};

#[pyclass(frozen, module = "tokendraw._native")]
pub struct Engine {
    /// Locked only by whoever has the model's turn.
    inner: Mutex<core::Engine>,
    /// These three belong to `inner`, and can be reached while it steps.
    queue: Queue,
    timings: Shared<CostModel>,
    speculator: speculator::Speculator,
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
        models.sort_by_key(|model| model.cache.as_ptr());
        models.dedup_by_key(|model| model.cache.as_ptr());
        let mut turns = Vec::with_capacity(2);
        for model in &models {
            let Some(turn) = model.turn(clock.py(), self.user(), &is_served)? else {
                return Ok(());
            };
            turns.push(turn);
        }
        let turn = |model: &Model| &turns[usize::from(!model.cache.is(&models[0].cache))];
        let (target, draft) =
            (model.runtime(turn(model)), draft_model.map(|model| model.runtime(turn(model))));
        let engine = &mut *exclusive("engine", &self.inner)?;
        run(|| engine.step(target, draft, &|| call_back(|_| call(clock, ())?.extract()), awaited))
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(
        model: Py<Model>,
        draft_model: Option<Py<Model>>,
        speculator: &Speculator,
        table: &CostTable,
        learnt: &Learnt,
        max_sequences: &Bound<PyAny>,
        max_waiting: &Bound<PyAny>,
        reuses_prefix: bool,
    ) -> PyResult<Self> {
        let config = Config {
            max_sequences: count("max_sequences", max_sequences)?,
            max_waiting: count("max_waiting", max_waiting)?,
            reuses_prefix,
            table: table.0.clone(),
            timings: learnt.costs.clone(),
        };
        let vocab_size = model.get().abilities.vocab_size;
        let engine = run(|| {
            core::Engine::new(Batch::new(vocab_size, speculator.0.clone(), DETACH)?, config)
        })?;
        Ok(Self {
            queue: engine.queue().clone(),
            inner: engine.into(),
            timings: learnt.costs.clone(),
            speculator: speculator.0.clone(),
            woken: Shared::default(),
            model,
            draft_model,
        })
    }

    /// Adds the requests of one call, or raises and adds none.
    fn submit(
        &self,
        requests: Vec<PyRef<NewRequest>>,
        is_stream: bool,
        is_timed: bool,
    ) -> PyResult<Vec<RequestHandle>> {
        let (requests, references): (Vec<_>, Vec<_>) =
            requests.iter().map(|request| request.take()).collect::<PyResult<_>>()?;
        let handles = run(|| self.queue.submit(requests, CallOptions { is_stream, is_timed }))?;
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
        if let Some(_turn) = self.model.get().cache.get().try_turn(None)
            && let Ok(mut engine) = self.inner.try_lock()
        {
            engine.prune();
        }
    }

    fn clear_cache(&self, py: Python) -> PyResult<()> {
        for model in [Some(&self.model), self.draft_model.as_ref()].into_iter().flatten() {
            if let Some(turn) = model.get().turn(py, self.user(), || false)? {
                run(|| model.get().runtime(&turn).clear())?;
            }
        }
        Ok(())
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        let learnt = core::Learnt::snapshot(&self.timings, &self.speculator);
        run_long(py, true, || learnt.save(&path))
    }

    fn load(&self, py: Python, path: PathBuf) -> PyResult<()> {
        let learnt = run_long(py, true, || core::Learnt::load(&path))?;
        run(|| learnt.replace(&self.timings, &self.speculator))
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.model)?;
        visit.call(&self.draft_model)
    }
}
