//! What the sources know at one place, and the order in which they are asked.

use super::contexts::{Contexts, ORDERS, Pattern};
use super::ngrams::{Ngrams, SHORT_ORDERS};
use super::recycled::DEPTH;
use super::successors::Tally;
use crate::speculation::draft::Source;
use crate::speculation::tuning::{self, LONG_MATCH};

pub const LEVELS: usize = ORDERS.len();
/// The kinds of evidence have numbers below this. Saved weights go by them, so none may move. Those that
/// a file's writer did not use have weights of 0 there, and so are free for new kinds.
pub const KINDS: usize = 4 * LEVELS;

#[derive(Clone, Copy)]
pub enum Context {
    /// By its length's place among those of its source.
    Suffix(usize),
    Pattern(Pattern),
}

#[derive(Clone, Copy)]
pub struct Kind {
    pub source: Source,
    pub context: Context,
}

/// Longer contexts first, and this request before the memory.
const BACK_OFF: [Kind; 2 * LEVELS + DEPTH + 6] = {
    use Source::*;
    const fn suffix(source: Source, level: usize) -> Kind {
        Kind { source, context: Context::Suffix(level) }
    }
    const fn pattern(source: Source, pattern: Pattern) -> Kind {
        Kind { source, context: Context::Pattern(pattern) }
    }
    [
        suffix(Request, 7),
        suffix(Memory, 7),
        suffix(Request, 6),
        suffix(Memory, 6),
        suffix(Request, 5),
        suffix(Memory, 5),
        suffix(Request, 4),
        suffix(Memory, 4),
        suffix(Request, 3),
        suffix(Recycled, 2),
        suffix(Memory, 3),
        suffix(Pool, 0),
        suffix(Request, 2),
        suffix(Recycled, 1),
        suffix(Memory, 2),
        pattern(Memory, Pattern::Sequel),
        suffix(Request, 1),
        suffix(Recycled, 0),
        suffix(Memory, 1),
        pattern(Request, Pattern::WideGap),
        pattern(Request, Pattern::Gap),
        pattern(Memory, Pattern::Gap),
        pattern(Memory, Pattern::Rare),
        suffix(Request, 0),
        suffix(Memory, 0),
    ]
};

impl Kind {
    pub fn number(self) -> usize {
        match (self.source, self.context) {
            (source, Context::Suffix(level)) => source as usize * LEVELS + level,
            (Source::Request, Context::Pattern(pattern)) => 2 * LEVELS + DEPTH + pattern as usize,
            (_, Context::Pattern(pattern)) => 3 * LEVELS + 1 + pattern as usize,
        }
    }

    /// The count that is left for a new token: the more, the shorter the context and the more varied.
    pub fn escape_count(self, total: u32, distinct: u32) -> f32 {
        match (self.source, self.context) {
            (Source::Recycled, Context::Suffix(level)) => {
                total as f32 * tuning::RECYCLED_ESCAPE_COUNT[level]
            }
            (Source::Request | Source::Memory, Context::Suffix(0)) => {
                tuning::EMPTY_CONTEXT_ESCAPE_COUNT
            }
            (_, Context::Pattern(_)) => tuning::PATTERN_ESCAPE_COUNT + distinct as f32,
            (Source::Request, Context::Suffix(2..)) => {
                tuning::REQUEST_ESCAPE_COUNT + distinct as f32
            }
            _ => tuning::OTHER_ESCAPE_COUNT + distinct as f32,
        }
    }
}

#[derive(Default)]
pub struct Evidence<'a> {
    tallies: [Option<&'a Tally>; KINDS],
    pub last_token: u32,
}

impl<'a> Evidence<'a> {
    pub fn counted(request: &'a Ngrams, memory: &'a Ngrams, text: &[u32]) -> Self {
        let mut evidence =
            Self { last_token: text.last().copied().unwrap_or(0), ..Self::default() };
        let contexts = Contexts::of(text);
        let (own, remembered) = (request.find(&contexts), memory.find(&contexts));
        let is_broken = own[LONG_MATCH].or(remembered[LONG_MATCH]).is_none();
        for (source, ngrams, found) in
            [(Source::Request, request, own), (Source::Memory, memory, remembered)]
        {
            let matched = found.iter().flatten().count();
            for (level, &key) in contexts.suffixes()[..matched].iter().enumerate() {
                let wide = (level < SHORT_ORDERS).then(|| ngrams.find_wide(key)).flatten();
                evidence.set(source, Context::Suffix(level), wide.or(found[level]));
            }
            for &pattern in ngrams.patterns().iter().filter(|_| is_broken) {
                let after_last = match pattern {
                    Pattern::Sequel => own[1].or(found[1]),
                    _ => found[1],
                };
                let tally =
                    contexts.pattern(pattern, after_last).and_then(|key| ngrams.find_wide(key));
                evidence.set(source, Context::Pattern(pattern), tally);
            }
        }
        evidence
    }

    pub fn set(&mut self, source: Source, context: Context, tally: Option<&'a Tally>) {
        self.tallies[Kind { source, context }.number()] = tally;
    }

    pub fn in_order(&self) -> impl Iterator<Item = (Kind, &'a Tally)> {
        BACK_OFF.iter().filter_map(|&kind| Some((kind, self.tallies[kind.number()]?)))
    }
}
