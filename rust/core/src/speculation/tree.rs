//! The token tree that drafting, verification and scoring share.

use crate::error::{Result, ensure};
use crate::limits::{MAX_HISTORY, MAX_VOCABULARY, check_ids};

/// The parent of a node that follows the committed text.
pub const ROOT: i32 = -1;

/// Tokens that hang off a text. A parent precedes its children.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tree {
    tokens: Vec<u32>,
    parents: Vec<i32>,
}

impl Tree {
    /// A tree in which node i holds `tokens[i]`. Each of `parents` must be [`ROOT`] or an earlier node.
    pub fn new(tokens: Vec<u32>, parents: Vec<i32>) -> Result<Self> {
        let nodes = tokens.len();
        ensure!(nodes <= MAX_HISTORY, "a tree may hold {MAX_HISTORY} nodes, got {nodes}");
        ensure!(
            parents.len() == nodes,
            "parents must have one entry for each of the {nodes} tokens, got {}",
            parents.len()
        );
        check_ids("tokens", &tokens, MAX_VOCABULARY)?;
        for (node, &parent) in parents.iter().enumerate() {
            ensure!(
                (ROOT..node as i32).contains(&parent),
                "parents[{node}] must be -1 or an earlier node, got {parent}"
            );
        }
        Ok(Self { tokens, parents })
    }

    /// A tree with no branches, in which each token follows the one before.
    pub fn chain(tokens: Vec<u32>) -> Result<Self> {
        let parents = (ROOT..).take(tokens.len()).collect();
        Self::new(tokens, parents)
    }

    /// Each node's token.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Each node's parent: an earlier node, or [`ROOT`].
    pub fn parents(&self) -> &[i32] {
        &self.parents
    }

    /// The number of nodes.
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Whether the tree has no nodes.
    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// Whether each node follows the one before, so that causal attention is enough.
    pub fn is_chain(&self) -> bool {
        self.parents.iter().zip(ROOT..).all(|(&parent, previous)| parent == previous)
    }

    /// Keeps the first `count` nodes.
    pub fn truncate(&mut self, count: usize) {
        self.tokens.truncate(count);
        self.parents.truncate(count);
    }

    /// The first child of `parent` that holds `token`.
    pub fn child(&self, parent: i32, token: u32) -> Option<i32> {
        let holds = |&node: &usize| self.parents[node] == parent && self.tokens[node] == token;
        ((parent + 1) as usize..self.len()).find(holds).map(|node| node as i32)
    }

    pub(crate) fn push(&mut self, parent: i32, token: u32) -> i32 {
        self.tokens.push(token);
        self.parents.push(parent);
        self.len() as i32 - 1
    }

    /// Hangs `tokens` off `parent`, sharing the nodes that are there, while there are fewer than
    /// `max_nodes`. Returns the nodes along the branch.
    pub(crate) fn graft(&mut self, mut parent: i32, tokens: &[u32], max_nodes: usize) -> Vec<i32> {
        let mut branch = Vec::with_capacity(tokens.len());
        for &token in tokens {
            parent = match self.child(parent, token) {
                Some(node) => node,
                None if self.len() < max_nodes => self.push(parent, token),
                None => break,
            };
            branch.push(parent);
        }
        branch
    }
}
