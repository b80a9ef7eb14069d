//! A token that the reasoning budget forces. It is the one survivor, whatever the row and the stages say.

use super::candidates::input::Input;
use super::history::History;
use super::reports::distribution::Distribution;
use super::reports::logprobs::Logprobs;
use crate::error::{Result, ensure};

#[derive(Clone, Copy)]
pub struct Forced(pub u32);

impl Forced {
    /// A mask still has the last word, since its grammar could not go on from a token that it forbids.
    #[inline]
    pub fn next(history: &History, input: &Input) -> Result<Option<Self>> {
        let Some(&token) = history.forced().first() else { return Ok(None) };
        ensure!(
            input.ids.is_some() || (token as usize) < input.row.len(),
            "reasoning_message and reasoning_end must hold token ids below the row's length {}, got {token}",
            input.row.len()
        );
        ensure!(
            Logits: input.mask.is_none_or(|mask| mask.allows(token)),
            "no token is left: the mask does not allow token {token}, which the reasoning budget forces"
        );
        Ok(Some(Self(token)))
    }

    pub fn distribution(self) -> Result<Distribution> {
        Distribution::new(&[self.0], &[1.0])
    }

    pub fn report(self, top: usize) -> Logprobs {
        let (top_tokens, top_logprobs) = [(self.0, 0.0)].into_iter().take(top).unzip();
        Logprobs { token: self.0, logprob: 0.0, top_tokens, top_logprobs, survivors: None }
    }

    pub fn row(self, width: usize) -> Vec<f32> {
        (0..width)
            .map(|token| if token == self.0 as usize { 0.0 } else { f32::NEG_INFINITY })
            .collect()
    }
}
