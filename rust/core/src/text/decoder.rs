//! From one request's tokens to their text, as they come.

use std::sync::Arc;

use foldhash::HashMap;

use super::callback::{Decode, Window};
use super::pending::Pending;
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
    /// For a SentencePiece vocabulary, in which each of `byte_tokens` stands for one byte.
    pub fn byte_fallback(vocabulary: Arc<Vocabulary>, byte_tokens: &[u32]) -> Self {
        let byte = |&token: &u32| Some((token, *vocabulary.token_bytes(token)?.first()?));
        let bytes = byte_tokens.iter().filter_map(byte).collect();
        Self::ByteFallback(vocabulary, Arc::new(bytes))
    }
}

#[derive(Clone)]
enum Method {
    Bytes(Arc<Vocabulary>, Utf8),
    ByteFallback(Arc<Vocabulary>, Arc<HashMap<u32, u8>>, ByteRun),
    Callback(Window),
}

#[doc(hidden)]
#[derive(Clone)]
pub struct Decoder {
    method: Method,
    pub(super) pending: Pending,
}

impl Decoder {
    pub fn after(detokenizer: Detokenizer, prompt: &[u32]) -> Result<Self> {
        let method = match detokenizer {
            Detokenizer::Bytes(vocabulary) => {
                let pieces = prompt.iter().rev().filter_map(|&token| vocabulary.token_bytes(token));
                let mut end: Vec<_> =
                    pieces.flat_map(|piece| piece.iter().rev().copied()).take(3).collect();
                end.reverse();
                Method::Bytes(vocabulary, Utf8::after(&end))
            }
            Detokenizer::ByteFallback(vocabulary, bytes) => {
                let mut run: Vec<_> =
                    prompt.iter().rev().map_while(|token| bytes.get(token).copied()).collect();
                run.reverse();
                Method::ByteFallback(vocabulary, bytes, ByteRun::after(&run))
            }
            Detokenizer::Callback(tokenizer) => Method::Callback(Window::after(tokenizer, prompt)?),
        };
        Ok(Self { method, pending: Pending::default() })
    }

    /// Leaves out as much of the first text as `token` would give.
    pub fn hiding(self, token: u32) -> Result<Self> {
        let mut trial = self.clone();
        trial.push(token)?;
        Ok(Self { pending: Pending::hiding(trial.pending.text().chars().count()), ..self })
    }

    pub(super) fn push(&mut self, token: u32) -> Result<()> {
        let pending = &mut self.pending;
        // An id past the table is padding, and has no text.
        match &mut self.method {
            Method::Bytes(vocabulary, stream) => {
                stream.push(vocabulary.token_bytes(token).unwrap_or_default(), pending)
            }
            Method::ByteFallback(vocabulary, bytes, run) => {
                match (bytes.get(&token), vocabulary.token_bytes(token)) {
                    (Some(&byte), _) => run.push_byte(byte, pending),
                    (None, Some(piece @ [_, ..])) => run.push_piece(piece, pending),
                    (None, _) => {}
                }
            }
            Method::Callback(window) => window.push(token, pending)?,
        }
        Ok(())
    }

    /// Whether the last tokens have begun a character, which is not yet in the text.
    pub(super) fn is_cut(&self) -> bool {
        match &self.method {
            Method::Bytes(_, stream) => stream.is_cut(),
            Method::ByteFallback(_, _, run) => run.is_cut(),
            Method::Callback(window) => window.is_cut(),
        }
    }

    pub(super) fn finish(&mut self) -> Result<()> {
        match &mut self.method {
            Method::Callback(window) => window.finish(&mut self.pending),
            _ => Ok(()),
        }
    }
}
