//! The batch itself: requests join, are stepped together, and leave.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use foldhash::HashMap;

use super::request::{Drawn, Request};
use super::step::{Ask, Entry, Output, Step};
use crate::error::{Error, Result, ensure};
use crate::limits::{MAX_DRAFT, MAX_ROWS, MAX_VOCABULARY, check_size};
use crate::sampling::Workers;
use crate::shared::Detach;
use crate::speculation::budget::{Budget, Sizing};
use crate::speculation::speculator::{DraftModel, Outcome, Recycling, Speculator, Text};
use crate::speculation::{Draft, Logits};

/// Verifying more requests than this is long work.
const FEW_REQUESTS: usize = 4;

pub struct Batch {
    vocab_size: usize,
    speculator: Speculator,
    detach: Detach,
    /// By id, and so in the order of arrival.
    requests: BTreeMap<u64, Box<Request>>,
    next_id: u64,
}

/// The requests with these ids, in that order. Each id may be named once.
fn pick(
    requests: &mut BTreeMap<u64, Box<Request>>,
    ids: impl Iterator<Item = u64>,
) -> Result<Vec<Option<&mut Request>>> {
    let (mut places, mut picked) = (HashMap::default(), Vec::new());
    for (place, id) in ids.enumerate() {
        ensure!(
            places.insert(id, place).is_none(),
            "requests must all differ, but number {place} came before"
        );
        picked.push(None);
    }
    for (id, request) in requests {
        if let Some(&place) = places.get(id) {
            picked[place] = Some(&mut **request);
        }
    }
    Ok(picked)
}

impl Batch {
    pub fn new(vocab_size: usize, speculator: Speculator, detach: Detach) -> Result<Self> {
        check_size("vocab_size", vocab_size, MAX_VOCABULARY)?;
        Ok(Self { vocab_size, speculator, detach, requests: BTreeMap::new(), next_id: 0 })
    }

    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    pub fn speculator(&self) -> &Speculator {
        &self.speculator
    }

    /// Returns the request's id.
    pub fn add(&mut self, request: Request) -> u64 {
        self.next_id += 1;
        self.requests.insert(self.next_id, request.into());
        self.next_id
    }

    /// Gives a request up. It teaches the drafter nothing.
    pub fn cancel(&mut self, id: u64) {
        self.requests.remove(&id);
    }

    pub fn get(&self, id: u64) -> Option<&Request> {
        self.requests.get(&id).map(|request| &**request)
    }

    /// Those of the unfinished requests, in the order of arrival.
    pub fn ids(&self) -> impl ExactSizeIterator<Item = u64> {
        self.requests.keys().copied()
    }

    /// Drafts for a step. No text changes, so a step whose pass fails can be proposed again.
    pub fn propose(
        &mut self,
        asks: &[Ask],
        budget: Budget,
        draft_model: Option<&mut dyn DraftModel>,
    ) -> Result<Step> {
        ensure!(
            budget.max_nodes <= MAX_DRAFT,
            "max_nodes must be at most {MAX_DRAFT}, got {}",
            budget.max_nodes
        );
        ensure!(
            asks.len() <= MAX_ROWS - MAX_DRAFT,
            "a step may hold {} requests, got {}",
            MAX_ROWS - MAX_DRAFT,
            asks.len()
        );
        let (mut texts, mut entries) = (Vec::new(), Vec::with_capacity(asks.len()));
        for (ask, request) in
            asks.iter().zip(pick(&mut self.requests, asks.iter().map(|ask| ask.id))?)
        {
            let request = request.ok_or_else(|| {
                Error::Invalid(
                    "requests must be in the batch, but one has finished or was cancelled".into(),
                )
            })?;
            let (keep, position) = (request.held, request.tokens().len());
            entries.push(Entry {
                id: ask.id,
                keep,
                position,
                draft: Draft::default(),
                first_row: 0,
                recycling: Recycling::None,
                steps: request.steps,
            });
            let widest = request.drafting.width.unwrap_or(ask.widest).min(ask.room);
            if self.speculator.is_on() && widest > 0 && ask.twin_of.is_none() {
                let room = widest.min(request.remaining().saturating_sub(1));
                let forced = request.forced(room, self.vocab_size)?;
                let Request { sampler, drafting, .. } = request;
                texts.push((
                    entries.len() - 1,
                    Text {
                        id: ask.id,
                        sampler,
                        drafting,
                        room,
                        may_branch: ask.may_branch,
                        worth: ask.worth,
                        forced,
                    },
                ));
            }
        }
        let (places, mut texts): (Vec<_>, Vec<_>) = texts.into_iter().unzip();
        if !texts.is_empty() {
            let drafts = self.speculator.propose(&mut texts, budget, draft_model, self.detach)?;
            let recycling = self.speculator.drafter.as_ref().map_or(Recycling::None, |_| {
                let nodes = drafts.iter().map(|draft| draft.tree.len()).sum();
                let seconds = match budget.sizing {
                    Sizing::Measured { costs, .. } => costs.lock().seconds(budget.texts, nodes),
                    _ => None,
                };
                Recycling::affordable(drafts.len() + nodes, self.vocab_size, seconds)
            });
            for ((place, text), draft) in places.into_iter().zip(texts).zip(drafts) {
                // With a fixed width, nothing may depend on the clock.
                let is_fixed = text.drafting.width.is_some() && recycling != Recycling::None;
                (entries[place].draft, entries[place].recycling) =
                    (draft, if is_fixed { Recycling::All } else { recycling });
            }
        }
        let mut rows = 0;
        for (place, ask) in asks.iter().enumerate() {
            entries[place].first_row = ask.twin_of.map_or(rows, |twin| entries[twin].first_row);
            rows += ask.twin_of.map_or(entries[place].draft.tree.len() + 1, |_| 0);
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
                request.steps == step.entries[place].steps,
                "this step is out of date: one of its requests has moved on"
            );
            jobs.push((place, request));
        }
        let (workers, vocab_size) = (Workers::new(threads), self.vocab_size);
        let drawn =
            self.detach.run(jobs.len() > FEW_REQUESTS || (threads > 1 && jobs.len() > 1), || {
                workers.map(logits.device(), jobs.iter_mut(), |(place, request)| {
                    let draw = AssertUnwindSafe(|| {
                        request.draw(&step.entries[*place], logits, vocab_size)
                    });
                    catch_unwind(draw).unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))
                })
            });
        let drawn = drawn.and_then(unless_interrupted).inspect_err(|_| {
            for (place, request) in &mut jobs {
                request.sampler.restore(step.entries[*place].position);
            }
        })?;

        let mut outputs = Vec::with_capacity(jobs.len());
        for ((place, request), drawn) in jobs.into_iter().zip(drawn) {
            let entry = &step.entries[place];
            let output = drawn.and_then(|drawn| {
                conclude(&self.speculator, request, entry, drawn, logits, self.detach)
            });
            outputs.push(Output {
                id: entry.id,
                entry: place,
                ..output.unwrap_or_else(Output::failed)
            });
        }
        for output in outputs.iter().filter(|output| output.finish_reason.is_some()) {
            self.requests.remove(&output.id);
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

/// All that follows the draw, and cannot be undone.
fn conclude(
    speculator: &Speculator,
    request: &mut Request,
    entry: &Entry,
    mut drawn: Drawn,
    logits: &dyn Logits,
    detach: Detach,
) -> Result<Output> {
    let output = request.emit(&mut drawn)?;
    let Drawn { verified, recycled, .. } = drawn;
    let outcome = Outcome {
        draft: &entry.draft.tree,
        verified: &verified,
        recycled,
        logits,
        first_row: entry.first_row,
    };
    speculator.learn(&request.sampler, &mut request.drafting, outcome)?;
    if output.finish_reason.is_some() {
        speculator.finish(&request.sampler, &request.drafting, detach)?;
    }
    Ok(output)
}
