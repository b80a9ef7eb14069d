//! What the engine asks of a model's runtime.

use crate::Result;
use crate::speculation::Logits;

#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    pub vocab_size: usize,
    /// The longest sequence.
    pub context_length: usize,
    /// How many sequences its KV cache holds, and how many tokens in all, with the nodes of a pass.
    pub sequences: usize,
    pub cache_tokens: usize,
    pub can_branch: bool,
    pub can_roll_back: bool,
}

/// Nodes that hang off one sequence, which is parent -1.
#[derive(Clone, Debug)]
pub struct Feed {
    pub sequence: usize,
    pub tokens: Vec<u32>,
    pub parents: Vec<i32>,
    /// The nodes whose rows are needed.
    pub wanted: Vec<usize>,
}

/// The last three are given the length that the sequence should then have. They return the length that
/// it really has, which is less if the runtime could go back only to a checkpoint.
pub trait Backend {
    /// The wanted rows end to end. They are dropped before the next call.
    fn forward(&self, feeds: &[Feed]) -> Result<Box<dyn Logits>>;

    /// Adds these nodes of its last feed to a sequence, and drops the rest.
    fn keep(&self, sequence: usize, path: &[usize], length: usize) -> Result<usize>;

    fn truncate(&self, sequence: usize, length: usize) -> Result<usize>;

    fn copy_prefix(&self, source: usize, target: usize, length: usize) -> Result<usize>;
}
