//! The latest complete breaker in a history, kept up to date token by token.
//!
//! A search backwards from the end would read a long repeat again for every token.

use std::ops::Range;

use super::prefixes::narrow;
use super::table::Breakers;

/// The tails of one group that fit the tokens after `start`, and go on.
#[derive(Clone)]
struct Partial {
    start: usize,
    group: u32,
    tails: Range<usize>,
}

#[derive(Clone, Default)]
pub struct LatestBreaker {
    /// By their starts.
    partials: Vec<Partial>,
    /// Each breaker that was the latest, in order, since a rewind makes it so again.
    found: Vec<Range<usize>>,
}

impl LatestBreaker {
    /// The state after `tokens`, which cannot be rewound. Those before `first` are not seen.
    pub fn after(breakers: &Breakers, tokens: &[u32], first: usize) -> Self {
        let whole = tokens[first..].iter().rposition(|&token| breakers.is_whole(token));
        let mut latest = Self::default();
        latest.extend(breakers, tokens, first + whole.unwrap_or(0));
        latest
    }

    /// How many of a history's `len` tokens follow it, if it starts at `first` or later.
    pub fn tokens_since(&self, first: usize, len: usize) -> Option<usize> {
        self.found.last().filter(|found| found.start >= first).map(|found| len - found.end)
    }

    /// Follows the history, which has grown from `old_len` tokens.
    pub fn extend(&mut self, breakers: &Breakers, tokens: &[u32], old_len: usize) {
        for end in old_len + 1..=tokens.len() {
            if let Some(start) = self.step(breakers, &tokens[..end]) {
                // Of breakers that overlap, the one that starts last counts.
                self.partials.retain(|partial| partial.start >= start);
                self.found.push(start..end);
            }
        }
    }

    /// Follows the history, which has been cut to `tokens`.
    pub fn truncate(&mut self, breakers: &Breakers, tokens: &[u32]) {
        self.found.truncate(self.found.partition_point(|found| found.end <= tokens.len()));
        self.partials.clear();
        let latest = self.found.last().map_or(0, |found| found.start);
        for last in latest.max(tokens.len().saturating_sub(breakers.longest))..tokens.len() {
            self.step(breakers, &tokens[..=last]);
        }
    }

    /// Reads the last token, and returns the latest start of a breaker that it completes.
    fn step(&mut self, breakers: &Breakers, tokens: &[u32]) -> Option<usize> {
        let (last, mut complete) = (tokens.len() - 1, None);
        self.partials.retain_mut(|Partial { start, group, tails: left }| {
            let tails = &breakers.groups[*group as usize];
            let prefix =
                narrow(tails, |tail| &tail.tokens, left.clone(), last - *start - 1, &tokens[last]);
            let counts = |tail: usize| {
                let head = breakers.head(tokens[*start]);
                head.is_some_and(|head| !head.contained.contains(&tails[tail].breaker))
            };
            if prefix.equal.into_iter().any(counts) {
                complete = Some(*start);
            }
            *left = prefix.longer;
            left.start < left.end
        });
        let Some(head) = breakers.head(tokens[last]) else { return complete };
        self.partials.extend(head.groups.iter().map(|&group| Partial {
            start: last,
            group,
            tails: 0..breakers.groups[group as usize].len(),
        }));
        head.is_whole.then_some(last).or(complete)
    }
}

impl Breakers {
    /// How many tokens of `window` follow its latest complete breaker, counting up to `most`.
    #[doc(hidden)]
    pub fn tokens_since(&self, window: &[u32], most: usize) -> usize {
        let since = LatestBreaker::after(self, window, 0).tokens_since(0, window.len());
        since.unwrap_or(most).min(most)
    }
}
