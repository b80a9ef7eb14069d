//! The counts behind the repeat, frequency and presence penalties.

use indexmap::IndexMap;
use indexmap::map::{Entry, Slice};

/// How often a token occurs in the penalty window.
#[derive(Clone, Copy, Default)]
pub struct Count {
    pub all: u32,
    pub after_prompt: u32,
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
