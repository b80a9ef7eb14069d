//! Strings to look for in a text. Their number costs a token next to nothing.

use aho_corasick::automaton::{Automaton, StateID};
use aho_corasick::nfa::contiguous::NFA;
use aho_corasick::{Anchored, Input};
use foldhash::HashMap;

use crate::error::{Error, Result, ensure};
use crate::limits::MAX_PATTERN_BYTES;

#[derive(Default)]
pub(super) struct Patterns {
    texts: Vec<String>,
    longest: usize,
    automaton: Option<NFA>,
    /// For each state but the first, how many bytes of a string the text there ends with.
    depths: HashMap<StateID, u32>,
}

/// The state after each byte of `text`.
fn states<'a>(automaton: &'a NFA, text: &'a [u8]) -> impl Iterator<Item = StateID> + 'a {
    let start = automaton.start_state(Anchored::No).expect("an NFA can search anywhere");
    text.iter().scan(start, |state, &byte| {
        *state = automaton.next_state(Anchored::No, *state, byte);
        Some(*state)
    })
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
        let automaton = NFA::builder()
            .dense_depth(1)
            .prefilter(false)
            .build(&texts)
            .map_err(|error| Error::Invalid(format!("{name} cannot be used: {error}")))?;
        let depths = texts.iter().flat_map(|text| states(&automaton, text.as_bytes()).zip(1..));
        let depths = depths.collect();
        Ok(Self { texts, longest, automaton: Some(automaton), depths })
    }

    pub fn is_empty(&self) -> bool {
        self.texts.is_empty()
    }

    /// Each string in `text` that ends past its first `searched` bytes, with its start. They come
    /// by their ends, and of equal ends the longest first.
    pub fn find(&self, text: &str, searched: usize) -> Vec<(usize, &str)> {
        let Some(automaton) = &self.automaton else { return Vec::new() };
        let input = Input::new(text).range(searched.saturating_sub(self.longest)..);
        let found = automaton.try_find_overlapping_iter(input).expect("an NFA can search anywhere");
        let mut found: Vec<_> = found
            .filter(|found| found.end() > searched)
            .map(|found| (found.start(), &*self.texts[found.pattern()]))
            .collect();
        found.sort_unstable_by_key(|&(start, string)| (start + string.len(), start));
        found
    }

    /// How much of `text` no string can begin in, whatever follows.
    pub fn clear_length(&self, text: &str) -> usize {
        let Some(automaton) = &self.automaton else { return text.len() };
        let tail = &text.as_bytes()[text.len().saturating_sub(self.longest)..];
        let depth = states(automaton, tail).last().and_then(|state| self.depths.get(&state));
        text.len() - depth.map_or(0, |&depth| depth as usize)
    }
}
