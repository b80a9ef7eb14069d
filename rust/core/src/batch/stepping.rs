//! The requests of a batch or an engine, and the two halves of their step.
//!
//! `propose` drafts and changes no request. `verify` has three phases: every request draws, on any thread; then
//! each turns its tokens into an output; and last all advance. The host's callbacks run only in the first
//! two, which can be undone, so an interrupt never leaves a step half done.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::request::{Drawn, Emitted, Request};
use super::step::{Entry, Output, ScheduledRequest, Step};
use crate::error::{Error, Result, ensure};
use crate::limits::{MAX_DRAFT, MAX_ROWS};
use crate::sampling::Workers;
use crate::shared::Detach;
use crate::speculation::budget::Budget;
use crate::speculation::speculator::{DraftModel, Recycling, SequenceState, Speculator};
use crate::speculation::{Draft, Logits};

/// Verifying more requests than this is long work.
const FEW_REQUESTS: usize = 4;

/// By id. Ids rise in the order of arrival.
type ById = IndexMap<u64, Box<Request>, RandomState>;

/// A request of a step, with its entry's place there.
type Job<'a> = (usize, &'a mut Request);

pub struct Requests {
    vocab_size: usize,
    speculator: Speculator,
    detach: Detach,
    requests: ById,
    next_id: u64,
}

/// The requests with these ids, in that order. Each id may be named once.
fn pick(
    requests: &mut ById,
    ids: impl ExactSizeIterator<Item = u64>,
) -> Result<Vec<Option<&mut Request>>> {
    let mut picked: Vec<_> = (0..ids.len()).map(|_| None).collect();
    let found =
        ids.enumerate().filter_map(|(place, id)| Some((requests.get_index_of(&id)?, place)));
    let mut found: Vec<_> = found.collect();
    found.sort_unstable();
    // `nth` jumps, so the requests that are not named cost nothing.
    let (mut rest, mut next) = (requests.values_mut(), 0);
    for (index, place) in found {
        ensure!(index >= next, "requests must all differ, but number {place} came before");
        picked[place] = rest.nth(index - next).map(|request| &mut **request);
        next = index + 1;
    }
    Ok(picked)
}

impl Requests {
    pub fn new(vocab_size: usize, speculator: Speculator, detach: Detach) -> Self {
        Self { vocab_size, speculator, detach, requests: ById::default(), next_id: 0 }
    }

    pub fn len(&self) -> usize {
        self.requests.len()
    }

    pub fn speculator(&self) -> &Speculator {
        &self.speculator
    }

    /// Returns the request's id.
    pub fn add(&mut self, request: impl Into<Box<Request>>) -> u64 {
        self.next_id += 1;
        self.requests.insert(self.next_id, request.into());
        self.next_id
    }

    /// Takes a request out. It teaches the drafter nothing, and may be added again.
    pub fn remove(&mut self, id: u64) -> Option<Box<Request>> {
        self.requests.swap_remove(&id)
    }

    pub fn get(&self, id: u64) -> Option<&Request> {
        self.requests.get(&id).map(|request| &**request)
    }

    pub(crate) fn get_mut(&mut self, id: u64) -> Option<&mut Request> {
        self.requests.get_mut(&id).map(|request| &mut **request)
    }

    /// Those of the unfinished requests, in the order of arrival.
    pub fn ids(&self) -> Vec<u64> {
        let mut ids: Vec<_> = self.requests.keys().copied().collect();
        ids.sort_unstable();
        ids
    }

    /// Drafts for a step. No text changes, so a step whose pass fails can be proposed again.
    pub fn propose(
        &mut self,
        scheduled: &[ScheduledRequest],
        budget: Budget,
        draft_model: Option<&mut dyn DraftModel>,
    ) -> Result<Step> {
        ensure!(
            budget.max_nodes <= MAX_DRAFT,
            "max_nodes must be at most {MAX_DRAFT}, got {}",
            budget.max_nodes
        );
        ensure!(
            scheduled.len() <= MAX_ROWS - MAX_DRAFT,
            "a step may hold {} requests, got {}",
            MAX_ROWS - MAX_DRAFT,
            scheduled.len()
        );
        let (mut texts, mut entries) = (Vec::new(), Vec::with_capacity(scheduled.len()));
        for (each, request) in
            scheduled.iter().zip(pick(&mut self.requests, scheduled.iter().map(|each| each.id))?)
        {
            let request = request.ok_or_else(|| {
                Error::Invalid(
                    "requests must be in the batch, but one has finished or was cancelled".into(),
                )
            })?;
            let (keep, position) = (request.held, request.tokens().len());
            entries.push(Entry {
                id: each.id,
                keep,
                position,
                draft: Draft::default(),
                first_row: 0,
                recycling: Recycling::None,
                host_draft: each.host_draft.clone(),
                steps: request.counts.steps,
            });
            let max_draft_tokens =
                request.drafting.width.unwrap_or(each.max_draft_tokens).min(each.capacity);
            if self.speculator.is_on() && max_draft_tokens > 0 && each.shares_logits_with.is_none()
            {
                let room = max_draft_tokens.min(request.most_nodes(self.vocab_size));
                let forced = request.forced(room, self.vocab_size)?;
                let Request { sampler, drafting, .. } = request;
                texts.push((
                    entries.len() - 1,
                    SequenceState {
                        id: each.id,
                        sampler,
                        drafting,
                        room,
                        may_branch: each.may_branch,
                        worth: each.priority,
                        forced,
                        host_draft: each.host_draft.clone(),
                    },
                ));
            }
        }
        texts.sort_by_key(|(_, text)| text.drafting.salt);
        let (places, mut texts): (Vec<_>, Vec<_>) = texts.into_iter().unzip();
        if !texts.is_empty() {
            let drafts = self.speculator.propose(
                &mut texts,
                budget,
                draft_model,
                self.vocab_size,
                self.detach,
            )?;
            for (place, (draft, recycling)) in places.into_iter().zip(drafts) {
                (entries[place].draft, entries[place].recycling) = (draft, recycling);
            }
        }
        let mut rows = 0;
        for (place, each) in scheduled.iter().enumerate() {
            entries[place].first_row =
                each.shares_logits_with.map_or(rows, |twin| entries[twin].first_row);
            rows += each.shares_logits_with.map_or(entries[place].draft.tree.len() + 1, |_| 0);
        }
        Ok(Step { entries, rows })
    }

    /// An output for each request of `step` that has not been cancelled since. Those that are finished
    /// leave the batch.
    ///
    /// A bad row or a callback's error ends its own request. If the call itself fails, nothing changes.
    pub fn verify(
        &mut self,
        step: &Step,
        logits: &dyn Logits,
        threads: usize,
    ) -> Result<Vec<Output>> {
        ensure!(
            logits.count() == step.rows,
            "logits must have {} rows, one for each request and one for each draft node, got {}",
            step.rows,
            logits.count()
        );
        let mut jobs = Vec::with_capacity(step.entries.len());
        for (place, request) in pick(&mut self.requests, step.entries.iter().map(|entry| entry.id))?
            .into_iter()
            .enumerate()
        {
            let Some(request) = request else { continue };
            ensure!(
                request.counts.steps == step.entries[place].steps,
                "this step is out of date: one of its requests has moved on"
            );
            jobs.push((place, request));
        }
        let (workers, vocab_size) = (Workers::new(threads), self.vocab_size);
        let is_interrupted = AtomicBool::new(false);
        let drawn =
            self.detach.run(jobs.len() > FEW_REQUESTS || (threads > 1 && jobs.len() > 1), || {
                workers.map(logits.device(), jobs.iter_mut(), |(place, request)| {
                    // The call will fail, and a second interrupt in another callback would be lost.
                    if is_interrupted.load(Ordering::Relaxed) {
                        return Ok(Drawn::default());
                    }
                    let draw = AssertUnwindSafe(|| {
                        request.draw(&step.entries[*place], logits, vocab_size)
                    });
                    let drawn =
                        catch_unwind(draw).unwrap_or_else(|panic| Err(Error::from_panic(&*panic)));
                    if let Err(Error::Interrupt(_)) = drawn {
                        is_interrupted.store(true, Ordering::Relaxed);
                    }
                    drawn
                })
            });
        let emitted = drawn
            .and_then(unless_interrupted)
            .and_then(|drawn| emit_all(&self.speculator, &mut jobs, drawn, step, logits));
        let emitted = emitted.inspect_err(|_| {
            for (place, request) in &mut jobs {
                request.sampler.restore(step.entries[*place].position);
            }
        })?;

        let mut outputs = Vec::with_capacity(jobs.len());
        for ((place, request), emitted) in jobs.into_iter().zip(emitted) {
            let entry = &step.entries[place];
            let output = emitted.and_then(|(drawn, emitted)| {
                conclude(&self.speculator, request, entry, drawn, emitted, self.detach)
            });
            outputs.push(Output {
                counts: request.counts,
                id: entry.id,
                entry: place,
                is_watermarked: request.sampler.is_watermarked(),
                ..output.unwrap_or_else(Output::failed)
            });
        }
        for output in outputs.iter().filter(|output| output.finish_reason.is_some()) {
            self.requests.swap_remove(&output.id);
        }
        Ok(outputs)
    }
}

/// An interrupt is no request's own error, and fails the call.
fn unless_interrupted(mut drawn: Vec<Result<Drawn>>) -> Result<Vec<Result<Drawn>>> {
    match drawn.iter().position(|drawn| matches!(drawn, Err(Error::Interrupt(_)))) {
        Some(place) => drawn.swap_remove(place).map(|_| Vec::new()),
        None => Ok(drawn),
    }
}

/// Turns each job's tokens into its output. After an interrupt, only the samplers have changed.
///
/// The requests that call the host go first, each from a checkpoint, so that the others need none.
fn emit_all(
    speculator: &Speculator,
    jobs: &mut [Job],
    drawn: Vec<Result<Drawn>>,
    step: &Step,
    logits: &dyn Logits,
) -> Result<Vec<Result<(Drawn, Emitted)>>> {
    let mut results: Vec<_> =
        drawn.into_iter().map(|drawn| drawn.map(|drawn| (drawn, Emitted::default()))).collect();
    let mut order: Vec<_> = (0..jobs.len()).collect();
    order.sort_by_key(|&job| !jobs[job].1.calls_back_after_draw());
    let mut checkpoints = Vec::new();
    for job in order {
        let ((place, request), Ok((drawn, emitted))) = (&mut jobs[job], &mut results[job]) else {
            continue;
        };
        checkpoints.extend(request.calls_back_after_draw().then(|| (job, request.checkpoint())));
        let Entry { draft, first_row, .. } = &step.entries[*place];
        let result = request.emit(drawn).and_then(|made| {
            *emitted = made;
            let Request { sampler, drafting, .. } = &mut **request;
            if !drafting.has_chain() {
                return Ok(());
            }
            let (sources, nodes) = (speculator.of(drafting.salt), draft.tree.len());
            sources.judge_chain(sampler, drafting, nodes, &drawn.verified, logits, *first_row)
        });
        match result {
            Ok(()) => {}
            Err(interrupt @ Error::Interrupt(_)) => {
                checkpoints.into_iter().for_each(|(job, saved)| jobs[job].1.roll_back(saved));
                return Err(interrupt);
            }
            Err(error) => results[job] = Err(error),
        }
    }
    Ok(results)
}

/// All that cannot be undone. It never calls the host.
fn conclude(
    speculator: &Speculator,
    request: &mut Request,
    entry: &Entry,
    drawn: Drawn,
    emitted: Emitted,
    detach: Detach,
) -> Result<Output> {
    let output = request.advance(emitted, entry, drawn.verified.path)?;
    let sources = speculator.of(request.salt());
    let (Request { sampler, drafting, .. }, start) = (&mut *request, entry.position);
    let drafts = (&entry.draft.tree, entry.host_draft.as_deref());
    sources.learn(sampler, drafting, start, drafts, drawn.recycled)?;
    if output.finish_reason.is_some() {
        sources.finish(&request.sampler, &request.drafting, detach)?;
        speculator.enforce_bounds(request.salt());
    }
    Ok(output)
}
