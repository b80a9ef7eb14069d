//! One request's side of the drafter. It changes nothing shared until it is finished.

use super::calibrator::{Calibrator, Evidence, Forecast};
use super::ngrams::{Contexts, Ngrams};
use super::recycled::{DEPTH, Recycled, Shares};
use super::store::{Drafter, ITEMS_AT_ONCE};
use super::successors::Successors;
use crate::AnyRow;
use crate::error::{Result, ensure};
use crate::limits::{MAX_HISTORY, check_ids};
use crate::shared::{Detach, Shared};
use crate::speculation::pool::CandidatePool;
use crate::speculation::tree::{ROOT, Tree};
use crate::speculation::tuning::RECYCLING_WEIGHT;

/// What a drafter knows of one request.
pub struct Request {
    vocab_size: usize,
    text: Vec<u32>,
    prompt_len: usize,
    ngrams: Ngrams,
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
        let (ngrams, recycled) = (Ngrams::new(64 << 20), Recycled::new(8 << 20));
        let (calibrator, first_calibrator) = (shared.calibrator.clone(), shared.calibrator.clone());
        Self {
            vocab_size: shared.vocab_size(),
            text: Vec::new(),
            prompt_len: 0,
            ngrams,
            recycled,
            calibrator,
            first_calibrator,
            forecast: Forecast::default(),
            observed: Vec::new(),
        }
    }

    pub fn with_prompt(mut self, prompt: &[u32]) -> Result<Self> {
        self.check("prompt", prompt)?;
        prompt.iter().for_each(|&token| self.push(token));
        self.prompt_len = self.text.len();
        Ok(self)
    }

    /// How many tokens it has taken in.
    pub fn position(&self) -> usize {
        self.text.len()
    }

    /// Takes back the tokens past `len`. What they taught it stays.
    pub fn truncate(&mut self, len: usize) {
        self.text.truncate(len);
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
        if self.ngrams.is_full() {
            self.ngrams.age();
        }
        self.ngrams.count(&Contexts::of(&self.text), token);
        self.text.push(token);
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

    pub(super) fn predict(
        &self,
        shared: &Drafter,
        pool: Option<&CandidatePool>,
        text: &[u32],
        out: &mut Forecast,
    ) {
        let contexts = Contexts::of(text);
        let pooled = pool.and_then(|pool| pool.continuation(text)).map(|(token, _)| token);
        let pooled =
            pooled.filter(|&token| (token as usize) < self.vocab_size).map(Successors::one);
        let mut evidence: Evidence = Default::default();
        let [request, memory, recycled, from_pool] = &mut evidence;
        request
            .iter_mut()
            .zip(self.ngrams.find(&contexts))
            .for_each(|(slot, found)| *slot = Some(found));
        memory
            .iter_mut()
            .zip(shared.ngrams.find(&contexts))
            .for_each(|(slot, found)| *slot = Some(found));
        recycled
            .iter_mut()
            .zip(self.recycled.find(&shared.recycled, text))
            .for_each(|(slot, found)| *slot = Some(found));
        from_pool[0] = pooled.as_ref();
        self.calibrator.forecast(&evidence, out);
    }

    /// Recycles the rows of a step, rejected nodes included. Call it before `accept`.
    pub fn observe(&mut self, shared: &Drafter, draft: &Tree, rows: &[AnyRow]) -> Result<()> {
        let needed = draft.len() + 1;
        ensure!(
            rows.len() == needed,
            "logits must have {needed} rows, one for the committed text and one for each draft node, got {}",
            rows.len()
        );
        check_ids("draft", draft.tokens(), self.vocab_size)?;
        let read = |(index, &row)| Ok((index, Shares::of(row, self.vocab_size)?));
        let shares = rows.iter().enumerate().map(read).collect::<Result<_>>()?;
        self.observe_shares(shared, draft, shares);
        Ok(())
    }

    /// The same for some of the rows, in their order, each with its index.
    pub fn observe_shares(&mut self, shared: &Drafter, draft: &Tree, rows: Vec<(usize, Shares)>) {
        self.recycle(shared);
        // Later nodes are less likely text, so they go first and the likelier ones overwrite them.
        for (row, shares) in rows.into_iter().rev() {
            let mut context = Vec::new();
            self.context(draft, row as i32 - 1, DEPTH, &mut context);
            self.observed.push((context, shares));
        }
    }

    pub(super) fn recycle(&mut self, shared: &Drafter) {
        for (context, shares) in self.observed.drain(..) {
            self.recycled.record(&shared.recycled, &context, &shares, RECYCLING_WEIGHT);
        }
    }

    /// Takes in the tokens that really came, and learns how good the evidence for them was.
    pub fn accept(
        &mut self,
        shared: &Drafter,
        pool: Option<&CandidatePool>,
        tokens: &[u32],
    ) -> Result<()> {
        self.check("tokens", tokens)?;
        let mut forecast = std::mem::take(&mut self.forecast);
        for &token in tokens {
            self.predict(shared, pool, &self.text, &mut forecast);
            self.calibrator.learn(&forecast, token);
            self.push(token);
        }
        self.forecast = forecast;
        self.recycle(shared);
        Ok(())
    }
}
