//! Finding banned strings in a text, and the token in which each begins.

use std::sync::Arc;

use super::decoder::Decoder;
use super::patterns::{Patterns, Search, check_lengths};
use crate::Result;
use crate::limits::MAX_BANNED_LENGTH;

#[derive(Default)]
pub struct BannedStrings {
    patterns: Patterns,
    ignores_case: bool,
}

/// One character for all of a letter's cases. The way through upper case joins the two sigmas.
fn fold_case(character: char) -> char {
    fn single(mut mapped: impl ExactSizeIterator<Item = char>) -> Option<char> {
        if mapped.len() == 1 { mapped.next() } else { None }
    }
    if character.is_ascii() {
        return character.to_ascii_lowercase();
    }
    let upper = single(character.to_uppercase()).unwrap_or(character);
    single(upper.to_lowercase()).unwrap_or(upper)
}

impl BannedStrings {
    pub fn new(mut texts: Vec<String>, ignores_case: bool) -> Result<Self> {
        check_lengths("banned_strings", &texts, MAX_BANNED_LENGTH)?;
        if ignores_case {
            texts.iter_mut().for_each(|text| *text = text.chars().map(fold_case).collect());
        }
        Ok(Self { patterns: Patterns::new(texts), ignores_case })
    }

    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }
}

/// The end of a text, from where a banned string may begin. A token is named by its position in the history.
#[derive(Clone)]
pub(super) struct BanWindow {
    strings: Arc<BannedStrings>,
    /// In the case that is matched.
    text: String,
    search: Search,
    /// For each byte of the text, the token in which its character begins.
    origins: Vec<u32>,
}

impl BanWindow {
    pub fn new(strings: Arc<BannedStrings>) -> Self {
        let (text, search, origins) = Default::default();
        Self { strings, text, search, origins }
    }

    pub fn first_origin(&self) -> Option<u32> {
        self.origins.first().copied()
    }

    /// No banned string may span this place.
    pub fn clear(&mut self) {
        self.truncate(0);
        self.search = Search::default();
    }

    /// Adds text that cannot change. If that completes any banned strings, returns where the first begins.
    pub fn push(&mut self, text: &str, origin_of_byte: impl Fn(usize) -> u32) -> Option<usize> {
        if self.strings.is_empty() {
            return None;
        }
        let searched = self.text.len();
        for (place, character) in text.char_indices() {
            self.add(self.as_matched(character), origin_of_byte(place));
        }
        self.search(searched, &mut self.text.len())
    }

    fn as_matched(&self, character: char) -> char {
        if self.strings.ignores_case { fold_case(character) } else { character }
    }

    fn add(&mut self, character: char, origin: u32) {
        self.text.push(character);
        self.origins.resize(self.text.len(), origin);
    }

    fn truncate(&mut self, length: usize) {
        self.text.truncate(length);
        self.origins.truncate(length);
    }

    /// With no match, it drops as much of the `settled` bytes as none can begin in.
    fn search(&mut self, searched: usize, settled: &mut usize) -> Option<usize> {
        let patterns = &self.strings.patterns;
        let found = patterns.find(self.search, &self.text, searched);
        if let Some(start) = found.filter_map(|mut alike| Some(alike.next()?.start)).min() {
            return Some(self.origins[start] as usize);
        }
        let clear = patterns.settle(&mut self.search, &self.text[..*settled]);
        self.text.drain(..clear);
        self.origins.drain(..clear);
        *settled -= clear;
        None
    }
}

/// Follows a whole text, whose end the decoder may yet change.
#[derive(Clone)]
pub struct BanMatcher {
    decoder: Decoder,
    window: BanWindow,
    /// How much of the window the decoder cannot take back.
    settled: usize,
    /// The token that began a character which is still cut.
    cut_at: Option<u32>,
}

impl BanMatcher {
    pub fn new(decoder: Decoder, strings: Arc<BannedStrings>) -> Self {
        Self { decoder, window: BanWindow::new(strings), settled: 0, cut_at: None }
    }

    /// If the token completes any banned strings, returns where the first of them begins.
    pub fn push(&mut self, token: u32, position: usize) -> Result<Option<usize>> {
        self.decoder.push(token)?;
        Ok(self.search(position as u32))
    }

    /// The same for the text that a decoder gives only at the end, after the token at `position`.
    pub fn finish(&mut self, position: usize) -> Result<Option<usize>> {
        self.decoder.finish()?;
        Ok(self.search(position as u32))
    }

    /// The first token in which a banned string may yet begin.
    pub fn earliest_start(&self) -> Option<usize> {
        self.window.first_origin().or(self.cut_at).map(|position| position as usize)
    }

    fn search(&mut self, position: u32) -> Option<usize> {
        let searched = self.take_text(position);
        self.window.search(searched, &mut self.settled)
    }

    /// Brings the window up to date with the decoder, and returns how much of it is as it was.
    fn take_text(&mut self, position: u32) -> usize {
        let (pending, window) = (&self.decoder.pending, &mut self.window);
        let (mut end, mut unchanged) = (self.settled, window.text.len());
        for (place, character) in pending.text().char_indices() {
            let character = window.as_matched(character);
            if !window.text[end..].starts_with(character) {
                let origin = window.origins.get(end).copied().or(self.cut_at.take());
                unchanged = unchanged.min(end);
                window.truncate(end);
                window.add(character, origin.unwrap_or(position));
            }
            end += character.len_utf8();
            if place < pending.settled().len() {
                self.settled = end;
            }
        }
        window.truncate(end);
        self.decoder.pending.discard(pending.settled().len());
        self.cut_at = self.decoder.is_cut().then(|| self.cut_at.unwrap_or(position));
        unchanged.min(end)
    }
}
