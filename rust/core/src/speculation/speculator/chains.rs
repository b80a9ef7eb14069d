//! Drawing a chain for each text from a draft model, in passes that the texts share.

use super::ouroboros::{DraftPass, Ouroboros, Space};
use super::text::{Chain, Text};
use crate::sampling::{Distribution, Input, LogprobMode, LogprobRequest, top_tokens};
use crate::shared::Shared;
use crate::speculation::budget::{CostModel, DraftModelStats};
use crate::speculation::draft::{Draft, Source};
use crate::speculation::logits::Logits;
use crate::speculation::tree::Tree;
use crate::speculation::tuning::{
    BRANCH_PART, LONGEST_DRAFT_FEED, LONGEST_PREFILL_WITH_TREE, TOKENS_TO_COME, WIDEST_DRAFT,
};
use crate::speculation::verify::{Rows, Rule, Verification, Verified, verify};
use crate::{Error, Result};

/// A text's place in a draft model's cache.
#[derive(Clone, Copy)]
pub struct Seat {
    /// How many of its tokens the next pass must feed.
    pub missing: usize,
    /// How many nodes fit after them.
    pub room: usize,
}

pub trait DraftModel {
    fn vocab_size(&self) -> usize;

    fn can_branch(&self) -> bool;

    /// The time in its calls so far.
    fn seconds(&self) -> f64;

    /// How much of the start of a new text it could have without feeding it.
    fn cached_length(&self, text: &[u32]) -> usize;

    /// Makes a place for `text` and up to `nodes` more, if there is one. Its first `unchanged` tokens
    /// are as they were in its last pass.
    fn seat(
        &mut self,
        id: u64,
        text: &[u32],
        unchanged: usize,
        nodes: usize,
    ) -> Result<Option<Seat>>;

    /// Feeds each seated text and then its tree. Each has a row for its end, and one for each node.
    fn forward(&mut self, texts: &[(u64, &[u32], &Tree)]) -> Result<Box<dyn Logits>>;

    /// Keeps a path of each tree of that pass.
    fn keep(&mut self, paths: &[&[usize]]) -> Result<()>;
}

/// What is learnt about a draft model, which may outlive a batch.
#[derive(Clone, Default)]
pub struct DraftModelRecord {
    pub stats: Shared<DraftModelStats>,
    pub costs: Shared<CostModel>,
}

#[derive(Clone)]
pub struct DraftModelSpeculator {
    pub record: DraftModelRecord,
    pub ouroboros: Option<Ouroboros>,
}

/// A chain that is being drawn. Until it is dropped, its tokens are in the text's sampler.
struct Drawing<'a, 'b> {
    text: &'a mut Text<'b>,
    start: usize,
    seed: u64,
    longest: usize,
    chain: Chain,
    distributions: Vec<Distribution>,
    is_over: bool,
}

impl Drop for Drawing<'_, '_> {
    fn drop(&mut self) {
        self.text.sampler.restore(self.start);
        self.text.sampler.set_seed(self.seed);
    }
}

/// One text's rows of a draft model, widened with -inf where its vocabulary is the smaller.
struct FittedRows<'a> {
    logits: &'a dyn Logits,
    first: usize,
    known: usize,
    width: usize,
    widened: Vec<f32>,
}

impl Rows for FittedRows<'_> {
    fn input(&mut self, row: usize, _: &[u32]) -> Result<Input<'_>> {
        let row = self.logits.row(self.first + row)?.truncated(self.known);
        if self.known >= self.width {
            return Ok(row.into());
        }
        let row = row.whole()?;
        self.widened.clear();
        self.widened.extend((0..row.len()).map(|index| row.get(index)));
        self.widened.resize(self.width, f32::NEG_INFINITY);
        Ok(self.widened[..].into())
    }
}

/// Only rows that the text reaches may fail it, as in plain decoding.
pub(super) fn unless_bad_row<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Logits(_)) => Ok(None),
        other => other.map(Some),
    }
}

impl<'a, 'b> Drawing<'a, 'b> {
    fn new(text: &'a mut Text<'b>, has_branches: bool) -> Self {
        let start = text.sampler.history().len();
        // Under `match` the draft shares the target's noise. Other rules need it fresh at each step.
        let seed = match text.drafting.rule {
            Rule::Match => text.sampler.seed(),
            _ => text.sampler.switch_to_stream(start as u64),
        };
        let for_branches =
            if has_branches && text.drafting.width.is_some() { text.room / BRANCH_PART } else { 0 };
        let longest = text.room - for_branches;
        Self {
            text,
            start,
            seed,
            longest,
            chain: Chain::default(),
            distributions: Vec::new(),
            is_over: longest == 0,
        }
    }

    /// Adds the tokens of one pass, of which `guesses` are the nodes that it may accept.
    fn advance(
        &mut self,
        rows: &mut FittedRows,
        guesses: &Tree,
        runners_up: usize,
    ) -> Result<Verified> {
        let sampler = &mut *self.text.sampler;
        let top = if runners_up > 0 { runners_up + 1 } else { 0 };
        let logprobs = Some(LogprobRequest::new(top, LogprobMode::Adjusted));
        // A chain with guesses is Ouroboros's, which is never verified as a sampled one.
        let verified = if self.text.drafting.rule == Rule::Match || !guesses.is_empty() {
            let max_tokens = self.longest - self.chain.tokens.len();
            verify(sampler, rows, Verification { max_tokens, logprobs, ..guesses.into() })?
        } else {
            let ((token, report), distribution) =
                sampler.sample_with_distribution(rows.input(0, &[])?, logprobs)?;
            self.distributions.push(distribution);
            Verified { tokens: vec![token], path: Vec::new(), logprobs: Vec::from_iter(report) }
        };
        for report in &verified.logprobs {
            let (place, own) = (self.chain.tokens.len(), report.logprob.exp());
            let others = report
                .top_tokens
                .iter()
                .zip(&report.top_logprobs)
                .filter(|other| *other.0 != report.token);
            let share = |logprob: f64| (logprob.exp() / (1.0 - own).max(1e-3)).min(1.0);
            self.chain
                .runners_up
                .extend(others.map(|(&token, &logprob)| (place, token, share(logprob))));
            self.chain.tokens.push(report.token);
            self.chain.own.push(own);
        }
        let is_ended =
            verified.tokens.last().is_some_and(|last| sampler.settings().eos_tokens.contains(last));
        self.is_over = is_ended || self.chain.tokens.len() == self.longest;
        Ok(verified)
    }
}

impl DraftModelSpeculator {
    /// The time for feeding what it has not seen of these texts, for each token that is likely to come.
    pub(super) fn catch_up<'a, 'b: 'a>(
        &self,
        model: &dyn DraftModel,
        texts: impl Iterator<Item = &'a Text<'b>>,
    ) -> f64 {
        let (mut missing, mut to_come) = (0, 0);
        for Text { sampler, drafting, room, .. } in texts {
            let history = sampler.history();
            let seen = match drafting.drafted_at {
                0 => model.cached_length(history),
                seen => seen,
            };
            // A step's own tokens ride along in its first pass.
            missing += history.len().saturating_sub(seen + WIDEST_DRAFT * usize::from(seen > 0));
            let so_far = history.len() - sampler.prompt_len();
            to_come += if *room < WIDEST_DRAFT { *room } else { TOKENS_TO_COME + so_far };
        }
        self.record.costs.lock().prefill_seconds(missing).unwrap_or(0.0) / to_come.max(1) as f64
    }

    /// Gives each text a chain, which may be empty, and returns what its tokens were drawn from.
    ///
    /// `break_even(nodes)` is the chance that one more token needs, when the chains have that many.
    pub(super) fn draw(
        &self,
        model: &mut dyn DraftModel,
        texts: Vec<&mut Text>,
        break_even: impl Fn(usize) -> f64,
    ) -> Result<Vec<Vec<Distribution>>> {
        let has_branches =
            self.ouroboros.as_ref().is_some_and(|ouroboros| ouroboros.parts.branches > 0);
        let mut drawings: Vec<_> =
            texts.into_iter().map(|text| Drawing::new(text, has_branches)).collect();
        while drawings.iter().any(|drawing| !drawing.is_over) {
            self.pass(model, &mut drawings)?;
            let least = break_even(drawings.iter().map(|drawing| drawing.chain.tokens.len()).sum());
            let stats = self.record.stats.lock();
            for drawing in
                drawings.iter_mut().filter(|drawing| drawing.text.drafting.width.is_none())
            {
                drawing.is_over |= stats.next_chance(&drawing.chain.own) < least;
            }
        }
        let finish = |mut drawing: Drawing| {
            drawing.text.drafting.chain = Some(std::mem::take(&mut drawing.chain));
            std::mem::take(&mut drawing.distributions)
        };
        Ok(drawings.into_iter().map(finish).collect())
    }

    /// One pass of the draft model, for the chains that go on and that it has room for.
    fn pass(&self, model: &mut dyn DraftModel, drawings: &mut [Drawing]) -> Result<()> {
        let (began, mut going, mut spaces, mut feeds) =
            (model.seconds(), Vec::new(), Vec::new(), Vec::new());
        for drawing in drawings.iter_mut().filter(|drawing| !drawing.is_over) {
            let Text { id, sampler, drafting, .. } = &mut *drawing.text;
            let unchanged =
                if drawing.chain.tokens.is_empty() { drafting.drafted_at } else { usize::MAX };
            let guesses = drawing.longest - drawing.chain.tokens.len() - 1;
            let wanted =
                self.ouroboros.as_ref().map_or(0, |ouroboros| guesses + ouroboros.window_nodes());
            let Some(Seat { missing, room }) =
                model.seat(*id, sampler.history(), unchanged, wanted)?
            else {
                drawing.is_over = true;
                continue;
            };
            drafting.drafted_at = drawing.start;
            let may_branch = model.can_branch() && missing <= LONGEST_PREFILL_WITH_TREE;
            spaces.push(Space { guesses: guesses.min(room), nodes: room, may_branch });
            feeds.push(missing);
            going.push(drawing);
        }
        if going.is_empty() {
            return Ok(());
        }
        let mut texts: Vec<_> =
            going.iter_mut().map(|drawing| &mut *drawing.text).zip(spaces).collect();
        let guesses = match &self.ouroboros {
            Some(ouroboros) => {
                ouroboros.guess(&self.record.stats.lock(), &self.record.costs, &mut texts)?
            }
            None => texts.iter().map(|_| DraftPass::default()).collect(),
        };
        let fed: Vec<_> = texts
            .iter()
            .zip(&guesses)
            .map(|((text, _), guess)| (text.id, text.sampler.history(), &guess.tree))
            .collect();
        let logits = model.forward(&fed)?;

        let (mut first, mut outcomes) = (0, Vec::new());
        for (drawing, guess) in going.into_iter().zip(&guesses) {
            outcomes.push(self.read(drawing, guess, &*logits, first, model.vocab_size())?);
            first += guess.tree.len() + 1;
        }
        drop(logits);
        model.keep(&outcomes.iter().map(|outcome| &outcome.path[..]).collect::<Vec<_>>())?;
        let seconds = model.seconds() - began;
        self.record.costs.lock().record_pass(
            &feeds,
            first - feeds.len(),
            outcomes.iter().map(|outcome| outcome.path.len()).sum(),
            seconds,
        );
        if feeds.iter().all(|&fed| fed <= LONGEST_DRAFT_FEED) {
            self.record
                .stats
                .lock()
                .record_pass(seconds, outcomes.iter().map(|outcome| outcome.tokens.len()).sum());
        }
        Ok(())
    }

    /// Takes in one text's rows of a pass. A row with no token left only ends its chain.
    fn read(
        &self,
        drawing: &mut Drawing,
        guess: &DraftPass,
        logits: &dyn Logits,
        first: usize,
        known: usize,
    ) -> Result<Verified> {
        let width = drawing.text.sampler.settings().vocab_size.unwrap_or(known);
        let mut rows = FittedRows { logits, first, known, width, widened: Vec::new() };
        let runners_up = self.ouroboros.as_ref().map_or(0, |ouroboros| ouroboros.parts.runners_up);
        let Some(verified) = unless_bad_row(drawing.advance(&mut rows, &guess.tree, runners_up))?
        else {
            drawing.is_over = true;
            return Ok(Verified::default());
        };
        if let (Some(ouroboros), Some(phrases)) = (&self.ouroboros, &guess.phrases) {
            phrases.judge(&mut self.record.stats.lock(), &verified.tokens);
            let best = |node: i32| {
                Ok(top_tokens(logits.row(first + (node + 1) as usize)?, known.min(width), 1)?[0].0)
            };
            unless_bad_row(drawing.text.drafting.window.advance(&ouroboros.pool, best))?;
        }
        Ok(verified)
    }

    /// The draft that the text's chain makes, which is empty if it has none.
    pub(super) fn draft(&self, text: &mut Text, distributions: Vec<Distribution>) -> Result<Draft> {
        let (mut chain, stats) =
            (text.drafting.chain.take().unwrap_or_default(), self.record.stats.lock());
        chain.extended = self
            .ouroboros
            .as_ref()
            .map(|ouroboros| ouroboros.extend(&stats, text, &chain))
            .transpose()?;
        let draft = match &chain.extended {
            Some(extended) => extended.draft().first(text.room),
            None => {
                let probs = Some(stats.chances(&chain.own).collect());
                Draft {
                    distributions,
                    ..Draft::of_one_source(Tree::chain(chain.tokens.clone())?, probs, Source::Model)
                }
            }
        };
        text.drafting.chain = Some(chain);
        Ok(draft)
    }

    /// Learns from the target's verdict on a draft of `fed` nodes that was made of `chain`.
    pub(super) fn learn(
        &self,
        chain: &Chain,
        fed: usize,
        verified: &Verified,
        best: impl Fn(i32) -> Result<u32>,
    ) -> Result<()> {
        let accepted = verified
            .path
            .iter()
            .zip(0..chain.tokens.len())
            .take_while(|(node, depth)| *node == depth)
            .count();
        self.record.stats.lock().record_chain(&chain.own, accepted);
        if let (Some(ouroboros), Some(extended)) = (&self.ouroboros, &chain.extended) {
            extended.judge(&mut self.record.stats.lock(), &verified.tokens);
            unless_bad_row(ouroboros.learn(extended, accepted, fed, best))?;
        }
        Ok(())
    }
}
