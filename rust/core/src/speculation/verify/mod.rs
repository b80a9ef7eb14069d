//! Verification: which tokens of a draft the target accepts, with its distribution kept exact.

mod inputs;
mod sampled;

pub use inputs::{Rows, Rule, Verification};
pub use sampled::rejection_sample;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::error::{Result, ensure};
use crate::sampling::{LogprobRequest, Logprobs, Sampler};
use crate::speculation::tree::ROOT;

/// What [`verify`] added to the sampler's history.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Verified {
    /// The tokens that were committed.
    pub tokens: Vec<u32>,
    /// The nodes that were accepted. They hold the first of `tokens`.
    pub path: Vec<usize>,
    /// A report for each token, if they were requested.
    pub logprobs: Vec<Logprobs>,
}

/// Commits the accepted tokens and one more, stopping at an end token, at a loop or at `max_tokens`.
pub fn verify<'a>(
    sampler: &mut Sampler,
    rows: &mut impl Rows,
    verification: impl Into<Verification<'a>>,
) -> Result<Verified> {
    let (verification, start) = (verification.into(), sampler.history().len());
    verification.rule.check_beside(sampler.watermark())?;
    let outcome = catch_unwind(AssertUnwindSafe(|| match verification.rule {
        Rule::Match => follow(sampler, rows, verification, None),
        Rule::Rejection | Rule::Block => verify_sampled(sampler, rows, verification),
    }));
    if !matches!(outcome, Ok(Ok(_))) {
        sampler.restore(start);
    }
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

fn verify_sampled(
    sampler: &mut Sampler,
    rows: &mut impl Rows,
    verification: Verification,
) -> Result<Verified> {
    let (nodes, given) = (verification.draft.len(), verification.distributions.len());
    ensure!(
        verification.draft.is_chain(),
        "the rules rejection and block need a chain, got a tree"
    );
    ensure!(
        given == nodes,
        "draft_distributions must have one entry for each of the {nodes} draft tokens, got {given}"
    );
    let start = sampler.history().len();
    let tokens = sampled::decide(sampler, rows, verification)?;
    sampler.restore(start);
    follow(sampler, rows, verification, Some(&tokens))
}

/// Commits tokens, drawn or else `decided`, for as long as the draft holds them.
fn follow(
    sampler: &mut Sampler,
    rows: &mut impl Rows,
    verification: Verification,
    decided: Option<&[u32]>,
) -> Result<Verified> {
    let mut verified = Verified::default();
    let mut node = ROOT;
    while verified.tokens.len() < decided.map_or(verification.max_tokens, <[u32]>::len) {
        let row = (node + 1) as usize;
        let given = decided.map(|tokens| tokens[verified.tokens.len()]);
        let request = verification
            .logprobs
            .map(|request| LogprobRequest { logsumexp: rows.logsumexp(row), ..request });
        let (token, logprobs) =
            sampler.advance(rows.input(row, &verified.tokens)?, given, request)?;
        verified.tokens.push(token);
        verified.logprobs.extend(logprobs);
        let Some(child) = verification.draft.child(node, token) else { break };
        node = child;
        verified.path.push(child as usize);
        if sampler.is_end(token) || sampler.is_looping() {
            break;
        }
    }
    Ok(verified)
}
