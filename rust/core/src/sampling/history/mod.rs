//! The tokens so far, and what they imply for the next: bans, penalties and DRY.

pub mod breakers;
pub mod counts;
pub mod matches;

use std::sync::Arc;

use foldhash::HashMap;
use indexmap::map::Slice;

use crate::error::{Result, ensure};
use crate::limits::{MAX_HISTORY, MAX_VOCABULARY, check_ids};
use crate::sampling::history::counts::{Count, Counts, Penalties};
use crate::sampling::history::matches::Matches;
use crate::sampling::{Breakers, Chain, Settings, Stage};

#[derive(Clone)]
pub struct History {
    tokens: Vec<u32>,
    prompt_len: usize,
    counts: Option<Counts>,
    dry: Option<Matches>,
    ngrams: Option<Matches>,
    pub breakers: Arc<Breakers>,
}

impl History {
    pub fn new(chain: &Chain, prompt: &[u32], breakers: Arc<Breakers>) -> Result<Self> {
        let settings = &chain.settings;
        let window = |window: Option<usize>| window.unwrap_or(usize::MAX);
        let dry_first = if settings.prompt_counts_for.dry { 0 } else { prompt.len() };
        let mut history = Self {
            tokens: Vec::new(),
            prompt_len: prompt.len(),
            counts: chain
                .runs(Stage::Penalties)
                .then(|| Counts::new(window(settings.penalty_window), prompt.len())),
            dry: chain.runs(Stage::Dry).then(|| {
                Matches::new(settings.dry_allowed_length, window(settings.dry_window), dry_first)
            }),
            ngrams: settings
                .no_repeat_ngram
                .checked_sub(1)
                .map(|context| Matches::new(context, usize::MAX, 0)),
            breakers,
        };
        history.check("prompt", prompt, settings)?;
        history.extend(prompt);
        Ok(history)
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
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
        if let Some(counts) = &mut self.counts {
            (old_len..self.tokens.len()).for_each(|last| counts.push(&self.tokens[..=last]));
        }
        for matches in [&mut self.dry, &mut self.ngrams].into_iter().flatten() {
            matches.extend(&self.tokens, added.len());
        }
    }

    pub fn truncate(&mut self, len: usize) {
        if let Some(counts) = &mut self.counts {
            (len..self.tokens.len()).rev().for_each(|last| counts.pop(&self.tokens[..=last]));
        }
        for matches in [&mut self.dry, &mut self.ngrams].into_iter().flatten() {
            matches.truncate(&self.tokens, len);
        }
        self.tokens.truncate(len);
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
            .chain(early_ends.copied())
    }

    /// The tokens in the penalty window.
    pub fn counted(&self) -> &Slice<u32, Count> {
        self.counts.as_ref().map_or(Slice::new(), Counts::as_slice)
    }

    pub fn count(&self, token: u32) -> Count {
        self.counts.as_ref().map(|counts| counts.get(token)).unwrap_or_default()
    }

    #[inline(always)]
    pub fn penalised(&self, penalties: Penalties) -> impl Iterator<Item = (u32, Count)> + Clone {
        let all = penalties.reach_the_prompt();
        self.counted()
            .iter()
            .map(|(&token, &count)| (token, count))
            .filter(move |entry| all || entry.1.after_prompt > 0)
    }

    /// DRY penalises no more tokens than this.
    pub fn dry_bound(&self) -> usize {
        self.dry.as_ref().map_or(0, |matches| matches.live().len())
    }

    /// What DRY takes from the next row. `lengths` is scratch space.
    pub fn dry_losses<'a>(
        &'a self,
        settings: &'a Settings,
        lengths: &'a mut HashMap<u32, u32>,
    ) -> DryLosses<'a> {
        lengths.clear();
        let allowed = settings.dry_allowed_length;
        let mut cap = 0;
        if let Some(matches) = &self.dry {
            let long_enough =
                matches.live().iter().filter(|found| found.length as usize >= allowed);
            let longest = long_enough.clone().map(|found| found.length as usize).max().unwrap_or(0);
            cap = self
                .breakers
                .tokens_since(&self.tokens[matches.start(self.tokens.len())..], longest);
            if cap >= allowed {
                for found in long_enough {
                    let length = lengths.entry(self.tokens[found.place as usize]).or_default();
                    *length = found.length.max(*length);
                }
            }
        }
        lengths.retain(|&token, _| !self.breakers.is_whole(token));
        DryLosses { settings, lengths, cap }
    }
}

/// The longest match before each token that DRY penalises.
#[derive(Clone, Copy)]
pub struct DryLosses<'a> {
    settings: &'a Settings,
    lengths: &'a HashMap<u32, u32>,
    cap: usize,
}

impl DryLosses<'_> {
    fn loss(self, length: u32) -> f64 {
        let excess = self.cap.min(length as usize) - self.settings.dry_allowed_length;
        self.settings.dry_multiplier * whole_power(self.settings.dry_base, excess)
    }

    pub fn of(self, token: u32) -> f64 {
        self.lengths.get(&token).map_or(0.0, |&length| self.loss(length))
    }

    pub fn iter(self) -> impl Iterator<Item = (u32, f64)> + Clone {
        self.lengths.iter().map(move |(&token, &length)| (token, self.loss(length)))
    }
}

/// `f64::powi` rounds differently from one platform to the next.
fn whole_power(mut base: f64, mut exponent: usize) -> f64 {
    let mut power = 1.0;
    while exponent > 0 {
        if exponent % 2 == 1 {
            power *= base;
        }
        base *= base;
        exponent /= 2;
    }
    power
}
