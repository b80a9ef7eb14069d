//! A constraint that starts part of the way into the output, perhaps inside a token.

use super::constraint::{Constraint, MaskBuffer};
use crate::Result;
use crate::text::Vocabulary;

/// The text that comes before the constraint's. Its state is a count of bytes, from 0.
pub trait Lead: Send {
    fn vocabulary(&self) -> &Vocabulary;

    /// Reads a token's bytes. If the lead ends within them, returns the rest.
    fn read<'a>(&self, matched: &mut usize, bytes: &'a [u8]) -> Option<&'a [u8]>;

    /// What the lead itself allows next.
    fn mask(&self, matched: usize) -> Option<MaskBuffer>;

    /// Those of its tokens that could run past its end, and perhaps others.
    fn crossing(&self, matched: usize) -> &[u32];

    /// Whether the text may end before the lead does.
    fn is_optional(&self) -> bool;
}

enum Place {
    InLead(usize),
    /// The tokens that the constraint sees.
    Past(Vec<u32>),
}

/// A token may run past the lead if its rest is a token too, which the constraint allows and then
/// sees in its place. So the constraint need know nothing of this.
pub struct LazyConstraint<L> {
    lead: L,
    inner: Box<dyn Constraint>,
    vocab_size: usize,
    /// `None` once the accepted text is past the lead.
    matched: Option<usize>,
    first_mask: Option<Option<MaskBuffer>>,
}

impl<L: Lead> LazyConstraint<L> {
    pub fn new(lead: L, inner: Box<dyn Constraint>, vocab_size: usize) -> Self {
        // Sorted now, so that no step has to.
        lead.vocabulary().sorted();
        Self { lead, inner, vocab_size, matched: Some(0), first_mask: None }
    }

    fn stand_in(&self, rest: &[u8]) -> Option<u32> {
        self.lead.vocabulary().spelling(rest).last().copied().filter(|_| !rest.is_empty())
    }

    fn place(&self, ahead: &[u32]) -> Place {
        let Some(mut matched) = self.matched else { return Place::Past(ahead.into()) };
        for (place, &token) in ahead.iter().enumerate() {
            if let Some(rest) = self.lead.read(&mut matched, self.lead.vocabulary().piece(token)) {
                return Place::Past([self.stand_in(rest).as_slice(), &ahead[place + 1..]].concat());
            }
        }
        Place::InLead(matched)
    }

    fn mask_in_lead(&mut self, matched: usize) -> Result<Option<MaskBuffer>> {
        if self.first_mask.is_none() {
            self.first_mask = Some(self.inner.mask(&[])?);
        }
        let mut mask = self.lead.mask(matched);
        let Some(Some(first)) = &self.first_mask else { return Ok(mask) };
        for &token in self.lead.crossing(matched) {
            let rest = self.lead.read(&mut { matched }, self.lead.vocabulary().piece(token));
            if let Some(rest @ [_, ..]) = rest
                && !self.stand_in(rest).is_some_and(|token| first.mask().allows(token))
            {
                mask.get_or_insert_with(|| MaskBuffer::filled(self.vocab_size, true))
                    .set(token, false);
            }
        }
        Ok(mask)
    }
}

impl<L: Lead> Constraint for LazyConstraint<L> {
    fn mask(&mut self, ahead: &[u32]) -> Result<Option<MaskBuffer>> {
        match self.place(ahead) {
            Place::InLead(matched) => self.mask_in_lead(matched),
            Place::Past(ahead) => self.inner.mask(&ahead),
        }
    }

    fn forced(&mut self, ahead: &[u32]) -> Result<Vec<u32>> {
        match self.place(ahead) {
            Place::InLead(_) => Ok(Vec::new()),
            Place::Past(ahead) => self.inner.forced(&ahead),
        }
    }

    fn accept(&mut self, tokens: &[u32]) -> Result<()> {
        self.matched = match self.place(tokens) {
            Place::InLead(matched) => Some(matched),
            Place::Past(tokens) => self.inner.accept(&tokens).map(|()| None)?,
        };
        Ok(())
    }

    fn restart(&mut self) -> Result<()> {
        self.matched = Some(0);
        self.inner.restart()
    }

    fn may_end_before(&mut self, ahead: &[u32], tail: &str) -> Result<bool> {
        match self.place(ahead) {
            Place::InLead(_) => Ok(self.lead.is_optional()),
            Place::Past(ahead) => self.inner.may_end_before(&ahead, tail),
        }
    }
}
