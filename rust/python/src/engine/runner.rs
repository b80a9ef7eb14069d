//! An engine that threads share. It has no thread of its own: whoever needs a token runs a step.

use std::path::PathBuf;
use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use tokendraw_core::batch::{Batch, Request};
use tokendraw_core::engine::{self as core, Config};
use tokendraw_core::shared::Shared;
use tokendraw_core::speculation::budget::CostModel;
use tokendraw_core::speculation::speculator;

use super::model::Model;
use super::ticket::Ticket;
use crate::batch::request::NewRequest;
use crate::convert::count;
use crate::errors::{call_back, run, run_long};
use crate::locks::{DETACH, exclusive};
use crate::speculation::speculator::{Learnt, Speculator};

#[pyclass(frozen, module = "tokendraw._native")]
pub struct Engine {
    /// Locked only by whoever has the model's turn.
    inner: Mutex<core::Engine>,
    /// Requests that came since the last step began, each with its ticket and whether it is a stream.
    arrivals: Shared<Vec<(Request, core::Ticket, bool)>>,
    /// What `inner` learns into, which can be reached while it steps.
    costs: Shared<CostModel>,
    speculator: speculator::Speculator,
    model: Py<Model>,
    draft_model: Option<Py<Model>>,
}

impl Engine {
    fn take_in_arrivals(&self, engine: &mut core::Engine) {
        let arrivals = std::mem::take(&mut *self.arrivals.lock());
        arrivals
            .into_iter()
            .for_each(|(request, ticket, is_stream)| engine.submit(request, ticket, is_stream));
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(
        model: Py<Model>,
        draft_model: Option<Py<Model>>,
        speculator: &Speculator,
        learnt: &Learnt,
        max_sequences: &Bound<PyAny>,
        reuses_prefix: bool,
    ) -> PyResult<Self> {
        let config = Config {
            max_sequences: count("max_sequences", max_sequences)?,
            reuses_prefix,
            costs: learnt.costs.clone(),
        };
        let vocab_size = model.get().abilities.vocab_size;
        let engine = run(|| {
            core::Engine::new(Batch::new(vocab_size, speculator.0.clone(), DETACH)?, config)
        })?;
        Ok(Self {
            inner: engine.into(),
            arrivals: Shared::default(),
            costs: learnt.costs.clone(),
            speculator: speculator.0.clone(),
            model,
            draft_model,
        })
    }

    /// They join together, at the next step. One with no room for a token is over at once.
    fn submit(&self, requests: Vec<PyRef<NewRequest>>, is_stream: bool) -> PyResult<Vec<Ticket>> {
        let requests =
            requests.iter().map(|request| request.take()).collect::<PyResult<Vec<_>>>()?;
        let submit = |request: Request| {
            let ticket = core::Ticket::default();
            ticket.lock().is_over = request.remaining() == 0;
            if request.remaining() > 0 {
                self.arrivals.lock().push((request, ticket.clone(), is_stream));
            }
            Ticket(ticket)
        };
        Ok(requests.into_iter().map(submit).collect())
    }

    /// Runs a step, unless another thread's brings `ticket` what it waits for: any news, or its end.
    fn step(&self, ticket: &Ticket, until_over: bool, clock: &Bound<PyAny>) -> PyResult<()> {
        let (py, user) = (clock.py(), std::ptr::from_ref(self).addr());
        let is_served =
            || if until_over { ticket.0.lock().is_over } else { ticket.0.lock().has_news() };
        let (model, draft_model) = (self.model.get(), self.draft_model.as_ref().map(Py::get));
        // Every thread takes two backends in the same order, so that none waits for another for ever.
        let mut models: Vec<_> = [Some(model), draft_model].into_iter().flatten().collect();
        models.sort_by_key(|model| model.cache.as_ptr());
        models.dedup_by_key(|model| model.cache.as_ptr());
        let mut turns = Vec::with_capacity(2);
        for model in &models {
            let Some(turn) = model.turn(py, user, is_served)? else { return Ok(()) };
            turns.push(turn);
        }
        let turn = |model: &Model| &turns[usize::from(!model.cache.is(&models[0].cache))];
        let (target, draft) =
            (model.runtime(turn(model)), draft_model.map(|model| model.runtime(turn(model))));
        let engine = &mut *exclusive("engine", &self.inner)?;
        self.take_in_arrivals(engine);
        run(|| {
            engine.step(target, draft, &|| call_back(|_| clock.call0()?.extract()), Some(&ticket.0))
        })
    }

    /// Frees the requests that were given up. If a step is under way, it does that itself.
    fn prune(&self) {
        if let Some(_turn) = self.model.get().cache.get().try_turn(None)
            && let Ok(mut engine) = self.inner.try_lock()
        {
            self.take_in_arrivals(&mut engine);
            engine.prune();
        }
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        let learnt = core::Learnt::snapshot(&self.costs, &self.speculator);
        run_long(py, true, || learnt.save(&path))
    }

    fn load(&self, py: Python, path: PathBuf) -> PyResult<()> {
        let mut learnt = run_long(py, true, || core::Learnt::load(&path))?;
        run(|| learnt.exchange(&self.costs, &self.speculator))
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.model)?;
        visit.call(&self.draft_model)
    }
}
