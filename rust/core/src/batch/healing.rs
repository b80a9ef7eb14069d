//! Token healing: the output must begin by spelling the token that was dropped from the prompt.

use std::sync::Arc;

use super::constraint::MaskBuffer;
use super::lazy_constraint::Lead;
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

impl Lead for Healing {
    fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    fn read<'a>(&self, matched: &mut usize, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let rest = bytes.get(self.bytes() - *matched..);
        *matched += bytes.len();
        rest
    }

    fn mask(&self, matched: usize) -> Option<MaskBuffer> {
        let mut mask = MaskBuffer::filled(self.vocab_size, false);
        self.allowed[matched].iter().for_each(|&token| mask.set(token, true));
        Some(mask)
    }

    fn crossing(&self, matched: usize) -> &[u32] {
        &self.allowed[matched]
    }

    fn is_optional(&self) -> bool {
        false
    }
}
