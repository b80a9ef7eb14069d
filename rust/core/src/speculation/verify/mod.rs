//! Verification: which tokens of a draft the target accepts, with its distribution kept exact.

mod sampled;

use std::str::FromStr;

pub use sampled::rejection_sample;

use crate::error::{Error, Result, ensure};
use crate::sampling::{Distribution, Input, LogprobRequest, Logprobs, Sampler};
use crate::speculation::tree::{ROOT, Tree};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Draws as `sample` would and follows the child that holds that token.
    Match,
    /// Leviathan et al. 2023, for a chain that was sampled from known distributions.
    Rejection,
    /// Sun et al. 2024, for the same. It accepts a little more.
    Block,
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
    /// Only rows that are reached are asked for, some more than once. `accepted` holds the draft's
    /// tokens on the way there.
    fn input(&mut self, row: usize, accepted: &[u32]) -> Result<Input<'_>>;

    /// That of the whole row, for raw logprobs when the input holds only some ids.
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
pub struct Proposal<'a> {
    pub draft: &'a Tree,
    pub rule: Rule,
    /// What each node was drawn from. `Rule::Match` does not read it.
    pub distributions: &'a [&'a Distribution],
    /// The most tokens to commit.
    pub max_tokens: usize,
    pub logprobs: Option<LogprobRequest>,
}

impl<'a> From<&'a Tree> for Proposal<'a> {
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

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Verified {
    /// The tokens that were committed.
    pub tokens: Vec<u32>,
    /// The nodes that were accepted. They hold the first of `tokens`.
    pub path: Vec<usize>,
    /// One for each token, if they were requested.
    pub logprobs: Vec<Logprobs>,
}

impl Sampler {
    /// Commits the accepted tokens and one more, stopping at an end token or at `max_tokens`.
    pub fn verify<'a>(
        &mut self,
        rows: &mut impl Rows,
        proposal: impl Into<Proposal<'a>>,
    ) -> Result<Verified> {
        let (proposal, start) = (proposal.into(), self.history().len());
        let result = match proposal.rule {
            Rule::Match => self.follow(rows, proposal, None),
            Rule::Rejection | Rule::Block => self.verify_sampled(rows, proposal),
        };
        result.inspect_err(|_| self.restore(start))
    }

    fn verify_sampled(&mut self, rows: &mut impl Rows, proposal: Proposal) -> Result<Verified> {
        let (nodes, given) = (proposal.draft.len(), proposal.distributions.len());
        ensure!(
            proposal.draft.is_chain(),
            "the rules rejection and block need a chain, got a tree"
        );
        ensure!(
            given == nodes,
            "draft_distributions must have one entry for each of the {nodes} draft tokens, got {given}"
        );
        let start = self.history().len();
        let tokens = sampled::decide(self, rows, proposal)?;
        self.restore(start);
        self.follow(rows, proposal, Some(&tokens))
    }

    /// Commits tokens, drawn or else `decided`, for as long as the draft holds them.
    fn follow(
        &mut self,
        rows: &mut impl Rows,
        proposal: Proposal,
        decided: Option<&[u32]>,
    ) -> Result<Verified> {
        let mut verified = Verified::default();
        let mut node = ROOT;
        while verified.tokens.len() < decided.map_or(proposal.max_tokens, <[u32]>::len) {
            let row = (node + 1) as usize;
            let given = decided.map(|tokens| tokens[verified.tokens.len()]);
            let request = proposal
                .logprobs
                .map(|request| LogprobRequest { logsumexp: rows.logsumexp(row), ..request });
            let (token, logprobs) =
                self.advance(rows.input(row, &verified.tokens)?, given, request)?;
            verified.tokens.push(token);
            verified.logprobs.extend(logprobs);
            let Some(child) = proposal.draft.child(node, token) else { break };
            node = child;
            verified.path.push(child as usize);
            if self.settings().eos_tokens.contains(&token) {
                break;
            }
        }
        Ok(verified)
    }
}
