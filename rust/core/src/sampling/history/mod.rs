//! The tokens so far, and what they imply for the next: bans, penalties, DRY, the
//! reasoning budget, loops and the watermark.

pub mod breakers;
pub mod counts;
mod loops;
mod matches;
pub mod reasoning;

use std::sync::Arc;

use foldhash::HashMap;
use indexmap::map::Slice;

use super::settings::Settings;
use super::watermark::contexts::Contexts;
use crate::error::{Result, ensure};
use crate::limits::{MAX_HISTORY, MAX_VOCABULARY, check_ids};
use breakers::{Breakers, LatestBreaker};
use counts::{Count, Counts};
use loops::Loops;
use matches::{Match, Matches};
use reasoning::{Reasoning, ReasoningTags};

#[derive(Clone)]
pub struct History {
    tokens: Vec<u32>,
    prompt_len: usize,
    counts: Option<Counts>,
    dry: Option<Matches>,
    latest_breaker: LatestBreaker,
    ngrams: Option<Matches>,
    /// Where a match of no length counts, every token in the window has one. These stand for those.
    dry_window: Option<Counts>,
    unigrams: Option<Counts>,
    loops: Option<Loops>,
    pub reasoning: Option<Reasoning>,
    pub breakers: Arc<Breakers>,
    pub contexts: Option<Box<Contexts>>,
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
            latest_breaker: LatestBreaker::default(),
            ngrams: (settings.no_repeat_ngram > 1)
                .then(|| Matches::new(settings.no_repeat_ngram - 1, usize::MAX, 0)),
            dry_window: (settings.has_dry() && settings.dry_allowed_length == 0)
                .then(|| Counts::new(window(settings.dry_window), dry_first)),
            unigrams: (settings.no_repeat_ngram == 1).then(|| Counts::new(usize::MAX, 0)),
            loops: Loops::new(settings),
            reasoning: None,
            breakers,
            contexts: None,
        };
        history.check("prompt", prompt, settings)?;
        history.index(prompt);
        if let Some(dry) = &history.dry {
            let first = dry.start(prompt.len());
            history.latest_breaker = LatestBreaker::after(&history.breakers, prompt, first);
        }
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

    /// Adds tokens to the counts and the matches, which treat a prompt like any other text.
    #[inline]
    fn index(&mut self, added: &[u32]) {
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
    }

    pub fn extend(&mut self, added: &[u32]) {
        let old_len = self.tokens.len();
        self.index(added);
        if self.dry.is_some() {
            self.latest_breaker.extend(&self.breakers, &self.tokens, old_len);
        }
        if let Some(contexts) = &mut self.contexts {
            contexts.extend(&self.tokens[self.prompt_len..]);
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
        if let Some(contexts) = &mut self.contexts {
            contexts.truncate(len - self.prompt_len);
        }
        self.tokens.truncate(len);
        if self.dry.is_some() {
            self.latest_breaker.truncate(&self.breakers, &self.tokens);
        }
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

    /// The token after each match, with the match's length. Neighbours that share one count once.
    fn continuations(&self, matches: &Matches) -> impl Iterator<Item = (u32, u32)> + Clone {
        let next = |found: &Match| self.tokens[found.place as usize];
        matches.live().chunk_by(move |a, b| next(a) == next(b)).map(move |alike| {
            (next(&alike[0]), alike.iter().map(|found| found.length).fold(0, u32::max))
        })
    }

    /// The tokens that may not come next. One may be named twice.
    pub fn banned<'a>(
        &'a self,
        settings: &'a Settings,
        end_tokens: &'a [u32],
    ) -> impl Iterator<Item = u32> + Clone + 'a {
        let sequences = settings.banned_sequences.iter().filter_map(|sequence| {
            let (&last, rest) = sequence.split_last()?;
            self.tokens.ends_with(rest).then_some(last)
        });
        let repeats = self.ngrams.iter().flat_map(|matches| self.continuations(matches));
        let repeats =
            repeats.filter(|&(_, length)| length as usize + 1 >= settings.no_repeat_ngram);
        let early_ends = end_tokens.iter().filter(|_| self.generated() < settings.min_tokens);
        sequences
            .chain(repeats.map(|(token, _)| token))
            .chain(self.unigrams.iter().flat_map(|seen| seen.as_slice().keys().copied()))
            .chain(early_ends.copied())
    }

    /// How many earlier places DRY and the n-gram ban look at for the next token.
    pub fn match_count(&self) -> usize {
        self.dry.iter().chain(&self.ngrams).map(|matches| matches.live().len()).sum()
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
        let len = self.tokens.len();
        let cap = self.latest_breaker.tokens_since(matches.start(len), len).unwrap_or(len);
        if cap >= allowed {
            let all = self.continuations(matches);
            for (token, length) in all.filter(|&(_, length)| length as usize >= allowed) {
                let longest = repeats.lengths.entry(token).or_default();
                *longest = length.min(cap as u32).max(*longest);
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
