//! The stores of one cache salt: what they draft, and what they learn from each step.

use super::chains::DraftModelSpeculator;
use super::sequence::{Drafting, SequenceState};
use crate::Result;
use crate::sampling::{Sampler, top_tokens};
use crate::shared::{Detach, Shared};
use crate::speculation::draft::{Draft, Source};
use crate::speculation::drafter::{Drafter, Growth, Request, Shares};
use crate::speculation::guides::{Guides, HostDraft, Lesson, Trust};
use crate::speculation::logits::Logits;
use crate::speculation::pool::CandidatePool;
use crate::speculation::salted::Salted;
use crate::speculation::tree::{ROOT, Tree};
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
    /// Of all salts, since few requests need theirs.
    pub host_trust: Salted<Trust>,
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
        let output = &text.sampler.history()[text.sampler.prompt_len()..];
        text.drafting.prediction.iter_mut().for_each(|prediction| prediction.catch_up(output));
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
        let Drafting { request, prediction, salt, .. } = &*text.drafting;
        if request.is_some() || !text.is_open() {
            let trust = |draft| (draft, self.host_trust.of(*salt).lock().clone());
            let host = text.host_draft.clone().map(trust);
            let guides = Guides { host, prediction: prediction.as_deref().cloned() };
            let growth = Growth::new(text.may_branch, guides).after_forced(&text.forced);
            return Ok(Supply::Growing(growth.into()));
        }
        let Some(pool) = &self.pool else { return Ok(Supply::Ready(Draft::default())) };
        let tree = pool.lock().propose(text.sampler.history(), text.room, text.may_branch)?;
        Ok(Supply::Ready(Draft::of_one_source(tree, None, Source::Pool)))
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

    /// Sees each step, whoever drafted it. The sampler's history now has the verified tokens from `start` on.
    pub(crate) fn learn(
        &self,
        sampler: &Sampler,
        drafting: &mut Drafting,
        start: usize,
        (draft, host_draft): (&Tree, Option<&HostDraft>),
        recycled: Vec<(usize, Shares)>,
    ) -> Result<()> {
        // A banned string may have made the text shorter than it was.
        let len = sampler.history().len();
        (drafting.pooled, drafting.drafted_at) =
            (drafting.pooled.min(len), drafting.drafted_at.min(len));
        let (before, new) = sampler.history().split_at(start.min(len));
        let mut prediction = drafting.prediction.as_deref_mut();
        prediction.iter_mut().for_each(|own| own.catch_up(&before[sampler.prompt_len()..]));
        let trust = host_draft.map(|_| self.host_trust.of(drafting.salt));
        let mut trust = trust.as_ref().map(Shared::lock);
        let host = host_draft.zip(trust.as_deref_mut()).map(|(draft, trust)| (draft, trust, ROOT));
        let mut lesson = Lesson { host, prediction };
        if let (Some(drafter), Some(request)) = (&self.drafter, &mut drafting.request) {
            let drafter = drafter.lock();
            request.observe_shares(&drafter, draft, recycled);
            request.truncate(len);
            let unseen = &sampler.history()[request.position()..];
            request.accept_with(&drafter, None, unseen, &mut lesson)?;
        } else {
            new.iter().for_each(|&token| lesson.learn(std::iter::empty(), token));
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
