//! The tokens so far, and what they imply for the next: bans, penalties, DRY, the
//! reasoning budget and loops.

pub mod breakers;
pub mod counts;
mod loops;
mod matches;
pub mod reasoning;

use std::sync::Arc;

use foldhash::HashMap;
use indexmap::map::Slice;

use super::settings::Settings;
use crate::error::{Result, ensure};
use crate::limits::{MAX_HISTORY, MAX_VOCABULARY, check_ids};
use breakers::Breakers;
use counts::{Count, Counts};
use loops::Loops;
use matches::Matches;
use reasoning::{Reasoning, ReasoningTags};

#[derive(Clone)]
pub struct History {
    tokens: Vec<u32>,
    prompt_len: usize,
    counts: Option<Counts>,
    dry: Option<Matches>,
    ngrams: Option<Matches>,
    /// Where a match of no length counts, every token in the window has one. These stand for those.
    dry_window: Option<Counts>,
    unigrams: Option<Counts>,
    loops: Option<Loops>,
    pub reasoning: Option<Reasoning>,
    pub breakers: Arc<Breakers>,
}

impl History {
    pub fn new(
        settings: &Settings,
        prompt: &[u32],
        breakers: Arc<Breakers>,
        tags: Option<Arc<ReasoningTags>>,
    ) -> Result<Self> {
        let window = |window: Option<usize>| window.unwrap_or(usize::MAX);
        let dry_first = if settings.prompt_counts_for.dry { 0 } else { prompt.len() };
        let mut history = Self {
            tokens: Vec::new(),
            prompt_len: prompt.len(),
            counts: settings
                .has_penalties()
                .then(|| Counts::new(window(settings.penalty_window), prompt.len())),
            dry: settings.has_dry().then(|| {
                Matches::new(settings.dry_allowed_length, window(settings.dry_window), dry_first)
            }),
            ngrams: (settings.no_repeat_ngram > 1)
                .then(|| Matches::new(settings.no_repeat_ngram - 1, usize::MAX, 0)),
            dry_window: (settings.has_dry() && settings.dry_allowed_length == 0)
                .then(|| Counts::new(window(settings.dry_window), dry_first)),
            unigrams: (settings.no_repeat_ngram == 1).then(|| Counts::new(usize::MAX, 0)),
            loops: Loops::new(settings),
            reasoning: None,
            breakers,
        };
        history.check("prompt", prompt, settings)?;
        history.extend(prompt);
        if let Some(budget) = settings.reasoning_budget {
            let tags =
                tags.map_or_else(|| ReasoningTags::new(settings, None, None).map(Arc::new), Ok)?;
            history.reasoning = Some(Reasoning::new(tags, budget, prompt));
        }
        Ok(history)
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// What the next token's noise is keyed by.
    pub fn position(&self) -> u64 {
        self.tokens.len() as u64
    }

    pub fn prompt_len(&self) -> usize {
        self.prompt_len
    }

    pub fn generated(&self) -> usize {
        self.tokens.len() - self.prompt_len
    }

    pub fn check_room(&self, added: usize) -> Result<()> {
        let len = self.tokens.len().saturating_add(added);
        ensure!(
            len <= MAX_HISTORY,
            "a history may hold {MAX_HISTORY} tokens, and this would make {len}"
        );
        Ok(())
    }

    pub fn check(&self, name: &str, added: &[u32], settings: &Settings) -> Result<()> {
        self.check_room(added.len())?;
        check_ids(name, added, settings.vocab_size.unwrap_or(MAX_VOCABULARY))
    }

    pub fn extend(&mut self, added: &[u32]) {
        let old_len = self.tokens.len();
        self.tokens.extend(added);
        for counts in
            [&mut self.counts, &mut self.dry_window, &mut self.unigrams].into_iter().flatten()
        {
            (old_len..self.tokens.len()).for_each(|last| counts.push(&self.tokens[..=last]));
        }
        for matches in [&mut self.dry, &mut self.ngrams].into_iter().flatten() {
            matches.extend(&self.tokens, added.len());
        }
        if let Some(reasoning) = &mut self.reasoning {
            for last in old_len..self.tokens.len() {
                let output = &self.tokens[self.prompt_len..=last];
                reasoning
                    .push(self.tokens[last], || self.loops.is_some_and(|loops| loops.end(output)));
            }
        }
    }

    pub fn truncate(&mut self, len: usize) {
        for counts in
            [&mut self.counts, &mut self.dry_window, &mut self.unigrams].into_iter().flatten()
        {
            (len..self.tokens.len()).rev().for_each(|last| counts.pop(&self.tokens[..=last]));
        }
        for matches in [&mut self.dry, &mut self.ngrams].into_iter().flatten() {
            matches.truncate(&self.tokens, len);
        }
        if let Some(reasoning) = &mut self.reasoning {
            reasoning.truncate(len - self.prompt_len);
        }
        self.tokens.truncate(len);
    }

    /// The tokens that must come next, to close a reasoning block.
    pub fn forced(&self) -> &[u32] {
        self.reasoning.as_ref().map_or(&[], Reasoning::forced)
    }

    /// Whether the output ends in a loop that ends the text. In a reasoning block one ends only that.
    pub fn is_looping(&self) -> bool {
        !self.reasoning.as_ref().is_some_and(Reasoning::is_open)
            && self.loops.is_some_and(|loops| loops.end(&self.tokens[self.prompt_len..]))
    }

    /// The tokens that may not come next. One may be named twice.
    pub fn banned<'a>(&'a self, settings: &'a Settings) -> impl Iterator<Item = u32> + Clone + 'a {
        let sequences = settings.banned_sequences.iter().filter_map(|sequence| {
            let (&last, rest) = sequence.split_last()?;
            self.tokens.ends_with(rest).then_some(last)
        });
        let repeats = self.ngrams.iter().flat_map(Matches::live);
        let repeats = repeats.filter(|found| found.length as usize + 1 >= settings.no_repeat_ngram);
        let early_ends =
            settings.eos_tokens.iter().filter(|_| self.generated() < settings.min_tokens);
        sequences
            .chain(repeats.map(|found| self.tokens[found.place as usize]))
            .chain(self.unigrams.iter().flat_map(|seen| seen.as_slice().keys().copied()))
            .chain(early_ends.copied())
    }

    /// The tokens in the penalty window.
    pub fn counted(&self) -> &Slice<u32, Count> {
        self.counts.as_ref().map_or(Slice::new(), Counts::as_slice)
    }

    pub fn count(&self, token: u32) -> Count {
        self.counts.as_ref().map(|counts| counts.get(token)).unwrap_or_default()
    }

    /// Finds the repeats that DRY penalises in the next row.
    pub fn find_repeats(&self, settings: &Settings, repeats: &mut Repeats) {
        repeats.lengths.clear();
        let Some(matches) = &self.dry else { return };
        let allowed = settings.dry_allowed_length;
        let long_enough = matches.live().iter().filter(|found| found.length as usize >= allowed);
        let longest = long_enough.clone().map(|found| found.length as usize).max().unwrap_or(0);
        let cap =
            self.breakers.tokens_since(&self.tokens[matches.start(self.tokens.len())..], longest);
        if cap >= allowed {
            for found in long_enough {
                let length = repeats.lengths.entry(self.tokens[found.place as usize]).or_default();
                *length = found.length.min(cap as u32).max(*length);
            }
            repeats.lengths.retain(|&token, _| !self.breakers.is_whole(token));
        }
    }

    /// The length of the longest repeat that `token` would extend, if DRY penalises it.
    pub fn repeat_length(&self, repeats: &Repeats, token: u32) -> Option<usize> {
        let is_in_window = |window: &Counts| window.get(token).after_prompt > 0;
        repeats.lengths.get(&token).map(|&length| length as usize).or_else(|| {
            let is_seen = self.dry_window.as_ref().is_some_and(is_in_window);
            (is_seen && !self.breakers.is_whole(token)).then_some(0)
        })
    }

    /// Each token that DRY penalises, with that length.
    pub fn repeats<'a>(
        &'a self,
        repeats: &'a Repeats,
    ) -> impl Iterator<Item = (u32, usize)> + Clone {
        let window = self.dry_window.as_ref().map_or(Slice::new(), Counts::as_slice);
        let unmatched = window.iter().filter(|&(token, count)| {
            count.after_prompt > 0
                && !repeats.lengths.contains_key(token)
                && !self.breakers.is_whole(*token)
        });
        let matched = repeats.lengths.iter().map(|(&token, &length)| (token, length as usize));
        matched.chain(unmatched.map(|(&token, _)| (token, 0)))
    }

    /// DRY penalises no more tokens than this.
    pub fn most_repeats(&self, repeats: &Repeats) -> usize {
        self.dry_window.as_ref().map_or(repeats.lengths.len(), |window| window.as_slice().len())
    }
}

/// For each token that would extend a repeat of some length, the length of the longest.
#[derive(Default)]
pub struct Repeats {
    lengths: HashMap<u32, u32>,
}
