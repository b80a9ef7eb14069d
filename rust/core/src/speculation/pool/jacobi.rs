//! Phrases for the pool from Jacobi iteration, as in Lookahead decoding.

use std::collections::VecDeque;

use crate::error::{Result, ensure};
use crate::limits::{MAX_DRAFT, check_ids};
use crate::speculation::tree::{ROOT, Tree};
use crate::speculation::{Best, CandidatePool};

/// The guesses of Lookahead decoding, which ride along with the draft model's passes and settle
/// into phrases for the pool.
///
/// The cell in row r and column c sits at offset r + c, and sees row 0 up to c and its own column.
#[derive(Clone, Debug, Default)]
pub struct JacobiWindow {
    /// Each column, the oldest row first.
    columns: Vec<VecDeque<u32>>,
    /// The node of each column's last cell in the pass under way.
    ends: Vec<i32>,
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
                .push(column.iter().skip(1).fold(above, |parent, &token| tree.push(parent, token)));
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
