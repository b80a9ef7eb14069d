//! The native half of `tokendraw.Batch`.

use std::collections::HashMap;
use std::sync::Mutex;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyMapping, PyWeakrefReference};
use pyo3::{PyTraverseError, PyVisit};
use tokendraw_core::ModelInfo;
use tokendraw_core::batch::{self as core, StepLimits};
use tokendraw_core::limits::{MAX_DRAFT, MAX_ROWS};
use tokendraw_core::shared::Shared;
use tokendraw_core::speculation::{self, Mode, Speculation};

use super::handle::{BatchId, Request};
use super::logits::HostLogits;
use super::request::NewRequest;
use super::step::{Output, Step, read_only};
use crate::convert::{self, Optional};
use crate::errors::{require, run};
use crate::locks::{DETACH, exclusive};
use crate::references::References;
use crate::sampling::sampler::Sampler;
use crate::sampling::settings::{Plan, changes};
use crate::speculation::draft::Draft;
use crate::speculation::drafter::Drafter;

struct State {
    batch: core::Batch,
    handles: HashMap<u64, (Py<Request>, References)>,
    last: Option<Delivery>,
}

/// What the last call returned, if that was `verify`. A signal that comes during the call is handled just
/// after it, and its exception then takes the place of the outputs.
struct Delivery {
    step: Py<Step>,
    outputs: Py<PyList>,
    was_interrupted: bool,
}

const UNDELIVERED: &str =
    "an interrupt came just as the last step was verified: verify it again to get its outputs";

fn is_undelivered(last: &Option<Delivery>) -> bool {
    last.as_ref().is_some_and(|last| last.was_interrupted)
}

#[pyclass(frozen, weakref, module = "tokendraw._native")]
pub struct Batch {
    id: BatchId,
    state: Mutex<State>,
}

impl Batch {
    fn request_id(&self, name: &str, value: &Bound<PyAny>) -> PyResult<u64> {
        let request = convert::instance::<Request>(name, "a request, as add returns", value)?;
        require!(
            request.get().batch.is(&self.id),
            "{name} must be of this batch, got one of another"
        );
        Ok(request.get().id)
    }

    fn read_drafts(&self, value: &Bound<PyAny>) -> PyResult<Vec<(u64, speculation::Draft)>> {
        let drafts =
            convert::instance::<PyMapping>("drafts", "a dict from requests to drafts", value)?;
        convert::each("drafts", "a dict", drafts.items()?.as_any(), MAX_ROWS, |entry| {
            let id = self.request_id("each key of drafts", &entry.get_item(0)?)?;
            Ok((id, Draft::coerce(&entry.get_item(1)?)?.get().0.clone()))
        })
    }
}

fn read_costs(value: &Bound<PyAny>) -> PyResult<Vec<f64>> {
    convert::each("costs", "a sequence of numbers", value, MAX_DRAFT + 1, |cost| {
        convert::real("each of costs", cost)
    })
}

#[pymethods]
impl Batch {
    #[new]
    fn new(vocab_size: usize, drafter: Option<&Drafter>) -> PyResult<Self> {
        // Requests come ready made, so the batch needs no more of the model.
        let model = ModelInfo { detach: DETACH, ..ModelInfo::new(vocab_size) };
        let drafter = drafter.map(|drafter| drafter.0.clone());
        let batch = run(|| core::Batch::new(model, Speculation { drafter, ..Mode::Auto.into() }))?;
        Ok(Self {
            id: BatchId::default(),
            state: State { batch, handles: HashMap::new(), last: None }.into(),
        })
    }

    fn __len__(&self) -> PyResult<usize> {
        let state = exclusive("batch", &self.state)?;
        // A loop over `len(batch)` must not end before it has seen the last outputs.
        Ok(state.handles.len().max(is_undelivered(&state.last).into()))
    }

    fn add(this: &Bound<Self>, request: &NewRequest) -> PyResult<Py<Request>> {
        let (owner, own) = (PyWeakrefReference::new(this)?.unbind(), this.get());
        let State { batch, handles, .. } = &mut *exclusive("batch", &own.state)?;
        let (request, references) = request.take()?;
        let id = batch.insert(request);
        let request = batch.get(id).expect("it has just been added");
        let handle = Py::new(this.py(), Request::new(owner, own.id.clone(), id, request))?;
        handles.insert(id, (handle.clone_ref(this.py()), references));
        Ok(handle)
    }

    fn export<'py>(&self, request: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
        let (id, state) = (self.request_id("request", request)?, exclusive("batch", &self.state)?);
        require!(!is_undelivered(&state.last), "{UNDELIVERED}");
        Ok(PyBytes::new(request.py(), &run(|| state.batch.export(id))?))
    }

    /// For `Request.sampler`. It is `None` if the request has left.
    fn sampler(&self, py: Python, id: u64) -> PyResult<Option<Sampler>> {
        let copy = exclusive("batch", &self.state)?.batch.get(id).map(|own| own.sampler().clone());
        let Some(sampler) = copy else { return Ok(None) };
        let fields = (Plan(sampler.plan().clone()), changes(py, sampler.settings())?);
        let settings = py.import("tokendraw")?.getattr("Settings")?.call_method1("_of", fields)?;
        Ok(Some(Sampler::of(sampler, settings.unbind())))
    }

    fn cancel(&self, request: &Bound<PyAny>) -> PyResult<()> {
        let (id, mut state) =
            (self.request_id("request", request)?, exclusive("batch", &self.state)?);
        state.batch.cancel(id);
        state.handles.remove(&id);
        Ok(())
    }

    fn propose(
        &self,
        max_nodes: &Bound<PyAny>,
        tree: bool,
        requests: Optional,
        costs: Optional,
        drafts: Optional,
    ) -> PyResult<Step> {
        let (py, max_nodes) = (max_nodes.py(), convert::count("max_nodes", max_nodes)?);
        let given = costs.map(read_costs).transpose()?;
        let drafts =
            &drafts.map(|drafts| self.read_drafts(drafts)).transpose()?.unwrap_or_default();
        let id = |request: &Bound<PyAny>| self.request_id("each of requests", request);
        let ids = requests
            .map(|requests| {
                convert::each("requests", "a sequence of requests", requests, MAX_ROWS, id)
            })
            .transpose()?;
        let State { batch, handles, last } = &mut *exclusive("batch", &self.state)?;
        require!(!is_undelivered(last), "{UNDELIVERED}");
        *last = None;
        let limits = StepLimits {
            max_nodes,
            tree,
            requests: ids.as_deref(),
            costs: given.as_deref(),
            drafts,
        };
        let step = run(|| batch.propose(limits))?;
        let entries = || step.entries.iter();
        let feed = |entry| read_only(py, batch.feed(entry));
        Ok(Step {
            batch: self.id.clone(),
            requests: read_only(py, entries().map(|entry| &handles[&entry.id].0))?,
            keep: read_only(py, entries().map(|entry| entry.keep))?,
            feed: read_only(py, entries().map(feed).collect::<PyResult<Vec<_>>>()?)?,
            drafts: read_only(py, entries().map(|entry| Draft(entry.draft.clone())))?,
            rows: step.rows,
            inner: Shared::new(Some(step)),
        })
    }

    fn verify(
        &self,
        step: &Bound<PyAny>,
        logits: &Bound<PyAny>,
        threads: &Bound<PyAny>,
        seconds: Optional,
    ) -> PyResult<Py<PyList>> {
        let (py, step) =
            (step.py(), convert::instance::<Step>("step", "a step, as propose returns", step)?);
        require!(step.get().batch.is(&self.id), "step must be of this batch, got one of another");
        let threads = convert::count("threads", threads)?;
        let seconds = seconds.map(|seconds| convert::real("seconds", seconds)).transpose()?;
        let State { batch, handles, last } = &mut *exclusive("batch", &self.state)?;
        if let Some(last) = last.take_if(|last| !last.was_interrupted || last.step.is(&step))
            && last.was_interrupted
        {
            return Ok(last.outputs);
        }
        let logits = HostLogits::new(logits, batch.model().vocab_size)?;
        let inner =
            step.get().inner.lock().take().ok_or_else(|| {
                PyValueError::new_err("this step has been verified: propose another")
            })?;
        let outputs = match run(|| batch.verify(&inner, &logits, threads, seconds)) {
            Ok(outputs) => outputs,
            Err(error) => {
                *step.get().inner.lock() = Some(inner);
                return Err(error);
            }
        };
        let convert = |output: core::Output| {
            let request = handles[&output.id].0.clone_ref(py);
            request.get().record_step(&output, batch.get(output.id));
            if output.finish_reason.is_some() {
                handles.remove(&output.id);
            }
            Output::new(py, request, output)
        };
        let outputs = PyList::new(py, outputs.into_iter().map(convert).collect::<Vec<_>>())?;
        let (step, kept) = (step.unbind(), outputs.clone().unbind());
        last.get_or_insert(Delivery { step, outputs: kept, was_interrupted: false });
        Ok(outputs.unbind())
    }

    /// Notes that the host did not get the outputs of `step`, if `verify` has just returned them.
    fn hold_outputs(&self, step: &Bound<PyAny>) {
        if let Ok(mut state) = self.state.try_lock()
            && let Some(last) = state.last.as_mut().filter(|last| last.step.is(step))
        {
            last.was_interrupted = true;
        }
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        // While it is in use, its caller keeps it alive.
        let Ok(state) = self.state.try_lock() else { return Ok(()) };
        visit.call(state.last.as_ref().map(|last| &last.outputs))?;
        state.handles.values().try_for_each(|(_, references)| references.traverse(&visit))
    }
}
