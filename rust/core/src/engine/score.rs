//! Scoring on a backend that engines share. Others may use it between the passes.

use std::sync::Arc;

use super::backend::Capabilities;
use super::cache::CacheOwner;
use super::model::{Model, Part, Runtime};
use crate::error::Error;
use crate::scoring::{Limits, Scorer};
use crate::shared::Detach;
use crate::{Result, Salt};

pub struct Scoring {
    scorer: Scorer,
    cache_owner: Arc<CacheOwner>,
}

impl Scoring {
    /// `budget` is the most tokens in a pass.
    pub fn new(
        pairs: &[(Vec<u32>, Vec<u32>)],
        capabilities: Capabilities,
        budget: usize,
        temperature: f64,
    ) -> Result<Self> {
        let Capabilities { vocab_size, can_branch, can_roll_back, .. } = capabilities;
        let limits = Limits {
            vocab_size,
            context_length: capabilities.context_length,
            budget,
            can_branch,
            can_roll_back,
        };
        let cache_owner = Arc::new(CacheOwner { max_sequences: 1, reuses_prefix: false });
        Ok(Self { scorer: Scorer::new(pairs, limits, temperature)?, cache_owner })
    }

    pub fn scorer(&self) -> &Scorer {
        &self.scorer
    }

    /// Runs the next pass, and returns whether there was one. After an error it cannot go on.
    pub fn step(&mut self, runtime: Runtime, detach: Detach) -> Result<bool> {
        let mut model = Model::new(runtime, &self.cache_owner, &|| Ok(0.0));
        let pass = self.scorer.next_pass();
        model.release(|_| pass.is_some());
        model.sweep()?;
        let Some(pass) = pass else { return Ok(false) };
        let text = self.scorer.cached_text(&pass);
        let placed =
            model.place(0, Salt::default(), text, usize::MAX, text.len() + pass.tree.len())?;
        let (slot, held) = placed
            .ok_or_else(|| Error::Invalid("the pairs do not fit the backend's cache".into()))?;
        let wanted = pass.wanted.iter().map(|node| node + text.len() - held).collect();
        let logits =
            model.forward(vec![Part { slot, tokens: &text[held..], tree: &pass.tree, wanted }])?;
        let rows = (0..logits.count()).map(|row| logits.row(row)).collect::<Result<Vec<_>>>()?;
        detach.run(rows.len() > 1, || self.scorer.absorb(&rows))?;
        drop(rows);
        drop(logits);
        model.keep(&[&pass.keep])?;
        Ok(true)
    }
}
