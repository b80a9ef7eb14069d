//! Strings to look for in a text. Their number costs a token next to nothing.

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input};

use crate::error::{Error, Result, ensure};
use crate::limits::MAX_PATTERN_BYTES;

#[derive(Default)]
pub(super) struct Patterns {
    sorted: Vec<String>,
    longest: usize,
    automaton: Option<AhoCorasick>,
}

impl Patterns {
    /// `name` is that of the option, and `most` the most bytes in one string.
    pub fn new(name: &str, mut texts: Vec<String>, most: usize) -> Result<Self> {
        ensure!(!texts.iter().any(String::is_empty), "{name} must not hold an empty string");
        let Some(longest) = texts.iter().map(String::len).max() else { return Ok(Self::default()) };
        ensure!(longest <= most, "a string in {name} may have {most} bytes, got {longest}");
        let total: usize = texts.iter().map(String::len).sum();
        ensure!(
            total <= MAX_PATTERN_BYTES,
            "{name} may hold {MAX_PATTERN_BYTES} bytes in all, got {total}"
        );
        texts.sort_unstable();
        texts.dedup();
        // A DFA would take a kilobyte for each byte of the strings.
        let automaton = AhoCorasick::builder()
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .dense_depth(1)
            .prefilter(false)
            .build(&texts)
            .map_err(|error| Error::Invalid(format!("{name} cannot be used: {error}")))?;
        Ok(Self { sorted: texts, longest, automaton: Some(automaton) })
    }

    pub fn is_empty(&self) -> bool {
        self.sorted.is_empty()
    }

    /// Each string in `text` that ends past its first `searched` bytes, with its start. They come
    /// by their ends, and of equal ends the longest first.
    pub fn find(&self, text: &str, searched: usize) -> Vec<(usize, &str)> {
        let Some(automaton) = &self.automaton else { return Vec::new() };
        let found = automaton
            .find_overlapping_iter(Input::new(text).range(searched.saturating_sub(self.longest)..));
        let mut found: Vec<_> = found
            .filter(|found| found.end() > searched)
            .map(|found| (found.start(), &*self.sorted[found.pattern()]))
            .collect();
        found.sort_unstable_by_key(|&(start, string)| (start + string.len(), start));
        found
    }

    /// How much of `text` no string can begin in, whatever follows.
    pub fn clear_length(&self, text: &str) -> usize {
        let may_begin = |&start: &usize| {
            let rest = &text.as_bytes()[start..];
            let next = self.sorted.partition_point(|string| string.as_bytes() < rest);
            self.sorted.get(next).is_some_and(|string| string.as_bytes().starts_with(rest))
        };
        (text.len().saturating_sub(self.longest)..text.len()).find(may_begin).unwrap_or(text.len())
    }
}
