//! Free text up to a trigger, such as a tool call's tag, at which a grammar starts.

use std::sync::Arc;

use super::constraint::MaskBuffer;
use super::lazy_constraint::Lead;
use crate::Result;
use crate::limits::{MAX_TAG, check_size};
use crate::text::{Needle, Vocabulary};

pub struct Trigger {
    vocabulary: Arc<Vocabulary>,
    needle: Needle<u8>,
    /// The tokens that could run past it wherever they come, and those that could if it has begun.
    holding: Vec<u32>,
    ending: Vec<u32>,
}

impl Trigger {
    pub fn new(vocabulary: Arc<Vocabulary>, text: &str) -> Result<Self> {
        check_size("the number of bytes in after", text.len(), MAX_TAG)?;
        let (text, mut holding, mut ending) = (text.as_bytes(), Vec::new(), Vec::new());
        for (token, bytes) in vocabulary.tokens() {
            let ends = || (1..bytes.len()).filter(|&end| text.last() == Some(&bytes[end - 1]));
            let holds = ends().any(|end| bytes[..end].ends_with(text));
            holding.extend(holds.then_some(token));
            ending.extend(
                (holds || ends().any(|end| text.ends_with(&bytes[..end]))).then_some(token),
            );
        }
        Ok(Self { needle: Needle::new(text), vocabulary, holding, ending })
    }
}

impl Lead for Trigger {
    fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    fn read<'a>(&self, matched: &mut usize, bytes: &'a [u8]) -> Option<&'a [u8]> {
        self.needle.find(matched, bytes)
    }

    fn mask(&self, _: usize) -> Option<MaskBuffer> {
        None
    }

    fn crossing(&self, matched: usize) -> &[u32] {
        if matched == 0 { &self.holding } else { &self.ending }
    }

    fn is_optional(&self) -> bool {
        true
    }
}
