//! The log-probability of each token of a text, through a window that slides by a stride.

use std::sync::Arc;

use super::backend::Capabilities;
use super::cache::CacheOwner;
use super::model::{Model, Part, Runtime};
use crate::Salt;
use crate::error::{Error, Result, ensure};
use crate::limits::{MAX_HISTORY, check_ids, check_size};
use crate::sampling::{Logprobs, each_row, raw_logprobs};
use crate::shared::Detach;
use crate::speculation::tree::Tree;

pub struct PromptScoring {
    text: Vec<u32>,
    top: usize,
    /// The most tokens that one is scored after.
    window: usize,
    stride: usize,
    /// The most rows in a pass.
    budget: usize,
    /// For the tokens from the second on.
    reports: Vec<Logprobs>,
    cache_owner: Arc<CacheOwner>,
}

impl PromptScoring {
    /// By default the window is the model's context, and the stride half of it.
    pub fn new(
        text: Vec<u32>,
        capabilities: Capabilities,
        top: usize,
        window: Option<usize>,
        stride: Option<usize>,
        budget: usize,
    ) -> Result<Self> {
        check_ids("text", &text, capabilities.vocab_size)?;
        check_size("batch_tokens", budget, MAX_HISTORY)?;
        let longest = capabilities.context_length.min(MAX_HISTORY);
        let window = window.unwrap_or(longest);
        check_size("window", window, longest)?;
        let stride = stride.unwrap_or(window.div_ceil(2));
        ensure!(
            (1..=window).contains(&stride),
            "stride must be from 1 to the window's {window} tokens, got {stride}"
        );
        let cache_owner = Arc::new(CacheOwner { max_sequences: 1, reuses_prefix: false });
        Ok(Self { text, top, window, stride, budget, reports: Vec::new(), cache_owner })
    }

    pub fn reports(&self) -> &[Logprobs] {
        &self.reports
    }

    /// Runs the next pass, and returns whether there was one. After an error it cannot go on.
    pub fn step(&mut self, runtime: Runtime, detach: Detach) -> Result<bool> {
        let mut model = Model::new(runtime, &self.cache_owner, &|| Ok(0.0));
        // The token whose row is needed next.
        let first = self.reports.len();
        let goes_on = first + 1 < self.text.len();
        model.release(|_| goes_on);
        model.sweep()?;
        if !goes_on {
            return Ok(false);
        }
        let start = (first + 1).saturating_sub(self.window).next_multiple_of(self.stride);
        let end = (start + self.window).min(first + self.budget).min(self.text.len() - 1);
        let placed = model.place(0, Salt::default(), &self.text[start..first], 0, end - start)?;
        let (slot, held) = placed
            .ok_or_else(|| Error::Invalid("the window does not fit the backend's cache".into()))?;
        let tokens = &self.text[start + held..end];
        let wanted = (tokens.len() - (end - first)..tokens.len()).collect();
        let logits = model.forward(vec![Part { slot, tokens, tree: &Tree::default(), wanted }])?;
        let vocab_size = model.capabilities().vocab_size;
        let rows = (0..logits.count()).map(|row| logits.row(row)).collect::<Result<Vec<_>>>()?;
        let (scored, top) = (&self.text[first + 1..], self.top);
        let reports = detach.run(rows.len() > 1, || {
            each_row(&rows, |index, row| {
                raw_logprobs(row.truncated(vocab_size), scored[index], top)
            })
        })?;
        self.reports.extend(reports.into_iter().collect::<Result<Vec<_>>>()?);
        drop(rows);
        drop(logits);
        model.keep(&[&[]])?;
        Ok(true)
    }
}
