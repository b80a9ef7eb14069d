//! One sequence's side of speculation.

use std::sync::Arc;

use crate::Salt;
use crate::sampling::{Distribution, Sampler};
use crate::speculation::drafter;
use crate::speculation::guides::{HostDraft, Prediction};
use crate::speculation::pool::{ExtendedDraft, JacobiWindow};
use crate::speculation::verify::Rule;

/// What a draft model drew for the step under way.
#[derive(Default)]
pub struct Chain {
    pub tokens: Vec<u32>,
    /// The draft model's own probability for each.
    pub own: Vec<f64>,
    /// Its other likely tokens: a place in the chain, a token, and its share of the doubt there.
    pub runners_up: Vec<(usize, u32, f64)>,
    /// What each token was drawn from, under the rules for sampled drafts.
    pub distributions: Vec<Distribution>,
    pub extended: Option<ExtendedDraft>,
}

/// What is kept for a sequence from step to step.
pub struct Drafting {
    /// A fixed number of nodes, in place of sizing by cost.
    pub width: Option<usize>,
    pub rule: Rule,
    pub salt: Salt,
    pub prediction: Option<Box<Prediction>>,
    /// Set once the draft model has failed in a pass with this sequence.
    pub skips_draft_model: bool,
    /// It is made when the sequence first drafts.
    pub(super) request: Option<drafter::Request>,
    /// How many of the sequence's tokens the pool has seen.
    pub(super) pooled: usize,
    /// How long the sequence was when the draft model last drafted for it.
    pub(super) drafted_at: usize,
    pub(super) window: JacobiWindow,
    pub(super) chain: Option<Chain>,
}

impl Drafting {
    pub fn new(width: Option<usize>, rule: Rule, salt: Salt) -> Self {
        Self {
            width,
            rule,
            salt,
            prediction: None,
            skips_draft_model: false,
            request: None,
            pooled: 0,
            drafted_at: 0,
            window: JacobiWindow::default(),
            chain: None,
        }
    }

    pub fn has_chain(&self) -> bool {
        self.chain.is_some()
    }
}

/// A sequence in the step under way.
pub struct SequenceState<'a> {
    pub id: u64,
    pub sampler: &'a mut Sampler,
    pub drafting: &'a mut Drafting,
    /// The most nodes that it may get.
    pub room: usize,
    pub may_branch: bool,
    /// A factor on its nodes' chances, where sequences compete for the budget.
    pub worth: f64,
    /// Tokens that its grammar or its reasoning budget is sure of.
    pub forced: Vec<u32>,
    pub host_draft: Option<Arc<HostDraft>>,
}

impl SequenceState<'_> {
    /// Whether it has room for a draft, and neither forced tokens nor its prediction to serve as one.
    pub fn is_open(&self) -> bool {
        self.room > 0 && self.forced.is_empty() && !self.follows_prediction()
    }

    pub fn follows_prediction(&self) -> bool {
        self.drafting.prediction.as_ref().is_some_and(|prediction| prediction.is_followed())
    }

    pub fn last_tokens(&self, count: usize) -> &[u32] {
        let history = self.sampler.history();
        &history[history.len().saturating_sub(count)..]
    }
}
