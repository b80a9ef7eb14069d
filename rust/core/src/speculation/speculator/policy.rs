//! Each step: forced tokens or a prediction that is being followed, or else the draft model's chain while that
//! saves time, or else the drafter's tree or the pool's.
//!
//! The texts of each cache salt draft from that salt's stores, and are sized by their own part of the
//! budget, so nothing that one salt drafts depends on another's text. Only the passes of the draft model
//! are shared.

use super::chains::{self, Chains, DraftModel, DraftModelSpeculator};
use super::ouroboros::Ouroboros;
use super::recycling::Recycling;
use super::sequence::SequenceState;
use super::sources::{Sources, Supply};
use crate::shared::{Detach, Shared};
use crate::speculation::budget::{Budget, CostModel, CostTable, Costs, DraftModelStats};
use crate::speculation::draft::Draft;
use crate::speculation::drafter::{Drafter, Lookups};
use crate::speculation::guides::Trust;
use crate::speculation::parts::Parts;
use crate::speculation::pool::CandidatePool;
use crate::speculation::salted::Salted;
use crate::speculation::tuning::{CAUTION, POOL_WIDTH};
use crate::{Result, Salt};

/// What a batch drafts from. With nothing, it decodes plainly.
#[derive(Clone, Default)]
pub struct Speculator {
    pub drafter: Option<Salted<Drafter>>,
    /// Whether the drafter keeps what a finished request taught it.
    pub remembers: bool,
    /// With a draft model the pool is Ouroboros's. Alone, it drafts at a fixed width.
    pub pool: Option<Salted<CandidatePool>>,
    pub draft_model: Option<DraftModelConfig>,
    pub host_trust: Salted<Trust>,
}

#[derive(Clone)]
pub struct DraftModelConfig {
    pub stats: Salted<DraftModelStats>,
    /// What its passes cost: `timings` where the target's are measured, and else `table`.
    pub timings: Shared<CostModel>,
    pub table: CostTable,
    pub ouroboros: Parts,
}

/// The texts of one salt in a step.
struct Group<'a, 'b> {
    sources: Sources,
    budget: Budget<'a>,
    texts: &'a mut [SequenceState<'b>],
    supplies: Vec<Supply>,
    /// How many of each text's nodes go in, whatever they cost.
    fixed: Vec<usize>,
}

impl Speculator {
    pub fn is_on(&self) -> bool {
        self.drafter.is_some() || self.pool.is_some() || self.draft_model.is_some()
    }

    pub(crate) fn of(&self, salt: Salt) -> Sources {
        let mut pool = self.pool.as_ref().map(|pool| pool.of(salt));
        let draft_model = self.draft_model.as_ref().map(|config| DraftModelSpeculator {
            stats: config.stats.of(salt),
            ouroboros: pool.take().map(|pool| Ouroboros { pool, parts: config.ouroboros }),
        });
        let drafter = self.drafter.as_ref().map(|drafter| drafter.of(salt));
        let (remembers, host_trust) = (self.remembers, self.host_trust.clone());
        Sources { drafter, remembers, pool, draft_model, host_trust }
    }

    /// Called when a salt's stores may have grown.
    pub(crate) fn enforce_bounds(&self, salt: Salt) {
        self.drafter.iter().for_each(|drafter| drafter.enforce_bound(salt));
        self.pool.iter().for_each(|pool| pool.enforce_bound(salt));
    }

    /// A draft for each text, and which of its rows to recycle. The texts of a salt must stand together.
    /// Their samplers end as they began.
    pub(crate) fn propose(
        &self,
        texts: &mut [SequenceState],
        budget: Budget,
        model: Option<&mut dyn DraftModel>,
        vocab_size: usize,
        detach: Detach,
    ) -> Result<Vec<(Draft, Recycling)>> {
        let (mut groups, mut start, count) = (Vec::new(), 0, texts.len());
        for texts in texts.chunk_by_mut(|a, b| a.drafting.salt == b.drafting.salt) {
            let (salt, places) = (texts[0].drafting.salt, start..start + texts.len());
            let (sources, budget) = (self.of(salt), budget.part(places.clone(), count));
            let mut group =
                Group { sources, budget, texts, supplies: Vec::new(), fixed: Vec::new() };
            // The pool's nodes have no chances to rank them by, so the texts get equal parts.
            group.prepare(|place| (POOL_WIDTH + count - 1 - start - place) / count, detach)?;
            self.enforce_bounds(salt);
            groups.push(group);
            start = places.end;
        }
        if let (Some(config), Some(model)) = (&self.draft_model, model) {
            let chains = groups.iter_mut().filter_map(|group| group.begin_chains(config, model));
            chains::draw(chains.collect(), model)?;
            groups.iter_mut().try_for_each(Group::adopt_chains)?;
        }
        Ok(groups.into_iter().flat_map(|group| group.finish(vocab_size)).collect())
    }
}

impl<'b> Group<'_, 'b> {
    fn prepare(&mut self, pool_width: impl Fn(usize) -> usize, detach: Detach) -> Result<()> {
        for place in 0..self.texts.len() {
            self.sources.catch_up(self.texts, place, detach)?;
        }
        for (place, text) in self.texts.iter_mut().enumerate() {
            text.drafting.chain = None;
            let part = self.sources.pool.as_ref().map(|_| pool_width(place));
            let width = text.drafting.width.or(part.filter(|_| text.is_open()));
            text.room = text.room.min(width.unwrap_or(usize::MAX));
            self.fixed.push(if width.is_some() || part.is_some() { text.room } else { 0 });
            self.supplies.push(self.sources.supply(text)?);
        }
        Ok(())
    }

    /// How many nodes each text gets, and the tokens a second that they promise.
    fn spend(&mut self) -> (Vec<usize>, f64) {
        let Self { sources, budget, texts, supplies, fixed } = self;
        let drafter = sources.drafter.as_ref().map(Shared::lock);
        let caution = budget.costs().map_or(0.0, |_| CAUTION);
        budget.spend(fixed, |place, node| {
            let text = Some(&texts[place]).filter(|text| node < text.room)?;
            let chance = match &mut supplies[place] {
                Supply::Ready(draft) => draft.chance(node),
                Supply::Growing(growth) => {
                    let known = text.drafting.request.as_ref().zip(drafter.as_deref());
                    let lookups = |(request, shared)| Lookups { request, shared, pool: None };
                    growth.chance(node, known.map(lookups))
                }
            }?;
            Some(chance * (1.0 - caution * (1.0 - chance)) * text.worth)
        })
    }

    /// Decides which texts the draft model runs for.
    fn begin_chains<'a>(
        &'a mut self,
        config: &'a DraftModelConfig,
        model: &dyn DraftModel,
    ) -> Option<Chains<'a, 'b>> {
        let target = self.budget.costs()?;
        let own = match target {
            Costs::Measured(_) => Costs::Measured(&config.timings),
            Costs::Table { share, .. } => Costs::Table { table: &config.table, share },
        };
        let rival_rate = if self.sources.drafter.is_some() { self.spend().1 } else { 0.0 };
        let (speculator, pass_texts) = (self.sources.draft_model.as_ref()?, self.budget.batch_size);
        let may_run = |text: &SequenceState| text.is_open() && !text.drafting.skips_draft_model;
        let open = || self.texts.iter().filter(|text| may_run(text));
        let pays = open().any(|text| text.drafting.width.is_none()) && {
            let catch_up = chains::catch_up(model, own, open());
            speculator.stats.lock().should_run(target, pass_texts, rival_rate, catch_up)
        };
        let texts = self.texts.iter_mut();
        let texts = texts.filter(|text| may_run(text) && (pays || text.drafting.width.is_some()));
        Some(Chains::new(speculator, target, own, pass_texts, texts))
    }

    /// With no chain, the drafter's draft stands. Without a drafter, Ouroboros's pool still drafts.
    fn adopt_chains(&mut self) -> Result<()> {
        let Some(speculator) = &self.sources.draft_model else { return Ok(()) };
        for (place, text) in self.texts.iter_mut().enumerate().filter(|(_, text)| text.is_open()) {
            let chain = text.drafting.chain.as_ref().map_or(0, |chain| chain.tokens.len());
            if chain > 0 || self.sources.drafter.is_none() {
                // The chain is drawn and paid for. Cutting it would also bias the rules for sampled drafts.
                self.fixed[place] = self.fixed[place].max(chain);
                self.supplies[place] = Supply::Ready(speculator.draft(text)?);
            }
        }
        Ok(())
    }

    fn finish(mut self, vocab_size: usize) -> impl Iterator<Item = (Draft, Recycling)> {
        let (counts, _) = self.spend();
        let nodes = counts.iter().sum();
        let seconds =
            self.budget.costs().and_then(|costs| costs.seconds(self.budget.batch_size, nodes));
        let affordable = Recycling::affordable(counts.len() + nodes, vocab_size, seconds);
        let has_drafter = self.sources.drafter.is_some();
        self.supplies.into_iter().zip(counts).zip(&*self.texts).map(
            move |((supply, count), text)| {
                let draft = match supply {
                    Supply::Ready(draft) => draft,
                    Supply::Growing(growth) => growth.into_draft(),
                };
                // With a fixed width, nothing may depend on the clock.
                let recycling =
                    if text.drafting.width.is_some() { Recycling::All } else { affordable };
                (draft.first(count), if has_drafter { recycling } else { Recycling::None })
            },
        )
    }
}
