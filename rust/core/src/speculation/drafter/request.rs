//! One request's side of the drafter. It changes nothing shared until it is finished.

use std::hash::BuildHasher;

use foldhash::HashMap;

use super::calibrator::{Calibrator, Forecast};
use super::contexts::{Contexts, Pattern};
use super::evidence::{Context, Evidence};
use super::ngrams::Ngrams;
use super::recycled::{DEPTH, Recycled, Shares};
use super::store::{Drafter, ITEMS_AT_ONCE};
use super::successors::Successors;
use crate::AnyRow;
use crate::error::{Result, ensure};
use crate::limits::{MAX_HISTORY, check_ids};
use crate::shared::{Detach, Shared};
use crate::speculation::draft::Source;
use crate::speculation::guides::Lesson;
use crate::speculation::pool::CandidatePool;
use crate::speculation::tree::{ROOT, Tree};
use crate::speculation::tuning::{INDEXED_PROMPT, RECYCLING_WEIGHT};

const ROW_BYTES: usize = 8 << 20;

/// What is known of a prompt and of its samples that are under way.
struct Family {
    ngrams: Ngrams,
    /// Empty while there is only one sample.
    recycled: Recycled,
}

impl Family {
    fn count(&mut self, text: &[u32], from: usize) {
        for (place, &token) in text.iter().enumerate().skip(from) {
            if self.ngrams.is_full() {
                self.ngrams.age();
            }
            self.ngrams.count(&Contexts::of(&text[..place]), token);
        }
    }
}

/// What a drafter knows of one request.
pub struct Request {
    vocab_size: usize,
    text: Vec<u32>,
    prompt_len: usize,
    prompt_hash: u64,
    family: Shared<Family>,
    /// How many of its tokens the family has counted.
    counted: usize,
    /// Where each token last stood.
    last_places: HashMap<u32, u32>,
    recycled: Recycled,
    calibrator: Calibrator,
    first_calibrator: Calibrator,
    forecast: Forecast,
    /// Rows that were observed and wait for `accept`, each as its context and its likeliest tokens.
    /// If they counted as evidence for the very tokens that they gave, they would seem never to miss.
    observed: Vec<(Vec<u32>, Shares)>,
}

impl Request {
    /// A request that has yet to take in its prompt, which needs no access to the drafter.
    pub fn new(shared: &Drafter) -> Self {
        // A request's own tables cover its last 50,000 tokens or more.
        let ngrams = Ngrams::new(64 << 20, &[Pattern::Gap, Pattern::WideGap]);
        let (calibrator, first_calibrator) = (shared.calibrator.clone(), shared.calibrator.clone());
        Self {
            vocab_size: shared.vocab_size(),
            text: Vec::new(),
            prompt_len: 0,
            prompt_hash: 0,
            family: Shared::new(Family { ngrams, recycled: Recycled::new(ROW_BYTES) }),
            counted: 0,
            last_places: HashMap::default(),
            recycled: Recycled::new(ROW_BYTES),
            calibrator,
            first_calibrator,
            forecast: Forecast::default(),
            observed: Vec::new(),
        }
    }

    /// Makes it a sample of the prompt that `sibling` has, which it must then be given. They draft from
    /// each other's text and rows.
    pub fn beside(self, sibling: &Self) -> Self {
        Self { family: sibling.family.clone(), counted: sibling.prompt_len, ..self }
    }

    pub fn with_prompt(mut self, prompt: &[u32]) -> Result<Self> {
        self.check("prompt", prompt)?;
        let (skipped, indexed) = prompt.split_at(prompt.len().saturating_sub(INDEXED_PROMPT));
        self.text = skipped.into();
        indexed.iter().for_each(|&token| self.push(token));
        (self.prompt_len, self.prompt_hash) = (prompt.len(), Self::hash(prompt));
        if self.counted == 0 {
            // Nobody else has the family yet, so it may be locked during long work.
            self.counted = skipped.len();
            self.count();
        }
        Ok(self)
    }

    pub fn hash(prompt: &[u32]) -> u64 {
        foldhash::fast::FixedState::default().hash_one(prompt)
    }

    pub fn has_prompt(&self, prompt: &[u32], hash: u64) -> bool {
        self.prompt_hash == hash && self.text[..self.prompt_len] == *prompt
    }

    /// How many tokens it has taken in.
    pub fn position(&self) -> usize {
        self.text.len()
    }

    /// Takes back the tokens past `len`. What they taught it stays.
    pub fn truncate(&mut self, len: usize) {
        for token in self.text.drain(len.min(self.text.len())..) {
            self.last_places.remove(&token);
        }
        self.counted = self.counted.min(len);
    }

    /// Hands the drafter its response, its rows and what it learnt, but not its prompt.
    pub fn finish(&self, shared: &Shared<Drafter>, detach: Detach) -> Result<()> {
        Drafter::remember_response(shared, &self.text[self.prompt_len..], detach)?;
        let rows = detach.run(self.recycled.len() > ITEMS_AT_ONCE, || self.recycled.oldest_first());
        for (place, part) in rows.chunks(ITEMS_AT_ONCE).enumerate() {
            detach.run(place > 0, || ());
            shared.lock().recycled.absorb(part);
        }
        shared.lock().calibrator.merge(&self.first_calibrator, &self.calibrator);
        Ok(())
    }

    fn check(&self, name: &str, tokens: &[u32]) -> Result<()> {
        let len = self.text.len() + tokens.len();
        ensure!(
            len <= MAX_HISTORY,
            "a request may hold {MAX_HISTORY} tokens, and this would make {len}"
        );
        check_ids(name, tokens, self.vocab_size)
    }

    fn push(&mut self, token: u32) {
        self.last_places.insert(token, self.text.len() as u32);
        self.text.push(token);
    }

    fn count(&mut self) {
        self.family.lock().count(&self.text, std::mem::replace(&mut self.counted, self.text.len()));
    }

    /// The last `length` tokens of the text as it would be at `node`.
    pub(super) fn context(&self, tree: &Tree, mut node: i32, length: usize, out: &mut Vec<u32>) {
        out.clear();
        while node != ROOT && out.len() < length {
            out.push(tree.tokens()[node as usize]);
            node = tree.parents()[node as usize];
        }
        out.extend(self.text.iter().rev().take(length - out.len()));
        out.reverse();
    }

    /// `negligible` is as in [`Calibrator::forecast`].
    pub(super) fn predict(
        &self,
        shared: &Drafter,
        pool: Option<&CandidatePool>,
        text: &[u32],
        negligible: f32,
        out: &mut Forecast,
    ) {
        let pooled = pool.and_then(|pool| pool.continuation(text)).map(|(token, _)| token);
        let pooled =
            pooled.filter(|&token| (token as usize) < self.vocab_size).map(Successors::one);
        let family = self.family.lock();
        let mut evidence = Evidence::counted(&family.ngrams, &shared.ngrams, text);
        let rows = Recycled::find([&family.recycled, &self.recycled, &shared.recycled], text);
        for (level, row) in rows.enumerate() {
            evidence.set(Source::Recycled, Context::Suffix(level), Some(row));
        }
        evidence.set(Source::Pool, Context::Suffix(0), pooled.as_ref().map(|tally| tally as _));
        let age = |token| Some(self.text.len() - *self.last_places.get(&token)? as usize);
        self.calibrator.forecast(&evidence, age, negligible, out);
    }

    /// Recycles the rows of a step, rejected nodes included. Call it before `accept`.
    pub fn observe(&mut self, shared: &Drafter, draft: &Tree, rows: &[AnyRow]) -> Result<()> {
        let shares = self.read_rows(draft, rows)?;
        self.observe_shares(shared, draft, shares);
        Ok(())
    }

    /// The first half of `observe`. Rows on a device call the host, so no drafter may be locked meanwhile.
    #[doc(hidden)]
    pub fn read_rows(&self, draft: &Tree, rows: &[AnyRow]) -> Result<Vec<(usize, Shares)>> {
        let needed = draft.len() + 1;
        ensure!(
            rows.len() == needed,
            "logits must have {needed} rows, one for the committed text and one for each draft node, got {}",
            rows.len()
        );
        check_ids("draft", draft.tokens(), self.vocab_size)?;
        let read = |(index, &row)| Ok((index, Shares::of(row, self.vocab_size)?));
        rows.iter().enumerate().map(read).collect()
    }

    /// Its second half, for some of the rows, in their order, each with its index.
    pub fn observe_shares(&mut self, shared: &Drafter, draft: &Tree, rows: Vec<(usize, Shares)>) {
        self.recycle(shared);
        // Later nodes are less likely text, so they go first and the likelier ones overwrite them.
        for (row, shares) in rows.into_iter().rev() {
            let mut context = Vec::new();
            self.context(draft, row as i32 - 1, DEPTH, &mut context);
            self.observed.push((context, shares));
        }
    }

    fn recycle(&mut self, shared: &Drafter) {
        let (has_siblings, mut family) = (self.family.is_shared(), self.family.lock());
        for (context, shares) in self.observed.drain(..) {
            let siblings =
                (has_siblings || family.recycled.len() > 0).then_some(&mut family.recycled);
            self.recycled.record(siblings, &shared.recycled, &context, &shares, RECYCLING_WEIGHT);
        }
    }

    /// Makes evidence of all that it has taken in. Call it before drafting, for it or for a sibling.
    pub fn publish(&mut self, shared: &Drafter) {
        self.count();
        self.recycle(shared);
    }

    /// Takes in the tokens that really came, and learns how good the evidence for them was.
    pub fn accept(
        &mut self,
        shared: &Drafter,
        pool: Option<&CandidatePool>,
        tokens: &[u32],
    ) -> Result<()> {
        self.accept_with(shared, pool, tokens, &mut Lesson { host: None, prediction: None })
    }

    /// The same, and the guides learn too.
    pub(crate) fn accept_with(
        &mut self,
        shared: &Drafter,
        pool: Option<&CandidatePool>,
        tokens: &[u32],
        lesson: &mut Lesson,
    ) -> Result<()> {
        self.check("tokens", tokens)?;
        // Siblings in step often get the same tokens. Each must judge its evidence without the others'.
        let is_alone = !self.family.is_shared();
        let mut forecast = std::mem::take(&mut self.forecast);
        for &token in tokens {
            self.predict(shared, pool, &self.text, 0.0, &mut forecast);
            lesson.learn(forecast.next_tokens(), token);
            self.calibrator.learn(&forecast, token);
            self.push(token);
            if is_alone {
                self.count();
            }
        }
        self.forecast = forecast;
        if is_alone {
            self.recycle(shared);
        }
        Ok(())
    }
}
