//! The tokens of the text that a grammar forces.
//!
//! A model has only seen a text in the tokenizer's own tokens, so the text is tokenised together with the
//! token before it. That calls the host, and so the results are kept with the compiled grammar.

use std::sync::Mutex;

use foldhash::HashMap;
use llguidance::toktrie::{TokTrie, parse_numeric_token};

use super::start::PlainEncoder;
use super::tokens::Tokens;
use crate::error::Result;

/// The most bytes of forced text that are tokenised at once.
pub const MOST_FORCED: usize = 1 << 10;
const MOST_KEPT: usize = 256;

type Known = HashMap<(Option<u32>, Vec<u8>), Vec<u32>>;

/// No thread waits for it, so a fork that copies it while it is held only loses its use.
#[derive(Default)]
pub struct ForcedTexts(Mutex<Known>);

pub struct Speller<'a> {
    pub tokens: &'a Tokens,
    pub encode: Option<&'a PlainEncoder>,
    /// The special tokens that match their spellings.
    pub textual: &'a [u32],
}

impl ForcedTexts {
    /// `last` is the token before the text.
    pub fn tokens(&self, speller: &Speller, last: Option<u32>, text: Vec<u8>) -> Result<Vec<u32>> {
        let key = (last, text);
        if let Some(tokens) = self.0.try_lock().ok().and_then(|known| known.get(&key).cloned()) {
            return Ok(tokens);
        }
        let tokens = speller.after(last, &key.1)?;
        if let Ok(mut known) = self.0.try_lock() {
            if known.len() == MOST_KEPT {
                known.clear();
            }
            known.insert(key, tokens.clone());
        }
        Ok(tokens)
    }
}

/// The length of what follows the last token that a forced text names.
pub fn plain_tail(text: &[u8]) -> usize {
    let Some(marker) = memchr::memrchr(TokTrie::SPECIAL_TOKEN_MARKER, text) else {
        return text.len();
    };
    let rest = &text[marker + 1..];
    parse_numeric_token(rest).map_or(0, |(length, _)| rest.len() - length)
}

impl Speller<'_> {
    fn after(&self, last: Option<u32>, text: &[u8]) -> Result<Vec<u32>> {
        if let Some(last) = last.filter(|&token| !self.tokens.is_special(token)) {
            let joined = self.marked(&[self.tokens.vocabulary.piece(last), text].concat())?;
            if let Some(tokens) = joined.strip_prefix(&[last]) {
                return Ok(tokens.into());
            }
        }
        self.marked(text)
    }

    /// A text that may name tokens by their ids.
    fn marked(&self, text: &[u8]) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for (place, mut part) in
            text.split(|&byte| byte == TokTrie::SPECIAL_TOKEN_MARKER).enumerate()
        {
            if place > 0 {
                let Some((length, token)) = parse_numeric_token(part) else { break };
                tokens.push(token);
                part = &part[length..];
            }
            for chunk in part.utf8_chunks() {
                tokens.extend(self.plain(chunk.valid())?);
                tokens.extend(self.tokens.trie().greedy_tokenize(chunk.invalid()));
            }
        }
        Ok(tokens)
    }

    fn plain(&self, text: &str) -> Result<Vec<u32>> {
        let greedy = |text| self.tokens.trie().greedy_tokenize(text);
        let Some(encoded) = self.encoded(text)? else { return Ok(greedy(text.as_bytes())) };
        // Forced text that spells the end token must not end the output.
        let as_text = |token| match self.tokens.is_special(token) && !self.textual.contains(&token)
        {
            true => greedy(self.tokens.vocabulary.piece(token)),
            false => vec![token],
        };
        Ok(encoded.into_iter().flat_map(as_text).collect())
    }

    /// The host's tokens, if they spell just this text.
    fn encoded(&self, text: &str) -> Result<Option<Vec<u32>>> {
        let Some(encode) = self.encode.filter(|_| !text.is_empty()) else { return Ok(None) };
        let is_right = |tokens: &[u32]| self.tokens.is_spelling(tokens, text.as_bytes());
        let alone = encode(text)?;
        if is_right(&alone) {
            return Ok(Some(alone));
        }
        // SentencePiece puts a space before a text, but none after a line break.
        let (skipped, both) = (encode("\n")?.len(), encode(&format!("\n{text}"))?);
        Ok(both.get(skipped..).filter(|tokens| is_right(tokens)).map(Into::into))
    }
}
