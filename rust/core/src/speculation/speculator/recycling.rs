//! Which rows of a step are worth a second read, for the drafter.

use crate::speculation::tuning::{READ_SECONDS, RECYCLING_SHARE};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recycling {
    None,
    /// Those that verification has just read, and so brought into the cache.
    Reached,
    /// Those of rejected nodes too.
    All,
}

impl Recycling {
    /// For a step of that many rows, which is expected to take `seconds`.
    pub fn affordable(rows: usize, vocab_size: usize, seconds: Option<f64>) -> Self {
        let cost = (rows * vocab_size) as f64 * READ_SECONDS;
        if seconds.is_some_and(|seconds| cost <= RECYCLING_SHARE * seconds) {
            Self::All
        } else {
            Self::Reached
        }
    }

    /// The rows to read, of a draft with `nodes` nodes of which `path` was accepted.
    pub fn rows(self, nodes: usize, path: &[usize]) -> Vec<usize> {
        match self {
            Self::None => Vec::new(),
            Self::Reached => [0].into_iter().chain(path.iter().map(|node| node + 1)).collect(),
            Self::All => (0..=nodes).collect(),
        }
    }
}
