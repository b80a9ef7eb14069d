//! Ouroboros (Zhao et al. 2024): a pool speeds up the draft model and lengthens its drafts.

use super::sequence::{Chain, SequenceState};
use crate::Result;
use crate::shared::Shared;
use crate::speculation::budget::{Budget, Costs, DraftModelStats, Sizing};
use crate::speculation::parts::Parts;
use crate::speculation::pool::{CandidatePool, ExtendedDraft};
use crate::speculation::tree::Tree;
use crate::speculation::tuning::{DRAFT_PHRASES, JACOBI_COLUMNS, JACOBI_SLOWDOWN, WIDEST_PASS};

pub struct Ouroboros {
    pub pool: Shared<CandidatePool>,
    pub parts: Parts,
}

/// What one text's pass of the draft model has room for.
#[derive(Clone, Copy)]
pub(super) struct Space {
    /// Nodes that could become a part of the chain.
    pub guesses: usize,
    pub nodes: usize,
    pub may_branch: bool,
}

/// The nodes that one text adds to a pass of the draft model.
#[derive(Default)]
pub(super) struct DraftPass {
    pub tree: Tree,
    /// All the phrases that it might have verified, which the pass's tokens will judge.
    pub phrases: Option<ExtendedDraft>,
}

impl Ouroboros {
    pub(super) fn window_nodes(&self) -> usize {
        usize::from(self.parts.jacobi) * JACOBI_COLUMNS * self.pool.lock().phrase_length()
    }

    /// The text's chain with branches from the pool, and with runners-up if it may branch.
    pub(super) fn extend(
        &self,
        stats: &DraftModelStats,
        text: &SequenceState,
        chain: &Chain,
    ) -> Result<ExtendedDraft> {
        let is_ended = chain.tokens.last().is_some_and(|&last| text.sampler.is_end(last));
        let branches = if is_ended {
            0
        } else {
            self.parts.branches.min(if text.may_branch { usize::MAX } else { 1 })
        };
        let pool = self.pool.lock();
        ExtendedDraft::new(
            &pool,
            stats,
            text.last_tokens(pool.phrase_length()),
            &chain.tokens,
            &chain.own,
            branches,
        )?
        .with_runners_up(if text.may_branch { &chain.runners_up } else { &[] })
    }

    /// Each text's nodes for the draft model's next pass: the phrases that pay, and the Jacobi window.
    pub(super) fn guess(
        &self,
        stats: &DraftModelStats,
        costs: Costs,
        texts: &mut [(&mut SequenceState, Space)],
    ) -> Result<Vec<DraftPass>> {
        let pool = self.pool.lock();
        let length = pool.phrase_length();
        let phrases = |(text, space): &(&mut SequenceState, Space)| {
            let count =
                usize::from(self.parts.phrases) * if space.may_branch { DRAFT_PHRASES } else { 1 };
            ExtendedDraft::new(&pool, stats, text.last_tokens(length), &[], &[], count)?
                .with_runners_up(&[])
        };
        let phrases = texts.iter().map(phrases).collect::<Result<Vec<_>>>()?;
        let drafts: Vec<_> = phrases
            .iter()
            .zip(&*texts)
            .map(|(phrases, (_, space))| phrases.draft().first(space.guesses))
            .collect();
        let fixed: Vec<_> = texts
            .iter()
            .map(|(text, space)| text.drafting.width.map_or(0, |_| space.guesses))
            .collect();
        let budget = Budget::new(WIDEST_PASS, Sizing::ByCost(costs), texts.len());
        let (counts, _) = budget.spend(&fixed, |text, node| drafts[text].chance(node));
        // The window takes only the width that costs the draft model next to nothing.
        let width = counts.iter().sum();
        let free = (costs.widest_free(texts.len(), width, JACOBI_SLOWDOWN) - width) / texts.len();

        let mut guesses = Vec::new();
        for (((text, space), phrases), (draft, count)) in
            texts.iter_mut().zip(phrases).zip(drafts.into_iter().zip(counts))
        {
            let spare = text.drafting.width.map_or(free, |_| length).min(space.nodes - count);
            let columns = if self.parts.jacobi && space.may_branch {
                (spare / length).min(JACOBI_COLUMNS)
            } else {
                0
            };
            let start = text.last_tokens(JACOBI_COLUMNS * length).to_vec();
            let tree =
                text.drafting.window.attach(&pool, &draft.first(count).tree, &start, columns)?;
            guesses.push(DraftPass { tree, phrases: Some(phrases) });
        }
        Ok(guesses)
    }

    /// Feeds the pool from the target's rows. `best` gives its best token after one of the `fed` nodes.
    pub(super) fn learn(
        &self,
        extended: &ExtendedDraft,
        accepted: usize,
        fed: usize,
        best: impl Fn(i32) -> Result<u32>,
    ) -> Result<()> {
        if self.parts.harvest {
            extended.harvest(&self.pool, accepted, &best)?;
        }
        if self.parts.refine {
            extended.refine(&self.pool, fed, &best)?;
        }
        Ok(())
    }
}
