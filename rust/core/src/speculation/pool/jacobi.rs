//! Phrases for the pool from Jacobi iteration, as in Lookahead decoding.

use std::collections::VecDeque;

use super::store::CandidatePool;
use crate::error::{Result, ensure};
use crate::limits::{MAX_DRAFT, check_ids};
use crate::shared::Shared;
use crate::speculation::tree::{ROOT, Tree};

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
    /// `best` gives the model's best token after a node.
    pub fn advance(
        &mut self,
        pool: &Shared<CandidatePool>,
        best: impl Fn(i32) -> Result<u32>,
    ) -> Result<()> {
        for (column, end) in self.columns.iter_mut().zip(self.ends.drain(..)) {
            column.push_back(best(end)?);
            let key = column.pop_front().unwrap_or_default();
            pool.lock().insert(key, column.make_contiguous())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_settles_into_the_models_phrases() {
        let (pool, mut window) =
            (Shared::new(CandidatePool::new(20, 20, 3).unwrap()), JacobiWindow::default());
        let draft = Tree::chain(vec![9]).unwrap();
        let mut tree = window.attach(&pool.lock(), &draft, &[1, 3, 5, 7, 9, 11], 2).unwrap();
        assert_eq!(tree.tokens(), [9, 1, 3, 5, 7, 9, 11]);
        assert_eq!(tree.parents(), [-1, -1, 1, 2, 1, 4, 5]);
        for _ in 0..3 {
            window.advance(&pool, |node| Ok(tree.tokens()[node as usize] + 1)).unwrap();
            tree = window.attach(&pool.lock(), &draft, &[1], 2).unwrap();
        }
        for (key, phrase) in [(1, [3, 5, 6]), (5, [6, 7, 8]), (11, [12, 13, 14])] {
            assert!(pool.lock().phrases(key).eq([phrase]));
        }
    }
}
