//! Each step: a grammar's forced tokens, or else the draft model's chain while that saves time, or else
//! the drafter's tree or the pool's. One budget then sizes them all.

use super::chains::{DraftModel, DraftModelSpeculator};
use super::text::{Drafting, Text};
use crate::Result;
use crate::sampling::{Sampler, top_tokens};
use crate::shared::{Detach, Shared};
use crate::speculation::budget::{Budget, CostModel, Sizing};
use crate::speculation::draft::{Draft, Source};
use crate::speculation::drafter::{Drafter, Growth, Request, Shares};
use crate::speculation::logits::Logits;
use crate::speculation::pool::CandidatePool;
use crate::speculation::tree::Tree;
use crate::speculation::tuning::POOL_WIDTH;
use crate::speculation::verify::Verified;

/// Indexing a longer prompt than this is long work.
const LONG_PROMPT: usize = 1 << 12;

/// The sources that a batch drafts from. With none, it decodes plainly.
#[derive(Clone, Default)]
pub struct Speculator {
    pub drafter: Option<Shared<Drafter>>,
    /// Whether the drafter keeps what a finished request taught it.
    pub remembers: bool,
    /// A pool that drafts alone, at a fixed width. Ouroboros has its own.
    pub pool: Option<Shared<CandidatePool>>,
    pub draft_model: Option<DraftModelSpeculator>,
}

/// Where one text's nodes come from.
enum Supply {
    Ready(Draft),
    Growing(Box<Growth>),
}

/// What a step gave one text.
pub(crate) struct Outcome<'a> {
    pub draft: &'a Tree,
    pub verified: &'a Verified,
    pub recycled: Vec<(usize, Shares)>,
    pub logits: &'a dyn Logits,
    pub first_row: usize,
}

impl Speculator {
    pub fn is_on(&self) -> bool {
        self.drafter.is_some() || self.pool.is_some() || self.draft_model.is_some()
    }

    /// Its own pool, or Ouroboros's.
    pub fn any_pool(&self) -> Option<&Shared<CandidatePool>> {
        let ouroboros = self.draft_model.as_ref().and_then(|model| model.ouroboros.as_ref());
        self.pool.as_ref().or(ouroboros.map(|ouroboros| &ouroboros.pool))
    }

    /// A draft for each text. Their samplers end as they began.
    pub(crate) fn propose(
        &self,
        texts: &mut [Text],
        budget: Budget,
        model: Option<&mut dyn DraftModel>,
        detach: Detach,
    ) -> Result<Vec<Draft>> {
        let (mut supplies, mut fixed, count) = (Vec::new(), Vec::new(), texts.len());
        for place in 0..count {
            self.catch_up(texts, place, detach)?;
        }
        for (place, text) in texts.iter_mut().enumerate() {
            text.drafting.chain = None;
            // The pool's nodes have no chances to rank them by, so the texts get equal parts.
            let part = self.pool.as_ref().map(|_| (POOL_WIDTH + count - 1 - place) / count);
            let width = text.drafting.width.or(part.filter(|_| text.forced.is_empty()));
            text.room = text.room.min(width.unwrap_or(usize::MAX));
            fixed.push(if width.is_some() || part.is_some() { text.room } else { 0 });
            supplies.push(self.supply(text)?);
        }
        if let (Some(speculator), Some(model), Sizing::Measured { costs, .. }) =
            (&self.draft_model, model, budget.sizing)
        {
            let rival_rate = if self.drafter.is_some() {
                self.share(texts, &mut supplies, &fixed, budget).1
            } else {
                0.0
            };
            for (place, draft) in
                self.draft_by_model(speculator, model, texts, costs, budget.texts, rival_rate)?
            {
                // The chain is drawn and paid for. Cutting it would also bias the rules for sampled drafts.
                let chain =
                    texts[place].drafting.chain.as_ref().map_or(0, |chain| chain.tokens.len());
                (supplies[place], fixed[place]) = (Supply::Ready(draft), fixed[place].max(chain));
            }
        }
        let (counts, _) = self.share(texts, &mut supplies, &fixed, budget);
        let first = |(supply, count)| match supply {
            Supply::Ready(draft) => draft.first(count),
            Supply::Growing(growth) => growth.into_draft().first(count),
        };
        Ok(supplies.into_iter().zip(counts).map(first).collect())
    }

    /// Shows the drafter and the pool what they have not seen of a text: at first, its prompt.
    fn catch_up(&self, texts: &mut [Text], place: usize, detach: Detach) -> Result<()> {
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
        pool.observe(&history[start..])
    }

    fn supply(&self, text: &Text) -> Result<Supply> {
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

    fn share(
        &self,
        texts: &[Text],
        supplies: &mut [Supply],
        fixed: &[usize],
        budget: Budget,
    ) -> (Vec<usize>, f64) {
        let drafter = self.drafter.as_ref().map(Shared::lock);
        let mut chance = |place: usize, node| match &mut supplies[place] {
            _ if node >= texts[place].room => None,
            Supply::Ready(draft) => draft.chance(node),
            Supply::Growing(growth) => growth.chance(
                node,
                texts[place].drafting.request.as_ref()?,
                drafter.as_ref()?,
                None,
            ),
        };
        let caution = match budget.sizing {
            Sizing::Measured { costs, .. } => costs.lock().caution(),
            _ => 0.0,
        };
        budget.share(fixed, |place, node| {
            let chance = chance(place, node)?;
            Some(chance * (1.0 - caution * (1.0 - chance)) * texts[place].worth)
        })
    }

    /// The drafts that take the place of the drafter's, each with its text's place.
    fn draft_by_model(
        &self,
        speculator: &DraftModelSpeculator,
        model: &mut dyn DraftModel,
        texts: &mut [Text],
        costs: &Shared<CostModel>,
        pass_texts: usize,
        rival_rate: f64,
    ) -> Result<Vec<(usize, Draft)>> {
        let is_open = |text: &Text| text.room > 0 && text.forced.is_empty();
        let stats = &speculator.record.stats;
        let is_sized = texts.iter().any(|text| is_open(text) && text.drafting.width.is_none());
        let pays = is_sized && {
            let catch_up = speculator.catch_up(model, texts.iter().filter(|text| is_open(text)));
            stats.lock().should_run(&costs.lock(), pass_texts, rival_rate, catch_up)
        };
        let runs = |text: &Text| is_open(text) && (pays || text.drafting.width.is_some());
        let break_even = |nodes| stats.lock().break_even(&costs.lock(), pass_texts, nodes);
        let mut distributions = speculator
            .draw(model, texts.iter_mut().filter(|text| runs(text)).collect(), break_even)?
            .into_iter();

        let mut drafts = Vec::new();
        for (place, text) in texts.iter_mut().enumerate().filter(|(_, text)| is_open(text)) {
            let drawn_from =
                if runs(text) { distributions.next().unwrap_or_default() } else { Vec::new() };
            // With no chain, the drafter's draft stands. Without a drafter, Ouroboros's pool still drafts.
            if self.drafter.is_none()
                || text.drafting.chain.as_ref().is_some_and(|chain| !chain.tokens.is_empty())
            {
                drafts.push((place, speculator.draft(text, drawn_from)?));
            }
        }
        Ok(drafts)
    }

    /// Sees each step, whoever drafted it. The sampler's history now ends with the verified tokens.
    pub(crate) fn learn(
        &self,
        sampler: &Sampler,
        drafting: &mut Drafting,
        outcome: Outcome,
    ) -> Result<()> {
        let Outcome { draft, verified, recycled, logits, first_row } = outcome;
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
        if let (Some(speculator), Some(chain)) = (&self.draft_model, drafting.chain.take()) {
            let vocab_size = sampler.settings().vocab_size.unwrap_or(usize::MAX);
            let best = |node: i32| {
                Ok(top_tokens(logits.row(first_row + (node + 1) as usize)?, vocab_size, 1)?[0].0)
            };
            speculator.learn(&chain, draft.len(), verified, best)?;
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
