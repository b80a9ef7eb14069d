//! The repeat, frequency and presence penalties, and the counts behind them.

use indexmap::IndexMap;
use indexmap::map::{Entry, Slice};

use crate::math::saturate;
use crate::sampling::{PromptScope, Settings};

/// How often a token occurs in the penalty window.
#[derive(Clone, Copy, Default)]
pub struct Count {
    pub all: u32,
    pub after_prompt: u32,
}

/// The three penalties, and which of them see the prompt.
#[derive(Clone, Copy)]
pub struct Penalties {
    scope: PromptScope,
    repeat: f64,
    frequency: f64,
    presence: f64,
}

impl Penalties {
    pub fn of(settings: &Settings) -> Self {
        Self {
            scope: settings.prompt_counts_for,
            repeat: settings.repeat_penalty,
            frequency: settings.frequency_penalty,
            presence: settings.presence_penalty,
        }
    }

    /// Whether a token that is only in the prompt is penalised.
    pub fn reach_the_prompt(self) -> bool {
        let PromptScope { repeat, frequency, presence, .. } = self.scope;
        (repeat && self.repeat != 1.0)
            || (frequency && self.frequency != 0.0)
            || (presence && self.presence != 0.0)
    }

    /// Logits are stored before the temperature, so a loss that comes after one is scaled by it.
    #[inline(always)]
    pub fn apply(self, logit: f32, count: Count, temperature: f64) -> f32 {
        let seen = |with_prompt: bool| if with_prompt { count.all } else { count.after_prompt };
        let repeat = if seen(self.scope.repeat) > 0 { self.repeat } else { 1.0 };
        let presence = if seen(self.scope.presence) > 0 { self.presence } else { 0.0 };
        let loss = f64::from(seen(self.scope.frequency)) * self.frequency + presence;
        // One of the two terms is 0. A branch on the sign would be mispredicted.
        let repeated = f64::from(logit.max(0.0)) / repeat + f64::from(logit.min(0.0)) * repeat;
        saturate(f64::from(saturate(repeated)) - loss * temperature)
    }
}

/// The counts of the tokens in a sliding window over the history.
#[derive(Clone)]
pub struct Counts {
    window: usize,
    prompt_len: usize,
    counts: IndexMap<u32, Count, foldhash::fast::RandomState>,
}

impl Counts {
    pub fn new(window: usize, prompt_len: usize) -> Self {
        Self { window, prompt_len, counts: IndexMap::default() }
    }

    pub fn as_slice(&self) -> &Slice<u32, Count> {
        self.counts.as_slice()
    }

    pub fn get(&self, token: u32) -> Count {
        self.counts.get(&token).copied().unwrap_or_default()
    }

    /// Takes in the last of `tokens`.
    pub fn push(&mut self, tokens: &[u32]) {
        let last = tokens.len() - 1;
        if let Some(oldest) = last.checked_sub(self.window) {
            self.remove(tokens, oldest);
        }
        self.add(tokens, last);
    }

    /// Undoes `push` of the same tokens.
    pub fn pop(&mut self, tokens: &[u32]) {
        let last = tokens.len() - 1;
        self.remove(tokens, last);
        if let Some(oldest) = last.checked_sub(self.window) {
            self.add(tokens, oldest);
        }
    }

    fn add(&mut self, tokens: &[u32], place: usize) {
        let count = self.counts.entry(tokens[place]).or_default();
        count.all += 1;
        count.after_prompt += u32::from(place >= self.prompt_len);
    }

    fn remove(&mut self, tokens: &[u32], place: usize) {
        if let Entry::Occupied(mut entry) = self.counts.entry(tokens[place]) {
            let count = entry.get_mut();
            count.all -= 1;
            count.after_prompt -= u32::from(place >= self.prompt_len);
            if count.all == 0 {
                entry.swap_remove();
            }
        }
    }
}
