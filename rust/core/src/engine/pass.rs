//! The one decode loop's step: schedule, draft, forward, verify, keep, deliver.
//!
//! A step admits waiting requests, and gives each running one a KV cache slot and its part of the prefill.
//! Those that feed their last token get drafts, from one budget. One forward pass serves them all, and the
//! cache then keeps only the draft tokens that were accepted. After a failed pass its requests are run one at a
//! time, so that the error goes to the one that causes it.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashSet;

use super::admission::{RunningRequest, Scheduler};
use super::cache::CacheOwner;
use super::config::{Config, Profile, Resolved};
use super::model::{Clock, Model, Part, Runtime};
use super::queue::{Queue, RequestHandle};
use super::schedule::{ScheduledWork, schedule};
use super::snapshot::Learning;
use crate::batch::{Output, Requests, ScheduledRequest, Step};
use crate::error::{Error, Result, ensure};
use crate::shared::{Detach, Shared};
use crate::speculation::budget::{Budget, CostModel, CostTable, Costs, Sizing, token_worths};
use crate::speculation::speculator::DraftModel;
use crate::speculation::tree::Tree;
use crate::speculation::tuning::{
    LONGEST_PREFILL_WITH_TREE, PREFILL_CHUNK, WIDEST_DRAFT, WIDEST_PASS,
};

pub struct Engine {
    scheduler: Scheduler,
    cache_owner: Arc<CacheOwner>,
    draft_cache_owner: Arc<CacheOwner>,
    table: Arc<CostTable>,
    timings: Shared<CostModel>,
    reason: Option<String>,
}

/// The work of one pass, each part with its request's place among the running.
type Work = [(usize, ScheduledWork)];

impl Engine {
    pub fn new(
        config: Config,
        target: &Profile,
        draft_model: Option<&Profile>,
        detach: Detach,
    ) -> Result<Self> {
        let Resolved { mode, speculator, costs, table, timings, reason } =
            config.resolve(target, draft_model)?;
        let Config { max_sequences, max_waiting, reuses_prefix, .. } = config;
        let [cache_owner, draft_cache_owner] =
            [(); 2].map(|()| Arc::new(CacheOwner { max_sequences, reuses_prefix }));
        let scheduler = Scheduler {
            batch: Requests::new(target.capabilities.vocab_size, speculator, detach),
            queue: Queue::new(max_waiting, mode, costs),
            running: Vec::new(),
        };
        Ok(Self {
            scheduler,
            cache_owner,
            draft_cache_owner,
            table: table.into(),
            timings: timings.as_target,
            reason,
        })
    }

    /// Why the speculation that was asked for is off, if it is.
    pub fn reason(&self) -> Option<&str> {
        self.reason.as_deref()
    }

    /// Whether `step` has a use for a draft model.
    pub fn uses_draft_model(&self) -> bool {
        self.scheduler.batch.speculator().draft_model.is_some()
    }

    /// What it learns into, which another thread can save or replace while it steps.
    pub fn learning(&self) -> Learning {
        Learning {
            costs: self.timings.clone(),
            speculator: self.scheduler.batch.speculator().clone(),
        }
    }

    pub fn queue(&self) -> &Queue {
        &self.scheduler.queue
    }

    /// Frees the running requests that were aborted.
    pub fn prune(&mut self) {
        self.scheduler.prune();
    }

    /// Runs one pass, if there is any request. `awaited` is the request that the caller is waiting on.
    ///
    /// A failure goes to the request that caused it. Only an interrupt fails the call, and the next
    /// step goes on from there.
    pub fn step(
        &mut self,
        target: Runtime,
        draft: Option<Runtime>,
        clock: Clock,
        awaited: Option<&RequestHandle>,
    ) -> Result<()> {
        self.prune();
        let sequences = target.capabilities.sequences;
        let (most, awaited) =
            (self.cache_owner.max_sequences.min(sequences), awaited.filter(|_| sequences == 1));
        self.scheduler.admit(most, target.capabilities.cache_tokens, awaited);
        let running = &self.scheduler.running;
        let suspect = running.iter().position(|running| running.submitted.is_suspect);
        let places = suspect.map_or(0..running.len(), |place| place..place + 1);
        if places.is_empty() {
            return Ok(());
        }
        let (cache_owner, draft_cache_owner) =
            (self.cache_owner.clone(), self.draft_cache_owner.clone());
        let mut model = Model::new(target, &cache_owner, clock);
        let mut draft_model = draft
            .filter(|_| self.uses_draft_model())
            .map(|draft| Model::new(draft, &draft_cache_owner, clock));
        self.release(&model, draft_model.as_ref());
        let result = self.pass(places.clone(), &mut model, draft_model.as_mut(), clock);
        let result = result.or_else(|error| self.blame(places, error));
        self.release(&model, draft_model.as_ref());
        self.prune();
        result
    }

    fn pass(
        &mut self,
        places: Range<usize>,
        model: &mut Model,
        mut draft_model: Option<&mut Model>,
        clock: Clock,
    ) -> Result<()> {
        let began = clock()?;
        model.sweep()?;
        draft_model.take_if(|_| {
            places.clone().all(|place| self.scheduler.request(place).skips_draft_model())
        });
        if let Some(Err(error)) = draft_model.as_deref_mut().map(Model::sweep) {
            return self.drop_draft_model(places, error);
        }
        let work = self.schedule(places.clone(), model)?;
        let (table, timings) = (self.table.clone(), self.timings.clone());
        let costs =
            if self.is_timed(&work) { Costs::Measured(&timings) } else { Costs::from(&*table) };
        let step = match self.propose(&work, costs, model, draft_model.as_deref_mut()) {
            Err(error) if draft_model.is_some() => return self.drop_draft_model(places, error),
            step => step?,
        };

        let forward_began = clock()?;
        let no_draft = Tree::default();
        let logits = model.forward(self.parts(&work, &step, &no_draft))?;
        let outputs = self.scheduler.batch.verify(&step, &*logits, 1)?;
        drop(logits);
        // The tokens are committed, so they are delivered whatever fails from here on.
        let ended = model.keep(&self.paths(&work, &outputs)).and_then(|()| clock());
        if let Ok(ended) = ended {
            if let Costs::Measured(timings) = costs {
                timings.lock().record_pass(&fed_counts(&work), step.nodes(), ended - forward_began);
            }
            self.account(
                &work,
                [ended - began, model.seconds, draft_model.map_or(0.0, |model| model.seconds)],
            );
        }
        self.deliver(&work, outputs, ended.is_ok());
        ended.map(drop)
    }

    fn running(&self, place: usize) -> &RunningRequest {
        &self.scheduler.running[place]
    }

    fn is_timed(&self, work: &Work) -> bool {
        work.iter().all(|&(place, _)| {
            self.running(place).submitted.is_timed && self.scheduler.request(place).allows_timings()
        })
    }

    /// Frees the slots of all but the requests that run on.
    fn release(&self, model: &Model, draft_model: Option<&Model>) {
        let going = self.scheduler.running.iter().filter(|running| !running.is_finished());
        let going: HashSet<_> = going.map(|running| running.id).collect();
        for model in [Some(model), draft_model].into_iter().flatten() {
            model.release(|id| going.contains(&id));
        }
    }

    fn schedule(
        &self,
        places: Range<usize>,
        model: &mut Model,
    ) -> Result<Vec<(usize, ScheduledWork)>> {
        // A prompt that has the model to itself goes in whole, as it would with no engine.
        let is_alone = self.cache_owner.max_sequences.min(model.capabilities().sequences) == 1;
        let prefill_tokens = if is_alone || !model.capabilities().can_roll_back {
            usize::MAX
        } else {
            PREFILL_CHUNK
        };
        if is_alone
            && !self.cache_owner.reuses_prefix
            && !model.holds(self.running(places.start).id)
        {
            let request = self.scheduler.request(places.start);
            model.make_room(request.tokens().len() + request.remaining() + WIDEST_DRAFT)?;
        }
        let work = schedule(
            &self.scheduler,
            places,
            model,
            prefill_tokens,
            self.cache_owner.reuses_prefix,
        )?;
        ensure!(!work.is_empty(), "the text does not fit the backend's cache");
        for &(place, work) in &work {
            let stats = &mut self.running(place).submitted.progress.lock().stats;
            if stats.steps == 0 && stats.counts.tokens == 0 {
                stats.cached_tokens = match work {
                    ScheduledWork::Feeds { start, .. } => start,
                    ScheduledWork::SharesLogitsWith(_) => self.tokens(place).len(),
                };
            }
        }
        Ok(work)
    }

    fn tokens(&self, place: usize) -> &[u32] {
        self.scheduler.request(place).tokens()
    }

    /// Drafts for the requests that feed the last of their tokens.
    fn propose(
        &mut self,
        work: &Work,
        costs: Costs,
        model: &Model,
        draft_model: Option<&mut Model>,
    ) -> Result<Step> {
        let (capabilities, feeds) = (model.capabilities(), fed_counts(work));
        let room = model.spare_tokens() / feeds.len();
        let mut scheduled: Vec<ScheduledRequest> = Vec::with_capacity(work.len());
        for &(place, work) in work {
            let id = self.running(place).id;
            match work {
                ScheduledWork::Feeds { start, end, .. } if end == self.tokens(place).len() => {
                    let may_branch =
                        capabilities.can_branch && end - start <= LONGEST_PREFILL_WITH_TREE;
                    scheduled.push(ScheduledRequest {
                        capacity: room,
                        ..ScheduledRequest::new(id, WIDEST_DRAFT, may_branch)
                    });
                }
                ScheduledWork::Feeds { .. } => {}
                ScheduledWork::SharesLogitsWith(twin) => {
                    let shares_logits_with =
                        scheduled.iter().position(|each| each.id == self.running(twin).id);
                    scheduled.push(ScheduledRequest {
                        shares_logits_with,
                        ..ScheduledRequest::new(id, 0, false)
                    });
                }
            }
        }
        self.favour_laggards(&mut scheduled, costs, feeds.len());
        let sizing = Sizing::ByCost(costs);
        let (batch, budget) =
            (&mut self.scheduler.batch, Budget::new(WIDEST_PASS, sizing, feeds.len()));
        let Some(draft_model) = draft_model else { return batch.propose(&scheduled, budget, None) };
        let step = batch.propose(&scheduled, budget, Some(draft_model as &mut dyn DraftModel));
        // If it shares the target's cache, its texts may now make way for the target's nodes.
        draft_model.release(|_| true);
        step
    }

    /// Where nobody reads a text before all are done, and none waits for a place, the last one counts.
    fn favour_laggards(&self, scheduled: &mut [ScheduledRequest], costs: Costs, texts: usize) {
        let Scheduler { batch, queue, running } = &self.scheduler;
        let is_awaited_together = |RunningRequest { submitted, .. }: &RunningRequest| {
            !submitted.options.is_stream && submitted.key.salt == running[0].submitted.key.salt
        };
        let is_closed = scheduled.len() > 1
            && running.iter().all(is_awaited_together)
            && queue.waiting.lock().is_empty();
        if is_closed && let Some(rows_share) = costs.rows_share(texts) {
            let remaining = |each: &ScheduledRequest| {
                batch.get(each.id).map_or(0, |request| request.remaining())
            };
            let worths =
                token_worths(&scheduled.iter().map(remaining).collect::<Vec<_>>(), rows_share);
            scheduled.iter_mut().zip(worths).for_each(|(each, worth)| each.priority = worth);
        }
    }

    fn parts<'a>(&'a self, work: &Work, step: &'a Step, no_draft: &'a Tree) -> Vec<Part<'a>> {
        // The entries are in the order of the work, as are the outputs.
        let mut entries = step.entries.iter().peekable();
        let part = |&(place, work): &(usize, ScheduledWork)| {
            let entry = entries.next_if(|entry| entry.id == self.running(place).id);
            let ScheduledWork::Feeds { slot, start, end } = work else { return None };
            let tokens = &self.tokens(place)[start..end];
            Some(match entry {
                Some(entry) => Part::to_verify(slot, tokens, &entry.draft.tree),
                None => Part { slot, tokens, tree: no_draft, wanted: Vec::new() },
            })
        };
        work.iter().filter_map(part).collect()
    }

    fn paths<'a>(&self, work: &Work, outputs: &'a [Output]) -> Vec<&'a [usize]> {
        let mut outputs = outputs.iter().peekable();
        let path = |&(place, work): &(usize, ScheduledWork)| {
            let output = outputs.next_if(|output| output.id == self.running(place).id);
            matches!(work, ScheduledWork::Feeds { .. })
                .then(|| output.map_or(&[][..], |output| &output.path))
        };
        work.iter().filter_map(path).collect()
    }

    fn account(&self, work: &Work, [seconds, backend_seconds, draft_model_seconds]: [f64; 3]) {
        for &(place, _) in work {
            let stats = &mut self.running(place).submitted.progress.lock().stats;
            stats.steps += 1;
            stats.seconds += seconds;
            stats.backend_seconds += backend_seconds;
            stats.draft_model_seconds += draft_model_seconds;
        }
    }

    fn deliver(&mut self, work: &Work, outputs: Vec<Output>, has_passed: bool) {
        let mut places = work.iter().map(|(place, _)| *place);
        for output in outputs {
            let Some(place) = places.find(|&place| self.running(place).id == output.id) else {
                break;
            };
            let submitted = &mut self.scheduler.running[place].submitted;
            submitted.is_suspect &= !has_passed;
            // Its reader may have aborted it during the pass.
            let mut progress = submitted.progress.lock();
            if !progress.is_finished() {
                progress.deliver(output);
            }
        }
    }

    /// A draft model only saves time, so the requests of a pass in which it fails go on without it.
    fn drop_draft_model(&mut self, places: Range<usize>, error: Error) -> Result<()> {
        if let Error::Interrupt(_) = error {
            return Err(error);
        }
        let reason = format!("the draft model failed, so decoding went on without it: {error}");
        for RunningRequest { id, submitted } in &self.scheduler.running[places] {
            self.scheduler
                .batch
                .get_mut(*id)
                .into_iter()
                .for_each(|request| request.skip_draft_model());
            submitted.progress.lock().reason.get_or_insert_with(|| reason.clone());
        }
        Ok(())
    }

    /// The requests of a pass that failed are each tried alone. One that fails alone too is ended.
    fn blame(&mut self, places: Range<usize>, error: Error) -> Result<()> {
        match (&mut self.scheduler.running[places], error) {
            (_, interrupt @ Error::Interrupt(_)) => return Err(interrupt),
            ([running], error) if running.submitted.is_suspect && !running.is_finished() => {
                running.submitted.progress.lock().fail(error)
            }
            (all, _) => all.iter_mut().for_each(|running| running.submitted.is_suspect = true),
        }
        Ok(())
    }
}

/// How many tokens each request that feeds any has before its draft.
fn fed_counts(work: &Work) -> Vec<usize> {
    let count = |(_, work): &(usize, ScheduledWork)| match work {
        ScheduledWork::Feeds { start, end, .. } => Some(end - start),
        ScheduledWork::SharesLogitsWith(_) => None,
    };
    work.iter().filter_map(count).collect()
}
