//! The guesses of a host's own draft head.

use super::trust::Guess;
use crate::error::{Result, ensure};
use crate::limits::{MAX_WIDTH, check_ids};
use crate::speculation::draft::Draft;
use crate::speculation::tree::{ROOT, Tree};

/// A host's draft that has been checked, in which no two siblings hold the same token.
#[derive(Debug)]
pub struct HostDraft {
    tree: Tree,
    /// Each node's chance of being accepted, by the host's account.
    probs: Option<Vec<f32>>,
}

impl HostDraft {
    pub fn new(draft: &Draft, vocab_size: usize) -> Result<Self> {
        let Draft { tree: given, probs, .. } = draft;
        let nodes = given.len();
        ensure!(nodes <= MAX_WIDTH, "a host's draft may hold {MAX_WIDTH} nodes, got {nodes}");
        check_ids("a host's draft", given.tokens(), vocab_size)?;
        draft.check_probs()?;
        // Chains that a head sampled one by one may begin alike.
        let (mut tree, mut merged, mut highest) = (Tree::default(), vec![ROOT], vec![0f32; nodes]);
        for (node, (&token, &parent)) in given.tokens().iter().zip(given.parents()).enumerate() {
            let own = tree.graft(merged[(parent + 1) as usize], &[token], usize::MAX)[0];
            let prob = &mut highest[own as usize];
            *prob = prob.max(probs.as_ref().map_or(0.0, |probs| probs[node] as f32));
            merged.push(own);
        }
        Ok(Self { tree, probs: probs.is_some().then_some(highest) })
    }

    pub(super) fn child(&self, node: i32, token: u32) -> Option<i32> {
        self.tree.child(node, token)
    }

    /// What follows `parent`.
    pub(super) fn guesses(&self, parent: i32) -> Vec<Guess> {
        let parents = self.tree.parents();
        let above = |&node: &i32| parents.get(usize::try_from(node).ok()?).copied();
        let depth = std::iter::successors(Some(parent), above).count() - 1;
        let guess = |node: usize| {
            let whole = self.probs.as_ref().map(|probs| probs[node]);
            let before =
                self.probs.as_ref().filter(|_| depth > 0).map(|probs| probs[parent as usize]);
            let claim = whole.map(|whole| (whole / before.unwrap_or(1.0).max(1e-9)).min(1.0));
            let path_claim = whole.filter(|_| depth > 0);
            Guess { token: self.tree.tokens()[node], depth, claim, path_claim }
        };
        (0..parents.len()).filter(|&node| parents[node] == parent).map(guess).collect()
    }
}
