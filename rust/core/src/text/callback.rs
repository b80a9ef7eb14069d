//! Decoding through a tokenizer's own `decode`, a few tokens at a time.

use std::sync::Arc;

use super::pending::Pending;
use crate::Result;

const REPLACEMENT: char = char::REPLACEMENT_CHARACTER;
/// A token's text depends on those before it, so this many are decoded again as context.
const CONTEXT: usize = 8;
/// A character that is cut short has at most this many bytes, and so this many U+FFFD.
const MOST_CUT: usize = 3;

/// A tokenizer's own decoding, for one whose text is not simply its tokens' bytes.
pub trait Decode: Send + Sync {
    /// The text of a few consecutive tokens. A character that is cut short must give U+FFFD.
    fn decode(&self, tokens: &[u32]) -> Result<String>;

    /// Whether `tokens` end with a U+FFFD that is meant, and is no part of another character.
    fn ends_with_replacement(&self, tokens: &[u32]) -> Result<bool>;

    /// How many characters at the end a later token may change, as where spaces are tidied.
    fn revisable(&self) -> usize;
}

#[derive(Clone)]
pub struct Window {
    tokenizer: Arc<dyn Decode>,
    tokens: Vec<u32>,
    text: String,
    /// How many characters of `text` are settled, or are the prompt's.
    settled: usize,
    /// How many U+FFFD end the prompt's text. They may yet become a character.
    prompt_replacements: usize,
    /// For how many tokens the text has ended in U+FFFD.
    stuck: usize,
}

fn trailing_replacements(text: &str) -> usize {
    text.chars().rev().take_while(|&character| character == REPLACEMENT).count()
}

impl Window {
    pub fn after(tokenizer: Arc<dyn Decode>, prompt: &[u32]) -> Result<Self> {
        let (tokens, text) = Self::context(&*tokenizer, prompt)?;
        let mut prompt_replacements = trailing_replacements(&text);
        // With byte fallback, a cut character hides the whole ones of its run too.
        for cut in (1..=MOST_CUT.min(tokens.len())).filter(|_| text.ends_with(REPLACEMENT)) {
            let whole = tokenizer.decode(&tokens[..tokens.len() - cut])?;
            if !whole.ends_with(REPLACEMENT) {
                prompt_replacements = prompt_replacements
                    .min(text.chars().count().saturating_sub(whole.chars().count()));
                break;
            }
        }
        let settled = text.chars().count() - prompt_replacements;
        Ok(Self { tokenizer, tokens, text, settled, prompt_replacements, stuck: 0 })
    }

    /// The last few tokens and their text, starting with a whole character if that can be had.
    fn context(tokenizer: &dyn Decode, tokens: &[u32]) -> Result<(Vec<u32>, String)> {
        let mut start = tokens.len().saturating_sub(CONTEXT);
        loop {
            let text = tokenizer.decode(&tokens[start..])?;
            if !text.starts_with(REPLACEMENT)
                || start == 0
                || tokens.len() - start == CONTEXT + MOST_CUT
            {
                return Ok((tokens[start..].into(), text));
            }
            start -= 1;
        }
    }

    pub fn push(&mut self, token: u32, pending: &mut Pending) -> Result<()> {
        self.tokens.push(token);
        self.text = self.tokenizer.decode(&self.tokens)?;
        let replacements = trailing_replacements(&self.text);
        self.stuck = if replacements > 0 { self.stuck + 1 } else { 0 };
        // After this long, the earlier ones are no part of any character.
        let is_invalid = self.stuck > CONTEXT;
        let open = if is_invalid { replacements.min(MOST_CUT) } else { replacements };
        self.hand_over(open, self.tokenizer.revisable(), pending);
        if self.tokens.len() > 2 * CONTEXT && (replacements == 0 || is_invalid) {
            let unsettled = self.text.chars().count().saturating_sub(self.settled);
            (self.tokens, self.text) = Self::context(&*self.tokenizer, &self.tokens)?;
            self.settled = self.text.chars().count().saturating_sub(unsettled);
        }
        Ok(())
    }

    pub fn is_cut(&self) -> bool {
        self.stuck > 0
    }

    pub fn finish(&mut self, pending: &mut Pending) -> Result<()> {
        let cut = match trailing_replacements(&self.text) {
            0 => 0,
            _ if self.tokenizer.ends_with_replacement(&self.tokens)? => 0,
            count if count.min(self.stuck) <= MOST_CUT => count,
            _ => 1,
        };
        self.hand_over(cut, 0, pending);
        Ok(())
    }

    /// Gives `pending` the new text but for the last `open` characters. The `revisable` before those
    /// stay provisional.
    fn hand_over(&mut self, open: usize, revisable: usize, pending: &mut Pending) {
        let end = self.text.chars().count() - open;
        pending.retract();
        for (place, character) in self.text.chars().enumerate().take(end).skip(self.settled) {
            let is_in_prompt = character == REPLACEMENT && self.prompt_replacements > 0;
            self.prompt_replacements = if is_in_prompt { self.prompt_replacements - 1 } else { 0 };
            if !is_in_prompt {
                pending.extend(character.encode_utf8(&mut [0; 4]));
            }
            if is_in_prompt || place + revisable < end {
                pending.settle();
                self.settled = place + 1;
            }
        }
    }
}
