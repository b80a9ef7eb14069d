//! The parts of Ouroboros (Zhao et al. 2024) that move phrases between drafts and the pool.

use std::collections::VecDeque;

use super::CandidatePool;
use crate::error::{Result, ensure};
use crate::limits::{MAX_DRAFT, check_ids};
use crate::tree::{ROOT, Tree};

/// A model's best token after a node. It is asked only where it is needed.
pub trait Best: FnMut(usize) -> Result<u32> {}
impl<F: FnMut(usize) -> Result<u32>> Best for F {}

/// The guesses of Lookahead decoding, which ride along with the draft model's passes and settle
/// into phrases for the pool.
///
/// The cell in row r and column c sits at offset r + c, and sees row 0 up to c and its own column.
#[derive(Clone, Debug, Default)]
pub struct JacobiWindow {
    /// Each column, the oldest row first.
    columns: Vec<VecDeque<u32>>,
    /// The node of each column's last cell in the pass under way.
    ends: Vec<usize>,
}

impl JacobiWindow {
    /// Returns `draft` with a window of that many columns beside it. New columns start from `text`.
    pub fn attach(
        &mut self,
        pool: &CandidatePool,
        draft: &Tree,
        text: &[u32],
        columns: usize,
    ) -> Result<Tree> {
        let rows = pool.phrase_length();
        ensure!(
            columns.saturating_mul(rows) <= MAX_DRAFT.saturating_sub(draft.len()),
            "a window of {columns} columns is too wide"
        );
        ensure!(columns == 0 || !text.is_empty(), "a window needs some text to start from");
        check_ids("text", text, pool.vocab_size())?;
        self.columns.retain(|column| column.len() == rows);
        for column in self.columns.len()..columns {
            self.columns
                .push(text.iter().cycle().skip(column * rows).take(rows).copied().collect());
        }
        let (mut tree, mut above) = (draft.clone(), ROOT);
        self.ends.clear();
        for column in &self.columns[..columns] {
            above = tree.push(above, column[0]);
            self.ends
                .push(column.iter().skip(1).fold(above, |parent, &token| tree.push(parent, token))
                    as usize);
        }
        Ok(tree)
    }

    /// Adds a row of predictions, inserts each column under its first token, and drops the oldest row.
    pub fn advance(&mut self, pool: &mut CandidatePool, mut best: impl Best) -> Result<()> {
        for (column, end) in self.columns.iter_mut().zip(self.ends.drain(..)) {
            column.push_back(best(end)?);
            let key = column.pop_front().unwrap_or_default();
            pool.insert(key, column.make_contiguous())?;
        }
        Ok(())
    }
}

/// A draft model's chain, with the pool's phrases hanging off its end.
#[derive(Clone, Debug)]
pub struct Lengthened {
    pub tree: Tree,
    chain_len: usize,
    /// The phrases that fitted whole, with their nodes.
    branches: Vec<(Vec<u32>, Vec<i32>)>,
}

impl Lengthened {
    /// Hangs up to `branches` phrases off `chain`, which follows `text`, within `max_nodes` in all.
    ///
    /// They are the newest under its last token, but first the one that the text itself leads into.
    pub fn new(
        pool: &CandidatePool,
        text: &[u32],
        chain: &[u32],
        branches: usize,
        max_nodes: usize,
    ) -> Result<Self> {
        check_ids("chain", chain, pool.vocab_size())?;
        let mut lengthened =
            Self { tree: Tree::chain(chain.into())?, chain_len: chain.len(), branches: Vec::new() };
        let Some(&last) = chain.last() else { return Ok(lengthened) };
        let led = pool.propose(&[text, chain].concat(), pool.phrase_length(), false)?;
        let mut phrases: Vec<_> = pool.phrases(last).collect();
        phrases.sort_by_key(|phrase| {
            std::cmp::Reverse(phrase.iter().zip(led.tokens()).take_while(|(a, b)| a == b).count())
        });
        for phrase in phrases.into_iter().take(branches) {
            let nodes =
                lengthened.tree.graft(chain.len() as i32 - 1, phrase, max_nodes.min(MAX_DRAFT));
            if nodes.len() == phrase.len() {
                lengthened.branches.push((phrase.into(), nodes));
            }
        }
        Ok(lengthened)
    }

    /// After a rejection, saves the stretches past it with which the target agreed.
    pub fn harvest(
        &self,
        pool: &mut CandidatePool,
        accepted: usize,
        best: impl Best,
    ) -> Result<()> {
        if accepted + pool.phrase_length() > self.chain_len {
            return Ok(());
        }
        let target = (accepted..self.chain_len).map(best).collect::<Result<Vec<_>>>()?;
        pool.harvest(&self.tree.tokens()[accepted..self.chain_len], &target)
    }

    /// Replaces each branch in the pool by the target's own predictions along it.
    pub fn refine(&self, pool: &mut CandidatePool, mut best: impl Best) -> Result<()> {
        for (phrase, nodes) in self.branches.iter().rev() {
            let last = self.chain_len - 1;
            let before = std::iter::once(last)
                .chain(nodes.iter().map(|&node| node as usize))
                .take(nodes.len());
            let predicted = before.map(&mut best).collect::<Result<Vec<_>>>()?;
            pool.replace(self.tree.tokens()[last], phrase, &predicted)?;
        }
        Ok(())
    }
}
