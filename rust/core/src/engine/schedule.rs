//! Who takes part in the next pass, and with how many tokens.

use std::collections::VecDeque;

use super::backend::Abilities;
use super::cache::shared_length;
use super::model::Model;
use super::ticket::Ticket;
use crate::Result;
use crate::batch::{Batch, Request};
use crate::speculation::tuning::HEADROOM;

/// A request that has yet to join the batch.
pub struct Arrival {
    pub request: Request,
    pub ticket: Ticket,
    /// Whether it is read chunk by chunk, and not just waited for.
    pub is_stream: bool,
}

/// A request in the batch.
pub struct Job {
    pub id: u64,
    pub ticket: Ticket,
    pub is_stream: bool,
    pub has_started: bool,
    /// It was in a pass that failed, and runs alone until it has shown that the fault is another's.
    pub is_suspect: bool,
}

/// One job's part of a pass.
pub enum Turn {
    /// It feeds `start..end` of its text. If that is all, it gets a draft and its next tokens.
    Feeds { slot: usize, start: usize, end: usize },
    /// Its text is that of this earlier turn, whose row it reads.
    Twin(usize),
}

/// First come, first served: the jobs, and behind them those that wait.
#[derive(Default)]
pub struct Queue {
    pub jobs: Vec<Job>,
    pub waiting: VecDeque<Arrival>,
}

impl Queue {
    /// Forgets what is finished or given up.
    pub fn prune(&mut self, batch: &mut Batch) {
        self.jobs
            .extract_if(.., |job| job.ticket.lock().is_over)
            .for_each(|job| batch.cancel(job.id));
        self.waiting.retain(|arrival| !arrival.ticket.lock().is_over);
    }

    fn join(&mut self, place: usize, arrival: Arrival, batch: &mut Batch) {
        let Arrival { request, ticket, is_stream } = arrival;
        self.jobs.insert(
            place,
            Job {
                id: batch.add(request),
                ticket,
                is_stream,
                has_started: false,
                is_suspect: false,
            },
        );
    }

    /// With one sequence, a stream whose reader is waiting takes the turn of one whose reader is not.
    pub fn prefer(&mut self, awaited: &Ticket, batch: &mut Batch) {
        if self
            .jobs
            .first()
            .is_some_and(|job| !job.is_stream || job.ticket.lock().chunks.is_empty())
        {
            return;
        }
        if let Some(place) =
            self.jobs.iter().position(|job| job.is_stream && job.ticket.is(awaited))
        {
            self.jobs[..=place].rotate_right(1);
        } else if let Some(place) =
            self.waiting.iter().position(|arrival| arrival.is_stream && arrival.ticket.is(awaited))
            && let Some(arrival) = self.waiting.remove(place)
        {
            self.join(0, arrival, batch);
        }
    }

    /// How many of the first jobs run. The youngest pause while their texts outgrow the cache.
    pub fn admit(&mut self, batch: &mut Batch, most: usize, cache_tokens: usize) -> usize {
        let (mut tokens, mut with_headroom) = (0, 0);
        for place in 0..most {
            let (request, is_running) = match (self.jobs.get(place), self.waiting.front()) {
                (Some(job), _) => {
                    (batch.get(job.id).expect("a job is in the batch"), job.has_started)
                }
                (None, Some(arrival)) => (&arrival.request, false),
                (None, None) => return place,
            };
            tokens += request.tokens().len();
            with_headroom += request.tokens().len() + request.remaining().min(HEADROOM);
            if place > 0 && (if is_running { tokens } else { with_headroom }) > cache_tokens {
                self.jobs[place..].iter_mut().for_each(|job| job.has_started = false);
                return place;
            }
            if place == self.jobs.len()
                && let Some(arrival) = self.waiting.pop_front()
            {
                self.join(place, arrival, batch);
            }
        }
        most
    }
}

/// Finds the jobs their slots, and gives each that can go on a turn, with its place among them.
///
/// Texts that are decoding always do. Prompts share `prefill_tokens` in the order of arrival.
pub fn take_turns(
    jobs: &[Job],
    batch: &Batch,
    model: &mut Model,
    mut prefill_tokens: usize,
    shares: bool,
) -> Result<Vec<(usize, Turn)>> {
    let Abilities { sequences, .. } = model.abilities();
    let text = |place: usize| batch.get(jobs[place].id).expect("a job is in the batch").tokens();
    // The last token is always fed, since its row is needed.
    let place_job = |model: &mut Model, place: usize| {
        model.place(
            jobs[place].id,
            &text(place)[..text(place).len() - 1],
            usize::MAX,
            text(place).len(),
        )
    };
    // Those that have a slot come first, so that nothing takes their room.
    let mut placed = Vec::with_capacity(jobs.len());
    for (place, job) in jobs.iter().enumerate() {
        placed.push(if model.holds(job.id) { place_job(model, place)? } else { None });
    }
    let mut turns: Vec<(usize, Turn)> = Vec::with_capacity(jobs.len());
    for (place, mut found) in placed.into_iter().enumerate() {
        let own = text(place);
        if found.is_none() && shares && sequences > 1 {
            let is_twin = |(other, turn): &(usize, Turn)| {
                matches!(turn, Turn::Feeds { end, .. } if *end == own.len()) && text(*other) == own
            };
            if let Some(twin) = turns.iter().position(is_twin) {
                turns.push((place, Turn::Twin(twin)));
                continue;
            }
            // What an earlier turn is about to feed will be in the cache after this pass.
            let lead = &own[..own.len() - 1];
            let cached = model.cached_length(lead);
            if turns.iter().any(|(other, _)| shared_length(text(*other), lead) > cached) {
                continue;
            }
        }
        if found.is_none() && prefill_tokens > 0 {
            found = place_job(model, place)?;
        }
        let Some((slot, start)) = found else { continue };
        let count = if own.len() - start == 1 { 1 } else { prefill_tokens.min(own.len() - start) };
        prefill_tokens -= if own.len() - start == 1 { 0 } else { count };
        if count > 0 {
            turns.push((place, Turn::Feeds { slot, start, end: start + count }));
        }
    }
    Ok(turns)
}
