//! Where one text stands in a compiled grammar.
//!
//! The matcher is moved lazily. `accept` only notes its tokens, and each question first takes back what the
//! matcher has consumed beyond the text that is asked about, and then consumes what it lacks. So the work
//! falls in the part of a step that runs on many threads.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::compile::Compiled;
use super::forced::{MOST_FORCED, Speller, plain_tail};
use super::matcher::Matcher;
use super::start::{PlainEncoder, Start};
use super::tokens::Tokens;
use crate::batch::{Constraint, MaskBuffer};
use crate::error::{Error, Result};

/// A character that is still cut has at most this many bytes.
const MOST_CUT: usize = 3;

pub struct GrammarState {
    compiled: Arc<Compiled>,
    tokens: Arc<Tokens>,
    vocab_size: usize,
    end_tokens: Vec<u32>,
    encode: Option<PlainEncoder>,
    matcher: Box<dyn Matcher>,
    accepted: Vec<u32>,
    /// What the matcher has consumed. The first `agreed` are known to be those of `accepted`.
    consumed: Vec<u32>,
    agreed: usize,
    /// Set when an error has left the matcher in no known state.
    is_broken: bool,
    /// The bytes of `consumed`, and whether the text is complete at some of their lengths.
    bytes: Vec<u8>,
    is_complete_at: BTreeMap<usize, bool>,
}

impl GrammarState {
    pub fn new(compiled: Arc<Compiled>, tokens: Arc<Tokens>, start: Start) -> Self {
        let (accepted, consumed, bytes, is_complete_at) = Default::default();
        Self {
            matcher: compiled.start.fork(),
            vocab_size: start.vocab_size,
            end_tokens: start.end_tokens.into(),
            encode: start.encode,
            agreed: 0,
            is_broken: false,
            compiled,
            tokens,
            accepted,
            consumed,
            bytes,
            is_complete_at,
        }
    }

    /// The matcher's tokens for these: a special token that matches its spelling is spelt out.
    fn as_matched(&self, tokens: &[u32]) -> Vec<u32> {
        let mut matched = Vec::with_capacity(tokens.len());
        for token in tokens {
            match self.compiled.textual.iter().position(|textual| textual == token) {
                Some(place) => matched.extend(&self.compiled.spellings[place]),
                None => matched.push(*token),
            }
        }
        matched
    }

    fn ask<T>(&mut self, question: impl FnOnce(&mut dyn Matcher) -> Result<T>) -> Result<T> {
        question(&mut *self.matcher).inspect_err(|_| self.is_broken = true)
    }

    fn consume(&mut self, token: u32) -> Result<()> {
        self.ask(|matcher| matcher.consume(token))?;
        self.consumed.push(token);
        self.bytes.extend(self.tokens.vocabulary.piece(token));
        Ok(())
    }

    /// Leaves the first `length` tokens consumed.
    fn go_back_to(&mut self, length: usize) -> Result<()> {
        let dropped = self.consumed.drain(length..);
        let count = dropped.len();
        let bytes: usize = dropped.map(|token| self.tokens.vocabulary.piece(token).len()).sum();
        self.bytes.truncate(self.bytes.len() - bytes);
        self.agreed = self.agreed.min(length);
        if self.is_broken || (count > 0 && !self.matcher.roll_back(count)) {
            (self.matcher, self.is_broken) = (self.compiled.start.fork(), true);
            self.consumed.iter().try_for_each(|&token| self.matcher.consume(token))?;
            self.is_broken = false;
        }
        Ok(())
    }

    fn move_to(&mut self, ahead: &[u32]) -> Result<()> {
        let wanted = [&self.accepted[self.agreed..], &self.as_matched(ahead)].concat();
        let shared =
            wanted.iter().zip(&self.consumed[self.agreed..]).take_while(|(a, b)| a == b).count();
        if self.agreed + shared < self.consumed.len() || self.is_broken {
            self.go_back_to(self.agreed + shared)?;
            self.is_complete_at.split_off(&(self.bytes.len() + 1));
        }
        wanted[shared..].iter().try_for_each(|&token| self.consume(token))?;
        self.agreed = self.accepted.len();
        Ok(())
    }

    fn forced_tokens(&mut self) -> Result<Vec<u32>> {
        let text = self.ask(|matcher| matcher.forced_bytes(MOST_FORCED))?;
        if text.is_empty() {
            return Ok(Vec::new());
        }
        let Compiled { forced_texts, textual, is_canonical, .. } = &*self.compiled;
        let speller = Speller { tokens: &self.tokens, encode: self.encode.as_ref(), textual };
        let is_cut = text.len() == MOST_FORCED;
        let plain = plain_tail(&text);
        let mut tokens = forced_texts.tokens(&speller, self.consumed.last().copied(), text)?;
        // Otherwise they are only a draft, whose last token is a good guess.
        if *is_canonical {
            // A token that the grammar names is never part of a longer one.
            let mut length = 0;
            let fixed = tokens.iter().rposition(|&token| {
                length += self.tokens.vocabulary.piece(token).len();
                length > plain || self.tokens.is_special(token)
            });
            let open = &tokens[fixed.map_or(0, |place| place + 1)..];
            let unsettled = if is_cut { tokens.len() / 2 } else { self.matcher.unsettled(open) };
            tokens.truncate(tokens.len() - unsettled);
        }
        let Some(&first) = tokens.first() else { return Ok(tokens) };
        let first_matched = self.as_matched(&[first]);
        let is_usable = (first as usize) < self.vocab_size
            && (self.tokens.is_special(first)
                || self.ask(|matcher| matcher.allows(&first_matched))?);
        Ok(if is_usable { tokens } else { Vec::new() })
    }

    /// Whether the first `length` bytes of the consumed text are complete.
    fn is_complete_up_to(&mut self, length: usize) -> Result<bool> {
        let (mut kept, mut start) = (self.consumed.len(), self.bytes.len());
        while start > length {
            kept -= 1;
            start -= self.tokens.vocabulary.piece(self.consumed[kept]).len();
        }
        let Some(head) = self.tokens.spell(&self.bytes[start..length]) else { return Ok(false) };
        let rest = self.consumed[kept..].to_vec();
        self.go_back_to(kept)?;
        let mut is_complete = self.ask(|matcher| matcher.allows(&head))?;
        if is_complete {
            head.into_iter().try_for_each(|token| self.consume(token))?;
            is_complete = self.matcher.is_accepting();
            self.go_back_to(kept)?;
        }
        rest.into_iter().try_for_each(|token| self.consume(token)).map(|()| is_complete)
    }
}

impl Constraint for GrammarState {
    fn mask(&mut self, ahead: &[u32]) -> Result<Option<MaskBuffer>> {
        self.move_to(ahead)?;
        if self.compiled.is_canonical
            && let Some(&token) = self.forced_tokens()?.first()
        {
            let mut mask = MaskBuffer::filled(self.vocab_size, false);
            mask.set(token, true);
            return Ok(Some(mask));
        }
        let mut words: Vec<u32> = self.ask(|matcher| matcher.mask())?.into();
        words.resize(self.vocab_size.div_ceil(32), 0);
        let mut mask = MaskBuffer::Bits(words);
        mask.set(self.tokens.trie().eos_token(), false);
        let compiled = self.compiled.clone();
        for (&token, spelling) in compiled.textual.iter().zip(&compiled.spellings) {
            mask.set(token, self.ask(|matcher| matcher.allows(spelling))?);
        }
        let is_accepting = self.matcher.is_accepting();
        for &token in &self.end_tokens {
            // Elsewhere an end token may be ordinary text, such as a line break, or one that Lark names.
            if is_accepting || (compiled.is_gbnf && self.tokens.is_special(token)) {
                mask.set(token, is_accepting);
            }
        }
        Ok(Some(mask))
    }

    fn forced(&mut self, ahead: &[u32]) -> Result<Vec<u32>> {
        match self.move_to(ahead).and_then(|()| self.forced_tokens()) {
            // The mask will meet the same fault, at the same token with or without drafts.
            Err(Error::DeadEnd(_)) => Ok(Vec::new()),
            result => result,
        }
    }

    fn accept(&mut self, tokens: &[u32]) -> Result<()> {
        self.accepted.extend(self.as_matched(tokens));
        Ok(())
    }

    fn restart(&mut self) -> Result<()> {
        self.accepted.clear();
        self.agreed = 0;
        Ok(())
    }

    fn may_end_before(&mut self, ahead: &[u32], tail: &str) -> Result<bool> {
        self.move_to(ahead)?;
        if tail.is_empty() {
            return Ok(self.matcher.is_accepting());
        }
        // The tail lacks the bytes of a character that is still cut.
        let mut ends = (0..=MOST_CUT).filter_map(|cut| self.bytes.len().checked_sub(cut));
        let Some(end) = ends.find(|&end| self.bytes[..end].ends_with(tail.as_bytes())) else {
            return Ok(false);
        };
        let length = end - tail.len();
        // Stop strings that hold one another ask about the same places at every token.
        if let Some(&known) = self.is_complete_at.get(&length) {
            return Ok(known);
        }
        let is_complete = self.is_complete_up_to(length)?;
        self.is_complete_at.insert(length, is_complete);
        Ok(is_complete)
    }

    fn can_begin_with(&mut self, tokens: &[u32]) -> Result<bool> {
        self.move_to(&[])?;
        let tokens = self.as_matched(tokens);
        self.ask(|matcher| matcher.allows(&tokens))
    }

    fn calls_host_after_draw(&self) -> bool {
        false
    }
}
