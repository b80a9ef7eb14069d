//! One request's text. It never shows a part of a character or of a stop string.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashSet;

use super::decoder::Decoder;
use super::patterns::{Patterns, Search, check_lengths};
use crate::Result;
use crate::limits::MAX_STOP_LENGTH;

#[doc(hidden)]
#[derive(Default)]
pub struct StopStrings(Patterns);

impl StopStrings {
    pub fn new(stops: Vec<String>) -> Result<Self> {
        check_lengths("stop", &stops, MAX_STOP_LENGTH)?;
        Ok(Self(Patterns::new(stops)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The first that ends past the `searched` bytes of `text`, and at whose start the text `may_stop`.
    pub(super) fn find(
        &self,
        search: Search,
        text: &str,
        searched: usize,
        mut may_stop: impl FnMut(usize) -> Result<bool>,
    ) -> Result<Option<Range<usize>>> {
        let mut tried = HashSet::default();
        // Strings that start alike get the same answer.
        (self.0.find(search, text, searched).flatten())
            .filter(|found| tried.insert(found.start))
            .find_map(|found| {
                may_stop(found.start).map(|is_stop| is_stop.then_some(found)).transpose()
            })
            .transpose()
    }

    /// How much of the `settled` text none can begin in, which the caller must drop.
    pub(super) fn settle(&self, search: &mut Search, settled: &str) -> usize {
        self.0.settle(search, settled)
    }
}

#[doc(hidden)]
#[derive(Clone)]
pub struct TextStream {
    decoder: Decoder,
    stops: Arc<StopStrings>,
    search: Search,
}

impl TextStream {
    pub fn new(decoder: Decoder, stops: Arc<StopStrings>) -> Self {
        Self { decoder, stops, search: Search::default() }
    }

    /// Adds to `shown` what is now safe to show. Returns the stop string, if the text ends at one.
    ///
    /// A stop string counts only if `may_stop`, which is given the text from its start on.
    pub fn push(
        &mut self,
        token: u32,
        shown: &mut String,
        mut may_stop: impl FnMut(&str) -> Result<bool>,
    ) -> Result<Option<&str>> {
        self.decoder.push(token)?;
        let (pending, stops) = (&mut self.decoder.pending, &self.stops);
        let searched = pending.mark_searched();
        let text = pending.text();
        if let Some(stop) =
            stops.find(self.search, text, searched, |start| may_stop(&text[start..]))?
        {
            pending.show(stop.start, shown);
            return Ok(Some(&pending.text()[..stop.len()]));
        }
        pending.show(stops.settle(&mut self.search, pending.settled()), shown);
        Ok(None)
    }

    /// Adds the rest, at the end of the text. A last character that was cut off is dropped.
    pub fn finish(&mut self, shown: &mut String) -> Result<()> {
        self.decoder.finish()?;
        let pending = &mut self.decoder.pending;
        pending.show(pending.text().len(), shown);
        Ok(())
    }
}
