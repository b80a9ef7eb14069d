//! A draft: a tree of guesses, and what is known about each.

use super::tree::Tree;
use crate::error::{Result, ensure};
use crate::sampling::Distribution;

/// Where a guess came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// This request's prompt and output.
    Request,
    /// Earlier responses.
    Memory,
    /// The target's own likeliest tokens.
    Recycled,
    /// A pool of recent phrases.
    Pool,
    /// A draft model.
    Model,
    /// Tokens that a grammar or the reasoning budget forces.
    Grammar,
    /// The host's own draft head.
    Host,
    /// The request's predicted output.
    Prediction,
}

impl Source {
    /// The sources' names, in the order of the variants.
    pub const NAMES: [&'static str; 8] =
        ["request", "memory", "recycled", "pool", "model", "grammar", "host", "prediction"];

    /// The source's entry in [`NAMES`](Self::NAMES).
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

/// Guesses at the next tokens, with what is known about each.
///
/// Any first n nodes are the best draft of that size. Each list has an entry for every node, or none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Draft {
    /// The guessed tokens, and which follows which.
    pub tree: Tree,
    /// The chance that each node is accepted, if its maker knows.
    pub probs: Option<Vec<f64>>,
    /// Where each node came from.
    pub sources: Vec<Source>,
    /// What each node was drawn from, for the rules that need it.
    pub distributions: Vec<Distribution>,
}

impl From<Tree> for Draft {
    fn from(tree: Tree) -> Self {
        Self { tree, ..Self::default() }
    }
}

impl Draft {
    /// Fails unless `probs` is absent, or has a probability for each node.
    pub fn check_probs(&self) -> Result<()> {
        let nodes = self.tree.len();
        let fits = |probs: &Vec<f64>| {
            probs.len() == nodes && probs.iter().all(|prob| (0.0..=1.0).contains(prob))
        };
        ensure!(
            self.probs.as_ref().is_none_or(fits),
            "probs must hold a number from 0 to 1 for each of the {nodes} tokens"
        );
        Ok(())
    }

    #[doc(hidden)]
    pub fn rated(tree: Tree, probs: Vec<f64>, sources: Vec<Source>) -> Self {
        Self { tree, probs: Some(probs), sources, distributions: Vec::new() }
    }

    pub(crate) fn of_one_source(tree: Tree, probs: Option<Vec<f64>>, source: Source) -> Self {
        Self { sources: vec![source; tree.len()], tree, probs, distributions: Vec::new() }
    }

    /// The chance of a node that is there. One that its maker did not rate counts as 0.
    pub(crate) fn chance(&self, node: usize) -> Option<f64> {
        (node < self.tree.len()).then(|| self.probs.as_ref().map_or(0.0, |probs| probs[node]))
    }

    /// The first `count` nodes, or all if there are fewer.
    pub fn first(mut self, count: usize) -> Self {
        self.tree.truncate(count);
        self.probs.iter_mut().for_each(|probs| probs.truncate(count));
        self.sources.truncate(count);
        self.distributions.truncate(count);
        self
    }
}
