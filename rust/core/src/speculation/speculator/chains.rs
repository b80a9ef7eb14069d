//! Drawing a chain for each sequence from a draft model, in passes that the sequences share.

use super::ouroboros::{DraftPass, Ouroboros, Space};
use super::sequence::{Chain, SequenceState};
use crate::sampling::{Input, LogprobMode, LogprobRequest, top_tokens};
use crate::shared::Shared;
use crate::speculation::budget::{Costs, DraftModelStats};
use crate::speculation::draft::{Draft, Source};
use crate::speculation::logits::Logits;
use crate::speculation::tree::Tree;
use crate::speculation::tuning::{
    BRANCH_PART, LONGEST_DRAFT_FEED, LONGEST_PREFILL_WITH_TREE, TOKENS_TO_COME, WIDEST_DRAFT,
};
use crate::speculation::verify::{Rows, Rule, Verification, Verified, verify};
use crate::{Error, Result, Salt};

/// A sequence's place in a draft model's cache.
#[derive(Clone, Copy)]
pub struct DraftSlot {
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

    /// How much of the start of a new sequence it could have without feeding it.
    fn cached_length(&self, salt: Salt, text: &[u32]) -> usize;

    /// Makes a place for `sequence` and up to `nodes` more, if there is one. Its first `unchanged` tokens
    /// are as they were in its last pass.
    fn allocate_slot(
        &mut self,
        id: u64,
        salt: Salt,
        text: &[u32],
        unchanged: usize,
        nodes: usize,
    ) -> Result<Option<DraftSlot>>;

    /// Feeds each seated sequence and then its tree. Each has a row for its end, and one for each node.
    fn forward(&mut self, texts: &[(u64, &[u32], &Tree)]) -> Result<Box<dyn Logits>>;

    /// Keeps a path of each tree of that pass.
    fn keep(&mut self, paths: &[&[usize]]) -> Result<()>;
}

/// A draft model's side of one cache salt.
pub struct DraftModelSpeculator {
    pub stats: Shared<DraftModelStats>,
    pub ouroboros: Option<Ouroboros>,
}

/// A chain that is being drawn. Until it is dropped, its tokens are in the sequence's sampler.
struct Drawing<'a, 'b> {
    text: &'a mut SequenceState<'b>,
    start: usize,
    seed: u64,
    longest: usize,
    chain: Chain,
    is_over: bool,
}

impl Drop for Drawing<'_, '_> {
    fn drop(&mut self) {
        self.text.sampler.restore(self.start);
        self.text.sampler.set_seed(self.seed);
    }
}

/// One sequence's rows of a draft model, widened with -inf where its vocabulary is the smaller.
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

/// Only rows that the sequence reaches may fail it, as in plain decoding.
pub(super) fn unless_bad_row<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Logits(_)) => Ok(None),
        other => other.map(Some),
    }
}

impl<'a, 'b> Drawing<'a, 'b> {
    fn new(text: &'a mut SequenceState<'b>, has_branches: bool) -> Self {
        let start = text.sampler.history().len();
        // Under `match` the draft shares the target's noise. Other rules need it fresh at each step.
        let seed = match text.drafting.rule {
            Rule::Match => text.sampler.seed(),
            _ => text.sampler.switch_to_stream(start as u64),
        };
        let for_branches =
            if has_branches && text.drafting.width.is_some() { text.room / BRANCH_PART } else { 0 };
        let longest = text.room - for_branches;
        Self { text, start, seed, longest, chain: Chain::default(), is_over: longest == 0 }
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
            self.chain.distributions.push(distribution);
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
        let is_ended = verified.tokens.last().is_some_and(|&last| sampler.is_end(last));
        self.is_over = is_ended || self.chain.tokens.len() == self.longest;
        Ok(verified)
    }
}

/// The time for feeding what the draft model has not seen of these sequences, for each token that is likely
/// to come.
pub(super) fn catch_up<'a, 'b: 'a>(
    model: &dyn DraftModel,
    costs: Costs,
    texts: impl Iterator<Item = &'a SequenceState<'b>>,
) -> f64 {
    let (mut missing, mut to_come) = (0, 0);
    for SequenceState { sampler, drafting, room, .. } in texts {
        let history = sampler.history();
        let seen = match drafting.drafted_at {
            0 => model.cached_length(drafting.salt, history),
            seen => seen,
        };
        // A step's own tokens ride along in its first pass.
        missing += history.len().saturating_sub(seen + WIDEST_DRAFT * usize::from(seen > 0));
        let so_far = history.len() - sampler.prompt_len();
        to_come += if *room < WIDEST_DRAFT { *room } else { TOKENS_TO_COME + so_far };
    }
    costs.prefill_seconds(missing).unwrap_or(0.0) / to_come.max(1) as f64
}

/// The chains of one cache salt, while they are drawn.
pub(super) struct Chains<'a, 'b> {
    speculator: &'a DraftModelSpeculator,
    /// What a pass costs: the target's, with that many sequences, and the draft model's own.
    target: Costs<'a>,
    pass_texts: usize,
    own: Costs<'a>,
    drawings: Vec<Drawing<'a, 'b>>,
}

/// One salt's part of a pass of the draft model. Each list has an entry for each of its sequences.
struct Part {
    /// Their places among the drawings.
    going: Vec<usize>,
    /// How many tokens come before the guesses.
    feeds: Vec<usize>,
    guesses: Vec<DraftPass>,
}

/// Gives each sequence a chain, which may be empty.
pub(super) fn draw(mut salts: Vec<Chains>, model: &mut dyn DraftModel) -> Result<()> {
    while salts.iter().flat_map(|chains| &chains.drawings).any(|drawing| !drawing.is_over) {
        pass(&mut salts, model)?;
        salts.iter_mut().for_each(Chains::end_unlikely);
    }
    for mut drawing in salts.into_iter().flat_map(|chains| chains.drawings) {
        drawing.text.drafting.chain = Some(std::mem::take(&mut drawing.chain));
    }
    Ok(())
}

/// One pass of the draft model, for the chains that go on and that it has room for.
fn pass(salts: &mut [Chains], model: &mut dyn DraftModel) -> Result<()> {
    let began = model.seconds();
    let parts = salts.iter_mut().map(|chains| chains.plan(model)).collect::<Result<Vec<_>>>()?;
    let mut fed = Vec::new();
    for (chains, part) in salts.iter().zip(&parts) {
        fed.extend(part.going.iter().zip(&part.guesses).map(|(&place, guess)| {
            let text = &chains.drawings[place].text;
            (text.id, text.sampler.history(), &guess.tree)
        }));
    }
    if fed.is_empty() {
        return Ok(());
    }
    let logits = model.forward(&fed)?;

    let (mut first, mut outcomes) = (0, Vec::new());
    for (Chains { speculator, drawings, .. }, part) in salts.iter_mut().zip(&parts) {
        for (&place, guess) in part.going.iter().zip(&part.guesses) {
            let known = model.vocab_size();
            outcomes.push(speculator.read(&mut drawings[place], guess, &*logits, first, known)?);
            first += guess.tree.len() + 1;
        }
    }
    drop(logits);
    model.keep(&outcomes.iter().map(|outcome| &outcome.path[..]).collect::<Vec<_>>())?;
    let (seconds, mut outcomes) = (model.seconds() - began, outcomes.into_iter());
    for (chains, part) in salts.iter().zip(&parts).filter(|(_, part)| !part.going.is_empty()) {
        chains.record(part, outcomes.by_ref().take(part.going.len()), seconds);
    }
    Ok(())
}

impl<'a, 'b> Chains<'a, 'b> {
    pub fn new(
        speculator: &'a DraftModelSpeculator,
        target: Costs<'a>,
        own: Costs<'a>,
        pass_texts: usize,
        texts: impl Iterator<Item = &'a mut SequenceState<'b>>,
    ) -> Self {
        let has_branches =
            speculator.ouroboros.as_ref().is_some_and(|ouroboros| ouroboros.parts.branches > 0);
        let drawings = texts.map(|text| Drawing::new(text, has_branches)).collect();
        Self { speculator, target, pass_texts, own, drawings }
    }

    /// Ends the chains whose next token would not pay for its time.
    fn end_unlikely(&mut self) {
        let stats = self.speculator.stats.lock();
        let nodes = self.drawings.iter().map(|drawing| drawing.chain.tokens.len()).sum();
        let least = stats.break_even(self.target, self.pass_texts, nodes);
        for drawing in &mut self.drawings {
            drawing.is_over |= drawing.text.drafting.width.is_none()
                && stats.next_chance(&drawing.chain.own) < least;
        }
    }

    fn plan(&mut self, model: &mut dyn DraftModel) -> Result<Part> {
        let DraftModelSpeculator { stats, ouroboros } = self.speculator;
        let (mut going, mut feeds, mut texts) = (Vec::new(), Vec::new(), Vec::new());
        for (place, drawing) in self.drawings.iter_mut().enumerate() {
            if drawing.is_over {
                continue;
            }
            let SequenceState { id, sampler, drafting, .. } = &mut *drawing.text;
            let unchanged =
                if drawing.chain.tokens.is_empty() { drafting.drafted_at } else { usize::MAX };
            let guesses = drawing.longest - drawing.chain.tokens.len() - 1;
            let wanted =
                ouroboros.as_ref().map_or(0, |ouroboros| guesses + ouroboros.window_nodes());
            let Some(DraftSlot { missing, room }) =
                model.allocate_slot(*id, drafting.salt, sampler.history(), unchanged, wanted)?
            else {
                drawing.is_over = true;
                continue;
            };
            drafting.drafted_at = drawing.start;
            let may_branch = model.can_branch() && missing <= LONGEST_PREFILL_WITH_TREE;
            let space = Space { guesses: guesses.min(room), nodes: room, may_branch };
            texts.push((&mut *drawing.text, space));
            feeds.push(missing);
            going.push(place);
        }
        let guesses = match ouroboros.as_ref().filter(|_| !texts.is_empty()) {
            Some(ouroboros) => ouroboros.guess(&stats.lock(), self.own, &mut texts)?,
            None => texts.iter().map(|_| DraftPass::default()).collect(),
        };
        Ok(Part { going, feeds, guesses })
    }

    /// Where costs come from a table, so does the time of the pass, and `measured` is not read.
    fn record(&self, part: &Part, outcomes: impl Iterator<Item = Verified>, measured: f64) {
        let nodes: usize = part.guesses.iter().map(|guess| guess.tree.len()).sum();
        let tokens = outcomes.map(|outcome| outcome.tokens.len()).sum();
        let seconds = match self.own {
            Costs::Measured(costs) => {
                costs.lock().record_pass(&part.feeds, nodes, measured);
                measured
            }
            table => table.seconds(part.feeds.iter().sum(), nodes).unwrap_or(0.0),
        };
        if part.feeds.iter().all(|&fed| fed <= LONGEST_DRAFT_FEED) {
            self.speculator.stats.lock().record_pass(seconds, tokens);
        }
    }
}

impl DraftModelSpeculator {
    /// Takes in one sequence's rows of a pass. A row with no token left only ends its chain.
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
            phrases.judge(&mut self.stats.lock(), &verified.tokens);
            let best = |node: i32| {
                Ok(top_tokens(logits.row(first + (node + 1) as usize)?, known.min(width), 1)?[0].0)
            };
            unless_bad_row(drawing.text.drafting.window.advance(&ouroboros.pool, best))?;
        }
        Ok(verified)
    }

    /// The draft that the sequence's chain makes, which is empty if it has none.
    pub(super) fn draft(&self, text: &mut SequenceState) -> Result<Draft> {
        let (mut chain, stats) =
            (text.drafting.chain.take().unwrap_or_default(), self.stats.lock());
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
                    distributions: std::mem::take(&mut chain.distributions),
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
        self.stats.lock().record_chain(&chain.own, accepted);
        if let (Some(ouroboros), Some(extended)) = (&self.ouroboros, &chain.extended) {
            extended.judge(&mut self.stats.lock(), &verified.tokens);
            unless_bad_row(ouroboros.learn(extended, accepted, fed, best))?;
        }
        Ok(())
    }
}
