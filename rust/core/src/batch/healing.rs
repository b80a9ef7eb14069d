//! Token healing: the output must begin by spelling the token that was dropped from the prompt.

use std::sync::Arc;

use super::constraint::{Constraint, MaskBuffer};
use crate::Result;
use crate::text::Vocabulary;

pub struct Healing {
    vocabulary: Arc<Vocabulary>,
    pub(super) token: u32,
    vocab_size: usize,
    /// For each count of its bytes that have been spelt, the tokens that can lead on to its end.
    allowed: Vec<Vec<u32>>,
}

impl Healing {
    /// `None` if `token` has no other spelling: it is one of `specials`, or is not whole characters.
    pub fn new(
        vocabulary: Arc<Vocabulary>,
        token: u32,
        mut specials: Vec<u32>,
        vocab_size: usize,
    ) -> Option<Self> {
        specials.sort_unstable();
        let is_plain =
            |token: &u32| (*token as usize) < vocab_size && specials.binary_search(token).is_err();
        let text = vocabulary.piece(token);
        if !is_plain(&token) || text.is_empty() || str::from_utf8(text).is_err() {
            return None;
        }
        let mut allowed = vec![Vec::new(); text.len()];
        for start in (0..text.len()).rev() {
            let ends = (start + 1..text.len()).filter(|&end| !allowed[end].is_empty());
            let parts = ends.flat_map(|end| vocabulary.spelling(&text[start..end]));
            let tokens = parts.chain(vocabulary.starting_with(&text[start..]));
            allowed[start] = tokens.copied().filter(is_plain).collect();
        }
        Some(Self { vocabulary, token, vocab_size, allowed })
    }

    /// How many bytes the output must spell.
    pub(super) fn bytes(&self) -> usize {
        self.allowed.len()
    }
}

/// Healing, and then a constraint on the text that follows the healed token's.
///
/// A token may run past that text if its rest is a token too, which the constraint allows and then sees in
/// its place.
pub struct Healed {
    healing: Healing,
    inner: Box<dyn Constraint>,
    /// How many bytes have been spelt, or `None` once the accepted text is past them all.
    spelt: Option<usize>,
}

enum Place {
    Within(usize),
    /// The tokens that the constraint sees.
    Past(Vec<u32>),
}

impl Healed {
    pub fn new(healing: Healing, inner: Box<dyn Constraint>) -> Self {
        Self { healing, inner, spelt: Some(0) }
    }

    /// What follows the healed text in this token, if the text ends within it.
    fn rest(&self, spelt: usize, token: u32) -> Option<&[u8]> {
        self.healing.vocabulary.piece(token).get(self.healing.bytes() - spelt..)
    }

    fn stand_in(&self, rest: &[u8]) -> Option<u32> {
        self.healing.vocabulary.spelling(rest).last().copied().filter(|_| !rest.is_empty())
    }

    fn place(&self, ahead: &[u32]) -> Place {
        let Some(mut spelt) = self.spelt else { return Place::Past(ahead.into()) };
        for (place, &token) in ahead.iter().enumerate() {
            if let Some(rest) = self.rest(spelt, token) {
                return Place::Past([self.stand_in(rest).as_slice(), &ahead[place + 1..]].concat());
            }
            spelt += self.healing.vocabulary.piece(token).len();
        }
        Place::Within(spelt)
    }

    fn mask_within(&mut self, spelt: usize) -> Result<MaskBuffer> {
        let (first, mut mask) =
            (self.inner.mask(&[])?, MaskBuffer::filled(self.healing.vocab_size, false));
        for &token in &self.healing.allowed[spelt] {
            let is_allowed = match (&first, self.rest(spelt, token)) {
                (Some(first), Some(rest @ [_, ..])) => {
                    self.stand_in(rest).is_some_and(|token| first.mask().allows(token))
                }
                _ => true,
            };
            mask.set(token, is_allowed);
        }
        Ok(mask)
    }
}

impl Constraint for Healed {
    fn mask(&mut self, ahead: &[u32]) -> Result<Option<MaskBuffer>> {
        match self.place(ahead) {
            Place::Within(spelt) => self.mask_within(spelt).map(Some),
            Place::Past(ahead) => self.inner.mask(&ahead),
        }
    }

    fn forced(&mut self, ahead: &[u32]) -> Result<Vec<u32>> {
        match self.place(ahead) {
            Place::Within(_) => Ok(Vec::new()),
            Place::Past(ahead) => self.inner.forced(&ahead),
        }
    }

    fn accept(&mut self, tokens: &[u32]) -> Result<()> {
        self.spelt = match self.place(tokens) {
            Place::Within(spelt) => Some(spelt),
            Place::Past(tokens) => self.inner.accept(&tokens).map(|()| None)?,
        };
        Ok(())
    }

    fn restart(&mut self) -> Result<()> {
        self.spelt = Some(0);
        self.inner.restart()
    }

    fn may_end_before(&mut self, ahead: &[u32], tail: &str) -> Result<bool> {
        match self.place(ahead) {
            Place::Within(_) => Ok(false),
            Place::Past(ahead) => self.inner.may_end_before(&ahead, tail),
        }
    }

    fn calls_host_after_draw(&self) -> bool {
        self.inner.calls_host_after_draw()
    }
}
