//! The batch that a host drives: it adds requests, runs each step's pass itself, and hands back the logits.

use std::sync::Arc;

use foldhash::HashMap;

use super::request::Request;
use super::step::{Entry, Output, ScheduledRequest, Step};
use super::stepping::Requests;
use crate::error::{Error, Result, ensure};
use crate::model::ModelInfo;
use crate::request::{Callbacks, RequestSpec};
use crate::sampling::Watermark;
use crate::shared::Shared;
use crate::speculation::budget::{Budget, CostModel, Costs, Sizing};
use crate::speculation::guides::HostDraft;
use crate::speculation::{Draft, Logits, Mode, Speculation};

/// What a step may hold. The default is every request, with no drafts.
#[derive(Clone, Copy, Default)]
pub struct StepLimits<'a> {
    /// The most draft nodes, for all its requests together.
    pub max_nodes: usize,
    /// Whether a draft may branch.
    pub tree: bool,
    /// The ids of the requests that take part, or `None` for all.
    pub requests: Option<&'a [u64]>,
    /// What the step costs with each number of nodes from 0 to `max_nodes`, in any unit.
    pub costs: Option<&'a [f64]>,
    /// The guesses of the host's own draft head, each with the id of the request whose
    /// [`tokens`](Request::tokens) it follows. They compete with the batch's own for `max_nodes`.
    pub drafts: &'a [(u64, Draft)],
}

/// The requests that a host is running, and all the work between its forward passes.
///
/// Each step is [`propose`](Self::propose), the host's own pass, and then [`verify`](Self::verify). The
/// [crate's front page](crate) has the whole loop.
pub struct Batch {
    model: ModelInfo,
    requests: Requests,
    /// There once the host has reported a time.
    timings: Option<Shared<CostModel>>,
}

impl Batch {
    /// An empty batch. `Mode::Auto.into()` is the usual `speculation`.
    ///
    /// Fails for an invalid model, a mode that needs a draft model, or a drafter of another vocabulary size.
    pub fn new(model: ModelInfo, speculation: Speculation) -> Result<Self> {
        model.validate()?;
        let mode = speculation.mode;
        ensure!(
            !matches!(mode, Mode::Model | Mode::Ouroboros),
            "a batch runs no draft model, so it has no mode {:?}",
            mode.name()
        );
        let speculator = speculation.into_speculator(model.vocab_size, None, false)?;
        Ok(Self {
            requests: Requests::new(model.vocab_size, speculator, model.detach),
            model,
            timings: None,
        })
    }

    /// The model that the batch was made for.
    pub fn model(&self) -> &ModelInfo {
        &self.model
    }

    /// The number of unfinished requests.
    pub fn len(&self) -> usize {
        self.requests.len()
    }

    /// Whether every request has finished or been cancelled.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Builds a request and returns its id. The request joins the next step.
    pub fn add(&mut self, spec: RequestSpec) -> Result<u64> {
        Ok(self.insert(spec.build(&self.model, Callbacks::default())?))
    }

    /// Adds a request that [`RequestSpec::build`] made for this batch's model, perhaps on another thread, and
    /// returns its id.
    pub fn insert(&mut self, request: Request) -> u64 {
        self.requests.add(request)
    }

    /// Takes a request out, unless it has finished. The drafter learns nothing from a cancelled request.
    pub fn cancel(&mut self, id: u64) {
        self.requests.remove(id);
    }

    /// The request with this id, until it finishes or is cancelled.
    pub fn get(&self, id: u64) -> Option<&Request> {
        self.requests.get(id)
    }

    /// As `get`, with an error that says why there is none.
    #[doc(hidden)]
    pub fn running(&self, id: u64) -> Result<&Request> {
        let gone = || Error::Invalid(format!("request {id} has finished or was cancelled"));
        self.get(id).ok_or_else(gone)
    }

    /// A request as bytes, from which any batch with the same vocabulary can go on. The request stays here
    /// until it is cancelled. The bytes hold its text in the clear.
    pub fn export(&self, id: u64) -> Result<Vec<u8>> {
        self.running(id)?.export()
    }

    /// Adds an exported request and returns its new id. Its first step feeds all its tokens. `watermark` is the
    /// one that it had. For a request with callbacks, use [`Request::restore`].
    pub fn restore(&mut self, state: &[u8], watermark: Option<&Watermark>) -> Result<u64> {
        Ok(self.insert(Request::restore(state, &self.model, Callbacks::default(), watermark)?))
    }

    /// The tokens to run before the entry's draft, after cutting its cache to `entry.keep`.
    pub fn feed(&self, entry: &Entry) -> &[u32] {
        let tokens =
            self.get(entry.id).and_then(|request| request.tokens().get(entry.keep..entry.position));
        tokens.unwrap_or_default()
    }

    /// What to run next. No request changes, so a step whose pass fails can be proposed again.
    pub fn propose(
        &mut self,
        StepLimits { max_nodes, tree, requests, costs, drafts }: StepLimits,
    ) -> Result<Step> {
        let ids = requests.map_or_else(|| self.requests.ids(), Into::into);
        let table;
        let sizing = match (costs, &self.timings) {
            (Some(costs), _) => {
                ensure!(
                    costs.len() > max_nodes,
                    "costs must have an entry for each number of nodes from 0 to {max_nodes}, got {}",
                    costs.len()
                );
                ensure!(costs.iter().all(|&cost| cost > 0.0), "each of costs must be above 0");
                Sizing::Given(costs)
            }
            (None, Some(timings)) if self.any_is_salted(ids.iter().copied()) => {
                table = Costs::Measured(timings).table(ids.len());
                table.as_ref().map_or(Sizing::Given(&[]), |table| Sizing::ByCost(table.into()))
            }
            (None, Some(timings)) => Sizing::ByCost(Costs::Measured(timings)),
            (None, None) => Sizing::Whole,
        };
        let mut host_drafts = HashMap::default();
        for (id, draft) in drafts {
            let earlier =
                host_drafts.insert(*id, Arc::new(HostDraft::new(draft, self.model.vocab_size)?));
            ensure!(earlier.is_none(), "drafts has two for request {id}");
        }
        let schedule = |&id: &u64| ScheduledRequest {
            host_draft: host_drafts.remove(&id),
            ..ScheduledRequest::new(id, max_nodes, tree)
        };
        let scheduled: Vec<_> = ids.iter().map(schedule).collect();
        if let Some(id) = host_drafts.keys().min() {
            return Err(Error::Invalid(format!(
                "drafts has one for request {id}, which is not in this step"
            )));
        }
        ensure!(
            drafts.is_empty() || self.requests.speculator().drafter.is_some(),
            "drafts need the mode \"auto\""
        );
        self.requests.propose(&scheduled, Budget::new(max_nodes, sizing, scheduled.len()), None)
    }

    /// An output for each request of `step` that has not been cancelled since. Those that are finished
    /// leave the batch. `seconds` is how long the pass took, from which later drafts are sized.
    ///
    /// A bad row or a callback's error ends its own request. If the call itself fails, nothing changes.
    pub fn verify(
        &mut self,
        step: &Step,
        logits: &dyn Logits,
        threads: usize,
        seconds: Option<f64>,
    ) -> Result<Vec<Output>> {
        ensure!(threads > 0, "threads must be 1 or more, got 0");
        ensure!(
            seconds.is_none_or(|seconds| seconds >= 0.0 && seconds.is_finite()),
            "seconds must be a finite number, 0 or more"
        );
        let outputs = self.requests.verify(step, logits, threads)?;
        if let Some(seconds) = seconds.filter(|_| !step.entries.is_empty()) {
            let feeds: Vec<_> =
                step.entries.iter().map(|entry| entry.position - entry.keep).collect();
            self.timings.get_or_insert_default().lock().record_pass(&feeds, step.nodes(), seconds);
        }
        Ok(outputs)
    }

    fn any_is_salted(&self, ids: impl Iterator<Item = u64>) -> bool {
        ids.filter_map(|id| self.get(id)).any(|request| !request.salt().is_none())
    }
}
