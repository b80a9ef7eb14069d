//! The one decode loop's step: schedule, draft, forward, verify, keep, deliver.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashSet;

use super::cache::Tenant;
use super::model::{Clock, Model, Part, Runtime};
use super::schedule::{Arrival, Queue, Turn, take_turns};
use super::ticket::Ticket;
use crate::batch::{Ask, Batch, Output, Request, Step, accepted_nodes};
use crate::error::{Error, Result, ensure};
use crate::limits::{MAX_SEQUENCES, check_size};
use crate::shared::Shared;
use crate::speculation::budget::{Budget, CostModel, Sizing, token_worths};
use crate::speculation::speculator::DraftModel;
use crate::speculation::tree::Tree;
use crate::speculation::tuning::{
    LONGEST_PREFILL_WITH_TREE, PREFILL_CHUNK, WIDEST_DRAFT, WIDEST_PASS,
};

pub struct Config {
    pub max_sequences: usize,
    pub reuses_prefix: bool,
    /// What steps cost on the backend. It may outlive the engine.
    pub costs: Shared<CostModel>,
}

pub struct Engine {
    batch: Batch,
    queue: Queue,
    tenant: Arc<Tenant>,
    draft_tenant: Arc<Tenant>,
    costs: Shared<CostModel>,
}

/// The turns of one pass, each with its job's place in the queue.
type Turns = [(usize, Turn)];

impl Engine {
    pub fn new(
        batch: Batch,
        Config { max_sequences, reuses_prefix, costs }: Config,
    ) -> Result<Self> {
        check_size("max_sequences", max_sequences, MAX_SEQUENCES)?;
        let [tenant, draft_tenant] =
            [(); 2].map(|()| Arc::new(Tenant { max_sequences, reuses_prefix }));
        Ok(Self { batch, queue: Queue::default(), tenant, draft_tenant, costs })
    }

    /// Its text, at its longest, must fit the backend's context and cache.
    pub fn submit(&mut self, request: Request, ticket: Ticket, is_stream: bool) {
        if self.is_idle()
            && let Some(draft_model) = &self.batch.speculator().draft_model
        {
            draft_model.record.stats.lock().start_afresh();
        }
        self.queue.waiting.push_back(Arrival { request, ticket, is_stream });
    }

    pub fn is_idle(&self) -> bool {
        self.queue.jobs.is_empty() && self.queue.waiting.is_empty()
    }

    /// Frees the requests that were given up.
    pub fn prune(&mut self) {
        self.queue.prune(&mut self.batch);
    }

    /// Runs one pass, if there is any request. `awaited` is the ticket that the caller is waiting on.
    ///
    /// A failure goes to the request that caused it. Only an interrupt fails the call, and the next
    /// step goes on from there.
    pub fn step(
        &mut self,
        target: Runtime,
        draft: Option<Runtime>,
        clock: Clock,
        awaited: Option<&Ticket>,
    ) -> Result<()> {
        self.prune();
        if let (1, Some(awaited)) = (target.abilities.sequences, awaited) {
            self.queue.prefer(awaited, &mut self.batch);
        }
        let most = self.tenant.max_sequences.min(target.abilities.sequences);
        let admitted = self.queue.admit(&mut self.batch, most, target.abilities.cache_tokens);
        let suspect = self.queue.jobs[..admitted].iter().position(|job| job.is_suspect);
        let running = suspect.map_or(0..admitted, |place| place..place + 1);
        if running.is_empty() {
            return Ok(());
        }
        let (tenant, draft_tenant) = (self.tenant.clone(), self.draft_tenant.clone());
        let mut model = Model::new(target, &tenant, clock);
        let mut draft_model = draft.map(|draft| Model::new(draft, &draft_tenant, clock));
        self.release(admitted, &model, draft_model.as_ref());
        let result = self.pass(running.clone(), &mut model, draft_model.as_mut(), clock);
        let result = result.or_else(|error| self.blame(running, error));
        self.release(admitted, &model, draft_model.as_ref());
        self.prune();
        result
    }

    fn pass(
        &mut self,
        running: Range<usize>,
        model: &mut Model,
        mut draft_model: Option<&mut Model>,
        clock: Clock,
    ) -> Result<()> {
        let began = clock()?;
        model.sweep()?;
        draft_model.as_deref_mut().map_or(Ok(()), Model::sweep)?;
        let turns = self.schedule(running, model)?;
        let step = self.propose(&turns, model, draft_model.as_deref_mut())?;

        let forward_began = clock()?;
        let no_draft = Tree::default();
        let logits = model.forward(self.parts(&turns, &step, &no_draft))?;
        let outputs = self.batch.verify(&step, &*logits, 1)?;
        drop(logits);
        // The tokens are committed, so they are delivered whatever fails from here on.
        let ended = model.keep(&self.paths(&turns, &outputs)).and_then(|()| clock());
        if let Ok(ended) = ended {
            self.costs.lock().record_pass(
                &fed_counts(&turns),
                step.nodes(),
                accepted_nodes(&outputs),
                ended - forward_began,
            );
            self.account(
                &turns,
                [ended - began, model.seconds, draft_model.map_or(0.0, |model| model.seconds)],
            );
        }
        self.deliver(&turns, &step, outputs).and(ended.map(|_| ()))
    }

    /// Frees the slots of all but the first `admitted` jobs that go on.
    fn release(&self, admitted: usize, model: &Model, draft_model: Option<&Model>) {
        let going = self.queue.jobs[..admitted].iter().filter(|job| !job.ticket.lock().is_over);
        let going: HashSet<_> = going.map(|job| job.id).collect();
        for model in [Some(model), draft_model].into_iter().flatten() {
            model.release(|id| going.contains(&id));
        }
    }

    fn schedule(&mut self, running: Range<usize>, model: &mut Model) -> Result<Vec<(usize, Turn)>> {
        // A prompt that has the model to itself goes in whole, as it would with no engine.
        let is_alone = self.tenant.max_sequences.min(model.abilities().sequences) == 1;
        let prefill_tokens =
            if is_alone || !model.abilities().can_roll_back { usize::MAX } else { PREFILL_CHUNK };
        let mut turns = take_turns(
            &self.queue.jobs[running.clone()],
            &self.batch,
            model,
            prefill_tokens,
            self.tenant.reuses_prefix,
        )?;
        ensure!(!turns.is_empty(), "the text does not fit the backend's cache");
        for (place, turn) in &mut turns {
            *place += running.start;
            let (length, job) = (self.text(*place).len(), &mut self.queue.jobs[*place]);
            let stats = &mut job.ticket.lock().stats;
            if stats.steps == 0 {
                stats.cached_tokens =
                    if let Turn::Feeds { start, .. } = turn { *start } else { length };
            }
            job.has_started = true;
        }
        Ok(turns)
    }

    fn text(&self, place: usize) -> &[u32] {
        self.batch.get(self.queue.jobs[place].id).map_or(&[], Request::tokens)
    }

    /// Drafts for the turns that reach the end of their texts.
    fn propose(
        &mut self,
        turns: &Turns,
        model: &Model,
        draft_model: Option<&mut Model>,
    ) -> Result<Step> {
        let (abilities, feeds) = (model.abilities(), fed_counts(turns));
        let room = model.spare_tokens() / feeds.len();
        let mut asks: Vec<Ask> = Vec::with_capacity(turns.len());
        for (place, turn) in turns {
            let id = self.queue.jobs[*place].id;
            match *turn {
                Turn::Feeds { start, end, .. } if end == self.text(*place).len() => {
                    let may_branch =
                        abilities.can_branch && end - start <= LONGEST_PREFILL_WITH_TREE;
                    asks.push(Ask {
                        id,
                        widest: WIDEST_DRAFT,
                        room,
                        may_branch,
                        worth: 1.0,
                        twin_of: None,
                    });
                }
                Turn::Feeds { .. } => {}
                Turn::Twin(turn) => {
                    let twin_of =
                        asks.iter().position(|ask| ask.id == self.queue.jobs[turns[turn].0].id);
                    asks.push(Ask { twin_of, ..Ask::new(id, 0, false) });
                }
            }
        }
        self.favour_laggards(&mut asks, feeds.len());
        let sizing = Sizing::Measured { costs: &self.costs, may_probe: CostModel::is_step(&feeds) };
        let budget = Budget { max_nodes: WIDEST_PASS, sizing, texts: feeds.len() };
        let Some(draft_model) = draft_model else { return self.batch.propose(&asks, budget, None) };
        let step = self.batch.propose(&asks, budget, Some(draft_model as &mut dyn DraftModel));
        // If it shares the target's cache, its texts may now make way for the target's nodes.
        draft_model.release(|_| true);
        step
    }

    /// Where nobody reads a text before all are done, and none waits for a place, the last one counts.
    fn favour_laggards(&self, asks: &mut [Ask], texts: usize) {
        let Queue { jobs, waiting } = &self.queue;
        let is_closed =
            asks.len() > 1 && waiting.is_empty() && !jobs.iter().any(|job| job.is_stream);
        if is_closed && let Some(rows_share) = self.costs.lock().rows_share(texts) {
            let remaining: Vec<_> = asks
                .iter()
                .map(|ask| self.batch.get(ask.id).map_or(0, Request::remaining))
                .collect();
            asks.iter_mut()
                .zip(token_worths(&remaining, rows_share))
                .for_each(|(ask, worth)| ask.worth = worth);
        }
    }

    fn parts<'a>(&'a self, turns: &Turns, step: &'a Step, no_draft: &'a Tree) -> Vec<Part<'a>> {
        // The entries are in the order of their turns, as are the outputs.
        let mut entries = step.entries.iter().peekable();
        let part = |(place, turn): &(usize, Turn)| {
            let entry = entries.next_if(|entry| entry.id == self.queue.jobs[*place].id);
            let Turn::Feeds { slot, start, end } = *turn else { return None };
            let tokens = &self.text(*place)[start..end];
            Some(match entry {
                Some(entry) => Part::to_verify(slot, tokens, &entry.draft.tree),
                None => Part { slot, tokens, tree: no_draft, wanted: Vec::new() },
            })
        };
        turns.iter().filter_map(part).collect()
    }

    fn paths<'a>(&self, turns: &Turns, outputs: &'a [Output]) -> Vec<&'a [usize]> {
        let mut outputs = outputs.iter().peekable();
        let path = |(place, turn): &(usize, Turn)| {
            let output = outputs.next_if(|output| output.id == self.queue.jobs[*place].id);
            matches!(turn, Turn::Feeds { .. })
                .then(|| output.map_or(&[][..], |output| &output.path))
        };
        turns.iter().filter_map(path).collect()
    }

    fn account(&self, turns: &Turns, [seconds, backend_seconds, draft_model_seconds]: [f64; 3]) {
        for (place, _) in turns {
            let stats = &mut self.queue.jobs[*place].ticket.lock().stats;
            stats.steps += 1;
            stats.seconds += seconds;
            stats.backend_seconds += backend_seconds;
            stats.draft_model_seconds += draft_model_seconds;
        }
    }

    /// An interrupt that struck one request's callback ends that request, and goes to the caller.
    fn deliver(&mut self, turns: &Turns, step: &Step, outputs: Vec<Output>) -> Result<()> {
        let (mut places, mut result) = (turns.iter().map(|(place, _)| *place), Ok(()));
        for mut output in outputs {
            let Some(place) = places.find(|&place| self.queue.jobs[place].id == output.id) else {
                break;
            };
            if let Some(error @ Error::Interrupt(_)) = &mut output.error {
                result = Err(std::mem::replace(
                    error,
                    Error::Callback("the request was interrupted".into()),
                ));
            }
            let (job, draft) = (&mut self.queue.jobs[place], &step.entries[output.entry].draft);
            job.is_suspect = false;
            job.ticket.lock().deliver(output, draft);
        }
        result
    }

    /// A pass that failed for one request ends it. If there were several, each is tried alone.
    fn blame(&mut self, running: Range<usize>, error: Error) -> Result<()> {
        match (&mut self.queue.jobs[running], error) {
            (_, interrupt @ Error::Interrupt(_)) => return Err(interrupt),
            ([job], error) if !job.ticket.lock().is_over => job.ticket.lock().fail(error),
            (jobs, _) => jobs.iter_mut().for_each(|job| job.is_suspect = true),
        }
        Ok(())
    }
}

/// How many tokens each turn that feeds any has before its draft.
fn fed_counts(turns: &Turns) -> Vec<usize> {
    let count = |(_, turn): &(usize, Turn)| match turn {
        Turn::Feeds { start, end, .. } => Some(end - start),
        Turn::Twin(_) => None,
    };
    turns.iter().filter_map(count).collect()
}
