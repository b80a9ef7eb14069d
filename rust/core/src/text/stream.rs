//! One request's text. It never shows a part of a character or of a stop string.

use std::sync::Arc;

use foldhash::HashMap;

use super::callback::{Decode, Window};
use super::pending::Pending;
use super::stops::StopStrings;
use super::table::{ByteRun, Utf8};
use super::vocabulary::Vocabulary;
use crate::Result;

/// How a tokenizer turns ids into text. Requests share one.
#[derive(Clone)]
pub enum Detokenizer {
    /// The tokens' bytes, joined, are UTF-8.
    Bytes(Arc<Vocabulary>),
    /// Tokens are text, but for those in the map, which stand for one byte each.
    ByteFallback(Arc<Vocabulary>, Arc<HashMap<u32, u8>>),
    /// Only the tokenizer knows.
    Callback(Arc<dyn Decode>),
}

impl Detokenizer {
    pub fn byte_fallback(vocabulary: Arc<Vocabulary>, byte_tokens: &[u32]) -> Self {
        let byte = |&token: &u32| Some((token, *vocabulary.token_bytes(token)?.first()?));
        let bytes = byte_tokens.iter().filter_map(byte).collect();
        Self::ByteFallback(vocabulary, Arc::new(bytes))
    }
}

enum Decoder {
    Bytes(Arc<Vocabulary>, Utf8),
    ByteFallback(Arc<Vocabulary>, Arc<HashMap<u32, u8>>, ByteRun),
    Callback(Window),
}

pub struct TextStream {
    decoder: Decoder,
    stops: Arc<StopStrings>,
    pending: Pending,
}

impl TextStream {
    pub fn new(detokenizer: Detokenizer, prompt: &[u32], stops: Arc<StopStrings>) -> Result<Self> {
        let decoder = match detokenizer {
            Detokenizer::Bytes(vocabulary) => {
                let pieces = prompt.iter().rev().filter_map(|&token| vocabulary.token_bytes(token));
                let mut end: Vec<_> =
                    pieces.flat_map(|piece| piece.iter().rev().copied()).take(3).collect();
                end.reverse();
                Decoder::Bytes(vocabulary, Utf8::after(&end))
            }
            Detokenizer::ByteFallback(vocabulary, bytes) => {
                let mut run: Vec<_> =
                    prompt.iter().rev().map_while(|token| bytes.get(token).copied()).collect();
                run.reverse();
                Decoder::ByteFallback(vocabulary, bytes, ByteRun::after(&run))
            }
            Detokenizer::Callback(tokenizer) => {
                Decoder::Callback(Window::after(tokenizer, prompt)?)
            }
        };
        Ok(Self { decoder, stops, pending: Pending::default() })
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
        let pending = &mut self.pending;
        // An id past the table is padding, and has no text.
        match &mut self.decoder {
            Decoder::Bytes(vocabulary, stream) => {
                stream.push(vocabulary.token_bytes(token).unwrap_or_default(), pending)
            }
            Decoder::ByteFallback(vocabulary, bytes, run) => {
                match (bytes.get(&token), vocabulary.token_bytes(token)) {
                    (Some(&byte), _) => run.push_byte(byte, pending),
                    (None, Some(piece @ [_, ..])) => run.push_piece(piece, pending),
                    (None, _) => {}
                }
            }
            Decoder::Callback(window) => window.push(token, pending)?,
        }
        let searched = pending.mark_searched();
        for (start, stop) in self.stops.find(pending.text(), searched) {
            if may_stop(&pending.text()[start..])? {
                pending.show(start, shown);
                return Ok(Some(stop));
            }
        }
        pending.show(self.stops.clear_length(pending.settled()), shown);
        Ok(None)
    }

    /// Adds the rest, at the end of the text. A last character that was cut off is dropped.
    pub fn finish(&mut self, shown: &mut String) {
        if let Decoder::Callback(window) = &mut self.decoder {
            window.finish(&mut self.pending);
        }
        self.pending.show(self.pending.text().len(), shown);
    }
}
