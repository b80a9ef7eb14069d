//! One request's side of the drafter. It changes nothing shared until it is finished.

use std::collections::BinaryHeap;

use crate::Row;
use crate::error::{Result, ensure};
use crate::limits::{MAX_DRAFT, MAX_HISTORY, check_ids};
use crate::sampling::top_tokens;
use crate::speculation::drafter::calibrator::{Evidence, Forecast, Mixer, Source};
use crate::speculation::drafter::ngrams::{Contexts, LONGEST, Ngrams};
use crate::speculation::drafter::recycled::{DEPTH, Recycled};
use crate::speculation::drafter::successors::Successors;
use crate::speculation::tree::{ROOT, Tree};
use crate::speculation::{CandidatePool, Drafter};

/// A draft with what is known about each node. Any first n nodes are the best draft of that size.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Guess {
    pub tree: Tree,
    /// The chance that the node is accepted, which never rises from one node to the next.
    pub probs: Vec<f64>,
    pub sources: Vec<Source>,
}

type Shares = Vec<(u32, f32)>;

/// What a drafter knows of one request.
pub struct Request {
    vocab_size: usize,
    text: Vec<u32>,
    prompt_len: usize,
    ngrams: Ngrams,
    recycled: Recycled,
    mixer: Mixer,
    first_mixer: Mixer,
    forecast: Forecast,
    /// Rows that were observed and wait for `accept`, each as its context and its likeliest tokens.
    /// If they counted as evidence for the very tokens that they gave, they would seem never to miss.
    observed: Vec<(Vec<u32>, Shares)>,
}

impl Drafter {
    /// A request that has yet to take in its prompt, which needs no access to the drafter.
    pub fn start(&self) -> Request {
        // A request's own tables cover its last 50,000 tokens or more.
        let (ngrams, recycled) = (Ngrams::new(64 << 20), Recycled::new(8 << 20));
        let (mixer, first_mixer) = (self.mixer.clone(), self.mixer.clone());
        Request {
            vocab_size: self.vocab_size(),
            text: Vec::new(),
            prompt_len: 0,
            ngrams,
            recycled,
            mixer,
            first_mixer,
            forecast: Forecast::default(),
            observed: Vec::new(),
        }
    }
}

impl Request {
    pub fn with_prompt(mut self, prompt: &[u32]) -> Result<Self> {
        self.check("prompt", prompt)?;
        prompt.iter().for_each(|&token| self.push(token));
        self.prompt_len = self.text.len();
        Ok(self)
    }

    pub(crate) fn response(&self) -> &[u32] {
        &self.text[self.prompt_len..]
    }

    pub(crate) fn hand_over(&self, recycled: &mut Recycled, mixer: &mut Mixer) {
        recycled.absorb(&self.recycled);
        mixer.merge(&self.first_mixer, &self.mixer);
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
    fn context(&self, tree: &Tree, mut node: i32, length: usize, out: &mut Vec<u32>) {
        out.clear();
        while node != ROOT && out.len() < length {
            out.push(tree.tokens()[node as usize]);
            node = tree.parents()[node as usize];
        }
        out.extend(self.text.iter().rev().take(length - out.len()));
        out.reverse();
    }

    fn predict(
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
        self.mixer.forecast(&evidence, out);
    }

    /// Grows a draft best first, by the chance that a node is accepted.
    pub fn propose(
        &mut self,
        shared: &Drafter,
        pool: Option<&CandidatePool>,
        max_nodes: usize,
        tree: bool,
    ) -> Result<Guess> {
        ensure!(max_nodes <= MAX_DRAFT, "max_nodes must be at most {MAX_DRAFT}, got {max_nodes}");
        self.recycle(shared);
        let (mut guess, mut forecast) = (Guess::default(), std::mem::take(&mut self.forecast));
        // The heap holds each offer's chance, as bits, above its place in `offers`, inverted.
        let (mut frontier, mut offers, mut context) = (BinaryHeap::new(), Vec::new(), Vec::new());
        let (mut node, mut reach) = (ROOT, 1.0);
        while guess.tree.len() < max_nodes {
            self.context(&guess.tree, node, LONGEST, &mut context);
            self.predict(shared, pool, &context, &mut forecast);
            if !tree {
                frontier.clear();
            }
            for candidate in &forecast.candidates {
                let chance: f32 = reach * candidate.chance;
                if chance >= Self::WORTHLESS {
                    frontier.push(
                        u64::from(chance.to_bits()) << 32 | u64::from(!(offers.len() as u32)),
                    );
                    offers.push((node, candidate.token, candidate.source));
                }
            }
            let Some(best) = frontier.pop() else { break };
            let (parent, token, source) = offers[!(best as u32) as usize];
            (node, reach) = (guess.tree.push(parent, token), f32::from_bits((best >> 32) as u32));
            guess.probs.push(reach.into());
            guess.sources.push(source);
        }
        self.forecast = forecast;
        Ok(guess)
    }

    /// A node with less chance than this is never worth a place in a forward pass.
    const WORTHLESS: f32 = 3e-4;

    /// Recycles the rows of a step, rejected nodes included. Call it before `accept`.
    pub fn observe(&mut self, shared: &Drafter, draft: &Tree, rows: &[Row]) -> Result<()> {
        let needed = draft.len() + 1;
        ensure!(
            rows.len() == needed,
            "logits must have {needed} rows, one for the committed text and one for each draft node, got {}",
            rows.len()
        );
        check_ids("draft", draft.tokens(), self.vocab_size)?;
        let tops = rows
            .iter()
            .map(|&row| top_tokens(row, self.vocab_size, 2 * Successors::SLOTS))
            .collect::<Result<Vec<_>>>()?;
        self.recycle(shared);
        // Later nodes are less likely text, so they go first and the likelier ones overwrite them.
        for (row, top) in tops.iter().enumerate().rev() {
            let total: f64 = top.iter().map(|entry| entry.1.exp()).sum();
            let shares: Vec<_> = top
                .iter()
                .take(Successors::SLOTS)
                .map(|&(token, gap)| (token, (gap.exp() / total) as f32))
                .collect();
            let mut context = Vec::new();
            self.context(draft, row as i32 - 1, DEPTH, &mut context);
            self.observed.push((context, shares));
        }
        Ok(())
    }

    fn recycle(&mut self, shared: &Drafter) {
        for (context, shares) in self.observed.drain(..) {
            self.recycled.record(&shared.recycled, &context, &shares, 0.5);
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
            self.mixer.learn(&forecast, token);
            self.push(token);
        }
        self.forecast = forecast;
        self.recycle(shared);
        Ok(())
    }
}
