//! Stop strings. Their number costs a token next to nothing.

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input};

use crate::error::{Error, Result, ensure};
use crate::limits::{MAX_STOP_BYTES, MAX_STOP_LENGTH};

#[derive(Default)]
pub struct StopStrings {
    sorted: Vec<String>,
    longest: usize,
    automaton: Option<AhoCorasick>,
}

impl StopStrings {
    pub fn new(mut stops: Vec<String>) -> Result<Self> {
        ensure!(!stops.iter().any(String::is_empty), "stop must not hold an empty string");
        let Some(longest) = stops.iter().map(String::len).max() else { return Ok(Self::default()) };
        ensure!(
            longest <= MAX_STOP_LENGTH,
            "a stop string may have {MAX_STOP_LENGTH} bytes, got {longest}"
        );
        let total: usize = stops.iter().map(String::len).sum();
        ensure!(
            total <= MAX_STOP_BYTES,
            "stop may hold {MAX_STOP_BYTES} bytes in all, got {total}"
        );
        stops.sort_unstable();
        stops.dedup();
        // A DFA would take a kilobyte for each byte of the strings.
        let automaton = AhoCorasick::builder()
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .dense_depth(1)
            .prefilter(false)
            .build(&stops)
            .map_err(|error| Error::Invalid(format!("stop cannot be used: {error}")))?;
        Ok(Self { sorted: stops, longest, automaton: Some(automaton) })
    }

    pub fn is_empty(&self) -> bool {
        self.sorted.is_empty()
    }

    /// Each stop string in `text` that ends past its first `searched` bytes, with its start. They come
    /// by their ends, and of equal ends the longest first.
    pub(super) fn find(&self, text: &str, searched: usize) -> Vec<(usize, &str)> {
        let Some(automaton) = &self.automaton else { return Vec::new() };
        let found = automaton
            .find_overlapping_iter(Input::new(text).range(searched.saturating_sub(self.longest)..));
        let mut found: Vec<_> = found
            .filter(|found| found.end() > searched)
            .map(|found| (found.start(), &*self.sorted[found.pattern()]))
            .collect();
        found.sort_unstable_by_key(|&(start, stop)| (start + stop.len(), start));
        found
    }

    /// How much of `text` no stop string can begin in, whatever follows.
    pub(super) fn clear_length(&self, text: &str) -> usize {
        let may_begin = |&start: &usize| {
            let rest = &text.as_bytes()[start..];
            let next = self.sorted.partition_point(|stop| stop.as_bytes() < rest);
            self.sorted.get(next).is_some_and(|stop| stop.as_bytes().starts_with(rest))
        };
        (text.len().saturating_sub(self.longest)..text.len()).find(may_begin).unwrap_or(text.len())
    }
}
