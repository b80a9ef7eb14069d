//! The stores of one cache salt: what they draft, and what they learn from each step.

use super::chains::DraftModelSpeculator;
use super::sequence::{Drafting, SequenceState};
use crate::Result;
use crate::sampling::{Sampler, top_tokens};
use crate::shared::{Detach, Shared};
use crate::speculation::draft::{Draft, Source};
use crate::speculation::drafter::{Drafter, Growth, Request, Shares};
use crate::speculation::logits::Logits;
use crate::speculation::pool::CandidatePool;
use crate::speculation::tree::Tree;
use crate::speculation::tuning::INDEXED_PROMPT;
use crate::speculation::verify::Verified;

/// Indexing a longer prompt than this is long work.
const LONG_PROMPT: usize = 1 << 12;

pub(crate) struct Sources {
    pub drafter: Option<Shared<Drafter>>,
    /// Whether the drafter keeps what a finished request taught it.
    pub remembers: bool,
    /// A pool that drafts alone, at a fixed width. Ouroboros has its own.
    pub pool: Option<Shared<CandidatePool>>,
    pub draft_model: Option<DraftModelSpeculator>,
}

/// Where one text's nodes come from.
pub(super) enum Supply {
    Ready(Draft),
    Growing(Box<Growth>),
}

impl Sources {
    /// Its own pool, or Ouroboros's.
    fn any_pool(&self) -> Option<&Shared<CandidatePool>> {
        let ouroboros = self.draft_model.as_ref().and_then(|model| model.ouroboros.as_ref());
        self.pool.as_ref().or(ouroboros.map(|ouroboros| &ouroboros.pool))
    }

    /// Shows the drafter and the pool what they have not seen of a text: at first, its prompt.
    pub(super) fn catch_up(
        &self,
        texts: &mut [SequenceState],
        place: usize,
        detach: Detach,
    ) -> Result<()> {
        let text = &texts[place];
        if let (Some(drafter), None, 1..) = (&self.drafter, &text.drafting.request, text.room) {
            let (prompt, output) = text.sampler.history().split_at(text.sampler.prompt_len());
            let (mut empty, hash) = (Request::new(&drafter.lock()), Request::hash(prompt));
            // Texts that may not teach the drafter may not teach each other either.
            let mut others = texts.iter().filter_map(|other| other.drafting.request.as_ref());
            if self.remembers
                && let Some(sibling) = others.find(|other| other.has_prompt(prompt, hash))
            {
                empty = empty.beside(sibling);
            }
            let mut request =
                detach.run(prompt.len() > LONG_PROMPT, || empty.with_prompt(prompt))?;
            request.accept(&drafter.lock(), None, output)?;
            texts[place].drafting.request = Some(request);
        }
        let text = &mut texts[place];
        if let (Some(drafter), Some(request)) = (&self.drafter, &mut text.drafting.request) {
            request.publish(&drafter.lock());
        }
        self.fill_pool(text.sampler.history(), text.drafting)
    }

    /// Inserts the phrases that the text's new tokens have completed.
    fn fill_pool(&self, history: &[u32], drafting: &mut Drafting) -> Result<()> {
        let Some(pool) = self.any_pool() else { return Ok(()) };
        let mut pool = pool.lock();
        let start = std::mem::replace(&mut drafting.pooled, history.len())
            .saturating_sub(pool.phrase_length());
        pool.observe(&history[start.max(history.len().saturating_sub(INDEXED_PROMPT))..])
    }

    pub(super) fn supply(&self, text: &SequenceState) -> Result<Supply> {
        let draft = if !text.forced.is_empty() {
            Draft::of_one_source(
                Tree::chain(text.forced.clone())?,
                Some(vec![1.0; text.forced.len()]),
                Source::Grammar,
            )
        } else if let Some(pool) = &self.pool {
            Draft::of_one_source(
                pool.lock().propose(text.sampler.history(), text.room, text.may_branch)?,
                None,
                Source::Pool,
            )
        } else if text.drafting.request.is_some() {
            return Ok(Supply::Growing(Growth::new(text.may_branch).into()));
        } else {
            Draft::default()
        };
        Ok(Supply::Ready(draft))
    }

    /// Judges the draft model's chain, if there was one. The rows that it reads may call the host.
    pub(crate) fn judge_chain(
        &self,
        sampler: &Sampler,
        drafting: &mut Drafting,
        nodes: usize,
        verified: &Verified,
        logits: &dyn Logits,
        first_row: usize,
    ) -> Result<()> {
        let (Some(speculator), Some(chain)) = (&self.draft_model, drafting.chain.take()) else {
            return Ok(());
        };
        let vocab_size = sampler.settings().vocab_size.unwrap_or(usize::MAX);
        let best = |node: i32| {
            Ok(top_tokens(logits.row(first_row + (node + 1) as usize)?, vocab_size, 1)?[0].0)
        };
        speculator.learn(&chain, nodes, verified, best)
    }

    /// Sees each step, whoever drafted it. The sampler's history now ends with the verified tokens.
    pub(crate) fn learn(
        &self,
        sampler: &Sampler,
        drafting: &mut Drafting,
        draft: &Tree,
        recycled: Vec<(usize, Shares)>,
    ) -> Result<()> {
        // A banned string may have made the text shorter than it was.
        let len = sampler.history().len();
        (drafting.pooled, drafting.drafted_at) =
            (drafting.pooled.min(len), drafting.drafted_at.min(len));
        if let (Some(drafter), Some(request)) = (&self.drafter, &mut drafting.request) {
            let drafter = drafter.lock();
            request.observe_shares(&drafter, draft, recycled);
            request.truncate(len);
            request.accept(&drafter, None, &sampler.history()[request.position()..])?;
        }
        self.fill_pool(sampler.history(), drafting)
    }

    /// Called when a text is complete, and not if it is given up.
    pub(crate) fn finish(
        &self,
        sampler: &Sampler,
        drafting: &Drafting,
        detach: Detach,
    ) -> Result<()> {
        match (self.drafter.as_ref().filter(|_| self.remembers), &drafting.request) {
            (Some(drafter), Some(request)) => request.finish(drafter, detach),
            (Some(drafter), None) => Drafter::remember_response(
                drafter,
                &sampler.history()[sampler.prompt_len()..],
                detach,
            ),
            (None, _) => Ok(()),
        }
    }
}
