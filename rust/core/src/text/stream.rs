//! One request's text. It never shows a part of a character or of a stop string.

use std::sync::Arc;

use foldhash::HashSet;

use super::decoder::Decoder;
use super::patterns::{Patterns, Search, check_lengths};
use crate::Result;
use crate::limits::MAX_STOP_LENGTH;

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
}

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
        let (pending, stops) = (&mut self.decoder.pending, &self.stops.0);
        let searched = pending.mark_searched();
        let mut tried = HashSet::default();
        // Strings that start alike get the same answer.
        let stop = (stops.find(self.search, pending.text(), searched).flatten())
            .filter(|found| tried.insert(found.start))
            .find_map(|found| {
                let is_stop = may_stop(&pending.text()[found.start..]);
                is_stop.map(|is_stop| is_stop.then_some(found)).transpose()
            });
        if let Some(stop) = stop.transpose()? {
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
