//! How a grammar takes part in a step.

use crate::sampling::{Input, top_tokens};
use crate::speculation::Logits;
use crate::speculation::verify::Rows;
use crate::{Mask, Result};

/// A mask that is ours, since its maker may fill its own buffer again.
pub enum MaskBuffer {
    Bits(Vec<u32>),
    Bools(Vec<u8>),
}

impl MaskBuffer {
    pub fn mask(&self) -> Mask<'_> {
        match self {
            Self::Bits(words) => Mask::Bits(words),
            Self::Bools(bytes) => Mask::Bools(bytes),
        }
    }
}

/// Where one text stands in a grammar.
pub trait Constraint: Send {
    /// What may follow the text and then `ahead`. `None` allows all.
    fn mask(&mut self, ahead: &[u32]) -> Result<Option<MaskBuffer>>;

    /// Tokens that are sure to come next, if any are known.
    fn forced(&mut self) -> Result<Vec<u32>>;

    fn accept(&mut self, tokens: &[u32]) -> Result<()>;

    /// Whether the text and then `ahead` is complete, once `tail` is taken off its end.
    fn may_end_before(&mut self, _ahead: &[u32], _tail: &str) -> Result<bool> {
        Ok(true)
    }
}

/// One request's rows of a pass. Each mask is made once, and only when its row is reached.
pub(super) struct MaskedRows<'a> {
    logits: &'a dyn Logits,
    first_row: usize,
    constraint: Option<&'a mut Box<dyn Constraint>>,
    /// The rows that were reached, in order.
    masks: Vec<(usize, Option<MaskBuffer>)>,
}

impl<'a> MaskedRows<'a> {
    pub fn new(
        logits: &'a dyn Logits,
        first_row: usize,
        constraint: Option<&'a mut Box<dyn Constraint>>,
    ) -> Self {
        Self { logits, first_row, constraint, masks: Vec::new() }
    }

    /// If the deepest row that was reached is sound, and its mask allows end tokens and nothing else:
    /// how many draft tokens lead there.
    pub fn depth_of_completion(&self, ends: &[u32], vocab_size: usize) -> Option<usize> {
        let (row, mask) = self.masks.last()?;
        let mask = mask.as_ref()?.mask();
        top_tokens(self.logits.row(self.first_row + row).ok()?, vocab_size, 0).ok()?;
        let mut allowed = (0..vocab_size as u32).filter(|&token| mask.allows(token)).peekable();
        (allowed.peek().is_some() && allowed.all(|token| ends.contains(&token)))
            .then_some(self.masks.len() - 1)
    }
}

impl Rows for MaskedRows<'_> {
    fn input(&mut self, row: usize, accepted: &[u32]) -> Result<Input<'_>> {
        if let Some(constraint) =
            self.constraint.as_mut().filter(|_| accepted.len() >= self.masks.len())
        {
            self.masks.push((row, constraint.mask(accepted)?));
        }
        let mask = self.masks.get(accepted.len()).and_then(|(_, mask)| mask.as_ref());
        Ok(Input {
            row: self.logits.row(self.first_row + row)?,
            mask: mask.map(MaskBuffer::mask),
            ids: None,
        })
    }
}
