//! One request: its sampler, its text, its grammar and its limits.
//!
//! A step first draws along the draft's tree, which changes only the sampler and can be rewound. The drawn tokens
//! then enter the output one at a time. Each may end the request or complete a banned string, so the result
//! never depends on how many came in one step.

use super::constraint::{AllOf, Constraint};
use super::healing::Healed;
use super::options::Options;
use super::output_buffer::{Held, OutputBuffer, Reader};
use super::rows::{Halt, Processor, RequestRows};
use super::step::{Counts, Entry, FinishReason, Output};
use crate::Salt;
use crate::error::{Error, Result, ensure};
use crate::limits::{MAX_HISTORY, MAX_VOCABULARY, MAX_WIDTH};
use crate::request::Origin;
use crate::sampling::{LogprobMode, LogprobRequest, Logprobs, Sampler, Settings, raw_logprobs};
use crate::speculation::Logits;
use crate::speculation::drafter::Shares;
use crate::speculation::speculator::Drafting;
use crate::speculation::verify::{Rule, Verification, Verified};
use crate::storage::{Reader as StateReader, Writer};
use crate::text::{BanMatcher, Decoder, Detokenizer, Event, Shown, Splitter, TextStream};

/// A grammar or a processor may leave nothing in place of a banned string, and then the text has to
/// go further back. So it holds this many more tokens.
const DEAD_END_MARGIN: usize = 16;

/// A request that is ready to run, from [`RequestSpec::build`](crate::request::RequestSpec::build).
pub struct Request {
    pub(super) sampler: Sampler,
    pub(crate) drafting: Drafting,
    pub(crate) origin: Box<Origin>,
    /// The longest that its text may get, with the prompt.
    pub(crate) limit: usize,
    output_buffer: OutputBuffer,
    constraint: Option<Box<dyn Constraint>>,
    /// Set when an interrupt may have left the constraint ahead of the text, or half way through a call.
    is_constraint_stale: bool,
    decodes_by_callback: bool,
    processors: Vec<Box<dyn Processor>>,
    logprobs: Option<LogprobRequest>,
    /// How many of its tokens the host holds.
    pub(super) held: usize,
    pub(super) counts: Counts,
    /// The greatest length from which it has gone back.
    furthest: usize,
    /// What went wrong while it was drafting, or after its last tokens. Its next output carries it.
    failure: Option<Error>,
}

/// The tokens of one step, which the sampler has committed and nothing else has seen.
#[derive(Default)]
pub(super) struct Drawn {
    pub verified: Verified,
    pub recycled: Vec<(usize, Shares)>,
    halt: Option<Halt>,
}

/// What the drawn tokens gave. The step can be undone until `advance` takes this.
#[derive(Default)]
pub(super) struct Emitted {
    output: Output,
    /// The length to which a banned string sends the text back.
    back_to: Option<usize>,
    /// What its next output will carry.
    failure: Option<Error>,
}

/// What the tokens of a step come to.
enum Verdict {
    GoesOn,
    Ends(FinishReason),
    EndsAtToken,
    /// To the token at this position.
    GoesBack(usize),
}

fn may_end_before(
    constraint: &mut Option<Box<dyn Constraint>>,
    ahead: &[u32],
    tail: &str,
) -> Result<bool> {
    constraint.as_mut().map_or(Ok(true), |constraint| constraint.may_end_before(ahead, tail))
}

impl Request {
    /// The sampler holds the prompt.
    pub(crate) fn new(mut sampler: Sampler, options: Options, origin: Origin) -> Result<Self> {
        let Options { stops, banned, constraints, processors, healing, width, .. } = options;
        if let Some(healing) = &healing {
            sampler.force_nothing_for(healing.bytes());
        }
        let prompt = sampler.history();
        ensure!(!prompt.is_empty(), "prompt must have at least one token, got none");
        ensure!(
            width.is_none_or(|width| width <= MAX_WIDTH),
            "width must be at most {MAX_WIDTH}, got {}",
            width.unwrap_or(0)
        );
        let decodes_by_callback = matches!(options.detokenizer, Some(Detokenizer::Callback(_)));
        let mut decoder = options.detokenizer.map(|way| Decoder::after(way, prompt)).transpose()?;
        let margin =
            if constraints.is_empty() && processors.is_empty() { 0 } else { DEAD_END_MARGIN };
        let vocab_size = sampler.settings().vocab_size.unwrap_or(MAX_VOCABULARY);
        let (is_free, grammars) = (constraints.is_empty(), AllOf { constraints, vocab_size });
        let constraint: Option<Box<dyn Constraint>> = match healing {
            Some(healing) => {
                decoder = decoder.map(|decoder| decoder.hiding(healing.token)).transpose()?;
                Some(Box::new(Healed::new(healing, Box::new(grammars))))
            }
            None => (!is_free).then(|| Box::new(grammars) as _),
        };
        let has_bans = decoder.is_some() && !banned.is_empty();
        let reader = match (decoder, options.layout) {
            (Some(decoder), Some(layout)) => {
                Reader::Split(Splitter::new(layout, decoder, stops, banned, prompt.len()).into())
            }
            (decoder, _) => Reader::Plain {
                bans: decoder
                    .as_ref()
                    .filter(|_| has_bans)
                    .map(|own| BanMatcher::new(own.clone(), banned)),
                stream: decoder.map(|decoder| TextStream::new(decoder, stops)),
            },
        };
        Ok(Self {
            limit: prompt.len().saturating_add(options.max_tokens).min(MAX_HISTORY),
            output_buffer: OutputBuffer::new(prompt.len(), reader, has_bans, margin),
            drafting: Drafting::new(width, options.rule, options.salt),
            origin: origin.into(),
            logprobs: options.logprobs,
            held: 0,
            counts: Counts::default(),
            furthest: 0,
            failure: None,
            is_constraint_stale: false,
            decodes_by_callback,
            sampler,
            constraint,
            processors,
        })
    }

    /// The prompt and every token since.
    pub fn tokens(&self) -> &[u32] {
        self.sampler.history()
    }

    /// The seed in use, whether it was given or random.
    pub fn seed(&self) -> u64 {
        self.sampler.seed()
    }

    /// The work behind the output so far.
    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// The request's sampler. A draft head that draws from a [`fork`](Sampler::fork) of it has the request's own
    /// noise, and so agrees with the model far more often.
    pub fn sampler(&self) -> &Sampler {
        &self.sampler
    }

    pub(crate) fn rule(&self) -> Rule {
        self.drafting.rule
    }

    /// The salt within which the request shares drafts and compiled grammars.
    pub fn salt(&self) -> Salt {
        self.drafting.salt
    }

    /// Whether timings may size its drafts. They would tell a salted request of others' texts, and under
    /// the rules for sampled drafts they would change its tokens.
    pub(crate) fn allows_timings(&self) -> bool {
        self.salt().is_none() && self.drafting.rule == Rule::Match
    }

    pub(crate) fn skips_draft_model(&self) -> bool {
        self.drafting.skips_draft_model
    }

    pub(crate) fn skip_draft_model(&mut self) {
        self.drafting.skips_draft_model = true;
    }

    /// How many of the request's tokens the host has yet to feed.
    pub fn unfed(&self) -> usize {
        self.tokens().len() - self.held
    }

    /// How many more tokens the request may get.
    pub fn remaining(&self) -> usize {
        self.limit - self.tokens().len()
    }

    /// The most draft nodes that it has room for, and that keep its step short.
    pub(super) fn most_nodes(&self, vocab_size: usize) -> usize {
        let top = self.logprobs.map_or(0, |request| request.top.min(vocab_size));
        self.sampler.affordable_nodes(top).min(self.remaining().saturating_sub(1))
    }

    /// Up to `most` tokens that its reasoning budget or its grammar is sure of.
    pub(super) fn forced(&mut self, most: usize, vocab_size: usize) -> Result<Vec<u32>> {
        if let closing @ [_, ..] = self.sampler.forced() {
            return Ok(closing[..most.min(closing.len())].into());
        }
        if most == 0 || self.constraint.is_none() || self.failure.is_some() {
            return Ok(Vec::new());
        }
        let forced = self.with_constraint(|request| {
            let ahead = &request.sampler.history()[request.output_buffer.released()..];
            request
                .constraint
                .as_mut()
                .map_or(Ok(Vec::new()), |constraint| constraint.forced(ahead))
        });
        match forced {
            Ok(tokens) => Ok(tokens
                .into_iter()
                .take(most)
                .take_while(|&token| (token as usize) < vocab_size)
                .collect()),
            Err(interrupt @ Error::Interrupt(_)) => Err(interrupt),
            Err(error) => {
                self.failure = Some(error);
                Ok(Vec::new())
            }
        }
    }

    /// Runs work that calls the constraint. After an interrupt, that first reads the text afresh.
    fn with_constraint<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if let Some(constraint) = self.constraint.as_mut().filter(|_| self.is_constraint_stale) {
            constraint.restart()?;
            let accepted = self.sampler.prompt_len()..self.output_buffer.released();
            constraint.accept(&self.sampler.history()[accepted])?;
        }
        let result = work(self);
        self.is_constraint_stale = matches!(result, Err(Error::Interrupt(_)));
        result
    }

    /// Verifies its draft. This changes the sampler alone, so it can run on any thread and be undone.
    pub(super) fn draw(
        &mut self,
        entry: &Entry,
        logits: &dyn Logits,
        vocab_size: usize,
    ) -> Result<Drawn> {
        if self.failure.is_some() {
            return Ok(Drawn::default());
        }
        let width = self.sampler.settings().vocab_size.unwrap_or(vocab_size);
        let (verified, halt) =
            self.with_constraint(|request| request.verify(entry, logits, width))?;
        let drawn = Drawn { verified, recycled: Vec::new(), halt };
        self.read_again(drawn, entry, logits, vocab_size)
            .inspect_err(|_| self.sampler.restore(entry.position))
    }

    /// Takes what else is needed from the model's own rows.
    fn read_again(
        &self,
        mut drawn: Drawn,
        entry: &Entry,
        logits: &dyn Logits,
        vocab_size: usize,
    ) -> Result<Drawn> {
        let Drawn { verified, recycled, .. } = &mut drawn;
        let width = self.sampler.settings().vocab_size.unwrap_or(vocab_size);
        // Raw logprobs are the model's own, and the sampler saw the processed rows.
        if let Some(LogprobRequest { top, mode: LogprobMode::Raw, .. }) = self.logprobs
            && !self.processors.is_empty()
        {
            let rows = [0].into_iter().chain(verified.path.iter().map(|node| node + 1));
            for (report, row) in verified.logprobs.iter_mut().zip(rows) {
                let row = logits.row(entry.first_row + row)?.truncated(width);
                *report = Logprobs {
                    survivors: report.survivors.take(),
                    ..raw_logprobs(row, report.token, top)?
                };
            }
        }
        let mut is_deferred = false;
        for row in entry.recycling.rows(entry.draft.tree.len(), &verified.path) {
            // Only rows that the text reaches may fail it, as in plain decoding.
            match logits.row(entry.first_row + row).and_then(|row| Shares::of(row, vocab_size)) {
                Ok(shares) => recycled.push((row, shares)),
                Err(interrupt @ Error::Interrupt(_)) => return Err(interrupt),
                Err(Error::Deferred) => is_deferred = true,
                Err(_) => {}
            }
        }
        if is_deferred { Err(Error::Deferred) } else { Ok(drawn) }
    }

    fn verify(
        &mut self,
        entry: &Entry,
        logits: &dyn Logits,
        vocab_size: usize,
    ) -> Result<(Verified, Option<Halt>)> {
        let distributions: Vec<_> = entry.draft.distributions.iter().collect();
        // Any other draft was not sampled. And where the text has been before, those rules would meet
        // the very uniforms that led it to a banned string.
        let is_matched = distributions.is_empty() || self.tokens().len() < self.furthest;
        let verification = Verification {
            draft: &entry.draft.tree,
            rule: if is_matched { Rule::Match } else { self.drafting.rule },
            distributions: &distributions,
            max_tokens: self.remaining(),
            logprobs: self.logprobs,
        };
        let text = self.sampler.history();
        let rows = RequestRows {
            logits,
            first_row: entry.first_row,
            vocab_size,
            processors: &self.processors,
            text: if self.processors.is_empty() { Vec::new() } else { text.into() },
            constraint: self.constraint.as_mut(),
            unaccepted: text[self.output_buffer.released()..].into(),
            bans: self.output_buffer.bans().collect(),
            reached: Vec::new(),
            depth: 0,
        };
        rows.verify(&mut self.sampler, verification)
    }

    /// Whether the host's code can run after the draw, and so be interrupted there.
    pub(super) fn calls_back_after_draw(&self) -> bool {
        self.constraint.as_ref().is_some_and(|constraint| constraint.calls_host_after_draw())
            || self.decodes_by_callback
            || self.drafting.has_chain()
    }

    pub(super) fn checkpoint(&self) -> OutputBuffer {
        self.output_buffer.clone()
    }

    /// Takes back an `emit`, which may have been cut short.
    pub(super) fn roll_back(&mut self, checkpoint: OutputBuffer) {
        (self.output_buffer, self.is_constraint_stale) = (checkpoint, true);
    }

    /// Turns the drawn tokens into an output, up to whatever ends the text or sends it back.
    pub(super) fn emit(&mut self, drawn: &mut Drawn) -> Result<Emitted> {
        let (mut emitted, accepted) = (Emitted::default(), self.output_buffer.released());
        if self.failure.is_some() {
            return Ok(emitted);
        }
        let verdict = self.read(drawn, &mut emitted)?;
        let (output, mut rest) = (&mut emitted.output, Shown::default());
        // No grammar is shown an end token.
        let unseen = usize::from(matches!(verdict, Verdict::EndsAtToken));
        let mut verdict = if unseen > 0 { Verdict::Ends(FinishReason::Stop) } else { verdict };
        if let (&Verdict::Ends(reason), None) = (&verdict, &output.stop_string) {
            let (end, stops_from) = (self.tokens().len() - unseen, self.stops_from());
            let (ahead, constraint) =
                (&self.sampler.history()[accepted..end], &mut self.constraint);
            let mut may_stop =
                |tail: &str| Ok(end > stops_from && may_end_before(constraint, ahead, tail)?);
            match self.output_buffer.read_end(end, reason, &mut rest, &mut may_stop)? {
                Some(Event::Banned(position)) => verdict = Verdict::GoesBack(position),
                Some(Event::Stop(string)) => {
                    (output.stop_string, verdict) =
                        (Some(string), Verdict::Ends(FinishReason::Stop))
                }
                None => {}
            }
        }
        let mut end = self.output_buffer.released();
        match verdict {
            Verdict::Ends(reason) => {
                self.output_buffer.finish(reason, rest, output);
                end = self.output_buffer.released() - unseen;
            }
            Verdict::GoesBack(position) => {
                emitted.back_to = Some(self.output_buffer.backtrack(position)?);
            }
            _ => {}
        }
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(&self.sampler.history()[accepted..end])?;
        }
        Ok(emitted)
    }

    /// The length up to which no stop string counts.
    fn stops_from(&self) -> usize {
        let Settings { min_tokens, min_tokens_holds_stops, .. } = *self.sampler.settings();
        self.sampler.prompt_len().saturating_add(if min_tokens_holds_stops {
            min_tokens
        } else {
            0
        })
    }

    pub(super) fn advance(
        &mut self,
        emitted: Emitted,
        Entry { position: start, draft, .. }: &Entry,
        path: Vec<usize>,
    ) -> Result<Output> {
        let Emitted { mut output, back_to, failure } = emitted;
        if let Some(error) = std::mem::replace(&mut self.failure, failure) {
            return Err(error);
        }
        if let Some(length) = back_to {
            self.furthest = self.furthest.max(self.tokens().len());
            self.sampler.restore(length);
        }
        // The last token is fed in the next step, even if it was a node or the host has it.
        let most = self.tokens().len() - usize::from(output.finish_reason.is_none());
        output.path = path;
        output.path.truncate(most.saturating_sub(*start));
        self.held = most.min(start + output.path.len());
        self.counts.add_step(draft, &output);
        Ok(output)
    }

    /// All that has happened since the request was built. An error that waits for its next output is left out,
    /// since the row that caused it would be asked for again.
    pub(crate) fn write_progress(&self, writer: &mut Writer) {
        writer.list(&self.tokens()[self.sampler.prompt_len()..]);
        self.sampler.write_adaptive_states(writer);
        self.output_buffer.write(writer);
        writer.size(self.furthest);
        self.counts.write(writer);
    }

    /// Takes a new request through that output. Its text and its grammar follow from the tokens.
    pub(crate) fn read_progress(&mut self, reader: &mut StateReader) -> Result<()> {
        let (output, room) = (reader.list()?, self.remaining());
        ensure!(output.len() < room.max(1), "its {} tokens leave no room for more", output.len());
        self.sampler.accept(&output)?;
        self.sampler.read_adaptive_states(reader)?;
        self.output_buffer.read(reader, &output)?;
        let released = self.output_buffer.released() - self.sampler.prompt_len();
        (self.furthest, self.counts) = (reader.size()?, Counts::read(reader, released)?);
        if let Some(constraint) = self.constraint.as_mut().filter(|_| !output.is_empty()) {
            constraint.accept(&output[..released])?;
            // A grammar reads its tokens only when it is asked something, which should not be within a step.
            constraint.may_end_before(&output[released..], "")?;
        }
        Ok(())
    }

    /// Adds the drawn tokens to the output buffer one by one, so that how they were batched cannot matter.
    fn read(&mut self, drawn: &mut Drawn, emitted: &mut Emitted) -> Result<Verdict> {
        let Emitted { output, failure, .. } = emitted;
        let Verified { tokens, path, logprobs } = &mut drawn.verified;
        let (history, accepted) = (self.sampler.history(), self.output_buffer.released());
        let stops_from = self.stops_from();
        let (start, mut reports) = (history.len() - tokens.len(), logprobs.drain(..));
        for (count, end) in (1..=tokens.len()).zip(start + 1..) {
            let mut may_end_before = |end: usize, tail: &str| {
                may_end_before(&mut self.constraint, &history[accepted..end], tail)
            };
            let token = history[end - 1];
            let held = Held { token, is_drafted: count <= path.len(), logprobs: reports.next() };
            // An end token may be ordinary text too, which is all that it is to an unfinished grammar.
            let verdict = if self.sampler.is_end(token) && may_end_before(end - 1, "")? {
                self.output_buffer.push_end(held);
                Verdict::EndsAtToken
            } else {
                let mut may_stop = |tail: &str| Ok(end > stops_from && may_end_before(end, tail)?);
                match self.output_buffer.push(held, &mut may_stop)? {
                    Some(Event::Banned(position)) => return Ok(Verdict::GoesBack(position)),
                    Some(Event::Stop(string)) => output.stop_string = Some(string),
                    None => {
                        self.output_buffer.release(output);
                        continue;
                    }
                }
                Verdict::Ends(FinishReason::Stop)
            };
            tokens.truncate(count);
            path.truncate(count);
            self.sampler.restore(end);
            return Ok(verdict);
        }
        Ok(match drawn.halt.take() {
            Some(Halt::Complete) => Verdict::Ends(FinishReason::Stop),
            Some(Halt::DeadEnd) => Verdict::GoesBack(history.len() - 1),
            _ if self.sampler.is_looping() => Verdict::Ends(FinishReason::Repetition),
            _ if self.remaining() == 0 => Verdict::Ends(FinishReason::Length),
            Some(Halt::Failed(error)) => {
                *failure = Some(error);
                Verdict::GoesOn
            }
            None => Verdict::GoesOn,
        })
    }
}
