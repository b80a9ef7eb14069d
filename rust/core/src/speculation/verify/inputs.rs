//! What verification is given: a draft, a rule and the target's rows.

use std::str::FromStr;

use crate::error::{Error, Result, ensure};
use crate::sampling::{Distribution, Input, LogprobRequest, Watermark};
use crate::speculation::tree::Tree;

/// How a draft's tokens are accepted. Every rule keeps the sampler's distribution exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Rule {
    /// Draws as `sample` would and follows the child that holds that token.
    #[default]
    Match,
    /// Leviathan et al. 2023, for a chain that was sampled from known distributions.
    Rejection,
    /// Sun et al. 2024, also for a sampled chain. Block verification accepts a little more than rejection.
    Block,
}

impl Rule {
    /// The sampled rules keep a draft's unmarked tokens. A batch never skips a row for this error.
    pub(crate) fn check_beside(self, watermark: Option<&Watermark>) -> Result<()> {
        ensure!(
            Shape: self == Self::Match || watermark.is_none(),
            "the rule \"{}\" would weaken the watermark: use \"match\", which needs no draft distributions",
            if self == Self::Block { "block" } else { "rejection" }
        );
        Ok(())
    }
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "match" => Ok(Self::Match),
            "rejection" => Ok(Self::Rejection),
            "block" => Ok(Self::Block),
            _ => Err(Error::Invalid(format!(
                "rule must be \"match\", \"rejection\" or \"block\", got {name:?}"
            ))),
        }
    }
}

/// The target's logits: row 0 follows the committed text, and row i + 1 follows node i.
pub trait Rows {
    /// The logits of one row, with any mask. Only rows that are reached are asked for, some more than once.
    /// `accepted` holds the draft's tokens on the way there.
    fn input(&mut self, row: usize, accepted: &[u32]) -> Result<Input<'_>>;

    /// The logsumexp of the whole row, for raw logprobs when the input holds only some ids.
    fn logsumexp(&self, _row: usize) -> Option<f64> {
        None
    }
}

impl Rows for &[Input<'_>] {
    fn input(&mut self, row: usize, _accepted: &[u32]) -> Result<Input<'_>> {
        self.get(row).copied().ok_or_else(|| {
            Error::Invalid(format!(
                "logits must have a row for each node and one more, got {}",
                self.len()
            ))
        })
    }
}

/// A draft, and how to judge it.
#[derive(Clone, Copy)]
pub struct Verification<'a> {
    /// The guesses to verify.
    pub draft: &'a Tree,
    /// How the guesses are accepted.
    pub rule: Rule,
    /// What each node was drawn from. `Rule::Match` does not read it.
    pub distributions: &'a [&'a Distribution],
    /// The most tokens to commit.
    pub max_tokens: usize,
    /// The report to give with each token, if any.
    pub logprobs: Option<LogprobRequest>,
}

impl<'a> From<&'a Tree> for Verification<'a> {
    fn from(draft: &'a Tree) -> Self {
        Self {
            draft,
            rule: Rule::Match,
            distributions: &[],
            max_tokens: usize::MAX,
            logprobs: None,
        }
    }
}
