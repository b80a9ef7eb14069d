//! One request's text. It never shows a part of a character or of a stop string.

use std::sync::Arc;

use super::decoder::Decoder;
use super::patterns::Patterns;
use crate::Result;
use crate::limits::MAX_STOP_LENGTH;

#[derive(Default)]
pub struct StopStrings(Patterns);

impl StopStrings {
    pub fn new(stops: Vec<String>) -> Result<Self> {
        Patterns::new("stop", stops, MAX_STOP_LENGTH).map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[derive(Clone)]
pub struct TextStream {
    decoder: Decoder,
    stops: Arc<StopStrings>,
}

impl TextStream {
    pub fn new(decoder: Decoder, stops: Arc<StopStrings>) -> Self {
        Self { decoder, stops }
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
        for (start, stop) in stops.find(pending.text(), searched) {
            if may_stop(&pending.text()[start..])? {
                pending.show(start, shown);
                return Ok(Some(stop));
            }
        }
        pending.show(stops.clear_length(pending.settled()), shown);
        Ok(None)
    }

    /// Adds the rest, at the end of the text. A last character that was cut off is dropped.
    pub fn finish(&mut self, shown: &mut String) {
        self.decoder.finish();
        let pending = &mut self.decoder.pending;
        pending.show(pending.text().len(), shown);
    }
}
