//! One request's rows of a pass, as its sampler sees them: processed, and then masked.

use super::constraint::{Constraint, MaskBuffer};
use crate::Row;
use crate::error::{Error, Result, ensure};
use crate::sampling::{Input, Sampler};
use crate::speculation::Logits;
use crate::speculation::verify::{Rows, Verification, Verified, verify};

/// A host's own stage, which changes a row of logits. A processor must be a pure function.
pub trait Processor: Send {
    /// The new logits for the token that follows `tokens`.
    fn process(&self, tokens: &[u32], logits: Vec<f32>) -> Result<Vec<f32>>;
}

/// Why no token could follow those that were drawn.
pub(super) enum Halt {
    /// The grammar can only end here, where the settings ban the end tokens.
    Complete,
    /// Banned strings have taken every token that was left.
    DeadEnd,
    Failed(Error),
}

/// What was made for a row when it was reached.
pub(super) struct Reached {
    row: usize,
    processed: Option<Vec<f32>>,
    mask: Option<MaskBuffer>,
}

/// The callbacks run once for a row, and only when it is reached.
pub(super) struct RequestRows<'a> {
    pub logits: &'a dyn Logits,
    pub first_row: usize,
    pub vocab_size: usize,
    pub processors: &'a [Box<dyn Processor>],
    /// The text so far, if there are processors to read it.
    pub text: Vec<u32>,
    pub constraint: Option<&'a mut Box<dyn Constraint>>,
    /// The tokens at the end of the text that the constraint has not accepted.
    pub unaccepted: Vec<u32>,
    /// Those that may not come next, since they led to a banned string.
    pub bans: Vec<u32>,
    pub reached: Vec<Reached>,
    /// How many draft tokens lead to the last row that was asked for.
    pub depth: usize,
}

impl RequestRows<'_> {
    /// Verifies a draft up to the first row that gives no token, and says why that gives none.
    pub fn verify(
        mut self,
        sampler: &mut Sampler,
        verification: Verification,
    ) -> Result<(Verified, Option<Halt>)> {
        let error = match verify(sampler, &mut self, verification) {
            Ok(verified) => return Ok((verified, None)),
            Err(error @ (Error::Interrupt(_) | Error::Deferred)) => return Err(error),
            Err(error) => error,
        };
        let (depth, ends) = (self.depth, sampler.end_tokens());
        let row = if matches!(error, Error::Logits(_)) { self.sound_row()? } else { None };
        let error = match error {
            Error::Logits(why) if row.is_some_and(|row| row.has_tokens()) => Error::DeadEnd(why),
            other => other,
        };
        let halt = match row.is_some() {
            true if self.allows_only(ends) => Halt::Complete,
            true if depth == 0 && !self.bans.is_empty() => Halt::DeadEnd,
            _ if depth == 0 => return Err(error),
            _ => Halt::Failed(error),
        };
        // The tokens before that row stand, and the text may end or go back before it gets there.
        let shorter = Verification { max_tokens: depth, ..verification };
        let verified = verify(sampler, &mut self, shorter)?;
        let is_there = verified.path.len() == depth;
        Ok((verified, is_there.then_some(halt)))
    }

    fn process(&self, row: usize, accepted: &[u32]) -> Result<Vec<f32>> {
        let row = self.logits.row(self.first_row + row)?.truncated(self.vocab_size).whole()?;
        if let Some(token) = row.first_unusable() {
            return Err(unusable("logits must be", row, token));
        }
        let tokens = [&self.text, accepted].concat();
        let mut logits = row.to_vec();
        for (place, processor) in self.processors.iter().enumerate() {
            logits = processor.process(&tokens, logits)?;
            ensure!(
                logits.len() == row.len(),
                "processor {place} must return the {} logits that it was given, got {}",
                row.len(),
                logits.len()
            );
            let row = Row::from(&logits[..]);
            if let Some(token) = row.first_unusable() {
                let what = format!("processor {place} must return logits that are");
                return Err(unusable(&what, row, token));
            }
        }
        Ok(logits)
    }

    fn mask(&mut self, accepted: &[u32]) -> Result<Option<MaskBuffer>> {
        let mut mask = match &mut self.constraint {
            Some(constraint) => constraint.mask(&[&self.unaccepted, accepted].concat())?,
            None => None,
        };
        // Only the first row can be one that the text has come back to.
        for &token in self.bans.iter().filter(|_| accepted.is_empty()) {
            mask.get_or_insert_with(|| MaskBuffer::filled(self.vocab_size, true)).set(token, false);
        }
        Ok(mask)
    }

    /// The last row, if nothing is wrong with the row itself, so that a draw fails only for want of a token.
    fn sound_row(&self) -> Result<Option<Row<'_>>> {
        let Some(last) = self.reached.get(self.depth) else { return Ok(None) };
        let row = self.logits.row(self.first_row + last.row)?.truncated(self.vocab_size).whole()?;
        Ok(row.first_unusable().is_none().then_some(row))
    }

    /// Whether the last row's mask allows end tokens and nothing else.
    fn allows_only(&self, ends: &[u32]) -> bool {
        let mask = self.reached.get(self.depth).and_then(|last| last.mask.as_ref());
        mask.is_some_and(|mask| mask.first_if_only(ends, self.vocab_size).is_some())
    }
}

fn unusable(what: &str, row: Row, token: usize) -> Error {
    let value = if row.get(token).is_nan() { "NaN" } else { "+inf" };
    Error::Logits(format!("{what} finite or -inf, got {value} for token {token}"))
}

impl Rows for RequestRows<'_> {
    fn input(&mut self, row: usize, accepted: &[u32]) -> Result<Input<'_>> {
        self.depth = accepted.len();
        if self.depth == self.reached.len() {
            let processed =
                (!self.processors.is_empty()).then(|| self.process(row, accepted)).transpose()?;
            let mask = self.mask(accepted)?;
            self.reached.push(Reached { row, processed, mask });
        }
        let Reached { processed, mask, .. } = &self.reached[self.depth];
        let row = match processed {
            Some(logits) => logits[..].into(),
            None => self.logits.row(self.first_row + row)?,
        };
        Ok(Input { row, mask: mask.as_ref().map(MaskBuffer::mask), ids: None })
    }
}
